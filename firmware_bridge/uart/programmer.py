"""The client of the programmer stub.

Replies carry neither an address nor a number, so after anything unexpected the client makes sure
that no old reply is still on its way before it goes on.
"""

from firmware_bridge.uart.link import Deadline, Link, drain, pause
from kneron_mdl.core import programmer as frames
from kneron_mdl.core.errors import DeviceError

_START_WAIT_S = 15.0  # the NAND stub may have to build its bad-block table first
_REPLY_WAIT_S = 5.0
_ERASE_WAIT_S = 10.0
_POLL_S = 0.05
_STALL_S = 0.3  # silence inside a reply
_QUIET_S = 0.02
_TRIES = 8
_SMALLEST_READ = 256

Reply = tuple[int, bytes]


class Programmer:
    """Reads, erases and writes through a running stub.

    `idle_address` is a place where a short read does no harm. `page_bytes` is the smallest
    write, down to which `chunk_bytes` is halved while long frames keep arriving damaged.
    """

    def __init__(
        self,
        link: Link,
        idle_address: int,
        chunk_bytes: int = frames.MAX_DATA_BYTES,
        page_bytes: int = 256,
        erase_wait_s: float | None = None,
    ) -> None:
        self.link = link
        self.retries = 0
        self._idle_address = idle_address
        self._write_bytes = self._read_bytes = chunk_bytes
        self._page_bytes = page_bytes
        self._erase_wait_s = erase_wait_s
        self._received = b""
        self._fences = 0

    def greet(self) -> None:
        """Follow the stub to its baud rate and wait until it answers."""
        self.link.set_baud(frames.BAUD)
        drain(self.link, _QUIET_S)
        self._await_stub(
            _START_WAIT_S,
            f"the stub was sent but does not answer at {frames.BAUD} baud; is it the programmer "
            "for this chip, and can the adapter reach that rate?",
        )

    def read(self, address: int, size: int) -> bytes:
        """Any number of bytes, in as many frames as it takes."""
        data = bytearray()
        while len(data) < size:
            data += self._read_chunk(address + len(data), size - len(data))
        return bytes(data)

    def write(self, address: int, data: bytes) -> None:
        """Program erased memory. The stub acknowledges even a failure, so read it back."""
        done = 0
        while done < len(data):
            done += self._write_chunk(address + done, data[done : done + self._write_bytes])

    def erase(self, address: int) -> None:
        """Erase the unit that holds `address`, and wait until the stub listens again."""
        self._command(frames.request(frames.ERASE_UNIT, address, 1), f"erase at {address:#x}")
        if self._erase_wait_s is not None:
            pause(self.link, self._erase_wait_s)
        self._await_stub(_ERASE_WAIT_S, f"the stub stopped answering while erasing {address:#x}")

    def run(self, address: int) -> None:
        """Start the program whose vector table is at `address`."""
        self._command(frames.request(frames.RUN, address), f"start at {address:#x}")

    def _command(self, request: bytes, what: str) -> None:
        for _ in range(_TRIES):
            if self._exchange(request) == (frames.ACK, b""):
                return
            self._recover(what)
        raise _too_noisy(what)

    def _read_chunk(self, address: int, limit: int) -> bytes:
        what = f"read at {address:#x}"
        for attempt in range(_TRIES):
            size = min(limit, self._read_bytes)
            reply = self._exchange(frames.request(frames.READ, address, size), size)
            if reply and reply[0] == frames.DATA and len(reply[1]) == size:
                return reply[1]
            self._recover(what)
            if attempt % 2:
                self._read_bytes = max(self._read_bytes // 2, _SMALLEST_READ)
        raise _too_noisy(what)

    def _write_chunk(self, address: int, data: bytes) -> int:
        what = f"write at {address:#x}"
        for attempt in range(_TRIES):
            data = data[: self._write_bytes]
            reply = self._exchange(frames.request(frames.WRITE, address, data=data))
            if reply == (frames.ACK, b""):
                return len(data)
            if reply and reply[0] == frames.BAD_CRC and not self._more_follows():
                self.retries += 1
            else:
                # It may have been written, and a page may be programmed only once.
                self._recover(what)
                if self._took_effect(address, data):
                    return len(data)
            if attempt % 2:
                self._write_bytes = max(self._write_bytes // 2, self._page_bytes)
        raise _too_noisy(what)

    def _took_effect(self, address: int, data: bytes) -> bool:
        return self.read(address, len(data)).strip(b"\xff") != b""

    def _more_follows(self) -> bool:
        return bool(self._received + drain(self.link, _POLL_S))

    def _recover(self, what: str) -> None:
        self.retries += 1
        drain(self.link, _QUIET_S)
        problem = f"the board stopped answering during the {what}; check its power and the cable"
        self._await_stub(_REPLY_WAIT_S, problem, in_step=False)

    def _await_stub(self, wait_s: float, problem: str, in_step: bool = True) -> None:
        """Send the no-op until it is acknowledged and no other reply is owed."""
        deadline = Deadline(self.link, wait_s)
        while not deadline.passed:
            reply = self._exchange(frames.request(frames.NO_OP), wait_s=_POLL_S)
            if reply == (frames.ACK, b"") and (in_step or self._fence()):
                return
            in_step = False
            if reply:
                drain(self.link, _QUIET_S)
        raise DeviceError(problem)

    def _fence(self) -> bool:
        """Make a read of a length not used lately; replies before its own are old ones."""
        self._fences += 1
        size = 4 * (1 + self._fences % 7)
        reply = self._exchange(frames.request(frames.READ, self._idle_address, size), 0, _STALL_S)
        deadline = Deadline(self.link, _STALL_S)
        while reply and len(reply[1]) != size:
            reply = self._reply(0, deadline.left)
        return reply is not None

    def _exchange(
        self, request: bytes, size: int = 0, wait_s: float = _REPLY_WAIT_S
    ) -> Reply | None:
        self._received = b""
        self.link.write(request)
        return self._reply(size, wait_s)

    def _reply(self, size: int, wait_s: float) -> Reply | None:
        """The next sound reply, or None if none comes in time or one breaks off."""
        deadline = Deadline(self.link, wait_s)
        begun = False
        while True:
            reply, self._received = frames.find_reply(self._received)
            if reply or deadline.passed:
                return reply
            missing = frames.HEADER_BYTES + size - len(self._received)
            data = self.link.poll(min(deadline.left, _STALL_S), missing)
            if begun and not data:
                return None
            begun = begun or not data.isascii()  # the stub's own remarks are ASCII
            self._received += data


def _too_noisy(what: str) -> DeviceError:
    return DeviceError(
        f"the {what} failed {_TRIES} times because frames arrive damaged; "
        "try a shorter cable, another adapter or a smaller chunk size"
    )
