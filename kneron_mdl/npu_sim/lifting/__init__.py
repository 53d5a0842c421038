"""Lifting: from a command stream back to layers on whole tensors.

The steps run once on memory that holds tags in place of bytes (`tracer`), which shows what part of
which tensor each of them reads. Bands of rows, passes of a kernel and chunks of channels then fall
together into the layers that the vendor's compiler had cut up. Where tiles are not bands,
`tile_tracer` follows single elements instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kneron_mdl import cpu_ops, dram_formats
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Graph, Operator, Value
from kneron_mdl.npu_sim.lifting.channels import (
    ChunkJoiner,
    drop_padding_channels,
    drop_unused_channels,
    find_families,
)
from kneron_mdl.npu_sim.lifting.naming import GraphWriter
from kneron_mdl.npu_sim.lifting.nodes import NotLiftable, Runs, TracedTensor, Traffic
from kneron_mdl.npu_sim.program import decode, decoder_class
from kneron_mdl.npu_sim.steps import Step, Stop
from kneron_mdl.parser import Knot, Model, Tensor, load
from kneron_mdl.parser.relocation import with_separate_buffers

if TYPE_CHECKING:
    from kneron_mdl.npu_sim.lifting.tile_tracer import TileTracer
    from kneron_mdl.npu_sim.lifting.tracer import Tracer

__all__ = ["Traffic", "dram_traffic", "lift"]


class _KnotRun(NamedTuple):
    """A knot, with the nodes made since the one before it."""

    after: Sequence[TracedTensor]
    knot: Knot
    operands: Sequence[Runs]
    results: Sequence[TracedTensor]


def lift(source: Any, model_id: int | None = None) -> Graph:
    """A model, or a file that `load` takes, as a fixed-point graph.

    Its k-th `Operator` is the model's k-th CPU knot, and runs without the model.
    """
    model = source if isinstance(source, Model) else load(source).model(model_id)
    return lift_steps(model, decode(model).steps)[0]


def dram_traffic(model: Model) -> dict[str, Traffic]:
    """What each layer of `lift(model)` moves between the NPU and DRAM, by layer name."""
    return lift_steps(model, decode(model).steps)[1]


@contextmanager
def _lifting(model: Model, place: str) -> Iterator[None]:
    try:
        yield
    except NotLiftable as reason:
        raise _refusal(model, place, reason) from None


def _refusal(model: Model, place: str, reason: NotLiftable) -> UnsupportedError:
    return UnsupportedError(f"model {model.id} cannot be lifted at {place}: {reason}")


def _value(tensor: Tensor) -> Value:
    return Value(tensor.shape, dram_formats.stored_dtype(tensor).name, tensor.scale, tensor.radix)


def _tracer(model: Model, in_bands: bool, shifts_apart: bool) -> "Tracer | TileTracer":
    """A model needs only one of the two, and importing the other would delay `run`."""
    if in_bands:
        from kneron_mdl.npu_sim.lifting.tracer import Tracer

        return Tracer(model, shifts_apart)
    from kneron_mdl.npu_sim.lifting.tile_tracer import TileTracer

    return TileTracer(model)


def lift_steps(model: Model, steps: Sequence[Step]) -> tuple[Graph, dict[str, Traffic]]:
    """The graph of a model's decoded steps, and the traffic of each of its layers by name."""
    model = with_separate_buffers(model)
    in_bands = decoder_class(model.target).works_in_bands
    try:
        return _lift(model, steps, in_bands, shifts_apart=False)
    except UnsupportedError:
        if in_bands:
            with suppress(UnsupportedError):
                return _lift(model, steps, in_bands, shifts_apart=True)
        raise


def _lift(
    model: Model, steps: Sequence[Step], in_bands: bool, shifts_apart: bool
) -> tuple[Graph, dict[str, Traffic]]:
    tracer, writer = _tracer(model, in_bands, shifts_apart), GraphWriter()

    def place(tensors: Sequence[Tensor], stem: str) -> list[TracedTensor]:
        with _lifting(model, stem):
            nodes = [tracer.place(t, f"{stem}_{i}") for i, t in enumerate(tensors)]
        writer.values.update((node.name, _value(t)) for node, t in zip(nodes, tensors, strict=True))
        return nodes

    def fetch(tensors: Sequence[Tensor], what: str) -> list[Runs]:
        with _lifting(model, what):
            return [tracer.fetch(tensor) for tensor in tensors]

    for node, tensor in zip(place(model.constants, "constant"), model.constants, strict=True):
        writer.constants[node.name] = dram_formats.unpack(tensor.data or b"", tensor, model.target)
    inputs = place(model.inputs, "input")
    knots: list[_KnotRun] = []
    for step in steps:
        if not isinstance(step, Stop):
            try:
                tracer.follow(step)
            except NotLiftable as reason:
                raise _refusal(model, f"the command at {step.offset:#x}", reason) from None
        else:
            knot, stem = model.cpu_knots[len(knots)], f"knot_{len(knots)}"
            operands = fetch(knot.inputs, f"the inputs of CPU knot {len(knots)}")
            knots.append(_KnotRun(tracer.take_nodes(), knot, operands, place(knot.outputs, stem)))
    outputs = fetch(model.outputs, "its outputs")

    traced = [*(k.after for k in knots), tracer.take_nodes()]
    needed = [*outputs, *(runs for k in knots for runs in k.operands)]
    families = None if in_bands else find_families([n for each in traced for n in each], needed)
    joiner = ChunkJoiner(families)  # bands have joined their own convolutions
    with _lifting(model, "its layers"):
        segments = list(map(joiner.join, traced))
    needed = list(map(joiner.moved, needed))
    trim = drop_unused_channels if in_bands else drop_padding_channels
    nodes = _live([node for segment in segments for node in segment], needed, trim)
    live = set(nodes)

    def leaving(runs: Runs, tensor: Tensor) -> str:
        name = writer.name_of(joiner.moved(runs))
        if not writer.values[name].scale:
            writer.values[name] = replace(
                writer.values[name], scale=tensor.scale, radix=tensor.radix
            )
        return name

    for index, segment in enumerate(segments):
        for node in filter(live.__contains__, segment):
            writer.add_node(node)
        for run in knots[index : index + 1]:
            names = list(map(leaving, run.operands, run.knot.inputs))
            results = tuple(node.name for node in run.results)
            writer.layers.append(_operator(run.knot, model.target, f"knot_{index}", names, results))
    results = tuple(map(leaving, outputs, model.outputs))
    graph = writer.graph(tuple(node.name for node in inputs), results)
    moved = {node.name: node.traffic for node in nodes}
    return graph, {layer.name: moved.get(layer.name, Traffic()) for layer in graph.layers}


def _live(
    nodes: Sequence[TracedTensor], needed: Sequence[Runs], trim: Callable[[TracedTensor, int], None]
) -> list[TracedTensor]:
    """The nodes that something reads, cut to the channels that are read."""
    used: dict[TracedTensor, int] = {}

    def mark(operands: Sequence[Runs]) -> None:
        for runs in operands:
            for node, _, stop in runs:
                used[node] = max(used.get(node, 0), stop)

    mark(needed)
    for node in reversed(nodes):
        if node in used:
            trim(node, used[node])
            mark(node.operands)
    return [node for node in nodes if node in used]


def _operator(
    knot: Knot, target: str, name: str, inputs: Sequence[str], outputs: tuple[str, ...]
) -> Operator:
    routine = cpu_ops.KnotRoutine(knot, target)
    return Operator(
        name, tuple(inputs), outputs, knot.operator, dict(knot.options), routine=routine
    )
