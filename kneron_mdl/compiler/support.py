"""What the KL520 can run, and where."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kneron_mdl.compiler.targets.kl520 import unsupported_reason
from kneron_mdl.compiler.targets.kl520.support import is_depthwise
from kneron_mdl.core import kl520_knots
from kneron_mdl.graph import (
    Add,
    Conv,
    Dense,
    FloatFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    Pass,
)

MAX_SLOPE = 32767 / 8192
OBSTACLE = "the NPU cannot rearrange data in this way between two layers"
LAYOUT_OPERATORS = (
    "Identity",
    "Dropout",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
)


@dataclass(frozen=True)
class Verdict:
    """Where one operator runs: `place` is "npu", "knot" (in the firmware) or "host"."""

    name: str
    op_type: str
    place: str
    reason: str


@dataclass(frozen=True, eq=False)
class HostOperator(Operator):
    """An operator that the importer could not make a layer of."""

    reason: str = ""

    @property
    def only_rearranges(self) -> bool:
        return self.op_type in LAYOUT_OPERATORS and not self.domain


def check_graph(graph: Graph) -> list[Verdict]:
    """One verdict for each layer."""
    return [judge(layer, graph) for layer in graph.layers]


def judge(layer: Layer, graph: Graph) -> Verdict:
    op_type = layer.op_type if isinstance(layer, Operator) else type(layer).__name__
    if isinstance(layer, HostOperator):
        return Verdict(layer.name, op_type, "host", layer.reason)
    if isinstance(layer, Operator) and not is_upsample(layer):
        return Verdict(layer.name, op_type, "host", lacking(op_type))
    sources = [graph.values[name].shape for name in layer.inputs]
    if reason := refusal(layer, sources, graph.values[layer.outputs[0]].shape):
        return Verdict(layer.name, op_type, "host", reason)
    return Verdict(layer.name, op_type, *method(layer))


def lacking(op_type: str) -> str:
    return f"neither the NPU nor the firmware has {op_type}"


def is_upsample(layer: Layer) -> bool:
    """Whether this is the firmware's knot. Unlike ONNX's Upsample it has no second input."""
    if not isinstance(layer, Operator) or isinstance(layer, HostOperator):
        return False
    nearest = layer.attributes.get("mode", "nearest") == "nearest"
    return layer.op_type == "Upsample" and len(layer.inputs) == 1 and nearest


def converts_input(layer: Layer) -> bool:
    """Whether the layer, next to an input, only states the layout or the type of that input."""
    kinds = (*LAYOUT_OPERATORS, "Cast", "DequantizeLinear")
    return isinstance(layer, Operator) and not layer.domain and layer.op_type in kinds


def float_finish(layer: Layer) -> FloatFinish | None:
    finish = layer.finish if isinstance(layer, Conv | Dense | Add | Pass) else None
    return finish if isinstance(finish, FloatFinish) else None


def method(layer: Layer) -> tuple[str, str]:
    """Where and how a layer runs that `refusal` has let through."""
    if isinstance(layer, Operator):
        return "knot", "the firmware's nearest upsampling; the NPU waits meanwhile"
    if isinstance(layer, Conv):
        rows, columns = layer.weights.shape[2:]
        kind = "depthwise convolution" if is_depthwise(layer) else "convolution"
        text = f"{rows}x{columns} {kind}"
        if max(rows, columns) > 3:
            text += f", in {-(-rows // 3) * -(-columns // 3)} passes"
        if layer.groups > 1 and not is_depthwise(layer):
            text += f"; its {layer.groups} groups are filled up with zero weights"
        return "npu", text
    if isinstance(layer, Pass):
        if isinstance(layer.finish, FloatFinish) and layer.finish.global_average:
            return "npu", "global average"
        return "npu", "a step for each channel, joined to a neighbouring layer where possible"
    texts = {Dense: "dense layer", Add: "add", MaxPool: "max pooling"}
    return "npu", texts.get(type(layer), "moves whole channels")


def refusal(
    layer: Layer, sources: Sequence[tuple[int, ...]], result: tuple[int, ...]
) -> str | None:
    """Why the chip cannot run a layer with these input and output shapes, or None if it can."""
    if isinstance(layer, Operator):
        return kl520_knots.refusal(kl520_knots.NEAREST, sources[0][1:], result[1:])
    finish = float_finish(layer)
    return unsupported_reason(layer, sources) or (_finish_refusal(finish) if finish else None)


def _finish_refusal(finish: FloatFinish) -> str | None:
    if finish.slope is not None and np.abs(finish.slope).max() > MAX_SLOPE:
        return "the NPU's slopes lie between -4 and 4"
    if finish.low is None and finish.high is None:
        return None
    from_zero = finish.low is not None and not finish.low.any()
    if not from_zero or (finish.high is not None and finish.high.min() <= 0):
        return "the NPU clips from 0, or from one limit near it, upwards"
    if finish.high is not None and np.ptp(finish.high):
        return "the NPU has one upper limit for all channels"
    return None if finish.slope is None else "the NPU has either a slope or limits in one layer"
