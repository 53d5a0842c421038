"""Verdicts on where a layer runs, and what every target asks about a layer."""

from dataclasses import dataclass

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import (
    FloatFinish,
    Layer,
    Operator,
    SummingLayer,
)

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
REPEATS = ("Tile", "Expand")
MOVES = (
    *LAYOUT_OPERATORS,
    *REPEATS,
    *("DepthToSpace", "SpaceToDepth", "Gather", "Slice", "Split", "Concat"),
)


@dataclass(frozen=True)
class Verdict:
    """Where one operator runs: `place` is "npu", "knot" (in the firmware) or "host"."""

    name: str
    op_type: str
    place: str
    reason: str


class NotOnNpu(Exception):
    """How an import rule or a rewrite leaves its work to the host. The text is the reason."""


class NodeRefused(UnsupportedError):
    """A node in the body of a model that the chip cannot run. `problem` lacks the advice."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"{self.problem}. `kneron-mdl check` lists every such node; replace it, or end the "
            "model before it with --end-at"
        )


@dataclass(frozen=True, eq=False)
class HostOperator(Operator):
    """An operator that the importer could not make a layer of."""

    reason: str = ""


def only_rearranges(layer: Layer) -> bool:
    """Whether this is an operator that changes no number, only their order or the shape."""
    return isinstance(layer, Operator) and not layer.domain and layer.op_type in LAYOUT_OPERATORS


def lacking(op_type: str) -> str:
    """The reason for an operator that has no counterpart on a chip."""
    return f"neither the NPU nor the firmware has {op_type}"


def in_tail(kind: str) -> str:
    """The reason for work that a rewrite could put on the chip, but need not."""
    return f"the NPU could only imitate this {kind}, and no trained layer follows"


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
    """The finish of a layer that computes in floating point."""
    finish = layer.finish if isinstance(layer, SummingLayer) else None
    return finish if isinstance(finish, FloatFinish) else None
