"""The front ends: ONNX, TFLite and the builder, each into a float `Graph`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.guard import note_input
from kneron_mdl._support.sniffing import sniff
from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.importing.builder import Builder
from kneron_mdl.compiler.importing.network import KeepOnHost, Network, place, place_graph
from kneron_mdl.compiler.importing.onnx_reader import external_files, parse_onnx, trace_onnx
from kneron_mdl.compiler.importing.operations import trace_operations
from kneron_mdl.compiler.importing.tracer import Shapes, Tracer
from kneron_mdl.compiler.rewrites import EXACT_REWRITES, Rewrite
from kneron_mdl.compiler.support import Verdict
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.graph import Graph

MAX_FILE_BYTES = 1 << 31  # both formats address their content with 31 bits
_FOR_A_NEF = EXACT_REWRITES

Source = PathLike | bytes | bytearray | memoryview | onnx.ModelProto | Graph | Builder


def import_model(
    source: Source,
    input_shapes: Shapes = None,
    keep_on_host: KeepOnHost | None = None,
    *,
    target: str | Target = DEFAULT_TARGET,
) -> Graph:
    """A float graph with the inputs and outputs of an ONNX, TFLite or built model.

    What the target cannot do stays an `Operator`. `input_shapes` is one shape, or shapes by input
    name, in the model's own layout. `keep_on_host(name, op_type)` picks more nodes to stay so.
    """
    return read_network(
        source, input_shapes, keep_on_host, target=target, rewrites=_FOR_A_NEF
    ).graph


def check(
    source: Source, input_shapes: Shapes = None, *, target: str | Target = DEFAULT_TARGET
) -> list[Verdict]:
    """Where each node of a model, or each layer of a `Graph`, can run on the target, and why."""
    return list(read_network(source, input_shapes, target=target, rewrites=_FOR_A_NEF).verdicts)


def read_network(
    source: Source,
    input_shapes: Shapes = None,
    keep_on_host: KeepOnHost | None = None,
    outputs: Sequence[str] = (),
    target: str | Target = DEFAULT_TARGET,
    rewrites: Sequence[Rewrite] = EXACT_REWRITES,
) -> Network:
    """Import a model, up to the tensors `outputs` if any are named.

    With the default `rewrites`, whatever the chip could only approximate stays on the host.
    """
    target = find_target(target)
    if isinstance(source, Graph):
        if not (input_shapes or keep_on_host or outputs):
            return place_graph(source, target, rewrites)
        from kneron_mdl.compiler.export import to_onnx

        source = to_onnx(source)
    tracer, own_outputs, files = _trace(source, input_shapes)
    for name in outputs:
        if name not in tracer.values:
            raise InputError(f"the model has no tensor {name!r} to end at")
    return replace(
        place(tracer, outputs or own_outputs, target, rewrites, keep_on_host), files=files
    )


def read_for_chip(
    source: Source,
    input_shapes: Shapes,
    outputs: Sequence[str] = (),
    target: str | Target = DEFAULT_TARGET,
) -> Network:
    """Like `read_network`, but a fixed batch size becomes 1, as on the chip."""
    network = read_network(source, input_shapes, None, outputs, target, _FOR_A_NEF)
    shapes = {name: network.graph.values[name].shape for name in network.graph.inputs}
    batched = {name: (1, *x[1:]) for name, x in shapes.items() if len(x) in (2, 4) and x[0] > 1}
    return (
        read_network(source, shapes | batched, None, outputs, target, _FOR_A_NEF)
        if batched
        else network
    )


def _trace(source: Source, shapes: Shapes) -> tuple[Tracer, list[str], tuple[Path, ...]]:
    if isinstance(source, Builder):
        return *trace_operations(source.model, shapes), ()
    if isinstance(source, onnx.ModelProto):
        return *trace_onnx(source, None, shapes), ()
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is None and not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"expected a path, bytes or a model, not {type(source).__name__}")
    data = _read(path) if path else bytes(source)  # type: ignore[arg-type]
    kind = sniff(data)
    if kind and kind.name == "tflite":
        from kneron_mdl.compiler.importing.tflite_reader import read_tflite

        return *trace_operations(read_tflite(data), shapes), (path,) if path else ()
    model = parse_onnx(data)
    if model is None:
        what = str(kind) if kind and kind.name != "text" else "neither an ONNX nor a TFLite model"
        if kind and kind.name == "onnx":
            what = "a damaged ONNX model; was the download cut short?"
        raise FormatError(f"{path or 'the model'} is {what}")
    files = (path, *external_files(model, path.parent)) if path else ()
    for file in files:
        note_input(file)
    return *trace_onnx(model, path and path.parent, shapes), files


def _read(path: Path) -> bytes:
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}; expected an ONNX or TFLite model")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UnsupportedError(f"{path} is larger than the 2 GiB that ONNX and TFLite allow")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
