"""An NPU that knows only its registers and its DDR. The reference engine does its work."""

import time
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from firmware_bridge.virtual.options import BoardOptions
from kneron_mdl.core import register_steps
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.core.stub_npu import CLEN, CODE, CONTINUE, GO, RUN
from kneron_mdl.npu_sim.dram import Dram
from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.reference import ReferenceEngine
from kneron_mdl.npu_sim.steps import Step, Stop
from kneron_mdl.parser.model import Knot, Model, Segment

_NOISE = np.random.default_rng(0).integers(0, 256, 65521, np.uint8)  # a prime, so no row repeats
_FILL_BYTES = 1 << 18
_IDLE_POLLS = 2  # before any work shows
_WORK_PER_POLL_S = 1.0  # the board must go on answering while a large model is simulated
_BUS_ERROR, _COMMAND_ERROR = 0x100, 0x800


class Ddr(Dram):
    """Memory that starts with arbitrary contents, and repeats beyond its size."""

    def __init__(self, address: int, size: int) -> None:
        self._range = range(address, address + size)
        self._bytes = np.zeros(0, np.uint8)
        self._filled = 0

    @property
    def addresses(self) -> range:
        return self._range

    def read(self, address: int, size: int) -> bytes:
        return b"".join(part.tobytes() for part in self._parts(address, size))

    def write(self, address: int, data: bytes) -> None:
        source = np.frombuffer(data, np.uint8)
        for part in self._parts(address, len(data)):
            part[:], source = source[: len(part)], source[len(part) :]

    def _parts(self, address: int, size: int) -> Iterator[np.ndarray]:
        if not self._filled:
            self._bytes = np.zeros(len(self._range), np.uint8)  # costs nothing until it is touched
        while size:
            start = (address - self._range.start) % len(self._range)
            part = self._bytes[start : start + size]
            while self._filled < start + len(part):
                fresh = self._bytes[self._filled : self._filled + _FILL_BYTES]
                fresh[:] = np.resize(_NOISE, len(fresh))
                self._filled += len(fresh)
            yield part
            address, size = address + len(part), size - len(part)


class VirtualNpu:
    """`chip` is a module such as `core.kl520_registers`."""

    def __init__(
        self, chip: ModuleType, ddr: Ddr, options: BoardOptions, complain: Callable[[str], None]
    ) -> None:
        self._chip, self._ddr, self._options, self._complain = chip, ddr, options, complain
        steps = register_steps.unpack(chip.NPU_ENABLE + chip.BEFORE_RUN)
        self._fixed = {at: value for kind, at, _, value in steps if kind == register_steps.WRITE}
        offsets = (CODE, CLEN, RUN, *(offset for offset, _ in chip.BASES))
        self._settings = [chip.NPU + offset for offset in offsets if offset != RUN]
        self.addresses = {chip.INTERRUPTS, *(s[1] for s in steps), *(chip.NPU + o for o in offsets)}
        self.runs = 0  # writes to RUN
        self.simulated_s = 0.0  # real time, of which a chip would need a small part
        self._decoded: tuple[list[int], ReferenceEngine] | None = None
        self.reset()

    def reset(self) -> None:
        """Clear the registers, and end any run."""
        self._registers: dict[int, int] = {}
        self._interrupts = 0
        self._work: Iterator[Step] | None = None
        self._busy = False
        self._polls = 0

    def memory_changed(self, end_address: int) -> None:
        """Forget the decoded commands, unless they and the weights lie above the change."""
        if self._decoded and end_address > self._decoded[0][0]:
            self._decoded = None

    def read(self, address: int) -> int:
        chip = self._chip
        if self._options.faults.blank_npu:
            return 0
        if address == chip.INTERRUPTS:
            self._polls += 1
            if self._polls > _IDLE_POLLS:
                self.work(_WORK_PER_POLL_S)
            return self._interrupts
        if chip.VERSION and address == chip.VERSION[0]:
            return int(chip.VERSION[1])
        return self._registers.get(address, 0)

    def write(self, address: int, value: int) -> None:
        self._registers[address] = value
        if address == self._chip.INTERRUPTS:
            self._interrupts &= ~value
        elif address == self._chip.NPU + RUN:
            self.runs += 1
            if self._busy or value != (GO if self._work is None else CONTINUE):
                self._fail(f"RUN = {value} does not fit the NPU's state")
            else:
                self._busy, self._polls = True, 0

    def work(self, seconds: float) -> None:
        """Go on with a run up to its next interrupt, for about so much real time at most."""
        if not self._busy or self._options.faults.npu_hang:
            return
        if self._options.faults.npu_error:
            self._end(_BUS_ERROR)
            return
        start = time.perf_counter()
        try:
            self._work = self._work or self._engine().each_step(self._ddr)
            for step in self._work:
                if isinstance(step, Stop):
                    self._end(self._chip.STOP)
                    return
                if time.perf_counter() - start > seconds:
                    return
        except Error as error:
            self._fail(str(error))
        else:
            self._end(self._chip.END)
        finally:
            self.simulated_s += time.perf_counter() - start

    def _end(self, interrupts: int) -> None:
        self._interrupts |= interrupts
        self._busy = False

    def _fail(self, problem: str) -> None:
        self._complain(f"the NPU failed: {problem}")
        self._end(_COMMAND_ERROR)

    def _engine(self) -> ReferenceEngine:
        written, chip = self._registers, self._chip
        wrong = [at for at in self._settings if at not in written]
        wrong += [at for at, value in self._fixed.items() if written.get(at) != value]
        if wrong:
            raise InputError(f"the register {wrong[0]:#x} was not set since the last reset")
        settings = [written[at] for at in self._settings]
        if self._decoded is None or self._decoded[0] != settings:
            bases = {name: written[chip.NPU + offset] for offset, name in chip.BASES}
            if any(written[chip.NPU + offset] != bases[name] for offset, name in chip.BASES):
                raise InputError("two registers for one segment differ")
            model = self._model(written[chip.NPU + CODE], written[chip.NPU + CLEN], bases)
            self._decoded = settings, ReferenceEngine(model, self._options.rules)
        return self._decoded[1]

    def _model(self, address: int, size: int, bases: dict[str, int]) -> Model:
        """No register says where a segment ends, so each reaches to the end of the DDR."""
        ddr, target = self._ddr.addresses, self._chip.CHIP
        starts = {"output": ddr.start, **bases}
        segments = {name: Segment(start, ddr.stop - start) for name, start in starts.items()}
        commands = self._ddr.view(address, size).tobytes()
        weights = self._ddr.view(bases["weights"], segments["weights"].size).data
        stops = sum(command.name == "INTR" for command in execution_order(target, commands)) - 1
        knots = (Knot("", "", 0, (), ()),) * stops
        return Model(0, target, (), (), segments, memoryview(commands), weights, knots)
