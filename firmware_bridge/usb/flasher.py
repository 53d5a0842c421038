"""Writing a model over USB, which is the only way into a dongle. Its firmware picks the places."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from firmware_bridge import addresses
from firmware_bridge.kdp_client import KdpClient
from firmware_bridge.model_image import FlashReport, ModelImage, save_backup, stored_info
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.kdp_channel import UsbChannel
from firmware_bridge.usb.link import UsbLink
from firmware_bridge.usb.selection import OPTIONS, open_usb
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import DeadlineError, DeviceError, InputError, UnsupportedError
from kneron_mdl.core.flash_maps import INFO_BYTES
from kneron_mdl.parser.fw_info import parse_fw_info
from kneron_mdl.parser.reader import Source

_VERIFY_FAILED = "verify failed: the board's flash does not hold what was sent"
_UNCONFIRMED = "the model in flash is not confirmed; run the command again before using it"


def flash_usb(
    source: Source,
    device: str = "usb",
    *,
    backup: PathLike | None = None,
    progress: Progress = silent,
    **device_options: Any,
) -> FlashReport:
    """Write a model through the device's firmware, and check what it then holds."""
    kind, _, address = device.partition(":")
    if kind != "usb":
        raise InputError(f"{device!r} is not a USB device; a serial port is named with --port")
    name, options = addresses.split_address(address, device_options, OPTIONS)
    image = ModelImage.of(source)
    image.warn_if_beyond_ddr()
    start, saved = time.monotonic(), None
    with closing(open_usb(name, options, image.chip)) as link:
        if link.device.firmware != "kdp":
            client = Kdp2Client(link, options.get("firmware"))
            image.check_device(client.connect().kn_number)
            saved = _back_up(client, Path(backup), progress) if backup is not None else None
            client.drop_model()  # or the one in flash could not be loaded afterwards
            with _unconfirmed_on_failure():
                _write_kdp2(client, image, progress)
        elif backup is None:
            link.drain()
            image.check_device(KdpClient(UsbChannel(link), image.chip).kn_number())
            with _unconfirmed_on_failure():
                _write_kdp(link, image, progress)
        else:
            raise UnsupportedError("KDP firmware cannot read its model out, so not for a backup")
    return FlashReport(1, 0, 0, time.monotonic() - start, saved)


@contextmanager
def _unconfirmed_on_failure() -> Iterator[None]:
    try:
        yield
    except (DeviceError, DeadlineError) as error:
        raise DeviceError(f"{error}\n{_UNCONFIRMED.capitalize()}.") from error
    except KeyboardInterrupt:
        warn(f"interrupted: {_UNCONFIRMED}")
        raise


def _back_up(client: Kdp2Client, path: Path, progress: Progress) -> Path | None:
    client.drop_model()
    if not client.load_flashed_model():
        warn(f"the board holds no model, so {path} was not written")
        return None
    chip = client.link.chip
    fw_info = stored_info((client.loaded_info() or b"").ljust(INFO_BYTES, b"\xff"), chip)
    if fw_info is None:
        raise DeviceError("the firmware does not describe its model, so it cannot be backed up")
    info = parse_fw_info(memoryview(fw_info))
    all_models = client.read_memory(info.image_address, info.total_size, "back up", progress)
    save_backup(path, chip, fw_info, all_models)
    return path


def _write_kdp2(client: Kdp2Client, image: ModelImage, progress: Progress) -> None:
    progress("write", 0, 1)
    client.write_flash(image, reboot=False)
    progress("write", 1, 1)
    # Only the KL520 can read its flash out, but both chips can load the model and show their DDR.
    loaded = client.loaded_info() if client.load_flashed_model() else None
    if loaded != b"" and not image.is_listed(loaded):
        raise DeviceError(_VERIFY_FAILED)
    address, size = image.info.image_address, len(image.all_models)
    if client.read_memory(address, size, "verify", progress) != image.all_models:
        raise DeviceError(_VERIFY_FAILED)


def _write_kdp(link: UsbLink, image: ModelImage, progress: Progress) -> None:
    progress("write", 0, 1)
    KdpClient(UsbChannel(link), image.chip).write_flash(image)
    progress("write", 1, 1)
    link.reconnect()
    checksum = KdpClient(UsbChannel(link), image.chip).model_crc(in_ddr=False)
    if checksum is None or image.info.checksum is None:
        warn("the firmware reports success, but there is no checksum to confirm it by")
    elif checksum != image.checksum:
        raise DeviceError(_VERIFY_FAILED)
