"""Which knots the stock firmware can run, as read from the libraries of SDK 2.3.0."""

from kneron_mdl.core import kl520_knots
from kneron_mdl.core.chips import KL520, KL720, find_chip
from kneron_mdl.parser.model import Knot

KL720_OPERATORS = (
    *("Add", "Sub", "Mul", "Div", "Exp", "Sqrt", "Cast", "Reshape", "Expand"),
    *("Softmax", "Gather", "Transpose", "InstanceNormalization", "LpNormalization"),
)


def firmware_refusal(target: str, knot: Knot) -> str | None:
    """Why the chip's stock firmware cannot run a knot, or None if no reason is known."""
    chip = find_chip(target)
    if chip is KL520:
        return _kl520_refusal(knot)
    if chip is not KL720:
        return None
    if knot.op_type is not None:
        return "the KL720 firmware refuses CPU nodes in a legacy setup.bin"
    if knot.operator not in KL720_OPERATORS:
        return f"the KL720 firmware has no routine for {knot.operator}"
    if knot.operator == "LpNormalization" and knot.options.get("p") not in (1, 2):
        return "the KL720 firmware runs LpNormalization only with p = 1 or 2"
    return None


def firmware_supports(target: str, knot: Knot) -> bool | None:
    """Whether the stock firmware runs a knot; None for a chip whose routines are not known."""
    if find_chip(target) not in (KL520, KL720):
        return None
    return firmware_refusal(target, knot) is None


def kl520_shapes(knot: Knot) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The (channels, rows, columns) of a KL520 knot's input and output."""
    return knot.inputs[0].shape[1:], knot.outputs[0].shape[1:]


def _kl520_refusal(knot: Knot) -> str | None:
    if knot.op_type is None:
        return "the KL520 firmware reads only the legacy setup.bin"
    if len(knot.inputs) != 1 or len(knot.outputs) != 1:
        return "the KL520 firmware runs only knots with one input and one output"
    before, after = kl520_shapes(knot)
    if reason := kl520_knots.refusal(knot.op_type, before, after):
        return reason
    # The firmware goes by the CPU node's own sizes, and assumes the layout.
    names = ("in_ch", "in_row", "in_col", "in_ch", "out_row", "out_col")
    for name, size in zip(names, before + after, strict=True):
        if knot.options.get(name, size) != size:
            return f"the CPU node gives {name} as {knot.options[name]}, but its tensor has {size}"
    for tensor in knot.inputs + knot.outputs:
        if tensor.layout != "16W1C8B":
            return f"the KL520 firmware runs knots only on 16W1C8B, not on {tensor.layout}"
    return None
