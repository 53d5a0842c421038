"""Preparing a model's input in C: quantisation, and the devices' bilinear resize."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.native.library import functions, instruction_set

Samples = tuple[np.ndarray, np.ndarray]  # for each result sample: a source index and a fraction


class _Resizing(ctypes.Structure):
    _fields_ = (
        ("addresses", ctypes.c_void_p * 4),
        ("source_pitches", ctypes.c_int64 * 3),
        ("is_rgb565", ctypes.c_int64),
        ("result_shape", ctypes.c_int64 * 3),
        ("result_pitches", ctypes.c_int64 * 3),
        ("masks", ctypes.c_int64 * 3),
        ("subtract", ctypes.c_int64),
        ("shift", ctypes.c_int64),
    )


def quantize(
    x: np.ndarray, factors: np.ndarray, axis: int = 1, ties_away: bool = False
) -> np.ndarray | None:
    """`round(x * factor)` in float32, limited to int8; None if a product is NaN.

    There is one factor, or one for each index of `axis`. Ties go to even unless `ties_away`.
    """
    x, factors = _dense_floats(x), _dense_floats(factors)
    length = x.size
    if factors.size != 1:
        if not 0 <= axis < x.ndim or x.shape[axis] != factors.size:
            raise InputError(f"{factors.size} factors do not fit axis {axis} of {x.shape}")
        length = math.prod(x.shape[axis + 1 :])
    q = np.empty(x.shape, np.int8)
    sound = functions().km_quantize(
        instruction_set().address,
        x.ctypes.data,
        q.ctypes.data,
        x.size // max(length, 1),
        length,
        factors.ctypes.data,
        factors.size,
        ties_away,
    )
    return q if sound else None


def _dense_floats(x: np.ndarray) -> np.ndarray:
    x = np.asarray(x, np.float32, order="C")
    return x if x.flags.aligned else x.copy()


def resize(
    source: np.ndarray,
    rows: Samples,
    columns: Samples,
    out: np.ndarray,
    masks: Sequence[int] = (255, 255, 255),
    subtract: int = 0,
    shift: int = 0,
) -> None:
    """Resize along the rows, then along the columns, and store `(pixel - subtract) >> shift`.

    `source` is uint8 (H, W, C), whose channels are first ANDed with `masks`, or RGB565 as uint16
    (H, W). `out` is int8 (planes, h, w). A sample `(k, f)` stands for
    `(source[k] * (4096 - f) + source[k + 1] * f) >> 12`, with the last sample repeated.
    """
    is_rgb565 = source.dtype == np.uint16 and source.ndim == 2
    if not is_rgb565 and (source.dtype != np.uint8 or source.ndim != 3 or not source.size):
        raise InputError(f"cannot resize a picture of {source.dtype} {source.shape}")
    tables = _sample_table(rows, source.shape[0]), _sample_table(columns, source.shape[1])
    size = len(tables[0]), len(tables[1])
    if (
        out.dtype != np.int8
        or out.shape[1:] != size
        or not 1 <= len(out) <= 3
        or not out.flags.writeable
    ):
        raise InputError(f"expected writable int8 planes of {size}, got {out.dtype} {out.shape}")
    if not 0 <= shift < 8 or not 0 <= subtract < 256 or len(masks) != 3:
        raise InputError(f"cannot mask with {masks}, subtract {subtract} and shift by {shift}")
    if not is_rgb565 and source.shape[2] == 2:
        source = source[:, :, [0, 1, 1]]
    channel_pitch = 0 if is_rgb565 or source.shape[2] == 1 else source.strides[2]
    record = _Resizing(
        tuple(array.ctypes.data for array in (source, *tables, out)),
        (*source.strides[:2], channel_pitch),
        is_rgb565,
        out.shape,
        out.strides,
        (255, 255, 255) if is_rgb565 else tuple(masks),
        subtract,
        shift,
    )
    if not functions().km_resize(ctypes.byref(record)):
        raise MemoryError


def _sample_table(samples: Samples, size: int) -> np.ndarray:
    index, fraction = samples
    if index.ndim != 1 or index.shape != fraction.shape or not index.size:
        raise InputError("expected one index and one fraction for each sample")
    if index.min() < 0 or index.max() >= size or fraction.min() < 0 or fraction.max() > 4096:
        raise InputError(f"a sample lies outside the picture's {size} pixels")
    table = np.empty((len(index), 3), np.int32)
    table[:, 0], table[:, 2] = index, fraction
    table[:, 1] = np.minimum(table[:, 0] + 1, size - 1)
    return table
