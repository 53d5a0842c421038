"""The chips' rounding and saturation rules, on int64 arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

INT16_MIN, INT16_MAX = -32768, 32767


def sat8(x: np.ndarray) -> np.ndarray:
    """Saturate to the range of int8."""
    return np.clip(x, -128, 127)


def sat16(x: np.ndarray) -> np.ndarray:
    """Saturate to the range of int16."""
    return np.clip(x, INT16_MIN, INT16_MAX)


def signed_range(bits: int) -> tuple[int, int]:
    """The lowest and the highest signed number of that many bits."""
    return -1 << bits - 1, (1 << bits - 1) - 1


def saturate(x: np.ndarray, bits: int) -> np.ndarray:
    """Saturate to a signed number of that many bits."""
    return np.clip(x, *signed_range(bits))


def rnd(x: np.ndarray, shift: np.ndarray | int) -> np.ndarray:
    """Shift right, rounding ties towards plus infinity; a negative shift goes left."""
    shift = np.asarray(shift, np.int64)
    right = np.maximum(shift, 0)
    if shift.min(initial=0) < 0:
        x = x << (right - shift)
    return (x + ((1 << right) >> 1)) >> right


Shift = Callable[[np.ndarray, np.ndarray | int], np.ndarray]


@dataclass(frozen=True)
class Shifts:
    """How each step of a `FixedFinish` shifts. Only a trial of other rules changes one."""

    block: Shift = rnd
    scale: Shift = rnd
    slope: Shift = rnd
    total: Shift = rnd
    average: Shift = rnd
    store: Shift = rnd
    bias: Shift = rnd  # also the gain


TIES_UP = Shifts()
