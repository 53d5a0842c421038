"""The front ends: ONNX, TFLite and the builder, each into a float `Graph`."""

import difflib
import os
from collections.abc import Mapping, Sequence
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
from kneron_mdl.compiler.importing.tracer import Shapes, Tracer, open_size_error
from kneron_mdl.compiler.rewrites import EXACT_REWRITES, REWRITES, Rewrite
from kneron_mdl.compiler.support import Verdict
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.graph import Graph

MAX_FILE_BYTES = 1 << 31  # both formats address their content with 31 bits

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
    return read_network(source, input_shapes, keep_on_host, (), target, REWRITES).graph


def check(
    source: Source,
    input_shapes: Shapes = None,
    *,
    end_at: Sequence[str] = (),
    target: str | Target = DEFAULT_TARGET,
) -> list[Verdict]:
    """Where each node of a model, or each layer of a `Graph`, can run on the target, and why.

    `end_at` names the tensors or nodes at which the model ends instead.
    """
    return list(read_for_chip(source, input_shapes, end_at, target).verdicts)


def read_network(
    source: Source,
    input_shapes: Shapes = None,
    keep_on_host: KeepOnHost | None = None,
    outputs: Sequence[str] = (),
    target: str | Target = DEFAULT_TARGET,
    rewrites: Sequence[Rewrite] = EXACT_REWRITES,
) -> Network:
    """Import a model, up to the tensors or nodes `outputs` if any are named.

    With the default `rewrites`, whatever the chip could only approximate stays on the host.
    """
    if isinstance(source, Graph) and not (input_shapes or keep_on_host or outputs):
        return place_graph(source, find_target(target), rewrites)
    tracer, own_outputs, files = _trace(source, input_shapes)
    ends = _ends(tracer, outputs) or own_outputs
    return replace(place(tracer, ends, find_target(target), rewrites, keep_on_host), files=files)


def read_for_chip(
    source: Source,
    input_shapes: Shapes,
    outputs: Sequence[str] = (),
    target: str | Target = DEFAULT_TARGET,
) -> Network:
    """Import a model that is to become a NEF.

    A fixed batch size becomes 1. If only the tail cannot take the given shapes, it is left out.
    """
    if isinstance(source, Graph) and not (input_shapes or outputs):
        shapes = {name: source.values[name].shape for name in source.inputs}
        if _unbatched(shapes) == shapes:
            return place_graph(source, find_target(target), REWRITES)
    tracer, own_outputs, files = _trace(source, input_shapes)
    if tracer.guessed_input:
        raise open_size_error(*tracer.guessed_input)
    shapes = {name: tracer.values[name].shape for name in tracer.inputs}
    if _unbatched(shapes) != shapes:
        input_shapes = _unbatched(shapes)
        tracer, own_outputs, files = _trace(source, input_shapes)
    ends, problem = _ends(tracer, outputs) or own_outputs, None
    lost = [tracer.untraced[name] for name in ends if name in tracer.untraced]
    if lost and input_shapes and not any(tensor.after_weights for tensor in lost):
        problem = f"the tail does not fit the input's new shape: {lost[0].error}"
        parts = (tracer.untraced[x].sources if x in tracer.untraced else (x,) for x in ends)
        ends = list(dict.fromkeys(name for part in parts for name in part))
    network = place(tracer, ends, find_target(target), REWRITES)
    return replace(network, files=files, tail_problem=problem)


def _unbatched(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {name: (1, *x[1:]) if len(x) in (2, 4) else x for name, x in shapes.items()}


def _ends(tracer: Tracer, names: Sequence[str]) -> list[str]:
    """The tensors that these names stand for. A tensor's name goes before a node's."""
    tensors = {*tracer.values, *tracer.untraced}
    ends: list[str] = []
    for name in names:
        if name not in tensors and name not in tracer.results:
            known = [x for item in tracer.results.items() for x in (item[0], *item[1])]
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"the model has no tensor {name!r} to end at, nor such a node{hint}")
        ends += [name] if name in tensors else tracer.results[name]
    return ends


def _trace(source: Source, shapes: Shapes) -> tuple[Tracer, list[str], tuple[Path, ...]]:
    if isinstance(source, Graph):
        from kneron_mdl.compiler.export import to_onnx

        source = to_onnx(source)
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
