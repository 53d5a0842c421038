"""Finding Kneron USB devices, and moving bytes to and from one."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from firmware_bridge.families import FAMILIES, VENDOR_ID, Family, find_family
from kneron_mdl._support.extras import require
from kneron_mdl.core import kdp2
from kneron_mdl.core.errors import DeadlineError, DeviceError, UnsupportedError

TRANSFER_WAIT_S = 10.0

_CHIPS = {id_: each.chip for each in FAMILIES for id_ in (each.product_id, each.kdp_product_id)}
# `bcdDevice`: two values name the stages of a boot by DFU, and two bits the codings of KDP2.
_DFU_STAGES = {0x0101: "dfu", 0x00BA: "ram-loader"}
_KDP2_NEWER, _KDP2_OLDER = 0x400, 0x080
_PIECE_BYTES = 2 << 20
_DRAIN_WAIT_S = 0.2
_RECONNECT_PAUSE_S = 0.5
_RECONNECT_WAIT_S = 10.0
_BULK, _INTERRUPT = 2, 3
_LOG_BYTES = 1024
_FIRMWARE_NAMES = {
    "kdp": "KDP firmware",
    "kdp2": "KDP2 firmware",
    "loader": "loader only; needs firmware",
    "dfu": "boot ROM; needs firmware",
    "ram-loader": "loader only; needs firmware",
}
# TAG+="uaccess" would serve only who sits at the machine, not a login over SSH.
_UDEV_RULE = 'SUBSYSTEM=="usb", ATTRS{idVendor}=="3231", MODE="0666"'


@dataclass(frozen=True)
class UsbDevice:
    """A device as its descriptors show it."""

    chip: str | None  # None for a Kneron product that we do not serve
    firmware: str  # "kdp2", "kdp", "loader", "dfu" or "ram-loader"
    origin: str  # of KDP2 firmware: "usb", "flash" or "jtag"
    kn_number: int | None  # None where it cannot be read
    port: str
    handle: Any = field(repr=False, compare=False)

    @property
    def name(self) -> str:
        """What `--device` takes for it."""
        return f"usb:{self.kn_number:#010x}" if self.kn_number else f"usb:port={self.port}"

    @property
    def description(self) -> str:
        """What runs on it."""
        return _FIRMWARE_NAMES[self.firmware] + (f" from {self.origin}" if self.origin else "")

    @property
    def is_unreadable(self) -> bool:
        """Whether it has a serial number that the system does not let us read."""
        return self.kn_number is None and self.firmware in ("kdp", "kdp2", "loader")


def identify(chip: str | None, release: int) -> tuple[str, str]:
    """The firmware and its origin, from `bcdDevice`."""
    if chip and find_family(chip).boots_by_dfu and release in _DFU_STAGES:
        return _DFU_STAGES[release], ""
    if not release & (_KDP2_NEWER | _KDP2_OLDER):
        return "kdp", ""
    origin = release & (7 if release & _KDP2_NEWER else 3)
    if origin == 3:
        return "loader", ""
    return "kdp2", {0: "usb", 1: "flash", 2: "jtag"}.get(origin, "")


def find_devices(backend: Any = None) -> list[UsbDevice]:
    """The Kneron devices that a pyusb backend sees; by default, those on this computer."""
    core = require("usb.core", "usb")
    try:
        handles = list(core.find(find_all=True, idVendor=VENDOR_ID, backend=backend))
    except core.NoBackendError as error:
        raise UnsupportedError(
            "USB needs the libusb library: `apt install libusb-1.0-0`, `brew install libusb`, or "
            "libusb-1.0.dll on the PATH under Windows"
        ) from error
    except core.USBError as error:
        raise DeviceError(f"cannot list the USB devices: {error.strerror}") from error
    return [_describe(handle) for handle in handles]


def _describe(handle: Any) -> UsbDevice:
    chip = _CHIPS.get(handle.idProduct)
    try:
        kn_number: int | None = int(handle.serial_number, 16)
    except (OSError, ValueError, TypeError, NotImplementedError):
        kn_number = None
    _release(handle)
    port = f"{handle.bus}-" + ".".join(map(str, handle.port_numbers or (handle.address,)))
    return UsbDevice(chip, *identify(chip, handle.bcdDevice), kn_number, port, handle)


def _release(handle: Any) -> None:
    with suppress(OSError):
        require("usb.util", "usb").dispose_resources(handle)


class UsbLink:
    """The bulk and control endpoints of one device, which may restart and come back."""

    def __init__(self, device: UsbDevice) -> None:
        self.device = device
        self._open()

    @property
    def chip(self) -> str:
        return self.device.chip or ""

    @property
    def family(self) -> Family:
        return find_family(self.chip)

    def close(self) -> None:
        _release(self.device.handle)

    def write(self, data: bytes, end_mark: bytes = kdp2.END_MARK) -> None:
        """One transfer. If it fills its last packet, `end_mark` shows that it is over."""
        pieces = [data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)]
        if len(data) % self._packet_bytes == 0:
            pieces.append(end_mark)
        for piece in pieces:
            with self._watched("take data", TRANSFER_WAIT_S):
                sent = self.device.handle.write(self._out, piece, _ms(TRANSFER_WAIT_S))
            if sent != len(piece):
                raise DeadlineError(f"{self.device.name} took {sent} of {len(piece)} bytes")

    def read(self, limit: int, wait_s: float = TRANSFER_WAIT_S) -> bytes:
        """One transfer that is expected to have `limit` bytes at most."""
        size = (limit // self._packet_bytes + 1) * self._packet_bytes
        for _ in range(2):  # an empty packet may be left over from the last one
            with self._watched("answer", wait_s):
                data = bytes(self.device.handle.read(self._in, size, _ms(wait_s)))
            if data:
                return data
        raise DeviceError(f"{self.device.name} sends only empty packets")

    def drain(self, limit: int = 1 << 20, transfers: int = 8) -> list[bytes]:
        """Whatever the device still has to send."""
        heard: list[bytes] = []
        with suppress(DeadlineError):
            while len(heard) < transfers:
                heard.append(self.read(limit, _DRAIN_WAIT_S))
        return heard

    def control(
        self,
        request: int,
        value: int = 0,
        index: int = 0,
        data_or_length: bytes | int | None = None,
        request_type: int = kdp2.VENDOR_OUT,
    ) -> bytes:
        """A control request, and the data that it returns."""
        with self._watched(f"take control request {request:#x}", TRANSFER_WAIT_S):
            answer = self.device.handle.ctrl_transfer(
                request_type, request, value, index, data_or_length, _ms(TRANSFER_WAIT_S)
            )
        return b"" if isinstance(answer, int) else bytes(answer)

    def reset_port(self) -> None:
        """Reset the USB port, which ends a DFU download."""
        with suppress(OSError):  # the device comes back as another one
            self.device.handle.reset()

    def read_log(self, wait_s: float) -> bytes:
        """The firmware's next piece of text, if one comes in time."""
        if self._log is None:
            raise UnsupportedError(
                f"the firmware of {self.device.name} has no log on USB, as a stock KL520's has "
                "not; it prints on UART0 (--port)"
            )
        with suppress(DeadlineError), self._watched("give its log", wait_s):
            text = bytes(self.device.handle.read(self._log, _LOG_BYTES, _ms(wait_s)))
            return text.partition(b"\0")[0]
        return b""

    def reconnect(self, pause_s: float = _RECONNECT_PAUSE_S) -> None:
        """Wait until the device has restarted and is back on the same port."""
        backend, old = self.device.handle.backend, self.device
        self.close()
        # The old device takes a moment to leave the bus; a virtual one is gone at once.
        time.sleep(getattr(backend, "restart_s", pause_s))
        end = time.monotonic() + _RECONNECT_WAIT_S
        problem = "did not come back"
        while time.monotonic() < end:
            try:
                for device in find_devices(backend):
                    if device.port == old.port:
                        self.device = device
                        self._open()
                        return
            except DeviceError as error:  # its permissions may not be set yet
                problem = f"came back unusable ({error})"
            time.sleep(0.1)
        raise DeviceError(f"{old.name} {problem} within {_RECONNECT_WAIT_S:g} s of restarting")

    def _open(self) -> None:
        handle = self.device.handle
        try:
            with self._watched("open", TRANSFER_WAIT_S):
                try:
                    configuration = handle.get_active_configuration()
                except OSError:
                    handle.set_configuration(1)
                    configuration = handle.get_active_configuration()
                require("usb.util", "usb").claim_interface(handle, 0)
                ends = list(configuration[0, 0])
        except DeviceError:
            self.close()
            raise
        bulk = [end for end in ends if end.bmAttributes & 3 == _BULK]
        self._log = next(
            (e.bEndpointAddress for e in ends if e.bmAttributes & 3 == _INTERRUPT), None
        )
        self._in = next((e.bEndpointAddress for e in bulk if e.bEndpointAddress & 0x80), 0x81)
        self._out = next((e.bEndpointAddress for e in bulk if not e.bEndpointAddress & 0x80), 0x02)
        self._packet_bytes: int = max((end.wMaxPacketSize for end in bulk), default=512)

    @contextmanager
    def _watched(self, action: str, wait_s: float) -> Iterator[None]:
        name = self.device.name
        try:
            yield
        except NotImplementedError as error:
            raise DeviceError(f"{name} has no usable driver; {_DRIVER_ADVICE}") from error
        except OSError as error:
            if isinstance(error, require("usb.core", "usb").USBTimeoutError):
                raise DeadlineError(f"{name} did not {action} within {wait_s:.3g} s") from error
            raise DeviceError(f"{name} failed to {action}: {explain(error)}") from error


_DRIVER_ADVICE = "on Windows, install the WinUSB driver for vendor id 3231, for example with Zadig"


def explain(error: OSError) -> str:
    """Why a USB call failed, and what to do."""
    if error.errno == errno.EACCES and sys.platform.startswith("linux"):
        return (
            f"permission denied; put the line {_UDEV_RULE} in /etc/udev/rules.d/70-kneron.rules, "
            "run `sudo udevadm control --reload`, and plug the device in again"
        )
    if error.errno in (errno.EBUSY, errno.EACCES):
        return "another program is using it"
    if error.errno == errno.ENODEV:
        return "it is gone; was it unplugged or reset?"
    if error.errno == errno.ENOENT and os.name == "nt":
        return _DRIVER_ADVICE
    return str(error.strerror or error)


def _ms(seconds: float) -> int:
    return max(round(seconds * 1000), 1)  # 0 would wait for ever
