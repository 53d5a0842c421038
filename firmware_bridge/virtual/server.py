"""Serving a virtual board to other processes, in real time."""

import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from firmware_bridge.virtual import ports, usb_wire
from firmware_bridge.virtual.board import VirtualBoard
from firmware_bridge.virtual.machine import Program
from firmware_bridge.virtual.open_stub import OpenStubProgram
from firmware_bridge.virtual.stub import Stub
from kneron_mdl.core.errors import Error
from kneron_mdl.core.line import ROM_BAUD

_LONGEST_SLEEP_S = 0.5  # Windows delivers Ctrl-C only between waits
_RESET_DELAY_S = 2.0  # long enough for a host on a busy machine
_USB_SEND_WAIT_S = 10.0
_SOCKET_GREETING_S = 0.05  # pyserial throws away what comes at once after it connects


class BoardServer:
    """The board's UART on `port_name`, and its USB endpoints on the loopback port `usb_port`.

    With a `serial_port` (0 for any free one), and on Windows, the UART is a loopback socket
    instead of a pseudo-terminal. As a context manager it serves from a thread.
    """

    def __init__(
        self, board: VirtualBoard, serial_port: int | None = None, usb_port: int = 0
    ) -> None:
        self.board = board
        # select() sleeps to the microsecond; poll and epoll round up to milliseconds.
        self._selector = selectors.SelectSelector()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running = True
        self._thread: threading.Thread | None = None
        self._greet_at: float | None = None
        self._greet: Callable[[], None] = board.host_arrived
        self._used_stub: Program | None = None
        self._reset_at: float | None = None
        self._host_is_new = False
        self._usb_clients: dict[socket.socket, bytearray] = {}
        self._usb = ports.listen(usb_port)
        self._port: ports.Port
        if sys.platform != "win32" and serial_port is None:
            self._port = ports.TerminalPort(self._selector, self)
        else:
            self._port = ports.SocketPort(self._selector, self, serial_port or 0)
        self._bell, self._bell_push = socket.socketpair()
        self._selector.register(self._usb, selectors.EVENT_READ, self._accept_usb)
        self._selector.register(self._bell, selectors.EVENT_READ, self._obey)
        self.port_name = self._port.name
        self.usb_port: int = self._usb.getsockname()[1]
        self._epoch = time.monotonic() - board.now

    def __enter__(self) -> "BoardServer":
        self._thread = threading.Thread(target=self.serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._thread:
            self._thread.join()

    def reset(self, strap: str | None = None) -> None:
        """Press reset, after moving the strap if one is named. Any thread may."""
        self._order(partial(self.board.reset, strap))

    def stop(self) -> None:
        """End `serve`. Any thread may."""
        self._running = False
        self._order(lambda: None)

    def serve(self) -> None:
        """Serve until stopped, then close the ports and the board."""
        try:
            while self._running:
                self._turn()
        finally:
            self._port.close()
            for connection in (*self._usb_clients, self._usb, self._bell, self._bell_push):
                connection.close()
            self.board.close()

    def host_sent(self, data: bytes) -> None:
        baud = self._port.baud()
        program = self.board.program
        is_stub = isinstance(program, Stub | OpenStubProgram)
        self._used_stub = program if is_stub and baud in (None, program.baud) else None
        self._reset_at, self._host_is_new = None, False
        self.board.receive(data, self._now(), baud if self.board.options.paced else None)

    def host_arrived(self) -> None:
        is_socket = isinstance(self._port, ports.SocketPort)
        self._greet_at = self._now() + (_SOCKET_GREETING_S if is_socket else 0)
        self._host_is_new = is_socket
        # No host goes on with a vendor's stub that another has used.
        is_spent = isinstance(self.board.program, Stub) and self._waits_for_reset()
        self._greet = self.board.reset if is_spent else self.board.host_arrived

    def _waits_for_reset(self) -> bool:
        """A host that comes back to the ROM's rate has finished with the stub.

        A socket shows no rate, so there the sign is a new connection that only listens.
        """
        program = self.board.program
        has_returned = self._host_is_new or self._port.baud() == ROM_BAUD != program.baud
        return program is self._used_stub and has_returned

    def _press_reset_if_due(self, now: float) -> None:
        """Not at once: a host listens for a moment before it looks for our running stub."""
        if not self._waits_for_reset():
            self._reset_at = None
        elif self._reset_at is None:
            self._reset_at = now + _RESET_DELAY_S
        elif self._reset_at <= now:
            self.board.reset()

    def _now(self) -> float:
        return time.monotonic() - self._epoch

    def _turn(self) -> None:
        board = self.board
        dues = [due for due in (board.next_event(), self._greet_at) if due is not None]
        sleep_s = min([_LONGEST_SLEEP_S, *(due - self._now() for due in dues)])
        for key, _ in self._selector.select(max(sleep_s, 0)):
            key.data()
        now = self._now()
        self._press_reset_if_due(now)
        if self._greet_at is not None and self._greet_at <= now:
            self._greet_at = None
            self._greet()
        self._port.send(board.advance(now, self._port.baud() if board.options.paced else None))
        if board.injector.unplugged:
            self._pull_cables()

    def _pull_cables(self) -> None:
        """A socket can be connected again at once; a pseudo-terminal is gone for good."""
        self.board.injector.unplugged = False
        self._port.unplug()
        for connection in list(self._usb_clients):
            self._drop_usb(connection)

    def _order(self, action: Callable[[], None]) -> None:
        self._orders.put(action)
        with suppress(OSError):  # already stopped
            self._bell_push.send(b"!")

    def _obey(self) -> None:
        self._bell.recv(1)
        try:
            self._orders.get_nowait()()
        except Error as error:
            self.board.complain(str(error))

    def _accept_usb(self) -> None:
        if connection := ports.accept(self._usb):
            connection.settimeout(_USB_SEND_WAIT_S)
            self._usb_clients[connection] = bytearray()
            serve = partial(self._serve_usb, connection)
            self._selector.register(connection, selectors.EVENT_READ, serve)

    def _serve_usb(self, connection: socket.socket) -> None:
        received = self._usb_clients[connection]
        try:
            data = connection.recv(1 << 20)
            received += data
            while request := _take_request(received):
                connection.sendall(usb_wire.answer(self.board, request))
        except OSError:
            data = b""
        if not data:
            self._drop_usb(connection)

    def _drop_usb(self, connection: socket.socket) -> None:
        del self._usb_clients[connection]
        self._selector.unregister(connection)
        connection.close()


def _take_request(received: bytearray) -> bytes:
    if len(received) < usb_wire.HEADER.size:
        return b""
    mark, *_, size = usb_wire.HEADER.unpack_from(received)
    if mark != usb_wire.MARK or size > usb_wire.MAX_PAYLOAD_BYTES:
        raise ConnectionError("not a request of this version")
    end = usb_wire.HEADER.size + size
    if len(received) < end:
        return b""
    request = bytes(received[:end])
    del received[:end]
    return request
