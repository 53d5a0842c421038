"""What the translations from TFLite's operations to ONNX operators share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kneron_mdl.compiler._onnx import element_type
from kneron_mdl.compiler.importing.tracer import Tracer
from kneron_mdl.core.errors import UnsupportedError

Options = Mapping[str, Any]
Translation = Callable[[Tracer, Sequence[str], Options], str | list[str]]


def constant(t: Tracer, name: str) -> np.ndarray:
    if name not in t.constants:
        raise UnsupportedError(f"{t.node}: its operand {name!r} must be a constant")
    return t.constants[name]


def ints(t: Tracer, name: str) -> list[int]:
    return [int(number) for number in constant(t, name).ravel()]


def int64s(numbers: Sequence[int] | int) -> np.ndarray:
    return np.array(numbers, np.int64)


def cast(t: Tracer, x: str, dtype: str) -> str:
    return t.apply("Cast", x, to=element_type(dtype))
