"""From a fixed-point graph to a KL520 model, and the report on it."""

from kneron_mdl import parser
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.planning import plan
from kneron_mdl.compiler.planning.ops import Tensor
from kneron_mdl.compiler.targets.base import ModelReport
from kneron_mdl.compiler.targets.kl520.banks import BankDraft
from kneron_mdl.compiler.targets.kl520.emit import Emitter
from kneron_mdl.compiler.targets.kl520.geometry import Layout
from kneron_mdl.compiler.targets.kl520.knots import OPERATOR_NAMES, knot_number
from kneron_mdl.compiler.targets.kl520.lower import Lowered, lower
from kneron_mdl.compiler.targets.kl520.ops import KL520Op
from kneron_mdl.core.chips import KL520
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Graph, Operator

_MAX_COMMAND_BYTES = (1 << 20) - 1  # what the NPU's length register holds
_MAX_SEGMENT_BYTES = 1 << 28


def build_model(
    model_id: int, graph: Graph, preference: str, progress: Progress
) -> tuple[parser.Model, ModelReport]:
    """The commands and weights of one model."""
    lowered = lower(graph)
    chains, work = plan(lowered.ops, BankDraft, preference)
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


def _described(
    lowered: Lowered, tensor: Tensor[Layout], layout: str = "16W1C8B", address: int = 0
) -> parser.Tensor:
    value = lowered.graph.values[tensor.name]
    radix, scale = value.radix[:1] or (0,), value.scale[:1] or (1.0,)
    return parser.Tensor(tensor.name, value.shape, layout, radix, scale, address)


def _knot(lowered: Lowered, op: KL520Op, layer: Operator, emitter: Emitter) -> parser.Knot:
    source, result = (
        _described(lowered, t, address=emitter.address(t)) for t in (*op.inputs, op.output)
    )
    number = knot_number(layer, source.shape, result.shape)
    return parser.Knot(
        op.name, OPERATOR_NAMES[number], number, (source,), (result,), op_type=number
    )
