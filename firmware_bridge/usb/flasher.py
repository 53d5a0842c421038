"""Writing a model over USB, which is the only way into a dongle. Its firmware picks the places.

It writes the record before the weights, so a power cut leaves a mixture that it would run.
"""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from firmware_bridge.model_image import FlashReport, ModelImage, back_up, saying_what_is_left
from firmware_bridge.usb.board import UsbBoard
from firmware_bridge.usb.kdp_channel import connect_kdp
from firmware_bridge.usb.link import UsbLink
from firmware_bridge.usb.selection import open_named
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.core.flash_maps import find_flash_map
from kneron_mdl.parser.reader import Source

_VERIFY_FAILED = "verify failed: the board's flash does not hold what was sent"
_UNCONFIRMED = "the model in flash is not confirmed; run the command again before using it"
_RESTART_S = 1.5  # the firmware waits a second


def flash_usb(
    source: Source,
    device: str = "usb",
    *,
    backup: PathLike | None = None,
    progress: Progress = silent,
    **device_options: Any,
) -> FlashReport:
    """Write a model through the device's firmware, and check what it then holds."""
    image = ModelImage.of(source)
    image.warn_if_beyond_ddr()
    start, saved, written = time.monotonic(), None, 1
    link, options = open_named(device, device_options, image.chip)
    with closing(link):
        if link.device.firmware == "kdp":
            if backup is not None:
                raise UnsupportedError(
                    "KDP firmware cannot read its model out, so not for a backup"
                )
            _write_kdp(link, image, progress)
        else:
            board = UsbBoard(link, find_flash_map(image.chip), options.get("firmware"), progress)
            image.check_device(board.client.system_info().kn_number)
            record = board.flashed_record()
            if backup is not None:
                saved, _ = back_up(Path(backup), image, record, board.read_model_parts)
            written = int(not image.is_listed(record) or bool(board.verify(source)))
            if written:
                _write_kdp2(board, image, progress)
    return FlashReport(written, 1 - written, 0, time.monotonic() - start, saved)


def _write_kdp2(board: UsbBoard, image: ModelImage, progress: Progress) -> None:
    client = board.client
    client.drop_model()  # or the one in flash would not be loaded afterwards
    with saying_what_is_left(lambda: _UNCONFIRMED):
        progress("write", 0, 1)
        client.write_flash(image, reboot=False)
        progress("write", 1, 1)
        # Loading it shows what the firmware will run, wherever that keeps its models.
        if not client.load_flashed_model() or not image.is_listed(client.loaded_info()):
            raise DeviceError(_VERIFY_FAILED)
        if image.first_wrong_in_memory(client.read_memory, progress) is not None:
            raise DeviceError(_VERIFY_FAILED)


def _write_kdp(link: UsbLink, image: ModelImage, progress: Progress) -> None:
    image.check_first_generation()
    client = connect_kdp(link)
    image.check_device(client.kn_number())
    with saying_what_is_left(lambda: _UNCONFIRMED):
        progress("write", 0, 1)
        client.write_flash(image)  # the firmware reads it back
        progress("write", 1, 1)
        link.reconnect(_RESTART_S)
        checksum = connect_kdp(link).model_crc(in_ddr=False)
        if checksum is None or image.info.checksum is None:
            warn("the firmware reports success, but there is no checksum to confirm it by")
        elif checksum != image.info.checksum:
            raise DeviceError(_VERIFY_FAILED)
