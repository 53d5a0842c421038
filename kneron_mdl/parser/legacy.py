"""Reading the legacy setup.bin of the KL520 and the KL720."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kneron_mdl.core import records
from kneron_mdl.core.chips import Chip
from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import CPU, DATA, INPUT, NODES, OUTPUT, START, SUPER, record_size
from kneron_mdl.parser.model import Knot, Model, Segment, Tensor
from kneron_mdl.parser.nef import EMPTY
from kneron_mdl.parser.structs import Record, parse_record
from kneron_mdl.parser.tensors import checked_segment, completed, layout_name, segment_at

MAX_NODES = 5000
HEADER_PREFIXES = {"input": "input", "work": "dram", "commands": "cmd", "weights": "weight"}
SIZE_WORDS = NODES[CPU].split()[3:]
_NODE_NAMES = ("start", "CPU", "output", "data", "super", "input")
_UPSAMPLE_MODES = {100: "nearest", 101: "bilinear"}


def is_legacy(setup: memoryview) -> bool:
    """Whether a setup.bin is of the legacy kind, rather than FlatBuffers."""
    return len(setup) >= 4 and records.read_number(setup, 0) == records.LEGACY_MAGIC


def parse_header(setup: memoryview, chip: Chip) -> Record:
    """The header's fields, by name."""
    if not chip.legacy_header:
        raise FormatError(f"it has the legacy layout, which the {chip.name} never uses")
    return parse_record(chip.legacy_header, setup, 0, "the header")


def walk_nodes(setup: memoryview, chip: Chip) -> Iterator[tuple[int, Record]]:
    """Each node with its offset."""
    offset = record_size(chip.legacy_header)
    for _ in range(MAX_NODES):
        if offset == len(setup):
            return
        kind = records.read_number(setup, offset)
        if kind >= len(NODES) or (kind == INPUT and not chip.input_nodes):
            raise FormatError(f"the node at {offset:#x} is of the unknown kind {kind}")
        what = f"the {_NODE_NAMES[kind]} node at {offset:#x}"
        yield offset, parse_record(NODES[kind], setup, offset, what)
        offset += record_size(NODES[kind])
    raise FormatError(f"it has more than {MAX_NODES} nodes")


def parse_legacy(setup: memoryview, chip: Chip, segments: Mapping[str, Segment] | None) -> Model:
    """The model that `setup` describes. `segments` are those of its fw_info.bin record."""
    header = parse_header(setup, chip)
    reader = _Reader(setup, chip, segments or _header_segments(header))
    if not chip.input_nodes:
        reader.add_header_input(header)
    reader.read_nodes()
    inputs = _by_index(reader.inputs, header.get("input_num", 1), "input")
    outputs = _by_index(reader.outputs, header["output_num"], "output")
    if segments is None:
        start = min((tensor.address for tensor in outputs), default=0)
        end = max((tensor.address + tensor.size for tensor in outputs), default=0)
        segments = {**reader.segments, "output": checked_segment("output", start, end - start)}
    encrypted = header["key_offset"] > record_size(chip.legacy_header)
    mode = "efuse" if header["key_offset"] == records.BOUND_TO_DEVICE else "unknown"
    return Model(
        id=0,
        target=chip.name,
        inputs=inputs,
        outputs=outputs,
        segments=segments,
        commands=EMPTY,
        weights=EMPTY,
        cpu_knots=tuple(reader.knots),
        encrypted=encrypted,
        encryption=mode if encrypted else "none",
        addressing="absolute" if chip.absolute_addresses else "relative",
        setup=setup,
        obstacles=tuple(dict.fromkeys(reader.obstacles)),
    )


def _header_segments(header: Record) -> dict[str, Segment]:
    return {
        name: checked_segment(name, header[prefix + "_start"], header[prefix + "_size"])
        for name, prefix in HEADER_PREFIXES.items()
    }


def _by_index(tensors: list[Tensor], count: int, role: str) -> tuple[Tensor, ...]:
    if len(tensors) != count:
        raise FormatError(f"the header announces {count} {role}s but {len(tensors)} follow")
    ordered = sorted(tensors, key=lambda tensor: tensor.index)
    for index, tensor in enumerate(ordered):
        if tensor.index != index:
            raise FormatError(f"there are {count} {role}s but none has the index {index}")
    return tuple(ordered)


class _Reader:
    def __init__(self, setup: memoryview, chip: Chip, segments: Mapping[str, Segment]) -> None:
        self.chip = chip
        self.segments = segments
        self.nodes = deque(walk_nodes(setup, chip))
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.knots: list[Knot] = []
        self.obstacles: list[str] = []

    def add_header_input(self, header: Record) -> None:
        shape = (1, header["input_channel"], header["input_row"], header["input_col"])
        address = self.segments["input"].address
        tensor = Tensor("", shape, "4W4C8B", (header["input_radix"],), (1.0,), address)
        self.inputs.append(completed(replace(tensor, segment="input"), self.chip))

    def read_nodes(self) -> None:
        while self.nodes:
            offset, node = self.nodes.popleft()
            if node["kind"] == INPUT:
                self.inputs.append(self.input(node))
            elif node["kind"] == OUTPUT:
                self.outputs.append(self.tensor(node, "output"))
            elif node["kind"] == CPU:
                self.knots.append(self.knot(node))
            elif node["kind"] != START:
                name = _NODE_NAMES[node["kind"]]
                raise FormatError(f"the {name} node at {offset:#x} belongs to no other node")

    def take(self, kind: int) -> Record:
        if not self.nodes:
            raise FormatError(f"it ends where a {_NODE_NAMES[kind]} node should follow")
        offset, node = self.nodes.popleft()
        if node["kind"] != kind:
            raise FormatError(
                f"the node at {offset:#x} is of kind {_NODE_NAMES[node['kind']]}, "
                f"where a {_NODE_NAMES[kind]} node should be"
            )
        return node

    def address(self, stored: int, segment: str) -> int:
        if self.chip.absolute_addresses or segment not in self.segments:
            return stored
        return self.segments[segment].address + stored

    def input(self, node: Record) -> Tensor:
        tensor = Tensor(
            name="",
            shape=(1, node["channel"], node["row"], node["col"]),
            layout=layout_name(self.chip, node["format"]),
            radix=(node["radix"],),
            scale=(1.0,),
            address=self.address(node["start"], "input"),
            size=node["size"],
            index=node["index"],
            segment="input",
        )
        return completed(tensor, self.chip)

    def tensor(self, node: Record, segment: str) -> Tensor:
        pieces = [self.take(SUPER) for _ in range(node["supernum"])]
        if not pieces:
            raise FormatError("a tensor has no super node, and so no address")
        if len(pieces) > 1:
            self.obstacles.append("a tensor is stored in several pieces, which is not understood")
        address = self.address(pieces[0]["addr"], segment)
        if node["kind"] == DATA and self.chip.absolute_addresses:
            segment = segment_at(address, self.segments)
        tensor = Tensor(
            name="",
            shape=(1, node["ch_length"], node["row_length"], node["col_length"]),
            layout=layout_name(self.chip, node["format"]),
            radix=(node["radix"],),
            scale=(node["scale"],),
            address=address,
            index=node.get("index", 0),
            segment=segment,
        )
        return completed(tensor, self.chip)

    def knot(self, node: Record) -> Knot:
        from kneron_mdl.core.operator_codes import operator_code

        output = self.tensor(self.take(DATA), "work")
        inputs = tuple(
            replace(self.tensor(self.take(DATA), "work"), index=index)
            for index in range(node["input_datanode_num"])
        )
        op_type = node["op_type"]
        options = {name: node[name] for name in SIZE_WORDS}
        if op_type in _UPSAMPLE_MODES:
            options["mode"] = _UPSAMPLE_MODES[op_type]
        if not self.chip.legacy_knots:
            self.obstacles.append(
                f"it has a CPU node in a legacy {self.chip.name} setup.bin, whose operator numbers "
                "and addresses are not known; the stock firmware refuses it too"
            )
        operator = dict(records.KL520_OPERATORS).get(op_type, f"unknown({op_type})")
        opcode = operator_code(operator) or 0
        return Knot("", operator, opcode, inputs, (output,), options, op_type=op_type)
