"""A serial port of this computer as a `Link`."""

import errno
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import serial
from serial.tools import list_ports

from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.line import ROM_BAUD, Link

if sys.platform == "win32":
    _PORT_ERRORS: tuple[type[Exception], ...] = (OSError,)
else:
    import termios

    _PORT_ERRORS = (OSError, termios.error)  # pyserial lets the second through

ONLY_PORT = "auto"  # as a port's name

# A PC's own ports and macOS's built-in ones are there whether or not a board is.
_BUILT_IN = re.compile(r"/ttyS\d+$|Bluetooth|debug-console|wlan-debug")
_TICK_S = 0.01  # changing a port's timeout reconfigures it, so every wait is made of these
_WRITE_TIMEOUT_S = 5.0


def only_port() -> str:
    """The one serial port that a board may be on. USB adapters count before any others."""
    ports = [port for port in list_ports.comports() if not _BUILT_IN.search(port.device)]
    adapters = [port for port in ports if port.vid is not None]
    names = sorted(port.device for port in adapters or ports)
    if not names:
        raise DeviceError("no serial port was found; plug the adapter in, or name the port")
    if len(names) > 1:
        raise InputError(f"there are several serial ports, so name the port: {', '.join(names)}")
    return names[0]


class SerialLink(Link):
    """A port name, any pyserial URL, or "auto" for the only port; at 8N1."""

    def __init__(self, name: str, baud: int = ROM_BAUD) -> None:
        self.name = name = only_port() if name == ONLY_PORT else name
        try:
            self._port = serial.serial_for_url(
                name, ROM_BAUD, timeout=_TICK_S, write_timeout=_WRITE_TIMEOUT_S, exclusive=True
            )
        except (*_PORT_ERRORS, ValueError, TypeError) as error:
            raise DeviceError(f"cannot open {name}: {_why_closed(error)}") from error
        # Many adapters otherwise hold each reply back for 16 ms. Only Linux has the setting.
        with suppress(AttributeError, ValueError, NotImplementedError):
            self._port.set_low_latency_mode(True)
        try:
            self.set_baud(baud)
        except DeviceError:
            self.close()
            raise

    def write(self, data: bytes) -> None:
        with self._watched():
            self._port.write(data)

    def poll(self, seconds: float, expected: int = 1) -> bytes:
        end = self.now() + seconds
        with self._watched():
            while True:
                data = self._port.read(max(expected, self._port.in_waiting, 1))
                if data or self.now() >= end:
                    return data

    def set_baud(self, baud: int) -> None:
        if baud == self._port.baudrate:
            return
        try:
            self._port.baudrate = baud
        except (*_PORT_ERRORS, ValueError, NotImplementedError) as error:
            # A pseudo-terminal on macOS has no rate to set.
            if _error_number(error) != errno.ENOTTY:
                raise DeviceError(f"cannot set {self.name} to {baud} baud: {error}") from error

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._port.close()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except serial.SerialTimeoutException as error:
            raise DeviceError(f"{self.name} takes no more data; is the adapter stuck?") from error
        except _PORT_ERRORS as error:
            raise DeviceError(f"lost {self.name}; was the cable unplugged? ({error})") from error


def _error_number(error: Exception) -> object:
    return error.args[0] if error.args else None


def _why_closed(error: Exception) -> str:
    number = _error_number(error)
    if number == errno.ENOENT or "FileNotFoundError" in str(error):
        return "there is no such port; `kneron-mdl devices` lists the ports"
    if number == errno.EACCES and os.name != "nt":
        return "permission denied; join the port's group (usually `dialout`) and log in again"
    if number in (errno.EAGAIN, errno.EBUSY) or "PermissionError" in str(error):
        return "another program is using it"
    if number == errno.EINVAL:
        return f"its driver refuses the settings ({ROM_BAUD} baud, 8N1); try another adapter"
    return str(error)


@contextmanager
def connected(port: "str | Link") -> Iterator[Link]:
    """Open a named port for the block. A link that is passed in stays open."""
    if not isinstance(port, str):
        yield port
        return
    link = SerialLink(port)
    try:
        yield link
    finally:
        link.close()
