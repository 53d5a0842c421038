"""From a script's image to a model's input, with the firmware's checks and its report."""

from dataclasses import replace

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import warn
from kneron_mdl.core.chips import find_chip
from kneron_mdl.dram_formats import Frame, Geometry, Preprocessing
from kneron_mdl.parser import Tensor
from kneron_mdl.vendor_api.kp.enums import (
    Const,
    ImageFormat,
    NormalizeMode,
    PaddingMode,
    ResizeMode,
)
from kneron_mdl.vendor_api.kp.errors import Refusal, instance, invalid, member, whole
from kneron_mdl.vendor_api.kp.requests import GenericInputNodeImage, InferenceCropBox
from kneron_mdl.vendor_api.kp.results import HwPreProcInfo
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode

_RESIZE = {
    PaddingMode.KP_PADDING_DISABLE: "stretch",
    PaddingMode.KP_PADDING_CORNER: "corner",
    PaddingMode.KP_PADDING_SYMMETRIC: "center",
}
_NORMALIZE = {
    NormalizeMode.KP_NORMALIZE_DISABLE: "none",
    NormalizeMode.KP_NORMALIZE_KNERON: "kneron",
    NormalizeMode.KP_NORMALIZE_TENSOR_FLOW: "tensorflow",
    NormalizeMode.KP_NORMALIZE_YOLO: "yolo",
    NormalizeMode.KP_NORMALIZE_CUSTOMIZED_DEFAULT: "none",
    NormalizeMode.KP_NORMALIZE_CUSTOMIZED_SUB128: "sub128",
    NormalizeMode.KP_NORMALIZE_CUSTOMIZED_DIV2: "div2",
    NormalizeMode.KP_NORMALIZE_CUSTOMIZED_SUB128_DIV2: "sub128-div2",
}


class Image:
    """One image on its way to a device.

    Making it checks what the host library checks. `prepare` checks what the firmware does.
    """

    def __init__(self, node: GenericInputNodeImage) -> None:
        instance(node, GenericInputNodeImage)
        self._width, self._height = whole(node.width, "width"), whole(node.height, "height")
        code = member(ImageFormat, node.image_format)
        if code == ImageFormat.KP_IMAGE_FORMAT_UNKNOWN:
            raise invalid(f"the image's format is {code!s}")
        if min(self._width, self._height) < 1:
            raise invalid("an image that is given as bytes needs its width and height")
        self._format = dram_formats.image_format_name(code.value)
        self._row_bytes = self._width * dram_formats.IMAGE_FORMATS[self._format].bits / 8
        self.size = int(self._row_bytes * self._height)
        if len(node.image_bytes) < self.size:
            raise invalid(
                f"a {self._width}x{self._height} {self._format} image has {self.size} bytes, "
                f"not {len(node.image_bytes)}"
            )
        self._data = memoryview(node.image_bytes)[: self.size]
        self._resizes = member(ResizeMode, node.resize_mode) == ResizeMode.KP_RESIZE_ENABLE
        self._padding = member(PaddingMode, node.padding_mode)
        self._normalize = _NORMALIZE[member(NormalizeMode, node.normalize_mode)]
        self.crops = [_checked_box(box) for box in node.inference_crop_box_list]
        if len(self.crops) > Const.MAX_CROP_BOX.value:
            raise invalid(
                f"an image takes up to {Const.MAX_CROP_BOX.value} crops, not {len(self.crops)}"
            )

    def prepare(
        self, tensor: Tensor, chip: str, crop: InferenceCropBox | None
    ) -> tuple[np.ndarray, HwPreProcInfo]:
        """The model's input, and where the picture lies in it."""
        self._check_width(chip)
        area = self._area(crop)
        options = Preprocessing(self._format, self._resize(area, tensor), self._normalize, area)
        frame = Frame(self._data, self._width, self._height, self._format)
        where = dram_formats.geometry(frame, tensor, options)
        width, height = where.input_size
        if (self._width < width or self._height < height) and not find_chip(chip).enlarges_pictures:
            warn(
                f"an image is smaller than the model's {width}x{height} input; "
                f"a {chip} with the 2.x firmware refuses it with code 22"
            )
        return dram_formats.preprocess(frame, tensor, chip, options), _report(where, crop)

    def _check_width(self, chip: str) -> None:
        word_rows = find_chip(chip).word_rows
        is_allowed = self._row_bytes % 4 == 0 if word_rows else self._width % 2 == 0
        if not is_allowed:
            rule = "rows of a multiple of 4 bytes" if word_rows else "an even width"
            raise Refusal(
                ApiReturnCode.KP_ERROR_IMAGE_ODD_WIDTH_23,
                f"the {chip} needs {rule}, but the {self._format} image is {self._width} wide",
            )

    def _area(self, crop: InferenceCropBox | None) -> tuple[int, int, int, int]:
        if crop is None:
            return 0, 0, self._width, self._height
        area = crop.x, crop.y, crop.width, crop.height
        fits_across = 0 <= crop.x < crop.x + crop.width <= self._width
        if not (fits_across and 0 <= crop.y < crop.y + crop.height <= self._height):
            raise Refusal(
                ApiReturnCode.KP_FW_INVALID_INPUT_CROP_PARAM_112,
                f"the crop {area} is empty or outside the {self._width}x{self._height} image",
            )
        return area

    def _resize(self, area: tuple[int, int, int, int], tensor: Tensor) -> str:
        if self._resizes:
            return _RESIZE[self._padding]
        if self._padding != PaddingMode.KP_PADDING_DISABLE:
            raise Refusal(
                ApiReturnCode.KP_FW_NOT_SUPPORT_PREPROCESSING_108,
                "padding needs resizing; with KP_RESIZE_DISABLE use KP_PADDING_DISABLE",
            )
        height, width = tensor.shape[-2:]
        if area[2:] != (width, height):
            raise Refusal(
                ApiReturnCode.KP_FW_IMAGE_SIZE_NOT_MATCH_MODEL_INPUT_107,
                f"resizing is off, but {area[2]}x{area[3]} is not the model's {width}x{height}",
            )
        return "none"


def _checked_box(box: InferenceCropBox) -> InferenceCropBox:
    names = ("crop_box_index", "x", "y", "width", "height")
    instance(box, InferenceCropBox)
    return InferenceCropBox(*(whole(getattr(box, name), f"a crop's {name}") for name in names))


def _report(where: Geometry, crop: InferenceCropBox | None) -> HwPreProcInfo:
    (left, top), (width, height) = where.offset, where.resized_size
    return HwPreProcInfo(
        img_width=where.crop[2],
        img_height=where.crop[3],
        resized_img_width=width,
        resized_img_height=height,
        pad_top=top,
        pad_bottom=where.input_size[1] - height - top,
        pad_left=left,
        pad_right=where.input_size[0] - width - left,
        model_input_width=where.input_size[0],
        model_input_height=where.input_size[1],
        crop_area=replace(crop) if crop else InferenceCropBox(),
    )
