"""A serial link to a virtual board in this process, on a simulated clock."""

from firmware_bridge.virtual.board import VirtualBoard
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.line import ROM_BAUD, Link


class DirectLink(Link):
    """Waiting costs no real time, so timeouts and pacing can be tested quickly."""

    name = "the virtual port"

    def __init__(self, board: VirtualBoard) -> None:
        self.board = board
        self._baud = ROM_BAUD
        self._now = board.now
        self._heard = b""
        board.injector.unplugged = False
        board.advance(self._now)  # what was said before the port opened is lost
        board.host_arrived()

    def write(self, data: bytes) -> None:
        self._check_cable()
        self.board.receive(data, self._now, self._baud)

    def poll(self, seconds: float, expected: int = 1) -> bytes:
        if self._heard:
            data, self._heard = self._heard, b""
            return data
        end = self._now + seconds
        while not (data := self.board.advance(self._now, self._baud)):
            self._check_cable()
            due = self.board.next_event()
            if due is None or due > end:
                self._now = end
                return self.board.advance(end, self._baud)
            self._now = max(self._now, due)
        return data

    def set_baud(self, baud: int) -> None:
        self._heard += self.board.advance(self._now, self._baud)
        self._baud = baud

    def now(self) -> float:
        return self._now

    def close(self) -> None:
        self.board.advance(self._now)

    def _check_cable(self) -> None:
        if self.board.injector.unplugged:
            raise DeviceError(f"lost {self.name}; was the cable unplugged?")
