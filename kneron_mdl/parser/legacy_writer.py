"""Writing the legacy setup.bin of the KL520 and the KL720."""

from kneron_mdl.core.chips import Chip, find_chip
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.core.records import (
    CPU,
    DATA,
    INPUT,
    KL520_OPERATORS,
    LEGACY_MAGIC,
    NODES,
    OUTPUT,
    START,
    SUPER,
    record_size,
)
from kneron_mdl.parser.legacy import SIZE_WORDS, parse_header, walk_nodes
from kneron_mdl.parser.model import Knot, Model, Tensor
from kneron_mdl.parser.relocation import Move
from kneron_mdl.parser.structs import Record, build_record
from kneron_mdl.parser.tensors import format_number


def legacy_obstacle(model: Model) -> str | None:
    """What the model has that a legacy setup.bin cannot say, if anything."""
    chip = find_chip(model.target)
    if not chip.legacy_header:
        return f"a model for the {model.target}"
    tensors = [*model.inputs, *model.outputs]
    for knot in model.cpu_knots:
        tensors += [*knot.inputs, *knot.outputs]
        if _op_type(knot) is None or len(knot.outputs) != 1 or not knot.inputs:
            return f"the CPU operator {knot.operator}"
    if model.constants:
        return "constant tensors"
    if any(len(tensor.radix) != 1 or len(tensor.scale) != 1 for tensor in tensors):
        return "per-channel quantisation"
    if any(len(tensor.shape) != 4 or tensor.shape[0] != 1 for tensor in tensors):
        return "a shape other than (1, C, H, W)"
    if any(tensor.scale[0] != 1 for tensor in model.inputs):
        return "an input scale other than 1"
    if not chip.input_nodes and [tensor.layout for tensor in model.inputs] != ["4W4C8B"]:
        return "any inputs but a single one in 4W4C8B"
    return None


def build_legacy(model: Model) -> bytes:
    """The legacy setup.bin of a model that has its final addresses."""
    if obstacle := legacy_obstacle(model):
        raise UnsupportedError(f"a legacy setup.bin cannot describe {obstacle}")
    chip = find_chip(model.target)
    header = _placed_fields(model, chip) | {
        "magic": LEGACY_MAGIC,
        "version": 1,
        "key_offset": 1,
        "input_size": model.segments["input"].size,
        "input_num": len(model.inputs),
        "output_num": len(model.outputs),
    }
    nodes = []
    if not chip.input_nodes:
        first = model.inputs[0]
        header |= {f"input_{axis}": length for axis, length in _input_axes(first).items()}
        header["input_radix"] = first.radix[0]
    else:
        nodes += [_input_node(model, chip, index) for index in range(len(model.inputs))]
    start = {"kind": START, "next_npu": 1}
    nodes.append(start)
    for knot in model.cpu_knots:
        nodes.append(_cpu_node(knot))
        for tensor in (*knot.outputs, *knot.inputs):
            nodes += _tensor_nodes(model, chip, tensor, {"kind": DATA})
        nodes.append(start)
    for index, tensor in enumerate(model.outputs):
        nodes += _tensor_nodes(model, chip, tensor, {"kind": OUTPUT, "index": index})
    records = (build_record(NODES[node["kind"]], node) for node in nodes)
    return build_record(chip.legacy_header, header) + b"".join(records)


def patch_legacy(model: Model, move: Move) -> bytes:
    """The model's own setup.bin with new addresses and lengths, and all else as it was."""
    chip = find_chip(model.target)
    header = parse_header(model.setup, chip) | _placed_fields(model, chip)
    parts = [build_record(chip.legacy_header, header)]
    for offset, node in walk_nodes(model.setup, chip):
        if chip.absolute_addresses and node["kind"] == SUPER:
            parts.append(build_record(NODES[SUPER], node | {"addr": move(node["addr"])}))
        else:
            parts.append(bytes(model.setup[offset : offset + record_size(NODES[node["kind"]])]))
    return b"".join(parts)


def _placed_fields(model: Model, chip: Chip) -> Record:
    prefixes = {"work": "dram", "commands": "cmd", "weights": "weight"}
    fields = {prefix + "_size": model.segments[name].size for name, prefix in prefixes.items()}
    if chip.absolute_addresses:
        prefixes["input"] = "input"
        fields |= {p + "_start": model.segments[name].address for name, p in prefixes.items()}
    return fields


def _input_axes(tensor: Tensor) -> Record:
    return dict(zip(("channel", "row", "col"), tensor.shape[1:], strict=True))


def _input_node(model: Model, chip: Chip, index: int) -> Record:
    tensor = model.inputs[index]
    return _input_axes(tensor) | {
        "kind": INPUT,
        "index": index,
        "format": format_number(chip, tensor.layout),
        "start": tensor.address - model.segments["input"].address,
        "size": tensor.size,
        "radix": tensor.radix[0],
    }


def _op_type(knot: Knot) -> int | None:
    if knot.op_type is not None:
        return knot.op_type
    if knot.operator in ("Upsample", "Resize"):
        return 100 if knot.options.get("mode", "nearest") == "nearest" else 101
    return next((number for number, name in KL520_OPERATORS if name == knot.operator), None)


def _cpu_node(knot: Knot) -> Record:
    node = {name: knot.options[name] for name in SIZE_WORDS if name in knot.options}
    for side, tensor in (("in", knot.inputs[0]), ("out", knot.outputs[0])):
        names = (f"{side}_ch", f"{side}_row", f"{side}_col")
        node = dict(zip(names, tensor.shape[1:], strict=True)) | node
    return node | {"kind": CPU, "input_datanode_num": len(knot.inputs), "op_type": _op_type(knot)}


def _tensor_nodes(model: Model, chip: Chip, tensor: Tensor, node: Record) -> list[Record]:
    lengths = dict(zip(("ch_length", "row_length", "col_length"), tensor.shape[1:], strict=True))
    address = tensor.address
    if not chip.absolute_addresses:
        address -= model.segments["output" if node["kind"] == OUTPUT else "work"].address
    described = {
        "supernum": 1,
        "format": format_number(chip, tensor.layout),
        "radix": tensor.radix[0],
        "scale": tensor.scale[0],
    }
    return [node | described | lengths, {"kind": SUPER, "addr": address} | lengths]
