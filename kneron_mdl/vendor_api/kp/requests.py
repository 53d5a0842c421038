"""What a script fills in before it sends an inference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kneron_mdl.vendor_api.kp.enums import ImageFormat, NormalizeMode, PaddingMode, ResizeMode
from kneron_mdl.vendor_api.kp.errors import api_call, invalid
from kneron_mdl.vendor_api.kp.values import Value

_CHANNELS = {ImageFormat.KP_IMAGE_FORMAT_RGBA8888: 4, ImageFormat.KP_IMAGE_FORMAT_RAW8: 1}


def copy_bytes(data: Any, name: str) -> bytes:
    """A snapshot, so that a script may reuse its buffer at once."""
    if isinstance(data, bytes):
        return data
    try:
        return memoryview(data).tobytes()
    except (TypeError, ValueError):
        raise invalid(f"{name} must be bytes or an array, not a {type(data).__name__}") from None


@dataclass(repr=False)
class InferenceCropBox(Value):
    crop_box_index: int = 0
    x: int = 0
    y: int = 0
    width: int = 0
    height: int = 0


class GenericInputNodeImage(Value):
    """An image and its pre-processing. An array brings its own width and height."""

    _SHOWN = (
        "image width height image_format resize_mode padding_mode normalize_mode crop_count "
        "inference_crop_box_list"
    )

    @api_call
    def __init__(
        self,
        image: bytes | np.ndarray = b"",
        width: int = 0,
        height: int = 0,
        image_format: ImageFormat = ImageFormat.KP_IMAGE_FORMAT_RGB565,
        resize_mode: ResizeMode = ResizeMode.KP_RESIZE_ENABLE,
        padding_mode: PaddingMode = PaddingMode.KP_PADDING_CORNER,
        normalize_mode: NormalizeMode = NormalizeMode.KP_NORMALIZE_KNERON,
        inference_crop_box_list: Sequence[InferenceCropBox] = (),
    ) -> None:
        self.width, self.height = width, height
        self.image_format = image_format
        self.resize_mode = resize_mode
        self.padding_mode = padding_mode
        self.normalize_mode = normalize_mode
        self.inference_crop_box_list = list(inference_crop_box_list)
        self._keep(image)
        if isinstance(image, np.ndarray) and image.size != self._size():
            raise invalid(
                f"a {image_format!s} array has the shape (height, width, {self._channels()}), "
                f"not {image.shape}; cv2.cvtColor converts a picture"
            )

    @property
    def crop_count(self) -> int:
        return len(self.inference_crop_box_list)

    @property
    def image(self) -> np.ndarray:
        pixels = np.frombuffer(self.image_bytes, np.uint8)
        if pixels.size < self._size():
            return pixels
        return pixels[: self._size()].reshape(self.height, self.width, self._channels())

    @image.setter
    @api_call
    def image(self, image: bytes | np.ndarray) -> None:
        self._keep(image)

    def _keep(self, image: bytes | np.ndarray) -> None:
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or image.ndim not in (2, 3):
                raise invalid(
                    "an image is a uint8 array of 2 or 3 dimensions, "
                    f"not {image.dtype} of shape {image.shape}"
                )
            self.height, self.width = image.shape[:2]
        self.image_bytes = bytearray(copy_bytes(image, "an image"))

    def _channels(self) -> int:
        return _CHANNELS.get(self.image_format, 2)

    def _size(self) -> int:
        return self.height * self.width * self._channels()


@dataclass(repr=False)
class GenericImageInferenceDescriptor(Value):
    _SHOWN = "model_id inference_number input_node_image_num input_node_image_list"

    inference_number: int = 0
    model_id: int = 0
    input_node_image_list: list[GenericInputNodeImage] = field(default_factory=list)

    @property
    def input_node_image_num(self) -> int:
        return len(self.input_node_image_list)


class GenericInputNodeData(Value):
    """One input, already quantised and in the chip's layout."""

    _SHOWN = "buffer buffer_size"

    def __init__(self, buffer: bytes = b"") -> None:
        self.buffer = buffer

    @property
    def buffer(self) -> bytes:
        return self._buffer

    @buffer.setter
    @api_call
    def buffer(self, buffer: bytes) -> None:
        self._buffer = copy_bytes(buffer, "an input buffer")

    @property
    def buffer_size(self) -> int:
        return len(self._buffer)


@dataclass(repr=False)
class GenericDataInferenceDescriptor(Value):
    _SHOWN = "model_id inference_number input_node_data_num input_node_data_list"

    inference_number: int = 0
    model_id: int = 0
    input_node_data_list: list[GenericInputNodeData] = field(default_factory=list)

    @property
    def input_node_data_num(self) -> int:
        return len(self.input_node_data_list)


@dataclass(repr=False)
class GenericRawImageHeader(Value):
    """The 1.x description of an image."""

    model_id: int = 0
    resize_mode: ResizeMode = ResizeMode.KP_RESIZE_ENABLE
    padding_mode: PaddingMode = PaddingMode.KP_PADDING_CORNER
    normalize_mode: NormalizeMode = NormalizeMode.KP_NORMALIZE_KNERON
    inference_number: int = 0
    inference_crop_box_list: list[InferenceCropBox] = field(default_factory=list)
    width: int = 0
    height: int = 0
    image_format: ImageFormat = ImageFormat.KP_IMAGE_FORMAT_RGB565

    @property
    def crop_count(self) -> int:
        return len(self.inference_crop_box_list)

    def get_member_variable_dict(self) -> dict[Any, Any]:
        members = super().get_member_variable_dict()
        image = {name: members.pop(name) for name in ("width", "height", "image_format")}
        members["crop_count"] = self.crop_count
        return {"image": image, "inference_configuration": members}


@dataclass(repr=False)
class GenericRawBypassPreProcImageHeader(Value):
    """The 1.x description of an input buffer."""

    model_id: int = 0
    inference_number: int = 0
    image_buffer_size: int = 0
