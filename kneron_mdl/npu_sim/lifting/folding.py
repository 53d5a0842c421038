"""Joins the chains of copies, upsamplings and small pools that stand for one larger operation.

A chip whose only pool is 2x2 with stride 2 makes the others from it: doubling the rows and columns
and dropping the first of each gives that pool a stride of 1, and repeating this widens its window.
"""

from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Conv, Layer, MaxPool, Pass, Resample, Value
from kneron_mdl.graph.shapes import window_counts

_LOWEST = -128
_EVERY = np.arange(-128, 128, dtype=np.int8)


class _Footprint(NamedTuple):
    """Each element of a value is the maximum of a rectangle of `source`, bordered by `fill`."""

    source: str
    spans: tuple[np.ndarray, ...]  # for each axis, (2, size): the first and the last index
    fill: int | None = None  # None where no span reaches the border
    resampled: bool = False


class Folder:
    """Is shown a graph's layers in order, and answers with shorter ways to the same values."""

    def __init__(self, values: dict[str, Value]) -> None:
        self._values = values
        self._footprints: dict[str, _Footprint] = {}
        self._waiting: list[Layer] = []  # only a chain with a `Resample` in it is ever joined

    def fold(self, layer: Layer) -> Layer:
        """The layer, or one that gives its result straight from an earlier value."""
        if type(layer) is not Resample and not self._footprints:
            self._waiting.append(layer)
            return layer
        for earlier in self._waiting:
            self._fold(earlier)
        self._waiting.clear()
        return self._fold(layer)

    def _fold(self, layer: Layer) -> Layer:
        source = self._values[layer.inputs[0]]
        if source.dtype != "int8" or not (own := _footprint(layer, source)):
            return layer
        before = self._footprints.get(own.source)
        joined = before and _composed(before, own, self._values[before.source])
        whole = self._footprints[layer.outputs[0]] = joined or own
        if not joined or not whole.resampled or type(layer) not in (MaxPool, Resample):
            return layer
        return _as_layer(layer, whole, self._values[whole.source]) or layer


def _footprint(layer: Layer, source: Value) -> _Footprint | None:
    name, size = layer.inputs[0], source.shape[2:]
    if type(layer) is Resample:
        picks = list(map(_bordered, (layer.rows, layer.columns), size))
        fill = layer.fill if min(layer.rows.min(), layer.columns.min()) < 0 else None
        spans = tuple(np.stack([each, each]) for each in picks if each is not None)
        return _Footprint(name, spans, fill, resampled=True) if len(spans) == 2 else None
    if type(layer) is MaxPool:
        window, fill = (
            (layer.kernel, layer.strides, layer.pads),
            0 if layer.zero_padding else _LOWEST,
        )
    elif type(layer) is Conv and layer.is_depthwise and layer.kernel == (1, 1) and _copies(layer):
        window, fill = (layer.kernel, layer.strides, layer.pads), 0
    elif type(layer) is Pass and _copies(layer):
        window, fill = ((1, 1), (1, 1), (0, 0, 0, 0)), 0
    else:
        return None
    axes = zip(window_counts(size, *window), *window, strict=False)
    spans = tuple(np.arange(n) * step - pad + np.array([[0], [k - 1]]) for n, k, step, pad in axes)
    return _Footprint(name, spans, fill if max(window[2]) > 0 else None)


def _copies(layer: Conv | Pass) -> bool:
    finish = layer.finish
    if finish.pools or finish.dtype != "int8" or finish.low is not None or finish.bias is None:
        return False
    if finish.bias.any():
        return False
    unmoved = (
        replace(layer, strides=(1, 1), pads=(0, 0, 0, 0)) if isinstance(layer, Conv) else layer
    )
    # Most layers change the largest values, which is far quicker to find.
    trials = (np.tile(values, (1, len(finish.bias), 1, 1)) for values in (_EVERY[::255], _EVERY))
    return all(np.array_equal(unmoved.evaluate([x]), x) for x in trials)


def _bordered(picks: np.ndarray, size: int) -> np.ndarray | None:
    """The picks with the border's places numbered on from the source's; None if it has gaps."""
    first, last = np.flatnonzero(picks >= 0)[[0, -1]]
    after = len(picks) - last - 1
    if picks[first : last + 1].min() < 0:
        return None
    return np.concatenate([np.arange(-first, 0), picks[first : last + 1], size + np.arange(after)])


def _composed(first: _Footprint, second: _Footprint, source: Value) -> _Footprint | None:
    """`second` applied to the result of `first`, if each element is still one rectangle."""
    if second.fill is not None and first.fill not in (None, second.fill):
        return None
    spans = []
    for inner, outer, size in zip(first.spans, second.spans, source.shape[2:], strict=True):
        before, after = max(-int(outer.min()), 0), max(int(outer.max()) + 1 - inner.shape[1], 0)
        above = np.arange(-before, 0) + min(inner[0, 0], 0)
        below = np.arange(after) + max(inner[1, -1] + 1, size)
        lows, highs = (np.concatenate([above, ends, below]) for ends in inner)
        width = int(outer[1, 0] - outer[0, 0]) + 1
        ordered = (np.diff(lows) >= 0) & (np.diff(highs) >= 0) & (lows[1:] <= highs[:-1] + 1)
        if width > 1 and not ordered.all():
            return None
        spans.append(np.stack([lows[outer[0] + before], highs[outer[1] + before]]))
    fill = first.fill if second.fill is None else second.fill
    return _Footprint(first.source, tuple(spans), fill, first.resampled or second.resampled)


def _as_layer(layer: Layer, whole: _Footprint, source: Value) -> Layer | None:
    names = layer.name, (whole.source,), layer.outputs
    axes = list(zip(whole.spans, source.shape[2:], strict=True))
    if all(np.array_equal(*span) for span in whole.spans):
        rows, columns = (np.where((low >= 0) & (low < size), low, -1) for (low, _), size in axes)
        return Resample(*names, rows, columns, whole.fill or 0)
    shapes = []
    for (lows, highs), size in axes:
        kernels, strides = np.unique(highs - lows + 1), np.unique(np.diff(lows))
        if len(kernels) > 1 or len(strides) > 1 or strides.min(initial=1) < 1:
            return None
        shapes.append((kernels[0], strides.max(initial=1), -lows[0], highs[-1] + 1 - size))
    if whole.fill not in (None, 0, _LOWEST):
        return None
    (ky, sy, top, bottom), (kx, sx, left, right) = np.array(shapes).tolist()
    return MaxPool(*names, (ky, kx), (sy, sx), (top, left, bottom, right), whole.fill == 0)
