"""Prints which operators run as CPU knots: `python -m kneron_mdl.cpu_ops.table`."""

from kneron_mdl.core import kl520_knots, operator_codes, records
from kneron_mdl.core.chips import CHIPS
from kneron_mdl.cpu_ops.registry import built_in_names


def support_table() -> str:
    """Which operators run here and on stock firmware, in Markdown."""
    legacy = dict(records.KL520_OPERATORS)
    upsampling = [f"{legacy[n]} ({n})" for n in (kl520_knots.NEAREST, kl520_knots.ZERO_FILL)]
    coded = set(operator_codes.operator_names())
    built_in = set(built_in_names())
    stock = {chip.name: chip.knot_operators.split() for chip in CHIPS}
    rows = (
        *(("yes", chip.name, upsampling) for chip in CHIPS if chip.legacy_knots),
        *(("yes", name, built_in.intersection(names)) for name, names in stock.items() if names),
        ("yes", "none", (built_in & coded).difference(*stock.values())),
        ("on the host only; no knot has their code", "none", built_in - coded),
        ("once registered", "none", coded - built_in),
    )
    lines = ["| Runs here | Stock firmware | Operators |", "|---|---|---|"]
    lines += [f"| {here} | {chip} | {', '.join(sorted(names))} |" for here, chip, names in rows]
    return "\n".join(lines)


if __name__ == "__main__":
    print(support_table())
