"""The USB side of a program on a virtual board."""

from collections import deque
from collections.abc import Callable

from firmware_bridge.virtual.machine import Machine
from kneron_mdl.core.kdp2 import END_MARK
from kneron_mdl.core.line import ROM_BAUD

LOG_ENDPOINT = 0x83
MAX_BULK_BYTES = 128 << 20  # no board has more memory

Then = Callable[[bytes], None]


class Stall(Exception):
    """The device refuses a control request."""


class Gone(Exception):
    """The device leaves the bus instead of answering."""


class BulkData:
    """Announced bytes that are still coming in. Unless `in_parts`, a short packet ends them."""

    def __init__(self, size: int, then: Then, in_parts: bool = False) -> None:
        self.in_parts = in_parts
        self.size = size
        self.then = then
        self.data = bytearray()

    @property
    def missing(self) -> int:
        return self.size - len(self.data)


class UsbFunction:
    """Endpoints that work in whole transfers. `release` is the descriptor's `bcdDevice`."""

    endpoints: tuple[int, ...] = (0x02, 0x81)

    def __init__(self, board: Machine, release: int, first_generation: bool = False) -> None:
        self.board = board
        self.release = release
        family = board.family
        self.product_id = family.kdp_product_id if first_generation else family.product_id
        self.packet_bytes = family.packet_bytes
        self.receiving = True
        self._log_text: bytes | None = None
        self._replies: deque[bytes] = deque()
        self._bulk: BulkData | None = None
        self._mark_due = False
        self._after_mark: Callable[[], None] | None = None
        self._after_replies: Callable[[], None] | None = None

    def handle(self, transfer: bytes) -> None:
        """A transfer that is not announced data."""

    def control(
        self, request_type: int, request: int, value: int, index: int, data: bytes
    ) -> bytes:
        """Answer a control request, or raise `Stall`."""
        raise Stall

    def port_reset(self) -> None:
        self.clear()

    def write(self, transfer: bytes) -> None:
        """Take one transfer from the host."""
        mark_due, self._mark_due = self._mark_due, False
        if not transfer or (mark_due and transfer == END_MARK):
            if self._after_mark:
                self._after_mark()
            return
        if mark_due:
            self.board.complain("a transfer filled its last packet, but no end mark followed")
        bulk = self._bulk
        goes_on = bulk is not None and (bulk.in_parts or len(transfer) % self.packet_bytes == 0)
        if bulk is not None and goes_on and len(transfer) < bulk.missing:
            bulk.data += transfer
            return
        self._mark_due = len(transfer) % self.packet_bytes == 0
        self._bulk = None
        if bulk is not None:
            bulk.then(bytes(bulk.data + transfer[: bulk.missing]))
        else:
            self.handle(transfer)

    def read(self, size: int) -> bytes | None:
        """The next transfer or as much of it as fits, or None if there is none."""
        if not self._replies:
            return None
        reply = self._replies.popleft()
        if len(reply) > size or (len(reply) == size and size % self.packet_bytes == 0):
            self._replies.appendleft(reply[size:])
        if not self._replies and self._after_replies:
            self._after_replies()
        return reply[:size]

    def send(self, transfer: bytes) -> None:
        """Queue one transfer for the host."""
        self._replies.append(transfer)

    def expect(self, size: int, then: Then, in_parts: bool = False) -> None:
        """Call `then` with the next `size` bytes, or with fewer if the transfer ends early."""
        if size:
            self._bulk = BulkData(size, then, in_parts)
        else:
            then(b"")

    def log(self, line: str) -> None:
        """Print on UART0, and on USB unless the last line still waits there."""
        text = f"[{self.board.now:.3f}]{self.board.family.after_log_time}{line}\n".encode()
        self.board.send(text, ROM_BAUD)
        self._log_text = self._log_text or text + b"\0"

    def read_log(self) -> bytes | None:
        """The line that waits on the log's endpoint."""
        text, self._log_text = self._log_text, None
        return text

    def leave(self, action: Callable[[], None]) -> None:
        """Hand over to another program, once the transfer has had any end mark that is due."""
        self._after_mark = action
        if not self._mark_due:
            action()

    def reboot(self) -> None:
        """Restart once the host has read what is waiting."""
        self._after_replies = self.board.reset
        if not self._replies:
            self.board.reset()

    def clear(self) -> None:
        """Forget what is under way in both directions."""
        self._replies.clear()
        self._bulk = None
