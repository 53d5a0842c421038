"""A model under a board's firmware, as `Session` uses it. `usb.kdp2_model` builds on this."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from firmware_bridge import picture_codes
from firmware_bridge.families import find_family
from firmware_bridge.kdp_client import INFERENCE_WAIT_S, KdpClient
from firmware_bridge.model_image import ModelImage
from kneron_mdl import dram_formats
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import current_display, silent
from kneron_mdl.core import kdp, raw_output
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import DeadlineError, DeviceError, StateError, UnsupportedError
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.providers import Buffer, DeviceResult, LoadedModel

NOT_FLASHED = "the board's flash does not hold this file; write it with `kneron-mdl flash`"
HALF_FLASHED = (
    "the board's flash has this file's record but other weights, as after an update that was cut "
    "short; write it again with `kneron-mdl flash`"
)


class KdpModel(LoadedModel):
    """A model in flash runs through ISI, and one that is sent through DME.

    On a UART, "auto" prefers the copy in flash. That and whatever came over a UART are read back,
    unless the option `verify` is "no": no checksum that the firmware reports covers the weights.
    """

    def __init__(
        self,
        client: KdpClient,
        nef: Nef,
        model: Model,
        options: Mapping[str, Any],
        reboot_after: bool,
    ) -> None:
        self._client = client
        self._model = model
        self._on_uart = client.channel.piece_bytes is not None
        self._reboot_after = reboot_after
        self._closed = False
        self._settings: tuple[int, ...] = ()
        self._image_id = 0
        if len(model.inputs) != 1:
            raise UnsupportedError(
                f"KDP carries one input and model {model.id} has {len(model.inputs)}; it needs "
                "KDP2 firmware on USB"
            )
        image, source = ModelImage.of(nef), options.get("model", "auto")
        self._verifies = options.get("verify") != "no"
        if image.kn_number is not None:
            image.check_device(client.kn_number())
        wants_flash = source == "flash" or (source == "auto" and self._on_uart)
        self._from_flash = wants_flash and self._starts_from_flash(image, source == "flash")
        if not self._from_flash:
            self._send(image)

    def _starts_from_flash(self, image: ModelImage, required: bool) -> bool:
        client = self._client
        try:
            if client.model_crc(False) != (image.info.checksum or image.checksum):
                raise DeviceError(NOT_FLASHED)
            if tuple(client.model_ids(False)) != image.model_ids:
                raise DeviceError(NOT_FLASHED)
            self._from_flash = True
            self._configure(*self._raw_settings())
            self._verify(image, HALF_FLASHED)
        except (DeviceError, DeadlineError):
            if required:
                raise
            self._settings = ()
            return False
        return True

    def _send(self, image: ModelImage) -> None:
        self._client.dme_start(image.fw_info, image.all_models)
        if self._on_uart:
            self._verify(image, "the model was damaged on its way to the board; check the cable")

    def _verify(self, image: ModelImage, problem: str) -> None:
        if not self._verifies:
            return
        if not self._client.reads_memory(image.info.image_address):
            warn("this firmware cannot read its model back, so damaged weights would go unnoticed")
            return
        with current_display.get()() as progress:
            read = self._client.read_memory
            if image.first_wrong_in_memory(read, progress if self._on_uart else silent) is not None:
                raise DeviceError(problem)

    def run_buffers(self, buffers: Sequence[Buffer], timeout: float | None = None) -> DeviceResult:
        return self._run(bytes(buffers[0]), self._raw_settings(), timeout)

    def run_pictures(
        self, pictures: Sequence[np.ndarray], options: Preprocessing, timeout: float | None = None
    ) -> DeviceResult | None:
        if self._on_uart or options.crop:  # on a UART, the smaller finished input is quicker
            return None
        frames = device_frames(pictures, self._model, options)
        if frames is None:
            return None
        frame = frames[0]
        channels = {"rgba8888": 4, "raw8": 1}.get(frame.image_format, 3)
        settings = frame.width, frame.height, channels, picture_codes.kdp_format(frame, options)
        return self._run(bytes(frame.data), settings, timeout)

    def _raw_settings(self) -> tuple[int, int, int, int]:
        _, channels, height, width = self._model.inputs[0].shape
        return width, height, channels, kdp.RAW_OUTPUT | kdp.SKIP_PREPROCESSING

    def _configure(self, width: int, height: int, channels: int, format_word: int) -> None:
        model, client = self._model, self._client
        if (width, height, channels, format_word) == self._settings:
            return
        self._settings = ()
        if self._from_flash:
            table = raw_output.table_bytes(model.target, 1, len(model.outputs))
            size = (table + model.segments["output"].size + 1023) // 1024 * 1024
            application = find_family(model.target).isi_application
            client.isi_start(kdp.isi_start(application, size, width, height, format_word), model.id)
        else:
            outputs = len(model.outputs)
            client.dme_configure(
                kdp.dme_configuration(model.id, outputs, width, height, channels, format_word)
            )
        self._settings = (width, height, channels, format_word)

    def _run(self, data: bytes, settings: tuple[int, ...], timeout: float | None) -> DeviceResult:
        check_open(self._closed)
        self._configure(*settings)
        self._image_id += 1
        self._settings = ()  # after a failure, starting afresh frees the board's image slots
        if self._from_flash:
            nodes = self._client.isi_infer(self._image_id, data, wait_s(timeout))
        else:
            nodes = self._client.dme_infer(self._model.id, data, wait_s(timeout))
        self._settings = settings
        return device_result(nodes, self._model)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._client.leave(self._reboot_after)
            self._client.channel.close()


def check_open(closed: bool) -> None:
    """Refuse work on a closed device."""
    if closed:
        raise StateError("the device is closed")


def wait_s(timeout: float | None) -> float:
    """The caller's timeout, or ours if there is none."""
    return INFERENCE_WAIT_S if timeout is None else timeout


def device_frames(
    pictures: Sequence[np.ndarray], model: Model, options: Preprocessing
) -> list[Frame] | None:
    """The pictures as the firmware takes them, or None if the host must pre-process."""
    frames = []
    for picture, tensor in zip(pictures, model.inputs, strict=True):
        where = dram_formats.geometry(picture, tensor, options)  # refuses more clearly than a board
        frame = picture_codes.device_frame(picture, options)
        if frame is None:
            return None
        size = options.crop[2:] if options.crop else (frame.width, frame.height)
        if picture_codes.size_refusal(find_family(model.target), size, where.input_size):
            return None
        frames.append(frame)
    return frames


def device_result(nodes: Sequence[raw_output.Node], model: Model) -> DeviceResult:
    """The outputs in order, once they are seen to be those of `model`."""
    if len(nodes) != len(model.outputs):
        raise DeviceError(
            f"the board returned {len(nodes)} outputs, but model {model.id} has "
            f"{len(model.outputs)}"
        )
    chip = find_chip(model.target)
    nodes = sorted(nodes, key=lambda node: node.index)
    for node, tensor in zip(nodes, model.outputs, strict=True):
        found = node.shape, chip.layout_name(node.layout)
        size = dram_formats.packed_size(tensor, model.target)
        if found != (tensor.shape[1:], tensor.layout) or len(node.data) < size:
            raise DeviceError(
                f"the board returned {len(node.data)} bytes of {found[0]} in {found[1]} for output "
                f"{tensor.index}, but the file has {size} of {tensor.shape[1:]} in {tensor.layout}"
            )
    return DeviceResult([node.data for node in nodes])
