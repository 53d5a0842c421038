"""The serial port of a served board: a pseudo-terminal, or a loopback socket."""

import os
import selectors
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from kneron_mdl.core.errors import DeviceError

LOOPBACK = "127.0.0.1"

_READ_BYTES = 65536
_BACKLOG_BYTES = 16 << 20


class Host(Protocol):
    """Who hears from a port."""

    def host_sent(self, data: bytes) -> None: ...

    def host_arrived(self) -> None: ...


class Port:
    """Holds back what the host has not taken yet, and forgets it when the host does."""

    name: str

    def __init__(self, selector: selectors.BaseSelector, host: Host) -> None:
        self._selector = selector
        self._host = host
        self._unsent = bytearray()

    def baud(self) -> int | None:
        """The rate that the host has set, if it can be seen."""
        return None

    def send(self, data: bytes) -> None:
        raise NotImplementedError

    def unplug(self) -> None:
        """Drop the host, as pulling the cable does."""
        raise NotImplementedError

    def close(self) -> None:
        self.unplug()

    def _flush(
        self, data: bytes, channel: "int | socket.socket", write: Callable[[bytes], int]
    ) -> None:
        if len(self._unsent) < _BACKLOG_BYTES:  # a UART talks on when nobody listens
            self._unsent += data
        if self._unsent:
            with suppress(BlockingIOError):
                del self._unsent[: write(bytes(self._unsent[:_READ_BYTES]))]
        key = self._selector.get_key(channel)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
        if key.events != events:
            self._selector.modify(channel, events, key.data)


def listen(port: int) -> socket.socket:
    """A listening socket on loopback; port 0 is any free one."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise DeviceError(f"cannot listen on port {port}: {error}") from error
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """The waiting connection, unless it has gone again."""
    try:
        connection, _ = listener.accept()
    except OSError:
        return None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class SocketPort(Port):
    """One host at a time; a new connection takes the line over."""

    def __init__(self, selector: selectors.BaseSelector, host: Host, port: int) -> None:
        super().__init__(selector, host)
        self._listener = listen(port)
        self._connection: socket.socket | None = None
        self.name = f"socket://{LOOPBACK}:{self._listener.getsockname()[1]}"
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def _accept(self) -> None:
        if connection := accept(self._listener):
            self.unplug()
            connection.setblocking(False)
            self._connection = connection
            self._selector.register(connection, selectors.EVENT_READ, self._read)
            self._host.host_arrived()

    def _read(self) -> None:
        try:
            data = self._connection.recv(_READ_BYTES) if self._connection else b""
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._host.host_sent(data)
        else:
            self.unplug()

    def send(self, data: bytes) -> None:
        if self._connection is not None:
            try:
                self._flush(data, self._connection, self._connection.send)
            except OSError:
                self.unplug()

    def unplug(self) -> None:
        if self._connection is not None:
            self._selector.unregister(self._connection)
            self._connection.close()
        self._connection = None
        self._unsent.clear()

    def close(self) -> None:
        self.unplug()
        self._listener.close()


if sys.platform != "win32":
    import fcntl
    import termios
    import tty

    _RATES = {
        getattr(termios, f"B{rate}"): rate
        for rate in (9600, 19200, 57600, 115200, 230400, 460800, 921600)
        if hasattr(termios, f"B{rate}")
    }

    class TerminalPort(Port):
        """Packet mode tells when the host empties its input, which pyserial does on opening."""

        def __init__(self, selector: selectors.BaseSelector, host: Host) -> None:
            super().__init__(selector, host)
            # The far end stays open here too, so that hosts can come and go.
            self._near, self._far = os.openpty()
            self._open = True
            tty.setraw(self._far)
            fcntl.ioctl(self._near, termios.TIOCPKT, struct.pack("i", 1))
            os.set_blocking(self._near, False)
            self.name = os.ttyname(self._far)
            selector.register(self._near, selectors.EVENT_READ, self._read)

        def baud(self) -> int | None:
            return _RATES.get(termios.tcgetattr(self._far)[5]) if self._open else None

        def _read(self) -> None:
            while self._open:
                try:
                    packet = os.read(self._near, _READ_BYTES)
                except BlockingIOError:
                    return
                if packet[0] == termios.TIOCPKT_DATA:
                    self._host.host_sent(packet[1:])
                elif packet[0] & termios.TIOCPKT_FLUSHREAD:
                    self._unsent.clear()
                    self._host.host_arrived()

        def send(self, data: bytes) -> None:
            if self._open:
                self._flush(data, self._near, lambda part: os.write(self._near, part))

        def unplug(self) -> None:
            if self._open:
                self._open = False
                self._selector.unregister(self._near)
                os.close(self._near)
                os.close(self._far)
