"""Rewrites for layers that move whole rows and columns."""

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.cpu_ops.upsampling import NEAREST, upsampling
from kneron_mdl.graph import Layer, Operator, Resample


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
    """Nearest upsampling."""
    own = upsampling(NEAREST, walk.shape(layer.inputs[0]), (len(layer.rows), len(layer.columns)))
    if not (np.array_equal(layer.rows, own.rows) and np.array_equal(layer.columns, own.columns)):
        raise NotOnNpu("it crops, or picks other pixels than the chip's upsampling")
    return Operator(layer.name, layer.inputs, layer.outputs, "Upsample", {"mode": "nearest"})
