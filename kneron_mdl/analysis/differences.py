"""What differs between two builds, by meaning. Addresses and checksums are no differences."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kneron_mdl import npu_sim, parser
from kneron_mdl.analysis.inspection import plain
from kneron_mdl.analysis.layer_differences import array_change, layer_changes
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import Error
from kneron_mdl.graph import Graph
from kneron_mdl.parser import Knot, Model, Segment, Tensor
from kneron_mdl.parser.kne import all_cores
from kneron_mdl.parser.reader import Source
from kneron_mdl.parser.relocation import portable_commands

Change = tuple[str, str]  # what it is about, and how it changed

_HEADER_FIELDS = (
    *("toolchain_version", "compiler_version", "platform", "schema_version"),
    *("encryption_mode", "kn_number", "solution_id", "solution_tag"),
)
_MODEL_FIELDS = (
    *("id", "name", "version", "generation", "addressing", "encryption"),
    *("core_order", "run_value"),
)
_TENSOR_FIELDS = ("name", "shape", "layout", "onnx_shape", "onnx_to_npu_axes", "strides")


@dataclass(frozen=True)
class Difference:
    model_id: int | None  # in the first file, if the model is there; None for the file itself
    subject: str
    change: str


def diff(first: Source, second: Source) -> list[Difference]:
    """Compare two files. Models are paired by id, or with each other if each file has one."""
    a, b = parser.load(first), parser.load(second)
    changes = list(_fields("file", a, b, ("target",)))
    if a.kind == b.kind:
        changes += _fields("file", a.header, b.header, _HEADER_FIELDS)
    if a.buffers and b.buffers:
        changes += _buffer_changes(a.buffers, b.buffers)
    found = [Difference(None, *change) for change in changes]
    others = {model.id: model for model in b.models}
    if len(a.models) == len(b.models) == 1:
        others = {a.models[0].id: b.models[0]}
    for model in a.models:
        if other := others.pop(model.id, None):
            changes = list(_model_changes(model, other))
            # Only a NEF has this label, which usually repeats the number.
            has_label = any(m.version_text not in ("", str(m.version)) for m in (model, other))
            if a.kind == b.kind and has_label:
                changes += _fields("model", model, other, ("version_text",))
            found += (Difference(model.id, *change) for change in changes)
        else:
            found.append(Difference(model.id, "model", "only in the first file"))
    return found + [Difference(key, "model", "only in the second file") for key in others]


def _fields(subject: str, a: object, b: object, names: Sequence[str]) -> Iterator[Change]:
    for name in names:
        before, after = plain(getattr(a, name)), plain(getattr(b, name))
        if before != after:
            yield subject, f"{name.replace('_', ' ')} {_shown(before)} -> {_shown(after)}"


def _buffer_changes(a: Mapping[str, Segment], b: Mapping[str, Segment]) -> Iterator[Change]:
    """The buffers in a KNE's header, which nothing else shows."""
    for name in {**a, **b}:
        before, after = (
            f"{side[name].size} bytes at {side[name].address:#x}" if name in side else "none"
            for side in (a, b)
        )
        if before != after:
            yield "file", f"{name} buffer {before} -> {after}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return "(" + ", ".join(map(_shown, value)) + ")"
    return repr(value.strip()) if isinstance(value, str) else str(value)


def _model_changes(a: Model, b: Model) -> Iterator[Change]:
    yield from _fields("model", a, b, _MODEL_FIELDS)
    if a.generation == b.generation == "kne":
        yield from _fields("model", a, b, ("schema_version",))
    graph_a, graph_b = _graph(a), _graph(b)
    origins = (_origins(graph_a), _origins(graph_b))
    yield from _tensor_list_changes("input", a.inputs, b.inputs)
    yield from _tensor_list_changes("output", a.outputs, b.outputs, origins)
    yield from _tensor_list_changes("constant", a.constants, b.constants)
    yield from _knot_changes(a.cpu_knots, b.cpu_knots)
    if "work" in a.segments and "work" in b.segments:
        before, after = (model.segments["work"].size + model.spare_bytes for model in (a, b))
        if before != after:
            yield "work buffer", f"{before} bytes -> {after} bytes"
    in_layers = list(layer_changes(graph_a, graph_b)) if graph_a and graph_b else []
    yield from in_layers
    if not in_layers:
        remark = "; the layers compute the same" if graph_a and graph_b else ""
        if change := _bytes_change(_stored(a, "weights"), _stored(b, "weights")):
            yield "weights", change + remark
        if not _same_commands(a, b):
            change = _bytes_change(_stored(a, "commands"), _stored(b, "commands"))
            yield "commands", (change or "they reach other parts of the buffers") + remark


def _graph(model: Model) -> Graph | None:
    try:
        parser.require_runnable(model)
        return npu_sim.lift(model)
    except Error:
        return None


def _origins(graph: Graph | None) -> dict[int, bytes]:
    """For each output, a digest of the weights that lead to it, to tell look-alikes apart."""
    if graph is None:
        return {}
    digests: dict[str, bytes] = {}
    for layer in graph.layers:
        digest = hashlib.sha256(np.asarray(getattr(layer, "weights", 0)).tobytes())
        digest.update(b"".join(digests.get(name, b"") for name in layer.inputs))
        digests.update(dict.fromkeys(layer.outputs, digest.digest()))
    return {index: digests.get(name, b"") for index, name in enumerate(graph.outputs)}


def _pairs(
    a: Sequence[Tensor], b: Sequence[Tensor], origins: Sequence[Mapping[int, bytes]]
) -> dict[int, int]:
    """Which tensor of `b` each of `a` became. The surest signs are tried first."""

    # `side` is 0 or 1, for the file. It stands in for a missing sign, so that nothing matches.
    def origin(tensor: Tensor, side: int) -> bytes | int:
        return origins[side].get(tensor.index, side)

    keys: list[Callable[[Tensor, int], Hashable]] = [
        lambda tensor, side: tensor.name or side,
        lambda tensor, side: (tensor.shape, origin(tensor, side), tensor.index),
        lambda tensor, side: (tensor.shape, origin(tensor, side)),
        lambda tensor, side: (tensor.shape, tensor.radix, tensor.scale, tensor.index),
        lambda tensor, side: (tensor.shape, tensor.radix, tensor.scale),
        lambda tensor, side: (tensor.shape, tensor.index),
        lambda tensor, side: tensor.shape,
        lambda tensor, side: tensor.index,
    ]
    pairs: dict[int, int] = {}
    for key in keys:
        free: dict[Hashable, list[int]] = {}
        for index in sorted(set(range(len(b))) - set(pairs.values()), reverse=True):
            free.setdefault(key(b[index], 1), []).append(index)
        for index, tensor in enumerate(a):
            if index not in pairs and (candidates := free.get(key(tensor, 0))):
                pairs[index] = candidates.pop()
    return dict(sorted(pairs.items()))


def _tensor_list_changes(
    role: str,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    origins: Sequence[Mapping[int, bytes]] = ({}, {}),
) -> Iterator[Change]:
    pairs = _pairs(a, b, origins)
    if moves := [f"{old} -> {new}" for old, new in pairs.items() if old != new]:
        yield f"{role} order", ", ".join(moves)
    for old, new in pairs.items():
        yield from _tensor_changes(f"{role} {old}", a[old], b[new])
    for tensors, paired, file in ((a, set(pairs), "first"), (b, set(pairs.values()), "second")):
        for index, tensor in enumerate(tensors):
            if index not in paired:
                yield f"{role} {index}", f"shape {tensor.shape}, only in the {file} file"


def _tensor_changes(subject: str, a: Tensor, b: Tensor) -> Iterator[Change]:
    yield from _fields(subject, a, b, _TENSOR_FIELDS)
    if max(len(a.radix), len(b.radix)) > 1:
        yield from _fields(subject, a, b, ("quantized_axis",))
    for name in ("radix", "scale"):
        before, after = np.array(getattr(a, name), float), np.array(getattr(b, name), float)
        if change := array_change(before, after):
            yield subject, f"quantisation: {name} {change}"
    if change := _bytes_change(a.data or b"", b.data or b""):
        yield subject, f"data: {change}"


def _knot_changes(a: Sequence[Knot], b: Sequence[Knot]) -> Iterator[Change]:
    operators_a, operators_b = ([knot.operator for knot in knots] for knots in (a, b))
    if operators_a != operators_b:
        yield "CPU knots", f"{_shown(operators_a)} -> {_shown(operators_b)}"
    for index, (old, new) in enumerate(zip(a, b, strict=False)):
        if old.operator != new.operator:
            break
        subject = f"knot {index} ({old.operator})"
        yield from _fields(subject, old, new, ("name", "op_type", "direct_fp", "operand_order"))
        for name in {**old.options, **new.options}:
            before, after = plain(old.options.get(name)), plain(new.options.get(name))
            if before != after:
                yield subject, f"{name} {_shown(before)} -> {_shown(after)}"
        yield from _tensor_list_changes(f"{subject} input", old.inputs, new.inputs)
        yield from _tensor_list_changes(f"{subject} output", old.outputs, new.outputs)
        if _constant_operands(old) != _constant_operands(new):
            yield subject, "its constant operands differ"


def _constant_operands(knot: Knot) -> list[tuple[Any, ...]]:
    return [(each.shape, each.dtype, each.data) for each in knot.weights]


def _stored(model: Model, part: str) -> bytes | memoryview:
    if model.cores:
        return b"".join(getattr(core, part) for core in all_cores(model.cores))
    data: memoryview = getattr(model, part)
    return data


def _bytes_change(a: bytes | memoryview, b: bytes | memoryview) -> str | None:
    if len(a) != len(b):
        return f"{len(a)} bytes -> {len(b)} bytes"
    count = np.count_nonzero(np.frombuffer(a, np.uint8) != np.frombuffer(b, np.uint8))
    return f"{count} of {len(a)} bytes differ" if count else None


def _same_commands(a: Model, b: Model) -> bool:
    hold_addresses = a.target == b.target and find_chip(a.target).absolute_addresses
    if hold_addresses and a.commands and b.commands:
        try:
            return portable_commands(a) == portable_commands(b)
        except Error:
            pass  # encrypted or damaged: only the bytes can be compared
    return _bytes_change(_stored(a, "commands"), _stored(b, "commands")) is None
