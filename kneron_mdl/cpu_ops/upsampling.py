"""The upsampling knots, which move stored integers and take their sizes from their tensors."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.core import kl520_knots
from kneron_mdl.core.records import KL520_OPERATORS
from kneron_mdl.graph import Resample

NEAREST, ZERO_FILL = (
    dict(KL520_OPERATORS)[number] for number in (kl520_knots.NEAREST, kl520_knots.ZERO_FILL)
)


def upsampling(op_type: str, before: Sequence[int], after: Sequence[int]) -> Resample:
    """A nameless layer for `NEAREST` or `ZERO_FILL`, between shapes that end in rows, columns."""
    picks = {NEAREST: _nearest, ZERO_FILL: _spaced}[op_type]
    return Resample("", (), (), picks(before[-2], after[-2]), picks(before[-1], after[-1]))


def _nearest(size: int, count: int) -> np.ndarray:
    """In float32, like the firmware and like ONNX's asymmetric mode."""
    return (np.arange(count, dtype=np.float32) / np.float32(count / size)).astype(np.int32)


def _spaced(size: int, count: int) -> np.ndarray:
    places = np.arange(count, dtype=np.int32)
    return np.where(places % 2, -1, places // 2)
