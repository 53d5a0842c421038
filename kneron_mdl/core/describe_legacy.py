"""The legacy setup.bin of the KL520 and the KL720, read in place."""

from kneron_mdl.core import records
from kneron_mdl.core.chips import find_chip, legacy_chip
from kneron_mdl.core.description import INPUTS, OUTPUTS, Description, StoredTensor
from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import NODES, read_field, read_number, record_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAX_NODES = 5000


class Legacy(Description):
    """An item is the offset of a node; 0 is the input that a KL520 header describes."""

    def __init__(self, setup: "Any", record: "Any", target_id: int) -> None:
        self.setup = setup
        self.record = record
        self.chip = chip = find_chip(target_id) if target_id else legacy_chip(setup)
        if not chip.legacy_header:
            raise FormatError("the %s has no legacy setup.bin" % chip.name)
        self.header = chip.legacy_header
        self.target_id = chip.target_id
        self.addressing = 1 if chip.absolute_addresses else 2  # ADDR_MODE_ABS, ADDR_MODE_REL
        if self.word(0, "key_offset") > record_size(self.header):
            self.encryption = 1 if self.word(0, "key_offset") == records.BOUND_TO_DEVICE else -1
        inputs, outputs, knots = self._find_nodes()
        inputs = self._by_index(inputs, "input_num") if self.chip.input_nodes else [0]
        outputs = self._by_index(outputs, "output_num")
        self.nodes: "tuple[list[int], ...]" = (inputs, outputs, knots, [])

    def word(self, at: int, name: str) -> "Any":
        table = NODES[read_number(self.setup, at)] if at else self.header
        return read_field(self.setup, at, table, name)

    def _find_nodes(self) -> "tuple[list[int], list[int], list[int]]":
        found: "dict[int, list[int]]" = {records.OUTPUT: [], records.CPU: [], records.START: []}
        if self.chip.input_nodes:
            found[records.INPUT] = []
        at = record_size(self.header)
        for _ in range(_MAX_NODES):
            if at == len(self.setup):
                return found.get(records.INPUT, []), found[records.OUTPUT], found[records.CPU]
            kind = read_number(self.setup, at)
            if kind not in found:
                raise FormatError("the node at %#x has the unexpected kind %d" % (at, kind))
            found[kind].append(at)
            at = self._skip(at, kind)
        raise FormatError("a setup.bin has more than %d nodes" % _MAX_NODES)

    def _skip(self, at: int, kind: int) -> int:
        """The offset after a node of this kind and the nodes that belong to it."""
        end = at + record_size(NODES[kind])
        if read_number(self.setup, at) != kind or end > len(self.setup):
            raise FormatError("the node at %#x is cut short, or is not of kind %d" % (at, kind))
        if kind == records.CPU:
            count, child = self.word(at, "input_datanode_num") + 1, records.DATA
        elif kind in (records.OUTPUT, records.DATA):
            count, child = self.word(at, "supernum"), records.SUPER
        else:
            return end
        if not 0 < count < _MAX_NODES:
            raise FormatError("the node at %#x announces %d parts" % (at, count))
        for _ in range(count):
            end = self._skip(end, child)
        return end

    def _by_index(self, nodes: "list[int]", count_name: str) -> "list[int]":
        nodes.sort(key=lambda at: self.word(at, "index"))
        wrong = [at for index, at in enumerate(nodes) if self.word(at, "index") != index]
        if wrong or len(nodes) != self.word(0, count_name):
            raise FormatError("the indices of the nodes do not match the header's " + count_name)
        return nodes

    def own_segment(self, number: int) -> "tuple[int, int]":
        if number == 2:
            start = end = 0
            for at in self.nodes[OUTPUTS]:
                address = self._stored_address(at)
                start = min(start, address) if end else address
                end = max(end, address + self._tensor(at).size_bytes())
            return start, end - start
        name = (None, "input", None, "dram", "cmd", "weight", None)[number]
        return (self.word(0, name + "_start"), self.word(0, name + "_size")) if name else (0, 0)

    def items(self, kind: int) -> "list[int]":
        return self.nodes[kind]

    def tensor(self, item: int) -> StoredTensor:
        tensor = self._tensor(item)
        kind = read_number(self.setup, item)
        if not item:
            tensor.address = self.segment(1)[0]
        elif kind == records.INPUT:
            tensor.address = self.segment(1)[0] + self.word(item, "start")
        else:
            tensor.address = self._stored_address(item)
            if not self.chip.absolute_addresses and self.record is not None:
                tensor.address += self.segment(2 if kind == records.OUTPUT else 3)[0]
        return tensor

    def _stored_address(self, at: int) -> int:
        return self.word(at + record_size(NODES[read_number(self.setup, at)]), "addr")

    def _tensor(self, at: int) -> StoredTensor:
        if not at:
            names = "input_channel input_row input_col input_radix"
            number, size = 16, self.word(0, "input_size")
        elif read_number(self.setup, at) == records.INPUT:
            names = "channel row col radix"
            number, size = self.word(at, "format"), self.word(at, "size")
        else:
            names = "ch_length row_length col_length radix scale"
            number, size = self.word(at, "format"), 0
        words = [self.word(at, name) for name in names.split()]
        tensor = StoredTensor(self.chip, number, (1, words[0], words[1], words[2]), size)
        tensor.radix = words[3]
        if len(words) > 4:
            tensor.scale = words[4]
        return tensor

    def operands(self, knot: int, kind: int) -> "list[int]":
        nodes = [knot + record_size(NODES[records.CPU])]  # the output comes first
        if kind != INPUTS:
            return nodes
        for _ in range(self.word(knot, "input_datanode_num")):
            nodes.append(self._skip(nodes[-1], records.DATA))
        return nodes[1:]

    def operator(self, knot: int) -> "tuple[int, str, int, str]":
        from kneron_mdl.core.operator_codes import operator_code

        op_type = self.word(knot, "op_type")
        name = dict(records.KL520_OPERATORS).get(op_type, "unknown(%d)" % op_type)
        return operator_code(name) or 0, name, 0, "NONE"

    def options(self, knot: int) -> "dict[str, Any]":
        return {name: self.word(knot, name) for name in NODES[records.CPU].split()[2:]}

    def weights(self, knot: int) -> "list[Any]":
        return []
