"""The serial line as protocol code sees it, and waits that always end."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import serial

from kneron_mdl.core.errors import DeviceError

ROM_BAUD = 115200
BITS_PER_BYTE = 10  # with a start and a stop bit

_TICK_S = 0.01  # changing a port's timeout reconfigures it, so every wait is made of these
_WRITE_TIMEOUT_S = 5.0
_LONGEST_DRAIN_S = 1.0


class Link(Protocol):
    """A serial line and its clock."""

    name: str

    def write(self, data: bytes) -> None:
        """Send `data` without a pause."""

    def poll(self, seconds: float, expected: int = 1) -> bytes:
        """What has arrived; empty after `seconds` of silence. `expected` bytes are a hint."""

    def set_baud(self, baud: int) -> None:
        """Change the rate at once."""

    def now(self) -> float:
        """Seconds on the link's clock."""

    def close(self) -> None:
        """Release the port."""


class Deadline:
    """A moment on a link's clock."""

    def __init__(self, link: Link, seconds: float) -> None:
        self._link = link
        self._end = link.now() + seconds

    @property
    def left(self) -> float:
        return max(self._end - self._link.now(), 0.0)

    @property
    def passed(self) -> bool:
        return self._link.now() >= self._end


def drain(link: Link, quiet_s: float) -> bytes:
    """Take input until the line has been quiet for `quiet_s`, or has chattered for a second."""
    deadline = Deadline(link, _LONGEST_DRAIN_S)
    heard = b""
    while not deadline.passed and (data := link.poll(quiet_s, 4096)):
        heard += data
    return heard


def pause(link: Link, seconds: float) -> None:
    """Wait, and throw away what arrives meanwhile."""
    deadline = Deadline(link, seconds)
    while not deadline.passed:
        link.poll(deadline.left, 4096)


class SerialLink(Link):
    """A port name or any pyserial URL, at 8N1."""

    def __init__(self, name: str, baud: int = ROM_BAUD) -> None:
        self.name = name
        try:
            self._port = serial.serial_for_url(
                name, ROM_BAUD, timeout=_TICK_S, write_timeout=_WRITE_TIMEOUT_S, exclusive=True
            )
        except (OSError, ValueError, TypeError) as error:
            raise DeviceError(f"cannot open {name}: {_why_closed(error)}") from error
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
        except Exception as error:  # pyserial lets termios.error through, which is no OSError
            # A pseudo-terminal on macOS has no rate to set.
            if getattr(error, "errno", None) != errno.ENOTTY:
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
        except OSError as error:
            raise DeviceError(f"lost {self.name}; was the cable unplugged? ({error})") from error


def _why_closed(error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number == errno.ENOENT or "FileNotFoundError" in str(error):
        return "there is no such port; `kneron-mdl devices` lists the ports"
    if number == errno.EACCES and os.name != "nt":
        return "permission denied; join the port's group (usually `dialout`) and log in again"
    if number in (errno.EAGAIN, errno.EBUSY) or "PermissionError" in str(error):
        return "another program is using it"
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
