"""Softmax, and the best classes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_SAFE_LOGIT = 100  # up to here, exp() needs no shift to stay in range


def softmax(logits: ArrayLike, axis: int = -1, float32: bool = False) -> np.ndarray:
    """Probabilities, with the same digits as the vendor's Python examples or its C ones."""
    values = np.asarray(logits, np.float32 if float32 else np.float64)
    peak = values.max(axis, keepdims=True)
    if float32:
        total_in_order = np.exp(values - peak).cumsum(axis).take([-1], axis)
        return np.exp(values - peak - np.log(total_in_order))
    powers = np.exp(values - np.where(abs(peak) > _SAFE_LOGIT, peak, 0))
    return powers / powers.sum(axis, keepdims=True)


def probabilities(scores: np.ndarray, float32: bool = False) -> np.ndarray:
    """The softmax of a vector, unless the model already ends in one."""
    # Rounding many small probabilities to zero loses part of their sum.
    is_distribution = scores.min() >= 0 and scores.max() <= 1.02 and 0.5 < scores.sum() < 1.1
    return scores.astype(np.float64) if is_distribution else softmax(scores, float32=float32)


def top_classes(scores: ArrayLike, count: int = 5) -> list[tuple[int, float]]:
    """(index, score) of the highest scores of one sample; the lower index wins a tie."""
    values = np.asarray(scores, np.float64).ravel()
    return [(int(i), float(values[i])) for i in np.argsort(-values, kind="stable")[:count]]


def is_vector(shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape has exactly one axis longer than 1."""
    return sum(length != 1 for length in shape) == 1
