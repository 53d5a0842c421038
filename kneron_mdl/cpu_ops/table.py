"""Prints which operators run as CPU knots: `python -m kneron_mdl.cpu_ops.table`."""

from kneron_mdl.core import kl520_knots, operator_codes, records
from kneron_mdl.cpu_ops.firmware import KL720_OPERATORS
from kneron_mdl.cpu_ops.registry import built_in_names


def support_table() -> str:
    """Which operators run here and on stock firmware, in Markdown."""
    legacy = dict(records.KL520_OPERATORS)
    kl520 = [f"{legacy[n]} ({n})" for n in (kl520_knots.NEAREST, kl520_knots.ZERO_FILL)]
    coded = set(operator_codes.operator_names())
    built_in = set(built_in_names())
    rows = (
        ("yes", "KL520", kl520),
        ("yes", "KL720", built_in.intersection(KL720_OPERATORS)),
        ("yes", "none", (built_in & coded).difference(KL720_OPERATORS)),
        ("on the host only; no knot has their code", "none", built_in - coded),
        ("once registered", "none", coded - built_in),
    )
    lines = ["| Runs here | Stock firmware | Operators |", "|---|---|---|"]
    lines += [f"| {here} | {chip} | {', '.join(sorted(names))} |" for here, chip, names in rows]
    return "\n".join(lines)


if __name__ == "__main__":
    print(support_table())
