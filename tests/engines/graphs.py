"""Random graphs with what `tests.graphs` leaves out: 24-bit sums, moves, sparse matrices, ramps."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    FixedFinish,
    PadChannels,
    Rearrange,
    Resample,
    Value,
    build_graph,
)
from tests.graphs import CHANNELS, KINDS, _Draft, seeds

MORE_KINDS = (
    "weighted_add",
    "resample",
    "pad",
    "rearrange",
    "sparse",
    "ramps",
    "branches",
    "moves",
    "large_depthwise",
)


class _FullDraft(_Draft):
    def finish(self, channels, typical_sum, count, pooled=None, bits=None):
        finish = super().finish(channels, typical_sum, count, pooled, bits)
        if finish.pools or self.rng.random() < 0.6:
            return finish
        early = self.rng.integers(0, 9, self.pick(1, channels), np.int32)
        bits = 15 if finish.bits == 16 and self.rng.random() < 0.7 else finish.bits
        more_bits = {
            name: getattr(finish, name) << 8
            for name in ("low", "high")
            if getattr(finish, name) is not None
        }
        return replace(
            finish,
            sum_shift=finish.sum_shift - early,
            bias=finish.bias << early,
            bias_shift=finish.bias_shift + early - 8,
            gain=finish.gain if finish.gain is None else finish.gain - self.pick(0, 2),
            width=24,
            bits=bits,
            store_shift=self.pick(None, 16 if bits == 8 else 8, 12),
            **more_bits,
        )

    def pointwise(self, source, weights, **named):
        typical = 50 * np.sqrt(np.square(weights, dtype=float).sum() / len(weights))
        finish = self.finish(len(weights), typical, 1, False, 8)
        block = self.pick(None, 16, 64)
        weights = weights[..., None, None]
        return self.add(Conv, [source], weights, finish, block_channels=block, **named)

    def sparse(self, source, channels):
        """A shuffle, a few diagonals, or scattered weights."""
        outputs = self.pick(channels, *CHANNELS)
        weights, rows = np.zeros((outputs, channels), np.int8), np.arange(outputs)
        for _ in range(self.pick(1, 1, 3)):
            first, step = self.pick(0, int(self.rng.integers(channels))), self.pick(1, 1, 2, 7)
            weights[rows, (first + step * rows) % channels] = self.rng.integers(-128, 128, outputs)
        return self.pointwise(source, weights)

    def ramps(self, source, channels):
        def diagonal():
            return np.diag(self.rng.integers(-128, 128, channels, np.int8))

        count = self.pick(2, 3, 5)
        if self.draw(st.booleans()):
            copies = self.pointwise(source, np.vstack([diagonal() for _ in range(count)]))
        else:
            copies = self.add(Concat, [self.pointwise(source, diagonal()) for _ in range(count)])
        return self.pointwise(copies, np.hstack([diagonal() for _ in range(count)]))

    def branches(self, source):
        """Concatenations that grow by a convolution of the one before, as in DenseNet."""
        parts = [self.pointwise(source, self.matrix(source))]
        for _ in range(self.pick(1, 2, 3)):
            whole = self.add(Concat, parts[:: self.pick(1, 1, -1)]) if parts[1:] else parts[0]
            parts.append(self.pointwise(whole, self.matrix(whole)))
        return self.add(Concat, [*parts, *self.pick((), (parts[0],))])

    def moves(self, source):
        """Convolutions that copy runs of channels, or all but do."""
        for _ in range(self.pick(1, 3)):
            source = self.add(Concat, [source, self.partner(source, slice(2, None))])
            channels, rows = self.values[source].shape[1], []
            for _ in range(self.pick(1, 2, 3)):
                first = int(self.rng.integers(channels))
                run = np.eye(channels, dtype=np.int8)[first : first + self.pick(8, 16, 21)]
                rows.append(run * self.pick(16, 16, 16, 16, 0, 15))
            weights = np.vstack(rows)[..., None, None]
            finish = FixedFinish.neutral(len(weights))
            finish = replace(finish, sum_shift=finish.bias - 4)
            source = self.add(Conv, [source], weights, finish, block_channels=16)
        return source

    def large_depthwise(self, source, channels):
        size = self.pick(5, 7, 4)
        weights, typical = self.weights(source, (channels, 1, size, size))
        thirds = np.arange(size, dtype=np.int32) // 3
        passes = self.pick(None, 1) and thirds[:, None] * (thirds[-1] + 1) + thirds
        finish, pads = self.finish(channels, typical, 1, False), (size // 2,) * 4
        return self.add(Conv, [source], weights, finish, (1, 1), pads, channels, None, passes)

    def matrix(self, source):
        shape = self.pick(3, 16, 24, 33), self.values[source].shape[1]
        return self.rng.integers(-128, 128, shape, np.int8)

    def layer(self, source, kind):
        _, channels, rows, columns = self.values[source].shape
        integers = self.rng.integers
        if kind == "weighted_add":
            inputs = [source, self.partner(source, slice(None))][:: self.pick(1, -1)]
            typical = 4000 if self.values[source].dtype == "int8" else 10**6
            finish = self.finish(channels, typical, rows * columns)
            return self.add(Add, inputs, finish, factors=integers(-9, 129, (2, channels), np.int32))
        if kind == "resample":
            picks = (integers(-1, size, integers(1, 20)) for size in (rows, columns))
            return self.add(Resample, [source], *picks, self.pick(0, -128, 5))
        if kind == "pad":
            return self.add(PadChannels, [source], self.pick(0, 1, 8, 30))
        if kind == "rearrange":
            inputs = [source, self.partner(source, slice(0))][: self.pick(1, 2)]
            size = sum(math.prod(self.values[name].shape) for name in inputs)
            return self.add(Rearrange, inputs, integers(-1, size, (1, self.pick(2, 17), 5, 3)))
        if kind in ("branches", "moves"):
            return getattr(self, kind)(source)
        if kind in ("sparse", "ramps", "large_depthwise"):
            return getattr(self, kind)(source, channels)
        return super().layer(source, kind)


@st.composite
def all_graphs(draw, kinds=KINDS + MORE_KINDS, max_layers=4, max_size=14):
    sizes = st.sampled_from(range(max_size, 0, -1))
    shape = (1, draw(st.sampled_from(CHANNELS[::-1])), draw(sizes), draw(sizes))
    rng = np.random.default_rng(draw(seeds))
    inputs = {"x": Value(shape, "int16" if rng.random() < 0.05 else "int8")}
    draft, last = _FullDraft(draw, rng, dict(inputs), wide=True), "x"
    for _ in range(draw(st.integers(1, max_layers))):
        last = draft.layer(last, draft.pick(*kinds))
    outputs = dict.fromkeys([last, draft.pick(last, last, *draft.values)])
    return build_graph(inputs, draft.layers, outputs)
