"""Rewrites for layers that move whole rows and columns."""

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Layer, Operator, Resample


def nearest_picks(size: int, count: int) -> np.ndarray:
    """The samples that the upsampling knot takes, in its float32 arithmetic."""
    return (np.arange(count, dtype=np.float32) / np.float32(count / size)).astype(np.int64)


def skip_pixels(layer: Resample, walk: Fitting) -> Layer | None:
    """A depthwise convolution with stride 2."""
    _, channels, *sizes = walk.shape(layer.inputs[0])
    kernel, strides = [], []
    for picks, size in zip((layer.rows, layer.columns), sizes, strict=True):
        step = 1 if len(picks) == size else 2
        if not 0 <= picks[0] < step or not np.array_equal(picks, np.arange(picks[0], size, step)):
            return None
        kernel.append(picks[0] + 1)
        strides.append(step)
    taps = np.zeros(kernel)
    taps[-1, -1] = 1
    return in_place_of(layer, depthwise(taps, channels, strides=tuple(strides)), *layer.inputs)


def upsample(layer: Resample, walk: Fitting) -> Layer:
    """The nearest upsampling that the chip has."""
    sizes = walk.shape(layer.inputs[0])[2:]
    for picks, size in zip((layer.rows, layer.columns), sizes, strict=True):
        if not np.array_equal(picks, nearest_picks(size, len(picks))):
            raise NotOnNpu("it crops, or picks other pixels than the chip's upsampling")
    return Operator(layer.name, layer.inputs, layer.outputs, "Upsample", {"mode": "nearest"})
