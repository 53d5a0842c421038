"""From fixed-point graphs to a NEF, and the report on it."""

from collections.abc import Mapping, Sequence

from kneron_mdl import parser
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.targets.base import PREFERENCES, Compiled, ModelReport
from kneron_mdl.compiler.targets.kl520 import tiling
from kneron_mdl.compiler.targets.kl520.emit import Emitter
from kneron_mdl.compiler.targets.kl520.knots import OPERATOR_NAMES, knot_number
from kneron_mdl.compiler.targets.kl520.lower import Lowered, lower
from kneron_mdl.compiler.targets.kl520.memory import WorkBuffer, plan_work_buffer
from kneron_mdl.compiler.targets.kl520.ops import Op, Tensor
from kneron_mdl.core.chips import KL520
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph import Graph, Operator

_EFFORTS = {
    "performance": tiling.Effort(longest_whole=96, longest_banded=20, patience=1),
    "memory": tiling.Effort(longest_whole=96, longest_banded=28, patience=8),
    "compile-time": tiling.Effort(longest_whole=12, longest_banded=2, patience=0),
}
# The planner's estimate of the work buffer is rough, so "memory" tries limits around the lowest.
_MEMORY_SLACK = (1.0, 1.05, 1.1, 1.2, 1.35, 1.5, 2.0)
_MAX_COMMAND_BYTES = (1 << 20) - 1  # what the NPU's length register holds
_MAX_SEGMENT_BYTES = 1 << 28


def generate(
    graphs: Mapping[int, Graph],
    preference: str = "performance",
    *,
    version: int = 0,
    progress: Progress | None = None,
) -> Compiled:
    """Compile fixed-point graphs, given by model id, into one KL520 NEF.

    `preference` is "performance" (least DRAM traffic), "memory" (smallest work buffer) or
    "compile-time". It never changes a result.
    """
    if preference not in _EFFORTS:
        raise InputError(f"unknown preference {preference!r}; choose from {', '.join(PREFERENCES)}")
    built = [_build(key, graph, preference, version, progress) for key, graph in graphs.items()]
    nef = parser.build_nef([model for model, _ in built])
    setup = parser.load(nef, verify=False).models[-1].segments["setup"]
    first, end = KL520.dram or (0, 0)
    needed = setup.address + setup.size - first
    if needed > end - first:
        warn(
            f"the file needs {needed / 2**20:.1f} MiB of device memory, and the KL520 firmware's "
            f"default memory map has {(end - first) // 2**20} MiB for models; it runs in the "
            "simulator, but a board needs firmware with a larger model space"
        )
    return Compiled(nef, tuple(report for _, report in built), needed)


def _build(
    model_id: int, graph: Graph, preference: str, version: int, progress: Progress | None
) -> tuple[parser.Model, ModelReport]:
    lowered = lower(graph)
    chains, work = _plan(lowered.ops, preference)
    if max(work.size, sum(op.weight_bytes for op in lowered.ops)) >= _MAX_SEGMENT_BYTES:
        raise UnsupportedError(
            f"model {model_id} needs over 256 MiB for its weights or its tensors"
        )
    inputs = parser.lay_out([_described(lowered, lowered.input, "4W4C8B")], KL520.name, "input")
    outputs = parser.lay_out(
        [_described(lowered, t) for t in lowered.outputs], KL520.name, "output"
    )
    edges = zip((lowered.input, *lowered.outputs), inputs + outputs, strict=True)
    emitter = Emitter(work, {tensor: placed.address for tensor, placed in edges})
    for done, chain in enumerate(chains, 1):
        emitter.add(chain)
        if progress:
            progress("Generating code", done, len(chains))
    emitter.stream.interrupt(wait=False)
    commands = emitter.stream.to_bytes()
    if len(commands) > _MAX_COMMAND_BYTES:
        raise UnsupportedError(
            f"model {model_id} needs {len(commands)} bytes of commands, and the NPU can run "
            f"{_MAX_COMMAND_BYTES}; use a smaller input, or smaller kernels"
        )
    knots = [
        _knot(lowered, op, op.layer, emitter)
        for op in lowered.ops
        if isinstance(op.layer, Operator)
    ]
    model = parser.new_model(
        KL520.name,
        commands,
        emitter.weights,
        inputs,
        outputs,
        model_id=model_id,
        work_size=work.size,
        cpu_knots=knots,
        version=version,
    )
    report = ModelReport(
        id=model_id,
        read_bytes=emitter.read_bytes,
        written_bytes=emitter.written_bytes,
        weight_traffic_bytes=emitter.fetched_bytes,
        work_bytes=work.size,
        weight_bytes=len(emitter.weights),
        command_bytes=len(commands),
        inferred=tuple(emitter.inferred),
    )
    return model, report


def _plan(ops: Sequence[Op], preference: str) -> tuple[list[tiling.Chain], WorkBuffer]:
    cuts = tiling.find_cuts(ops, _EFFORTS[preference])
    limits = [float("inf")]
    if preference == "memory":
        limits += [tiling.least_memory(cuts) * slack for slack in reversed(_MEMORY_SLACK)]
    plans = []
    for path in dict.fromkeys(tuple(tiling.cheapest(cuts, limit)) for limit in limits):
        chains = [tiling.chain_of(ops, cut) for cut in path]
        plans.append((chains, plan_work_buffer(chains)))
    return min(plans, key=lambda plan: plan[1].size)


def _described(
    lowered: Lowered, tensor: Tensor, layout: str = "16W1C8B", address: int = 0
) -> parser.Tensor:
    value = lowered.graph.values[tensor.name]
    radix, scale = value.radix[:1] or (0,), value.scale[:1] or (1.0,)
    return parser.Tensor(tensor.name, value.shape, layout, radix, scale, address)


def _knot(lowered: Lowered, op: Op, layer: Operator, emitter: Emitter) -> parser.Knot:
    source, result = (
        _described(lowered, t, address=emitter.address(t)) for t in (*op.inputs, op.output)
    )
    number = knot_number(layer, source.shape, result.shape)
    return parser.Knot(
        op.name, OPERATOR_NAMES[number], number, (source,), (result,), op_type=number
    )
