"""Loading KDP2 firmware into a device that has not booted from flash."""

import time
from contextlib import suppress
from pathlib import Path

from firmware_bridge.families import DFU_DOWNLOAD, DFU_IN, DFU_LAST_OUT, DFU_OUT, DFU_STATUS
from firmware_bridge.images import KL520_SCPU_ADDRESSES, MAX_SCPU_BYTES, read_image
from firmware_bridge.usb.link import UsbLink
from kneron_mdl._support.files import PathLike
from kneron_mdl.core import kdp2, programmer
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.kdp import word

_KL720_SCPU_ADDRESS = 0x1FFC0000
_KL720_NCPU_ADDRESSES = (0x6F000000, 0x80020000)  # of its first 128 KiB, and of the rest
_KL720_FAST_BYTES = 128 * 1024
_LOADER_PIECE_BYTES = 0xF0000
_LOADER_REPLY_BYTES = 84

_DFU_BLOCK_BYTES = 2048
_DFU_BUSY_STATES = (3, 4, 6, 7)
_DFU_WAIT_S = 10.0


def load_firmware(link: UsbLink, folder: PathLike | None) -> None:
    """Start the fw_scpu.bin and fw_ncpu.bin of `folder`, or of its subfolder for the chip."""
    if folder is None:
        raise InputError(
            f"{link.device.name} runs no firmware yet; name the folder res/firmware of Kneron PLUS "
            "2.1 with the device option firmware=FOLDER or with KNERON_MDL_FIRMWARE"
        )
    folder = Path(folder)
    if (folder / link.chip).is_dir():
        folder /= link.chip
    scpu = read_image(folder / "fw_scpu.bin", "the SCPU firmware", MAX_SCPU_BYTES)
    ncpu = read_image(folder / "fw_ncpu.bin", "the NCPU firmware", link.family.max_ncpu_bytes)
    if not link.family.boots_by_dfu:
        load_kl520(link, scpu, ncpu)
        return
    if link.device.firmware == "dfu":
        _download(link, read_image(folder / "usb_minion.bin", "the USB loader", MAX_SCPU_BYTES))
    _load_kl720(link, scpu, ncpu)


def load_kl520(link: UsbLink, scpu: bytes, ncpu: bytes) -> None:
    """Send both images: the first to the loader, the second to what it starts."""
    link.write(kdp2.load_firmware(1, KL520_SCPU_ADDRESSES[2], len(scpu)))
    with suppress(DeviceError):  # it may leave the bus before the transfer is confirmed
        link.write(scpu)
    _await_firmware(link)
    time.sleep(0.05)
    link.write(kdp2.load_firmware(2, KL520_SCPU_ADDRESSES[2], len(ncpu)))
    link.write(ncpu)
    time.sleep(0.01)


def _load_kl720(link: UsbLink, scpu: bytes, ncpu: bytes) -> None:
    parts = (ncpu[:_KL720_FAST_BYTES], ncpu[_KL720_FAST_BYTES:])
    for address, image in (
        (_KL720_SCPU_ADDRESS, scpu),
        *zip(_KL720_NCPU_ADDRESSES, parts, strict=True),
    ):
        for offset in range(0, len(image), _LOADER_PIECE_BYTES):
            piece = image[offset : offset + _LOADER_PIECE_BYTES]
            link.write(programmer.loader_request(programmer.MEMORY_WRITE, address + offset, piece))
            if code := word(link.read(_LOADER_REPLY_BYTES), 0):
                raise DeviceError(f"the USB loader refused {address + offset:#x} with {code}")
    with suppress(DeviceError):  # it may leave the bus before the transfer is confirmed
        link.write(programmer.loader_request(programmer.RUN, _KL720_SCPU_ADDRESS))
    _await_firmware(link)


def _await_firmware(link: UsbLink) -> None:
    link.reconnect()
    if link.device.firmware != "kdp2":
        raise DeviceError(f"fw_scpu.bin was sent but did not start; is it for the {link.chip}?")
    link.control(kdp2.EMPTY_QUEUES)


def _download(link: UsbLink, image: bytes) -> None:
    """Send the KL720's loader to its ROM, which is a standard DFU device."""
    blocks = [image[at : at + _DFU_BLOCK_BYTES] for at in range(0, len(image), _DFU_BLOCK_BYTES)]
    for number, block in enumerate([*blocks, b""]):
        _await_dfu(link)
        link.control(DFU_DOWNLOAD, number, 0, block, DFU_OUT if block else DFU_LAST_OUT)
    _await_dfu(link)
    link.reset_port()
    link.reconnect()
    if link.device.firmware != "ram-loader":
        raise DeviceError("usb_minion.bin was sent but did not start; is it the KL720's loader?")


def _await_dfu(link: UsbLink) -> None:
    end = time.monotonic() + _DFU_WAIT_S
    while time.monotonic() < end:
        status = link.control(DFU_STATUS, 0, 0, 6, DFU_IN)
        if len(status) < 5 or status[0]:
            raise DeviceError(f"the ROM refused the USB loader (DFU status {status.hex(' ')})")
        if status[4] not in _DFU_BUSY_STATES:
            return
        time.sleep(0.01)
    raise DeviceError(f"the ROM stayed busy for {_DFU_WAIT_S:g} s while taking the USB loader")
