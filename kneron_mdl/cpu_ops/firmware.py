"""Which knots the stock firmware can run, as read from the libraries of SDK 2.3.0."""

from kneron_mdl.core import kl520_knots
from kneron_mdl.core.chips import find_chip
from kneron_mdl.parser.model import Knot


def firmware_refusal(target: str, knot: Knot) -> str | None:
    """Why the chip's stock firmware cannot run a knot, or None if no reason is known."""
    chip = find_chip(target)
    if chip.legacy_knots:
        return _legacy_refusal(chip.name, knot)
    if not chip.knot_operators:
        return None
    if knot.op_type is not None:
        return f"the {chip.name} firmware refuses CPU nodes in a legacy setup.bin"
    if knot.operator not in chip.knot_operators.split():
        return f"the {chip.name} firmware has no routine for {knot.operator}"
    if knot.operator == "LpNormalization" and knot.options.get("p") not in (1, 2):
        return f"the {chip.name} firmware runs LpNormalization only with p = 1 or 2"
    return None


def firmware_supports(target: str, knot: Knot) -> bool | None:
    """Whether the stock firmware runs a knot; None for a chip whose routines are not known."""
    chip = find_chip(target)
    if not chip.legacy_knots and not chip.knot_operators:
        return None
    return firmware_refusal(target, knot) is None


def kl520_shapes(knot: Knot) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The (channels, rows, columns) of a legacy knot's input and output."""
    return knot.inputs[0].shape[1:], knot.outputs[0].shape[1:]


def _legacy_refusal(chip: str, knot: Knot) -> str | None:
    if knot.op_type is None:
        return f"the {chip} firmware reads only the legacy setup.bin"
    if len(knot.inputs) != 1 or len(knot.outputs) != 1:
        return f"the {chip} firmware runs only knots with one input and one output"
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
            return f"the {chip} firmware runs knots only on 16W1C8B, not on {tensor.layout}"
    return None
