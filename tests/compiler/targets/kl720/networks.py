"""Fixed-point networks whose numbers the KL720 can hold."""

import dataclasses
import math

import numpy as np

from kneron_mdl.compiler.targets.finishes import every
from kneron_mdl.compiler.targets.kl720 import TARGET
from kneron_mdl.graph import Add, FixedFinish, GlobalSum, Multiplier, Pass, Resample
from tests.compiler.targets.kl520 import networks


class Network(networks.Network):
    """The KL520's builder with this chip's numbers. It has no scale, and two activations."""

    strides = (*networks.Network.strides, 3, (6, 1))
    pools = (*networks.Network.pools, (3, 3))

    def stages(self, finish, activation=None, scale=False):
        channels = len(finish.bias)
        if activation in ("leaky", "parametric"):
            slope = Multiplier(every(channels, self.each(1, 0, 32767)[0]), every(channels, 17))
            return dataclasses.replace(finish, slope=slope, gain=every(channels, 1))
        if activation:
            return dataclasses.replace(finish, low=every(channels, 0), gain=every(channels, 0))
        return finish

    def _weighted(self, source, layer, shape, stages):
        weights = self.rng.integers(-128, 127, shape, np.int8, endpoint=True)
        layer = TARGET.fit(dataclasses.replace(layer, weights=weights), (1, *self.shape(source)))
        channels = len(weights)
        wanted = round(math.log2(74 * 40 * math.sqrt(weights[0].size) / 8192))
        shifts = 4 * ((wanted + self.each(channels, 0, 2) + 3) // 4)
        gains = np.minimum(shifts - wanted, 5)
        bias = self.each(channels, -3000, 3000) >> gains
        finish = stages(FixedFinish(shifts, 0 * bias, bias, -gains), False)
        if layer.passes is not None and finish.slope:
            finish = dataclasses.replace(finish, slope=None, gain=None)
        fields = {**vars(layer), "finish": finish}
        for name in ("name", "inputs", "outputs"):
            del fields[name]
        return self.put(type(layer), [source], **fields)

    def average(self, source, activation=None):
        channels, rows, columns = self.shape(source)
        shift = (rows * columns).bit_length() // 2 * 2
        factor = min(round(2 ** (14 + shift) / (rows * columns)), 32767)
        total = GlobalSum(
            every(channels, shift), Multiplier(every(channels, factor), every(channels, 14))
        )
        finish = dataclasses.replace(FixedFinish.neutral(channels), global_sum=total)
        return self.put(Pass, [source], finish)

    def add(self, first, second, activation=None, scale=False):
        if scale:
            second = self.depthwise(second, 1, activation=None)
        finish = self.stages(FixedFinish.neutral(self.shape(first)[0]), activation)
        return self.put(Add, [first, second], finish, saturate=True)

    def upsample(self, source, ratio=2):
        """Half of them are spaced with zeros, and end at the last sample."""
        spaced, picks = self.rng.random() < 0.5, []
        for size in self.shape(source)[1:]:
            sample, phase = np.divmod(np.arange(size * ratio - spaced * (ratio - 1)), ratio)
            picks.append(np.where(spaced & (phase > 0), -1, sample))
        return self.put(Resample, [source], *picks)
