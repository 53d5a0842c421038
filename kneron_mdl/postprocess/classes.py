"""Softmax, and the best classes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_SAFE_LOGIT = 100  # up to here, exp() needs no shift to stay in range
_SUM_TOLERANCE, _MOST_LOST, _MOST_GAINED = 0.02, 0.5, 0.1


def softmax(logits: ArrayLike, axis: int = -1, float32: bool = False) -> np.ndarray:
    """Probabilities, with the same digits as the vendor's Python examples or its C ones."""
    values = np.asarray(logits, np.float32 if float32 else np.float64)
    peak = values.max(axis, keepdims=True)
    if float32:
        total_in_order = np.exp(values - peak).cumsum(axis).take([-1], axis)
        return np.exp(values - peak - np.log(total_in_order))
    powers = np.exp(values - np.where(abs(peak) > _SAFE_LOGIT, peak, 0))
    return powers / powers.sum(axis, keepdims=True)


def probabilities(scores: ArrayLike, float32: bool = False, step: float = 0.0) -> np.ndarray:
    """The softmax of a vector, unless it sums to 1 already. `step` is that of its fixed point."""
    values = np.asarray(scores)
    if is_distribution(values, step):
        return values.astype(np.float64)
    return softmax(values.ravel(), float32=float32).reshape(values.shape)


def is_distribution(values: np.ndarray, step: float = 0.0) -> bool:
    """Whether values from 0 sum to 1, but for their rounding to multiples of `step`."""
    # Many small probabilities all round down to zero, while the others round either way.
    gained = min(_SUM_TOLERANCE + np.count_nonzero(values) * step / 2, _MOST_GAINED)
    lost = min(_SUM_TOLERANCE + values.size * step / 2, _MOST_LOST)
    return bool(values.min() >= 0 and 1 - lost <= values.sum(dtype=np.float64) <= 1 + gained)


def top_classes(scores: ArrayLike, count: int = 5) -> list[tuple[int, float]]:
    """(index, score) of the highest scores of one sample; the lower index wins a tie."""
    values = np.asarray(scores, np.float64).ravel()
    return [(int(i), float(values[i])) for i in np.argsort(-values, kind="stable")[:count]]


def is_vector(shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape has exactly one axis longer than 1."""
    return sum(length != 1 for length in shape) == 1
