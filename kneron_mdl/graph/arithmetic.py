"""The chips' rounding and saturation rules, on int64 arrays."""

import numpy as np

INT16_MIN, INT16_MAX = -32768, 32767


def sat8(x: np.ndarray) -> np.ndarray:
    return np.clip(x, -128, 127)


def sat16(x: np.ndarray) -> np.ndarray:
    return np.clip(x, INT16_MIN, INT16_MAX)


def rnd(x: np.ndarray, shift: np.ndarray | int) -> np.ndarray:
    """Shift right, rounding ties towards plus infinity; a negative shift goes left."""
    shift = np.asarray(shift, np.int64)
    right = np.maximum(shift, 0)
    if shift.min(initial=0) < 0:
        x = x << (right - shift)
    return (x + ((1 << right) >> 1)) >> right
