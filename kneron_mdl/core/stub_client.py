"""The client of a stub: the vendor's flash programmers, and the base for the others.

Replies carry neither an address nor a number, so after anything unexpected the client makes sure
that no old reply is still on its way before it goes on.
"""

from kneron_mdl.core import programmer as frames
from kneron_mdl.core.errors import DeadlineError, DeviceError
from kneron_mdl.core.line import Deadline, Link, drain, pause

_START_WAIT_S = 15.0  # the NAND stub may have to build its bad-block table first
_REPLY_WAIT_S = 5.0
_ERASE_WAIT_S = 10.0
_SECOND_REPLY_S = 0.05
_STALL_S = 0.3  # silence inside a reply
_QUIET_S = 0.02
_TRIES = 8
_SMALLEST_READ = 256
_FENCE_SIZES = (20, 24, 28, 36, 40, 44, 48)


class LostReplyError(DeviceError):
    """A request that must not be repeated may or may not have been carried out."""


class WaitFailedError(DeviceError):
    """A step gave up waiting for the register at `address`; no later step was made."""

    address = 0


def wait_failed(what: str, step: "tuple[int, ...]") -> WaitFailedError:
    """The error for such a step."""
    error = WaitFailedError(
        "the %s did not finish: bits %#x of the register %#x never became %#x"
        % (what, step[2], step[1], step[3])
    )
    error.address = step[1]
    return error


class Programmer:
    """Reads, erases and writes through a running stub.

    `idle_address` is a place where a short read does no harm. `page_bytes` is the smallest
    write, down to which `chunk_bytes` is halved while long frames keep arriving damaged.
    """

    has_checksums = False  # without them, verifying means reading back
    units_in_an_erase = 1
    baud = frames.BAUD
    deadline: "Deadline | None" = None  # the caller's, which cuts every wait short
    _idle_command = frames.READ
    _poll_s = 0.05  # between no-ops

    def __init__(
        self,
        link: Link,
        idle_address: int,
        chunk_bytes: int = frames.MAX_DATA_BYTES,
        page_bytes: int = 256,
        erase_wait_s: "float | None" = None,
    ) -> None:
        self.link = link
        self.retries = 0
        self._idle_address = idle_address
        self._write_bytes = self._read_bytes = chunk_bytes
        self._page_bytes = page_bytes
        self._erase_wait_s = erase_wait_s
        self._received = b""
        self._in_step = True  # no reply is owed
        self._owed_bytes = 0
        self._fences = 0

    def greet(self) -> None:
        """Follow the stub to its baud rate and wait until it answers."""
        self.link.set_baud(self.baud)
        drain(self.link, _QUIET_S)
        self._await_stub(
            _START_WAIT_S,
            "the stub was sent but does not answer at %d baud; is it the programmer for this "
            "chip, and can the adapter reach that rate?" % self.baud,
        )

    def read(self, address: int, size: int) -> bytes:
        """Any number of bytes of flash, in as many frames as it takes."""
        return self._read(frames.READ, address, size)

    def holds(self, address: int, data: bytes) -> bool:
        """Whether the flash has `data` there."""
        return self.read(address, len(data)) == data

    def write(self, address: int, data: bytes) -> None:
        """Program erased flash. A stub acknowledges even a failure, so verify it."""
        self._write(frames.WRITE, address, data)

    def erase(self, address: int, size: int = 1) -> None:
        """Erase the units of a range, `units_in_an_erase` at most, and wait until that is done."""
        self._ask(frames.request(frames.ERASE_UNIT, address, 1), 0, "erase at %#x" % address)
        if self._erase_wait_s is not None:
            pause(self.link, self._erase_wait_s)
        self._await_stub(_ERASE_WAIT_S, "the stub stopped answering while erasing %#x" % address)

    def read_memory(self, address: int, size: int) -> bytes:
        """Whole words of DDR or of registers. The vendor's flash stubs cannot."""
        return self._read(frames.MEMORY_READ, address, size)

    def write_memory(self, address: int, data: bytes) -> None:
        """Store whole words in DDR. The vendor's flash stubs only pretend to."""
        self._write(frames.MEMORY_WRITE, address, data)

    def run(self, address: int) -> None:
        """Start the program whose vector table is at `address`."""
        self._ask(frames.request(frames.RUN, address), 0, "start at %#x" % address)

    def _ask(
        self, request: bytes, size: int, what: str, repeatable: bool = True, work_s: float = 0
    ) -> bytes:
        """The `size` bytes of a request's reply, which may come only after `work_s`."""
        for _ in range(_TRIES):
            data = self._attempt(request, size, what, work_s)
            if data is not None:
                return data
            if not repeatable and not self._in_step:
                raise LostReplyError("the board's reply to the %s was lost" % what)
        raise _too_noisy(what)

    def _read(self, command: int, address: int, size: int) -> bytes:
        data = bytearray()
        failures = 0
        while len(data) < size:
            at, count = address + len(data), min(size - len(data), self._read_bytes)
            what = "read at %#x" % at
            piece = self._attempt(frames.request(command, at, count), count, what)
            failures = failures + 1 if piece is None else 0
            if failures == _TRIES:
                raise _too_noisy(what)
            if piece is not None:
                data += piece
            elif failures % 2 == 0:
                self._read_bytes = max(self._read_bytes // 2, _SMALLEST_READ)
        return bytes(data)

    def _write(self, command: int, address: int, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += self._write_chunk(
                command, address + done, data[done : done + self._write_bytes]
            )

    def _write_chunk(self, command: int, address: int, data: bytes) -> int:
        what = "write at %#x" % address
        for attempt in range(_TRIES):
            data = data[: self._write_bytes]
            if self._attempt(frames.request(command, address, data=data), 0, what) is not None:
                return len(data)
            # It may have been written, and a page of flash may be programmed only once.
            unsure = command == frames.WRITE and not self._in_step
            if unsure and self.read(address, len(data)) != b"\xff" * len(data):
                return len(data)
            if attempt % 2:
                self._write_bytes = max(self._write_bytes // 2, self._page_bytes)
        raise _too_noisy(what)

    def _attempt(self, request: bytes, size: int, what: str, work_s: float = 0) -> "bytes | None":
        """The reply's data. After None, `_in_step` says that surely nothing was done."""
        if not self._in_step:
            drain(self.link, _QUIET_S)
            problem = "the board stopped answering during the %s; check its power and the cable"
            self._await_stub(_REPLY_WAIT_S, problem % what)
        self._in_step, self._owed_bytes = False, size
        code, data = self._exchange(request, size, _REPLY_WAIT_S + work_s) or (0, b"")
        if code == (frames.DATA if size else frames.ACK) and len(data) == size:
            self._in_step = True
            return data
        if code == frames.REFUSED:
            raise DeviceError("the stub refused the %s, or could not finish it" % what)
        self.retries += 1
        if code == frames.BAD_CRC:
            self._in_step = not (self._received + drain(self.link, _SECOND_REPLY_S))
        return None

    def _await_stub(self, wait_s: float, problem: str) -> None:
        """Send the no-op until it is acknowledged and no other reply is owed."""
        deadline = Deadline(self.link, wait_s)
        in_step, self._in_step = self._in_step, False
        while not deadline.passed:
            reply = self._exchange(frames.request(frames.NO_OP), 0, self._poll_s)
            if reply == (frames.ACK, b"") and (in_step or self._fence()):
                self._in_step = True
                return
            in_step = False
            if reply:
                drain(self.link, _QUIET_S)
        raise DeviceError(problem)

    def _fence(self) -> bool:
        """Make a read of a length not used lately; replies before its own are old ones."""
        self._fences += 1
        sizes = [size for size in _FENCE_SIZES if size != self._owed_bytes]
        size = sizes[self._fences % len(sizes)]
        request = frames.request(self._idle_command, self._idle_address, size)
        reply = self._exchange(request, 0, _STALL_S)
        deadline = Deadline(self.link, _STALL_S)
        while reply and len(reply[1]) != size:
            reply = self._reply(0, deadline.left)
        return reply is not None

    def _exchange(self, request: bytes, size: int, wait_s: float) -> "tuple[int, bytes] | None":
        self._time_left()
        self._received = b""
        self.link.write(request)
        return self._reply(size, wait_s)

    def _reply(self, size: int, wait_s: float) -> "tuple[int, bytes] | None":
        """The next sound reply, or None if none comes in time or one breaks off."""
        deadline = Deadline(self.link, wait_s)
        begun = False
        while True:
            reply, self._received = frames.find_reply(self._received)
            if reply or deadline.passed:
                return reply
            missing = frames.HEADER_BYTES + size - len(self._received)
            data = self.link.poll(min(deadline.left, self._time_left()), missing)
            if data:
                begun = begun or max(data) > 127  # the stub's own remarks are ASCII
            elif begun:
                return None
            self._received += data

    def _time_left(self) -> float:
        """How long the next look at the line may take."""
        if self.deadline is None:
            return _STALL_S
        if self.deadline.passed:
            raise DeadlineError("the time ran out while talking to " + self.link.name)
        return min(self.deadline.left, _STALL_S)


def _too_noisy(what: str) -> DeviceError:
    return DeviceError(
        "the %s failed %d times because frames arrive damaged; try a shorter cable, another "
        "adapter, a lower baud rate or a smaller chunk size" % (what, _TRIES)
    )
