"""A model on a board without firmware: the host drives the NPU by a stub, and runs the knots."""

from collections.abc import Sequence
from contextlib import suppress

from firmware_bridge.families import find_family
from firmware_bridge.kdp_client import INFERENCE_WAIT_S
from firmware_bridge.loaded_models import NOT_FLASHED, check_open
from firmware_bridge.uart import stubs
from firmware_bridge.uart.ram_loader import RamLoader
from kneron_mdl import cpu_ops
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import DeviceError, FormatError, InputError, UnsupportedError
from kneron_mdl.core.line import Deadline, Link
from kneron_mdl.core.open_stub import OpenStub
from kneron_mdl.core.scheduler import Program, Request, Scheduler
from kneron_mdl.core.stub_client import LostReplyError
from kneron_mdl.core.stub_npu import SEGMENTS, StubNpu
from kneron_mdl.npu_sim.dram import buffer_range
from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.parser import Model, Nef, Tensor
from kneron_mdl.parser.model import Segment
from kneron_mdl.runtime.providers import Buffer, DeviceResult, LoadedModel

_PIECE_BYTES = 64 << 10  # one checksum covers this much; it is what a damaged piece costs
_STARTS = 3  # of one inference, if the reply to a start or a resumption is lost
_STORED = ("commands", "weights")


def check_model(model: Model) -> None:
    """Refuse a model unless every transfer is known to stay inside its buffers."""
    if model.encrypted:
        raise UnsupportedError(
            f"model {model.id} is encrypted, and only firmware reads the key; use --device usb"
        )
    registers = find_family(model.target).registers
    table_modes = registers.TABLE_MODES
    for command in execution_order(model.target, model.commands) if table_modes else ():
        if command.name == "CONV" and command["PCONV.relu"] and command["RELU.mode"] in table_modes:
            raise UnsupportedError(
                f"model {model.id} uses the NPU's sigmoid or tanh, whose table only the vendor's "
                "firmware loads; use --device usb"
            )
    decode(model)
    _check_buffers(model, range(registers.DDR, registers.DDR + registers.DDR_BYTES))
    for knot in model.cpu_knots:
        cpu_ops.knot_operator(knot, model.target)  # raises if it has no routine


def _check_buffers(model: Model, ddr: range) -> None:
    """Transfers may reach all of the buffers, and checked commands must stay as they are."""
    buffers, commands = buffer_range(model), model.segments["commands"]
    place = f"model {model.id} has buffers from {buffers.start:#x} to {buffers.stop:#x}"
    if buffers.start < ddr.start or buffers.stop > ddr.stop:
        raise FormatError(f"{place}, outside the {model.target}'s DDR")
    if commands.overlaps(Segment(buffers.start, len(buffers))):
        raise FormatError(f"{place}, so it could overwrite its own commands")


class _HostProgram(Program):
    """A request's data is the DRAM bytes of each input, and so is its result."""

    def __init__(self, model: Model, npu: StubNpu) -> None:
        self.knot_count = len(model.cpu_knots)
        self._model, self._npu = model, npu

    def load(self, request: Request) -> None:
        self._npu.settle()
        self._write(self._model.inputs, request.data)

    def place_constants(self, request: Request) -> None:
        for tensor in self._model.constants:
            if tensor.data:
                self._npu.load(tensor.address, tensor.data)

    def run_knot(self, request: Request, index: int) -> None:
        knot = self._model.cpu_knots[index]
        results = cpu_ops.run_knot(knot, self._model.target, self._read(knot.inputs))
        self._write(knot.outputs, results)

    def read(self, request: Request) -> list[bytes]:
        return self._read(self._model.outputs)

    def _read(self, tensors: Sequence[Tensor]) -> list[bytes]:
        return [self._npu.read(tensor.address, tensor.size) for tensor in tensors]

    def _write(self, tensors: Sequence[Tensor], buffers: Sequence[Buffer]) -> None:
        for tensor, buffer in zip(tensors, buffers, strict=True):
            self._npu.write(tensor.address, bytes(buffer)[: tensor.size])


class StubModel(LoadedModel):
    """`model` must have passed `check_model`. What the DDR holds already is not sent again.

    With the `flash_address` of all_models.bin, the board copies it from there. With
    `trust_probe` false, an NPU that reads back wrong is started all the same.
    """

    def __init__(
        self,
        link: Link,
        nef: Nef,
        model: Model,
        request: stubs.StubRequest,
        flash_address: int | None = None,
        trust_probe: bool = True,
    ) -> None:
        family = find_family(model.target)
        if not request.is_ours and not family.has_ram_loader:
            raise InputError(f"no stub of the vendor's reaches a {family.chip}'s memory; name none")
        if flash_address and not (request.is_ours and family.registers.FLASH_START):
            raise InputError("this stub cannot read the flash; leave out model=flash")
        if family.stub_is_experimental:
            warn(
                f"running a {family.chip} without firmware is experimental: no code of the "
                "vendor's shows that the stub's CPU reaches the NPU"
            )
        self._link, self._closed = link, False
        stubs.start_stub(link, request)
        self._stub: OpenStub | RamLoader
        if request.is_ours:
            self._stub = stubs.connect_open_stub(link, family, request.baud)
        else:
            self._stub = RamLoader(link, family.stub_address)
            self._stub.greet()
        self._npu = npu = StubNpu(self._stub, family.registers, _PIECE_BYTES)
        program = _HostProgram(model, npu)
        segments = {name: model.segments[name] for name in SEGMENTS}
        npu.add_program(program, {name: (s.address, s.size) for name, s in segments.items()})
        npu.prepare(max(buffer_range(model).stop, *(segments[n].end for n in _STORED)), trust_probe)
        flash_offset = None
        if flash_address:
            self._stub.run_steps(family.registers.FLASH_START, "start of the flash controller")
            flash_offset = flash_address - nef.models[0].segments["commands"].address
        self._load(model, flash_offset, request.progress)
        self._scheduler = Scheduler(npu, 1, 1, 1000 * INFERENCE_WAIT_S, lambda: 1000 * link.now())
        self._scheduler.add_model(0, program)

    def _load(self, model: Model, flash_offset: int | None, progress: Progress) -> None:
        """Send the commands and weights, or copy them from their DDR address plus an offset."""
        npu, stub = self._npu, self._stub
        done, total = 0, len(model.commands) + len(model.weights)
        for name in _STORED:
            data = getattr(model, name)
            for at in range(0, len(data), _PIECE_BYTES):
                progress("load model", done, total)
                address, piece = model.segments[name].address + at, data[at : at + _PIECE_BYTES]
                if flash_offset is None:
                    npu.load(address, piece)
                elif isinstance(stub, OpenStub):
                    stub.copy_flash(address + flash_offset, address, len(piece) + -len(piece) % 4)
                    if not npu.holds(address, piece):
                        raise DeviceError(NOT_FLASHED)
                done += len(piece)
        progress("load model", total, total)

    def run_buffers(self, buffers: Sequence[Buffer], timeout: float | None = None) -> DeviceResult:
        check_open(self._closed)
        self._stub.deadline = None if timeout is None else Deadline(self._link, timeout)
        for _ in range(_STARTS - 1):
            with suppress(LostReplyError):
                return self._run(buffers)
        return self._run(buffers)

    def _run(self, buffers: Sequence[Buffer]) -> DeviceResult:
        return DeviceResult(self._scheduler.run(self._scheduler.submit(0, buffers)))

    def close(self) -> None:
        """The stub keeps running with the model, so the next session starts at once."""
        self._closed = True
        self._link.close()
