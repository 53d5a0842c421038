"""A chip's NPU and DDR, driven through a stub with no firmware. It has not met a real board.

A module such as `kl520_registers` has every register access that is made here:

DDR_FIRST, DDR_START  steps that start the DDR, once after each reset
DDR_RUNNING           a register whose bit 0 is read between those two, and the steps that replace
                      the second if it is set
NPU_RESET, NPU_ENABLE, BASES, BEFORE_RUN  what precedes each run; a base is a segment's address
INTERRUPTS            a register with DONE_BITS, ERROR_BITS, and END or STOP in its low byte
"""

from kneron_mdl.core.errors import DeviceError, FormatError, UnsupportedError
from kneron_mdl.core.kdp import word, words
from kneron_mdl.core.line import pause
from kneron_mdl.core.register_steps import modify, phase, wait, write
from kneron_mdl.core.scheduler import Npu
from kneron_mdl.core.stub_client import WaitFailedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from kneron_mdl.core.container import Container
    from kneron_mdl.core.program import StoredProgram
    from kneron_mdl.core.scheduler import Program, Request

    Segments = Mapping[str, tuple[int, int]]  # by name: address and size

CODE, CLEN, RUN = 0, 4, 8  # offsets of the NPU's first registers
GO, CONTINUE = 1, 2
SEGMENTS = ("input", "output", "work", "commands", "weights")
DDR_BEGUN, DDR_STARTED = 1, 2  # the stub's note

_TRIES = 3
_TEST_BYTES = 256


class StubNpu(Npu):
    """The NPU for the scheduler, and the memory for its programs.

    `stub` is an `open_stub.OpenStub`, or has its methods for memory and steps. The caller must
    have taken the chip of `registers` from the boot ROM. Data goes in pieces of `piece_bytes`.
    """

    def __init__(self, stub: "Any", registers: "Any", piece_bytes: int = 4096) -> None:
        self.stub = stub
        self.registers = registers
        self.piece_bytes = piece_bytes
        self._segments: "dict[Program, Segments]" = {}
        self._may_be_running = False
        self._expected = 0

    def prepare(self, end_address: int, trust_probe: bool = True) -> None:
        """Start the DDR, test it up to `end_address`, and make sure that the NPU is in reach."""
        self._check(self.registers.DDR, end_address - self.registers.DDR)
        state = self.stub.note()
        if state == DDR_BEGUN:
            raise DeviceError("an earlier start of the DDR failed; press reset")
        if state != DDR_STARTED:
            self._start_ddr()
        self.reset()  # what an earlier host left running would spoil the test
        self._test_ddr(end_address, keep=state == DDR_STARTED)
        self._probe(trust_probe)

    def add_program(self, program: "Program", segments: "Segments") -> None:
        """Say where the model of a program lies."""
        for name in SEGMENTS:
            if segments[name][1]:
                self._check(*segments[name])
        self._segments[program] = segments

    def load(self, address: int, data: "Any") -> None:
        """Put commands or weights into DDR, but for pieces that are there already."""
        for at in range(0, len(data), self.piece_bytes):
            piece = bytes(data[at : at + self.piece_bytes])
            if not self.holds(address + at, piece):
                self.write(address + at, piece)

    def holds(self, address: int, data: bytes) -> bool:
        """Whether a checksum shows that the DDR has `data` there."""
        self._check(address, len(data))
        return bool(self.stub.has_checksums and self.stub.memory_holds(address, data))

    def read(self, address: int, size: int) -> bytes:
        """Bytes of DDR."""
        self._check(address, size)
        return self.stub.read_memory(address, size + -size % 4)[:size]

    def write(self, address: int, data: "Any") -> None:
        """Store bytes in DDR, and verify them."""
        self._check(address, len(data))
        for at in range(0, len(data), self.piece_bytes):
            self._write_piece(address + at, bytes(data[at : at + self.piece_bytes]))

    def settle(self) -> None:
        """Stop a run that was given up, before it overwrites the next one's input."""
        if self._may_be_running:
            self.reset()

    def start(self, request: "Request") -> None:
        chip, segments = self.registers, self._segments[request.program]
        address, size = segments["commands"]
        steps = [chip.NPU_RESET, chip.NPU_ENABLE]
        steps += [write(chip.NPU + CODE, address), write(chip.NPU + CLEN, size)]
        steps += [write(chip.NPU + offset, segments[name][0]) for offset, name in chip.BASES]
        steps += [chip.BEFORE_RUN, write(chip.NPU + RUN, GO)]
        self._go(phase(*steps), request)

    def resume(self, request: "Request") -> None:
        self._go(write(self.registers.NPU + RUN, CONTINUE), request)

    def wait(self, timeout_ms: int) -> bool:
        if not self._may_be_running:  # it ended within the request that started it
            return True
        chip = self.registers
        status = self._register(chip.INTERRUPTS)
        if not status & (chip.DONE_BITS | chip.ERROR_BITS):
            pause(self.stub.link, timeout_ms / 1000)
            return False
        self.stub.run_steps(write(chip.INTERRUPTS, status), "acknowledgement of the NPU")
        failed = status & chip.ERROR_BITS and status not in chip.HARMLESS
        if failed or status & 0xFF != self._expected:
            raise DeviceError(
                "the NPU stopped with INT = %#x and RUN = %#x, where INT = %#x was due"
                % (status, self._register(chip.NPU + RUN), self._expected)
            )
        self._may_be_running = False
        return True

    def reset(self) -> None:
        self.stub.run_steps(self.registers.NPU_RESET, "reset of the NPU")
        self._may_be_running = False

    def _go(self, steps: bytes, request: "Request") -> None:
        """The same request waits for the due interrupt, and acknowledges it.

        After an error or in a long run it gives up with INT untouched, and `wait` takes over.
        """
        chip = self.registers
        self._expected = chip.END if request.segment == request.program.knot_count else chip.STOP
        watched = 0xFF | chip.ERROR_BITS
        for status in chip.HARMLESS:
            if status & 0xFF == self._expected:
                watched ^= status & chip.ERROR_BITS
        write_back = modify(chip.INTERRUPTS, 0, 0)
        steps = phase(steps, wait(chip.INTERRUPTS, watched, self._expected), write_back)
        self._may_be_running = True
        try:
            self.stub.run_steps(steps, "start of the NPU", repeatable=False)
            self._may_be_running = False
        except WaitFailedError as error:
            if error.address != chip.INTERRUPTS:
                raise

    def _register(self, address: int) -> int:
        return word(self.stub.read_memory(address, 4), 0)

    def _check(self, address: int, size: int) -> None:
        first = self.registers.DDR
        if (
            address % 4
            or size < 0
            or not first <= address <= first + self.registers.DDR_BYTES - size
        ):
            raise FormatError(
                "%d bytes at %#x do not start on a word within the %s's DDR"
                % (size, address, self.registers.CHIP)
            )

    def _write_piece(self, address: int, data: bytes) -> None:
        spare = len(data) % 4
        if spare:
            data += self.stub.read_memory(address + len(data) - spare, 4)[spare:]
        for _ in range(_TRIES):
            self.stub.write_memory(address, data)
            if self.stub.memory_holds(address, data):
                return
        raise DeviceError("the DDR at %#x does not keep what is written to it" % address)

    def _start_ddr(self) -> None:
        chip, what = self.registers, "start of the DDR"
        self.stub.note(DDR_BEGUN)
        try:
            self.stub.run_steps(chip.DDR_FIRST, what)
            running = chip.DDR_RUNNING and self._register(chip.DDR_RUNNING[0]) & 1
            steps = chip.DDR_RUNNING[1] if running else chip.DDR_START
            self.stub.run_steps(steps, what, repeatable=False)
        except DeviceError as error:
            raise DeviceError("%s; press reset before trying again" % error)
        self.stub.note(DDR_STARTED)

    def _test_ddr(self, end_address: int, keep: bool) -> None:
        """A block tries the data lines, and a word on each higher address line the DDR's size."""
        stub, first = self.stub, self.registers.DDR
        noise = [0x9E3779B1 * n * n * n & 0xFFFFFFFF for n in range(1, 1 + _TEST_BYTES // 4)]
        patterns = [(first, words(*noise))]
        offset = _TEST_BYTES
        while first + offset < end_address:
            patterns.append((first + offset, words(0xA5C30000 + len(patterns))))
            offset *= 2
        # What an earlier host loaded is put back, since sending it again takes long.
        saved = [(at, stub.read_memory(at, len(data))) for at, data in patterns if keep]
        for at, data in patterns:
            stub.write_memory(at, data)
        for at, data in patterns:
            if stub.read_memory(at, len(data)) != data:
                raise DeviceError(
                    "the DDR failed its test at %#x: it is smaller than the model needs, or is "
                    "not the memory that the vendor's settings are for" % at
                )
        for at, data in saved:
            stub.write_memory(at, data)

    def _probe(self, trust: bool) -> None:
        chip = self.registers
        problem = "the NPU is out of this CPU's reach, so nothing was started: "
        try:
            if chip.VERSION:
                found, wanted = [self._register(chip.VERSION[0])], [chip.VERSION[1]]
            else:
                found, wanted = [], [chip.DDR + 0x155550, chip.DDR + 0x2AAAA0]
                for pattern in wanted:
                    self.stub.run_steps(write(chip.NPU + CODE, pattern), "probe of the NPU")
                    found.append(self._register(chip.NPU + CODE))
        except DeviceError as error:
            raise DeviceError(problem + "%s; press reset" % error)
        if found != wanted and (trust or chip.VERSION):
            hint = "" if chip.VERSION else "; the device option probe=no goes on regardless"
            raise DeviceError(problem + "it reads %#x, not %#x%s" % (found[-1], wanted[-1], hint))


def load_stored(npu: StubNpu, container: "Container", position: int = 0) -> "StoredProgram":
    """Make one model of a file ready on a microcontroller, and return it for the scheduler.

    Its commands are not checked here, so try the file with `kneron-mdl run` on a computer first.
    """
    from kneron_mdl.core.program import StoredProgram

    session = container.open(position)
    if session.encryption or session.chip.name != npu.registers.CHIP:
        raise UnsupportedError("this needs a model for the %s in the clear" % npu.registers.CHIP)
    segments = {name: session.segment(1 + n) for n, name in enumerate(SEGMENTS)}
    program = StoredProgram(session, npu)  # type: ignore[arg-type]
    npu.add_program(program, segments)
    npu.prepare(max([address + size for address, size in segments.values()]))
    for name in ("commands", "weights"):
        npu.load(segments[name][0], container.segment(position, 1 + SEGMENTS.index(name)))
    return program
