"""A file's description as facts and tables of text, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence
from typing import Any

from kneron_mdl._support.text import shape_text
from kneron_mdl.analysis.inspection import Description
from kneron_mdl.reports.tables import Table

Fact = tuple[str, str]

_LEVELS = {
    "board": "board (equals results published from real boards)",
    "vendor": "vendor (equals the vendor's own reader)",
    "spec": "spec (from documentation or inference; not confirmed)",
}
_MAX_LISTED = 12
_LEGACY_SIZES = ("in_", "out_", "h_pad", "w_pad", "kernel_", "stride_")


def file_facts(file: Description) -> list[Fact]:
    facts = {
        "Chip": file["target"],
        "Generation": file["firmware"],
        "Toolchain": file["toolchain_version"].strip(),
        "Compiler": file["compiler_version"].strip(),
        "Platform": file["platform"],
        "Solution": f"{file['solution_id']} {file['solution_tag']}".strip(),
        "Schema": any(file["schema_version"]) and ".".join(map(str, file["schema_version"])),
        "KN number": file["kn_number"] and f"{file['kn_number']:#x}",
        "CRC": file["crc"] and f"{file['crc']:#010x}",
    }
    return [(name, value) for name, value in facts.items() if value]


def model_title(model: Description) -> str:
    return f"Model {model['id']}" + (f": {model['name']}" if model["name"] else "")


def model_facts(model: Description) -> list[Fact]:
    evidence = model["evidence"]
    facts = [
        ("Version", model["version_text"] or str(model["version"])),
        ("Addressing", model["addressing"]),
        ("Encryption", model["encryption"]),
        ("Evidence, tables", _LEVELS[evidence["description"]]),
    ]
    if model["runnable"]:
        has_exceptions = model["unconfirmed"] and evidence["simulation"] != "spec"
        exception = ", except as follows" if has_exceptions else ""
        claim = f"; {evidence['claim']}" if "claim" in evidence else ""
        facts.append(("Evidence, simulator", _LEVELS[evidence["simulation"]] + claim + exception))
    else:
        facts.append(("Simulator", f"cannot run it: {model['not_runnable_because']}"))
    for label, key in (("Unknown", "missing_features"), ("Unconfirmed", "unconfirmed")):
        for use in model[key]:
            count = len(use["layers"])
            where = f"in {count} place(s), first in the command at {use['first_offset']:#x}"
            facts.append((label, f"{use['feature']} ({where})"))
    return facts


def number_text(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _span(values: Sequence[Any]) -> str:
    if len(values) < 2:
        return "".join(map(number_text, values))
    numbers = [float(value) for value in values]
    return f"{min(numbers):.7g} to {max(numbers):.7g} ({len(values)})"


def labelled_tensors(model: Description) -> Iterator[tuple[str, Description]]:
    for role in ("input", "output", "constant"):
        for tensor in model[role + "s"]:
            yield f"{role} {tensor['index']}", tensor


def tensor_table(model: Description) -> Table:
    rows = [
        (
            label,
            tensor["name"],
            shape_text(tensor["shape"]),
            shape_text(tensor["onnx_shape"]) if tensor["onnx_shape"] != tensor["shape"] else "",
            tensor["layout"],
            _span(tensor["radix"]),
            _span(tensor["scale"]),
            f"{tensor['address']:#x}",
            f"{tensor['size']:,}",
        )
        for label, tensor in labelled_tensors(model)
    ]
    columns = ("Tensor", "Name", "Shape", "ONNX shape", "Layout", ">Radix", ">Scale", ">Address")
    return Table("Tensors", (*columns, ">Bytes"), rows).without_empty_columns()


def segment_table(model: Description) -> Table:
    segments = sorted(model["segments"].items(), key=lambda item: item[1]["address"])
    rows = [
        (name, f"{s['address']:#x}", f"{s['address'] + s['size']:#x}", f"{s['size']:,}")
        for name, s in segments
    ]
    return Table("Memory", ("Segment", ">Start", ">End", ">Bytes"), rows)


def knot_table(model: Description) -> Table:
    rows = [
        (
            str(index),
            knot["operator"],
            knot["name"],
            _options_text(knot),
            ", ".join(shape_text(each["shape"]) for each in knot["inputs"] + knot["weights"]),
            ", ".join(shape_text(each["shape"]) for each in knot["outputs"]),
            {True: "yes", False: "no", None: "not known"}[knot["in_stock_firmware"]],
        )
        for index, knot in enumerate(model["cpu_knots"])
    ]
    columns = (">Knot", "Operator", "Name", "Options", "Operands", "Results", "Stock firmware")
    return Table("CPU knots", columns, rows).without_empty_columns()


def _options_text(knot: Description) -> str:
    options = knot["options"]
    if knot["op_type"] is not None:
        kept = {key: value for key, value in options.items() if not key.startswith(_LEGACY_SIZES)}
        options = {"op_type": knot["op_type"], **kept}
    return ", ".join(f"{name}={_option_text(value)}" for name, value in options.items())


def _option_text(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("operator") or value["name"])
    if isinstance(value, list):
        more = ["..."] * (len(value) > _MAX_LISTED)
        return "[" + " ".join([*map(_option_text, value[:_MAX_LISTED]), *more]) + "]"
    return number_text(value)


def core_table(model: Description) -> Table:
    columns = ("Core", "Kind", "After", ">Command bytes", ">Weight bytes", "Operators")
    return Table("Cores", columns, list(_core_rows(model["cores"], 0))).without_empty_columns()


def _core_rows(cores: list[Description], depth: int) -> Iterator[tuple[str, ...]]:
    for core in cores:
        yield (
            "> " * depth + str(core["id"]),
            core["kind"] + (f" x{core['max_trip_count']}" if core["max_trip_count"] else ""),
            ", ".join(map(str, core["dependencies"])),
            _count(core["command_bytes"]),
            _count(core["weight_bytes"]),
            ", ".join(core["operators"]),
        )
        yield from _core_rows(core["cores"], depth + 1)


def layer_table(layers: list[Description]) -> Table:
    rows = [
        (
            layer["name"],
            layer["type"],
            ", ".join(layer["inputs"]),
            shape_text(layer["shape"]),
            ", ".join(filter(None, [layer["details"], *_output_labels(layer)])),
            _count(layer["weights"]),
            _count(layer["macs"]),
        )
        for layer in layers
    ]
    weights, macs = (sum(layer[key] for layer in layers) for key in ("weights", "macs"))
    title = f"{len(layers)} layers, {weights:,} weights, {macs:,} multiply-accumulates"
    if not any(layer["outputs"] for layer in layers):
        title = f"{len(layers)} layers in the order of their commands; a tiled one may repeat"
    return Table(title, ("Layer", "Type", "Reads", "Result", "Details", ">Weights", ">MACs"), rows)


def _output_labels(layer: Description) -> list[str]:
    return [f"output {index}" for index in layer["model_outputs"]]


def _count(number: int) -> str:
    return f"{number:,}" if number else ""
