"""One model of a KNE, read in place."""

import struct

from kneron_mdl.core import flatbuffer, kne_schema
from kneron_mdl.core.chips import KL730
from kneron_mdl.core.describe_flat import FlatBuffers, axes, entries, field, in_place, required
from kneron_mdl.core.description import CONSTANTS, INPUTS, KNOTS, OUTPUTS, StoredTensor
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.core.flatbuffer import Table, find_table
from kneron_mdl.core.records import read_number
from kneron_mdl.core.storage import part

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

_CONSTANT_LOCATION = 5
_NPU_PARAMETERS, _CPU_PARAMETERS = 1, 2
_BFLOAT16 = 10
_MAX_DEPTH = 16
_MAX_VISITS = 20000  # offsets may share a target, so a small file can describe a huge tree


def models(data: "Any") -> "tuple[Any, tuple[int, ...]]":
    """The vector of a KNE's models, and its schema version."""
    root = flatbuffer.root(data, kne_schema.TABLES)
    header = required(root, "header")
    stored = required(header, "schema_version")
    version = tuple(stored.get(name + "_num") for name in ("major", "minor", "revision"))
    if version < kne_schema.OLDEST_VERSION:
        raise UnsupportedError("a KNE of schema %d.%d.%d is laid out differently" % version)
    if header.get("target") not in (0, 1):
        raise UnsupportedError("this KNE is not for the KL730")
    return required(root, "models"), version


class Kne(FlatBuffers):
    """The model at a position of a KNE. An item is a table."""

    chip = KL730
    target_id = KL730.target_id

    def __init__(self, data: "Any", position: int) -> None:
        stored, self.kne_version = models(data)
        if not 0 <= position < len(stored):
            raise FormatError("the KNE has no model at position %d" % position)
        self.model = stored[position]
        self.header = required(self.model, "header")
        required(self.header, "inputs")
        required(self.header, "outputs")
        self.read_encryption(self.header)
        self.found: "dict[int, _Tables]" = {}
        self.visits = 0

    def own_segment(self, number: int) -> "tuple[int, int]":
        return self._buffer(number) if number <= 3 else (0, 0)

    def _buffer(self, location: int) -> "tuple[int, int]":
        for info in entries(self.header, "buffer_info", 64):
            if info.get("buffer") == location:
                return info.get("start_addr"), info.get("len")
        return 0, 0

    def items(self, kind: int) -> "Any":
        if kind in (INPUTS, OUTPUTS):
            return self.operands(self.header, kind)
        if not self.found:
            self._search()
        return self.found[kind]

    def _search(self) -> None:
        """Knots and constants are not listed anywhere: they are spread over the cores."""
        self.visits = 0
        knots = _Tables(self.model, "Operator")
        constants = _Tables(self.model, "Tensor")
        seen: "set[tuple[str, int]]" = set()
        for core in self._cores(self._schedule(), 0):
            self._note_constants(field(core, "header", "inputs"), constants, seen)
            for knot in self._operators(core):
                knots.starts.append(knot.start)
                for kind in (INPUTS, OUTPUTS):
                    self._note_constants(self.operands(knot, kind), constants, seen)
        for kind in (INPUTS, OUTPUTS):
            self._note_constants(self.items(kind), constants, seen)
        self.found = {KNOTS: knots, CONSTANTS: constants}

    def _visit(self, vector: "Any") -> "Sequence[Table]":
        self.visits += len(vector or ())
        if self.visits > _MAX_VISITS:
            raise FormatError("a model has more than %d cores, knots and tensors" % _MAX_VISITS)
        return vector or ()

    def _schedule(self) -> "list[Table]":
        """The outermost cores, in the order that they run if there is one."""
        cores = list(entries(self.model, "cores"))
        headers = [core.get("header") for core in cores]
        order = kne_schema.run_order(
            [(h.get("id"), list(entries(h, "dependency"))) if h else (0, []) for h in headers]
        )
        return [cores[position] for position in order] if order else cores

    def streams(self, segment: int) -> "list[tuple[Any, Any]]":
        """The commands and weights, unread, of each NPU core that runs after that many knots."""
        self.visits = 0
        found = []
        for core in self._schedule():
            if core.get("exe_unit") or core.get("eu_params_type") > _CPU_PARAMETERS:
                raise UnsupportedError("how cores inside of other cores run is not known")
            if segment == 0 and core.get("eu_params_type") == _NPU_PARAMETERS:
                stream = core.union("eu_params", find_table(core.schema, "NPUEUParams"))
                found += [(in_place(stream, "cmd"), in_place(stream, "weight"))] if stream else []
            segment -= len(self._operators(core))
        return found

    def _cores(self, cores: "Any", depth: int) -> "Iterator[Table]":
        if depth > _MAX_DEPTH:
            raise FormatError("cores are nested more than %d deep" % _MAX_DEPTH)
        for core in self._visit(cores):
            yield core
            yield from self._cores(core.get("exe_unit"), depth + 1)

    def _operators(self, core: Table) -> "Sequence[Table]":
        if core.get("eu_params_type") != _CPU_PARAMETERS:
            return ()
        parameters = core.union("eu_params", find_table(core.schema, "CPUEUParams"))
        return self._visit(field(parameters, "operators"))

    def _note_constants(
        self, tensors: "Any", constants: "_Tables", seen: "set[tuple[str, int]]"
    ) -> None:
        for tensor in self._visit(tensors):
            if tensor.get("location") != _CONSTANT_LOCATION:
                continue
            key = (tensor.get("name") or "", tensor.get("start_addr"))
            if key not in seen:
                seen.add(key)
                constants.starts.append(tensor.start)

    def tensor(self, item: Table) -> StoredTensor:
        tensor = _KneTensor(item)
        start = item.get("start_addr")
        tensor.address = self._buffer(item.get("location"))[0] + start
        if item.get("location") == _CONSTANT_LOCATION:
            tensor.data = part(in_place(self.model, "const_input"), start, tensor.size_bytes())
            tensor.data_address = start
            tensor.in_memory = False
        return tensor


class _Tables:
    """Tables of one kind, kept as their offsets."""

    def __init__(self, sibling: Table, name: str) -> None:
        self.data = sibling.data
        self.slots = find_table(sibling.schema, name)
        self.starts: "list[int]" = []

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Table:
        return Table(self.data, self.starts[index], kne_schema.TABLES, self.slots)


class _KneTensor(StoredTensor):
    def __init__(self, table: Table) -> None:
        self.strides = axes(table, "stride_aligned") or None
        super().__init__(KL730, table.get("format"), axes(table, "shape"))
        self.name = table.get("name") or ""
        self.axis = table.get("ch_dim")
        self.quantization = table.get("quantization")
        self.radixes = field(self.quantization, "radix") or ()
        self.scale_count = field(self.quantization, "scale_count") or 0
        if self.scale_count and self.scale_count > len(in_place(self.quantization, "scale")):
            raise FormatError("tensor %r stores fewer scales than it announces" % self.name)
        self.cell_count = max(self.scale_count, len(self.radixes))

    def cell(self, index: int) -> "tuple[float, int]":
        """A single radix, or a single scale, serves all entries."""
        which = index if len(self.radixes) > 1 else 0
        number = field(self.quantization, "scale_type") or 0
        known = 0 < number < len(kne_schema.DATA_TYPES)
        if not (known and 0 <= index < self.cell_count and which < len(self.radixes)):
            raise FormatError("tensor %r has no quantisation entry %d" % (self.name, index))
        letter = "H" if number == _BFLOAT16 else kne_schema.DATA_TYPES[number]
        offset = struct.calcsize("<" + letter) * (index if self.scale_count > 1 else 0)
        scale = read_number(in_place(self.quantization, "scale"), offset, letter)
        if number == _BFLOAT16:
            scale = struct.unpack("<f", struct.pack("<I", scale << 16))[0]
        return float(scale), self.radixes[which]
