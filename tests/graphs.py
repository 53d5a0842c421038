"""Random fixed-point graphs: every layer and field, odd sizes, and values that saturate.

Hypothesis draws the structure and a seed; the numbers come from the seed. Shifts are fitted to the
weights, so that results spread over the int8 range instead of sitting at 0 or at a limit.
"""

import dataclasses
import math

import numpy as np
from hypothesis import strategies as st

from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    GlobalSum,
    MaxPool,
    Multiplier,
    Pass,
    Slice,
    Value,
    build_graph,
    infer_value,
)

CHANNELS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 24, 32, 33, 48, 64, 65, 96, 130)
KINDS = ("pointwise", "conv", "grouped", "depthwise", "scale", "dense", "add", "pass", "pool")
KINDS += ("concat", "slice")
seeds = st.integers(0, 2**32 - 1)


def random_inputs(graph, seed=0, style="noise"):
    """Inputs for a graph: `noise`, `extreme` (both limits mixed), `lowest` or `highest`."""
    rng = np.random.default_rng(seed)
    values = (graph.values[name] for name in graph.inputs)
    return [_integers(rng, value.shape, value.dtype, style) for value in values]


def _integers(rng, shape, dtype, style):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if style == "noise":
        return rng.integers(low, high, shape, dtype, endpoint=True)
    if style == "bell":
        return np.clip(rng.normal(0, high / 4, shape), low, high).astype(dtype)
    limits = {"extreme": [low, high], "lowest": [low], "highest": [high]}[style]
    return rng.choice(np.array(limits, dtype), shape)


def random_finish(rng, channels, typical_sum=16384, pooled=False, bits=8, count=1):
    """A finish for sums of about `typical_sum`. One in five has fields anywhere in their range."""
    wild = rng.random() < 0.2

    def each(low, high):
        size = channels if rng.random() < 0.7 else 1
        return np.resize(rng.integers(low, high, size, endpoint=True), channels).astype(np.int32)

    def sometimes(chance, make):
        return make() if rng.random() < chance else None

    def multiplier(low, high, shift):
        if wild:
            return Multiplier(each(-32768, 65535), each(-2, 26))
        return Multiplier(each(low, high), each(shift, shift + 1))

    zeros = np.zeros(channels, np.int32)
    sum_gain = each(0, 7 if wild else 3) if rng.random() < 0.5 else zeros
    bias_shift = each(-7, 7) if wild else each(-3, 1) if rng.random() < 0.4 else zeros
    fitted = round(math.log2(max(typical_sum, 1) / 8192)) + sum_gain - bias_shift + each(-1, 1)
    sum_shift = each(-8, 31) if wild and rng.random() < 0.5 else np.clip(fitted, -8, 31)
    low = sometimes(0.6, lambda: each(-32768, 32767) if wild else zeros)
    global_sum = None
    if pooled:
        total_shift = each(0, 6)
        by = multiplier(16384, 32767, 15 + round(math.log2(count)))
        global_sum = GlobalSum(total_shift, Multiplier(by.factor, by.shift - total_shift))
    return FixedFinish(
        sum_shift=sum_shift.astype(np.int32),
        sum_gain=sum_gain,
        bias=each(-32768, 32767) if wild else each(-2000, 2000),
        bias_shift=bias_shift,
        scale=sometimes(0.3, lambda: multiplier(8192, 32767, 14)),
        slope=sometimes(0.3, lambda: multiplier(0, 8192, 13)),
        low=low,
        high=sometimes(0.3, lambda: each(-32768, 32767) if wild else each(4096, 24576)),
        gain=sometimes(0.5, lambda: each(0, 7 if wild else 2)),
        global_sum=global_sum,
        bits=bits,
    )


@dataclasses.dataclass
class _Draft:
    """A graph that is being drawn."""

    draw: object
    rng: np.random.Generator
    values: dict
    wide: bool  # whether int16 values may occur
    layers: list = dataclasses.field(default_factory=list)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def add(self, kind, inputs, *fields, **named):
        name = f"{kind.__name__.lower()}{len(self.layers)}"
        layer = kind(name, tuple(inputs), (name,), *fields, **named)
        self.values[name] = infer_value(layer, [self.values[n] for n in inputs])
        self.layers.append(layer)
        return name

    def finish(self, channels, typical_sum, count, pooled=None, bits=None):
        if pooled is None:
            pooled = self.rng.random() < 0.08
        bits = bits or (16 if self.wide and self.rng.random() < 0.1 else 8)
        return random_finish(self.rng, channels, typical_sum, pooled, bits, count)

    def weights(self, source, shape):
        weights = _integers(self.rng, shape, "int8", self.pick("bell", "noise", "extreme"))
        spread = 50 if self.values[source].dtype == "int8" else 12800
        return weights, spread * np.sqrt(np.square(weights, dtype=float).sum() / len(weights))

    def window(self, source, largest):
        """A kernel, strides and pads that leave at least one result."""
        kernel = self.pick((3, 3), None) if largest > 1 else (1, 1)
        kernel = kernel or tuple(self.draw(st.integers(1, largest)) for _ in "yx")
        pads = self.pick(tuple(size // 2 for size in kernel) * 2, (0, 0, 0, 0), None)
        pads = list(pads or (self.draw(st.integers(-1, 3)) for _ in range(4)))
        for axis, size in enumerate(self.values[source].shape[2:]):
            pads[axis + 2] = max(pads[axis + 2], kernel[axis] - size - pads[axis])
        return kernel, self.pick((1, 1), (2, 2), (1, 2), (3, 1)), tuple(pads)

    def conv(self, source, kind):
        _, channels, rows, columns = self.values[source].shape
        groups, outputs = 1, self.pick(*CHANNELS)
        if kind in ("depthwise", "scale"):
            groups = outputs = channels
        elif kind == "grouped":
            groups = self.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
            outputs = groups * self.pick(channels // groups, 1, 2, 16 if groups < 9 else 3)
        kernel, strides, pads = self.window(source, 1 if kind in ("pointwise", "scale") else 5)
        weights, typical = self.weights(source, (outputs, channels // groups, *kernel))
        passes = self.rng.integers(0, 4, kernel, np.int32) if self.rng.random() < 0.2 else None
        if passes is not None:
            passes = np.unique(passes, return_inverse=True)[1].reshape(kernel).astype(np.int32)
        finish = self.finish(outputs, typical, rows * columns)
        block = self.pick(None, 8, 16, 64, 3, 1)
        return self.add(Conv, [source], weights, finish, strides, pads, groups, block, passes)

    def dense(self, source):
        size, outputs = math.prod(self.values[source].shape), self.pick(*CHANNELS)
        weights, typical = self.weights(source, (outputs, size))
        count = self.pick(1, 8, 5, min(-(-size // 16), 100))
        parts = self.pick(np.arange(size) // 16 % count, self.rng.integers(0, count, size))
        parts = None if count == 1 else parts.astype(np.int32)
        finish = self.finish(outputs, typical, count, pooled=count > 1 or None)
        return self.add(Dense, [source], weights, finish, parts, count)

    def rescale(self, source):
        """A value like `source`, to add to it or join with it."""
        value = self.values[source]
        finish = self.finish(value.shape[1], 16384, 1, False, int(value.dtype[3:]))
        return self.add(Pass, [source], finish)

    def partner(self, source, axes):
        value = self.values[source]
        alike = [
            name
            for name, other in self.values.items()
            if other.shape[axes] == value.shape[axes] and other.dtype == value.dtype
        ]
        other = self.pick(*alike)
        return self.rescale(other) if other == source or self.draw(st.booleans()) else other

    def layer(self, source, kind):
        _, channels, rows, columns = self.values[source].shape
        if kind == "dense":
            return self.dense(source)
        if kind == "add":
            inputs = self.pick(1, -1), [source, self.partner(source, slice(None))]
            finish = self.finish(channels, 16384, rows * columns)
            return self.add(Add, inputs[1][:: inputs[0]], finish, self.draw(st.booleans()))
        if kind == "pass":
            return self.add(Pass, [source], self.finish(channels, 16384, rows * columns))
        if kind == "pool":
            kernel, strides, pads = self.window(source, 3)
            return self.add(MaxPool, [source], kernel, strides, pads, self.draw(st.booleans()))
        if kind == "concat":
            return self.add(Concat, [source, self.partner(source, slice(2, None))])
        if kind == "slice":
            start = self.draw(st.integers(0, channels - 1))
            return self.add(Slice, [source], start, self.draw(st.integers(start + 1, channels)))
        return self.conv(source, kind)


@st.composite
def fixed_graphs(draw, kinds=KINDS, max_layers=5, max_size=19, wide=True):
    """A chain of up to `max_layers` layers of the given kinds, with the branches that they need.

    `wide` allows int16 values. The outputs are the last value and, at times, an earlier one.
    """
    sizes = st.integers(1, max_size)
    shape = (1, draw(st.sampled_from(CHANNELS)), draw(sizes), draw(sizes))
    rng = np.random.default_rng(draw(seeds))
    inputs = {"x": Value(shape, "int16" if wide and rng.random() < 0.05 else "int8")}
    draft = _Draft(draw, rng, dict(inputs), wide)
    last = "x"
    for _ in range(draw(st.integers(1, max_layers))):
        last = draft.layer(last, draft.pick(*kinds))
    outputs = dict.fromkeys([last, draft.pick(last, last, *draft.values)])
    return build_graph(inputs, draft.layers, outputs)
