"""What the compiler takes, from its rules: `python -m kneron_mdl.compiler.operator_tables`."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kneron_mdl.compiler.importing import check, mediapipe
from kneron_mdl.compiler.importing.builder import Builder, option_names
from kneron_mdl.compiler.importing.operations import TRANSLATIONS
from kneron_mdl.compiler.importing.rules import RULES
from kneron_mdl.compiler.rewrites import REWRITES
from kneron_mdl.compiler.targets import TARGETS, find_target

_CHANNELS = 8
_LIMITS = {
    "max_kernel": "Rows or columns of a kernel",
    "strides": "Strides",
    "max_pad": "Padding",
    "max_average": "Values in a global average",
    "max_channels": "Channels",
    "max_input_channels": "Channels of the input",
}


def _kernel(size: int) -> np.ndarray:
    return np.ones((_CHANNELS, size, size, _CHANNELS), np.float32)


# Each is an operation of the builder, its constant operands and its options.
_EXAMPLES: dict[str, tuple[str, Sequence[np.ndarray], dict[str, Any]]] = {
    "5x5 convolution": ("CONV_2D", [_kernel(5)], {}),
    "11x11 convolution": ("CONV_2D", [_kernel(11)], {}),
    "Convolution with stride 3": ("CONV_2D", [_kernel(3)], {"strides": (3, 3)}),
    "Dilation 6": ("CONV_2D", [_kernel(3)], {"dilations": (6, 6)}),
    "3x3 max pool": ("MAX_POOL_2D", [], {"kernel": (3, 3), "strides": (2, 2)}),
    "1x3 max pool": ("MAX_POOL_2D", [], {"kernel": (1, 3)}),
    "Nearest upsampling": ("RESIZE_NEAREST_NEIGHBOR", [], {"size": (48, 48)}),
    "Bilinear upsampling": ("RESIZE_BILINEAR", [], {"size": (48, 48)}),
    "ReLU6": ("RELU6", [], {}),
    "Slope of 5": ("LEAKY_RELU", [], {"alpha": 5}),
    "Hard swish": ("HARD_SWISH", [], {}),
    "Softmax": ("SOFTMAX", [], {}),
}


def operator_tables() -> str:
    """The tables with their headings, in Markdown."""
    return "\n\n".join(_sections())


def _sections() -> Iterator[str]:
    by_rule = defaultdict(list)
    for op_type, rule in RULES.items():
        by_rule[inspect.getdoc(rule) or ""].append(op_type)
    yield "## ONNX\n\nOperators that are not listed run on the host."
    yield _table(("Operators", "On the chip"), ((_code(x), how) for how, x in by_rule.items()))

    yield "## What rewrites aim for\n\nA target may take more, as the examples below show."
    limits = (
        (label, *(str(getattr(find_target(name), key)).strip("()") for name in TARGETS))
        for key, label in _LIMITS.items()
    )
    yield _table(("At most", *TARGETS), limits)

    yield "## Rewrites\n\nA layer that a target refuses takes the first that applies."
    rows = (
        (x.name, x.summary, "yes" if x.exact else "no", "yes" if x.in_tail else "no")
        for x in REWRITES
    )
    yield _table(("For", "It becomes", "Exact", "Also after the last weights"), rows)

    yield "## Examples\n\nWhat `check` says of each between two convolutions."
    verdicts = (
        (label, *(_verdict(*example, target) for target in TARGETS))
        for label, example in _EXAMPLES.items()
    )
    yield _table(("Layer", *TARGETS), verdicts)

    by_options = defaultdict(list)
    for kind in sorted(TRANSLATIONS):
        by_options[", ".join(option_names(kind))].append(kind)
    yield "## TFLite and the builder\n\nThese become ONNX operators."
    yield _table(("Operations", "Options"), ((_code(x), names) for names, x in by_options.items()))
    yield f"So do MediaPipe's {_code(mediapipe.TRANSLATIONS)}."


def _verdict(kind: str, constants: Sequence[np.ndarray], options: Any, target: str) -> str:
    builder = Builder()
    picture = builder.add_operand((1, 24, 24, 3))
    x = builder.apply("CONV_2D", picture, _kernel(1)[..., :3])
    x = builder.apply(kind, x, *constants, name="example", **options)
    builder.identify_inputs_and_outputs([picture], [builder.apply("CONV_2D", x, _kernel(1))])
    builder.finish()
    verdict = next(x for x in check(builder, target=target) if x.name == "example")
    return f"`{verdict.place}`: {verdict.reason}"


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


if __name__ == "__main__":
    print(operator_tables())
