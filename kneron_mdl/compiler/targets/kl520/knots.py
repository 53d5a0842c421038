"""Operators that the KL520's firmware runs between two segments of a stream."""

from collections.abc import Sequence

from kneron_mdl.core import kl520_knots
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.core.records import KL520_OPERATORS
from kneron_mdl.graph import Operator

OPERATOR_NAMES = dict(KL520_OPERATORS)


def knot_number(layer: Operator, before: Sequence[int], after: Sequence[int]) -> int:
    """The firmware's routine for an operator, which the shapes of its data then define."""
    if layer.op_type == OPERATOR_NAMES[kl520_knots.ZERO_FILL]:
        number = kl520_knots.ZERO_FILL
    elif (
        layer.op_type in ("Upsample", "Resize")
        and layer.attributes.get("mode", "nearest") == "nearest"
    ):
        number = kl520_knots.NEAREST
    else:
        raise UnsupportedError(f"neither the NPU nor the firmware can run this {layer.op_type}")
    if len(before) != 4 or len(after) != 4:
        raise UnsupportedError(f"a knot takes tensors of shape (1, C, H, W), not {tuple(before)}")
    if reason := kl520_knots.refusal(number, tuple(before[1:]), tuple(after[1:])):
        raise UnsupportedError(reason)
    return number
