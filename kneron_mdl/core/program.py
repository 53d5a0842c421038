"""A stored model as a program for the scheduler, on any memory that the NPU shares."""

from kneron_mdl.core import kl520_knots
from kneron_mdl.core.description import CONSTANTS, INPUTS, KNOTS, OUTPUTS
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.core.scheduler import Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from kneron_mdl.core.description import Description, StoredTensor
    from kneron_mdl.core.scheduler import Request

    Routine = Callable[["Memory", list[StoredTensor], list[StoredTensor], dict[str, Any]], object]

_INPUT_SEGMENT = 1
_CHUNK_BYTES = 256


class Memory:
    """A writable buffer that lies at a device address. Anything with these two methods serves."""

    def __init__(self, buffer: "Any", address: int) -> None:
        self.buffer = memoryview(buffer)
        self.address = address

    def read(self, address: int, size: int) -> "Any":
        start = address - self.address
        if start < 0 or size < 0 or start + size > len(self.buffer):
            raise FormatError("%d bytes at %#x lie outside the NPU's memory" % (size, address))
        return self.buffer[start : start + size]

    def write(self, address: int, data: "Any") -> None:
        self.read(address, len(data))[:] = data


class StoredProgram(Program):
    """A request's data is a list with the DRAM bytes of each input, and so is its result.

    `spare_input` is the address of a second input buffer. Without one, an input is written only
    when its request starts. `routines` runs knots by operator code, or by a legacy `op_type`:
    `routine(memory, inputs, outputs, options)`. The KL520 firmware's two are built in.
    """

    def __init__(
        self,
        session: "Description",
        memory: Memory,
        spare_input: "int | None" = None,
        routines: "Mapping[int, Routine] | None" = None,
    ) -> None:
        self.session = session
        self.memory = memory
        self.spare_input = spare_input
        self.routines = routines or {}
        self.inputs = self._tensors(session.items(INPUTS))
        self.outputs = self._tensors(session.items(OUTPUTS))
        self.knot_count = len(session.items(KNOTS))

    def input_address(self, request: "Request") -> int:
        """Where the NPU finds the input segment of a request."""
        if request.buffer and self.spare_input is not None:
            return self.spare_input
        return self.session.segment(_INPUT_SEGMENT)[0]

    def load(self, request: "Request") -> None:
        sizes = [tensor.size_bytes() for tensor in self.inputs]
        given = [len(data) for data in request.data]
        if given != sizes:
            raise InputError("the model takes inputs of %r bytes, not %r" % (sizes, given))
        if self.spare_input is not None:
            self._write_inputs(request)

    def place_constants(self, request: "Request") -> None:
        for item in self.session.items(CONSTANTS):
            tensor = self._moved(self.session.tensor(item), request)
            for at in range(0, len(tensor.data) if tensor.in_memory else 0, _CHUNK_BYTES):
                self.memory.write(tensor.address + at, tensor.data[at : at + _CHUNK_BYTES])
        if self.spare_input is None:
            self._write_inputs(request)

    def run_knot(self, request: "Request", index: int) -> None:
        session = self.session
        knot = session.items(KNOTS)[index]
        inputs, outputs = [
            [self._moved(tensor, request) for tensor in self._tensors(session.operands(knot, kind))]
            for kind in (INPUTS, OUTPUTS)
        ]
        options = session.options(knot) or {}
        legacy = "in_row" in options
        code = options["op_type"] if legacy else session.operator(knot)[0]
        if code in self.routines:
            self.routines[code](self.memory, inputs, outputs, options)
        elif legacy and session.chip.legacy_knots and len(inputs) == 1:
            before = (options["in_ch"], options["in_row"], options["in_col"])
            after = (options["in_ch"], options["out_row"], options["out_col"])
            if (before, after) != (inputs[0].shape[1:], outputs[0].shape[1:]):
                raise FormatError("the sizes of knot %d are not those of its tensors" % index)
            kl520_knots.run(code, self.memory, inputs[0].address, before, outputs[0].address, after)
        else:
            raise UnsupportedError("no routine was given for knot %d (code %d)" % (index, code))

    def read(self, request: "Request") -> "list[bytes]":
        return [bytes(self.memory.read(t.address, t.size_bytes())) for t in self.outputs]

    def _tensors(self, items: "Any") -> "list[StoredTensor]":
        return [self.session.tensor(item) for item in items]

    def _address(self, tensor: "StoredTensor", request: "Request") -> int:
        """What lies in the input segment moves with it."""
        start, size = self.session.segment(_INPUT_SEGMENT)
        if start <= tensor.address < start + size:
            return tensor.address - start + self.input_address(request)
        return tensor.address

    def _moved(self, tensor: "StoredTensor", request: "Request") -> "StoredTensor":
        tensor.address = self._address(tensor, request)
        return tensor

    def _write_inputs(self, request: "Request") -> None:
        for tensor, data in zip(self.inputs, request.data):
            self.memory.write(self._address(tensor, request), data)
