"""The FlatBuffers setup.bin, read in place."""

from kneron_mdl.core import flatbuffer, setup_schema
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.describe_flat import FlatBuffers, axes, entries, field, in_place, required
from kneron_mdl.core.description import StoredTensor
from kneron_mdl.core.errors import FormatError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from kneron_mdl.core.flatbuffer import Table


class Setup(FlatBuffers):
    """The model of a FlatBuffers setup.bin. An item is a table."""

    def __init__(self, setup: "Any", record: "Any", target_id: int) -> None:
        self.record = record
        self.root = flatbuffer.root(setup, setup_schema.TABLES)
        if self.root.get("magic") != setup_schema.MAGIC or not setup_schema.is_setup(self.root):
            raise FormatError("this is not a setup.bin; a NEF is opened with Container")
        required(self.root, "inputs")
        self.header = required(self.root, "header")
        self.target_id = self.header.get("target") or target_id
        self.chip = find_chip(self.target_id)
        self.addressing = self.header.get("addressing_mode")
        self.read_encryption(self.header)

    def own_segment(self, number: int) -> "tuple[int, int]":
        for info in entries(self.header, "segment_info"):
            if info.get("segment") == number:
                return info.get("start"), info.get("len")
        return 0, 0

    def items(self, kind: int) -> "Sequence[Table]":
        return self.root.get(("inputs", "outputs", "cpu_nodes", "const_input")[kind]) or ()

    def tensor(self, item: "Table") -> StoredTensor:
        buffer = item.get("buffer")
        size = field(buffer, "len") or 0
        tensor = _SetupTensor(self.chip, item.get("format"), axes(item, "shape"), size)
        tensor.name = item.get("name") or ""
        tensor.cells = field(item, "quantization", "fxp_info") or ()
        tensor.cell_count = len(tensor.cells)
        tensor.address = buffer.get("entry") if buffer else setup_schema.NO_ADDRESS
        if tensor.address != setup_schema.NO_ADDRESS and self.addressing != setup_schema.ABSOLUTE:
            tensor.address += self.segment(buffer.get("segment"))[0]
        tensor.data = in_place(item, "const_data")
        if tensor.data:
            tensor.data_address = self.segment(6)[0] + item.get("const_data").start
        return tensor


class _SetupTensor(StoredTensor):
    cells: "Any"

    def cell(self, index: int) -> "tuple[float, int]":
        if not 0 <= index < self.cell_count:
            raise FormatError("tensor %r has no quantisation entry %d" % (self.name, index))
        cell = self.cells[index]
        return cell.get("scale"), cell.get("radix")
