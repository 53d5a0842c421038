"""Kinds of layer that source models have and no chip does. Rewrites turn them into others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl.graph import Conv, FloatFinish, Layer
from kneron_mdl.graph.layers import Shape
from kneron_mdl.graph.shapes import window_counts


def depthwise(taps: np.ndarray, channels: int, *inputs: str, **window: Any) -> Conv:
    """A nameless convolution that applies the same (rows, columns) taps to every channel."""
    weights = np.tile(np.asarray(taps, np.float32), (channels, 1, 1, 1))
    return Conv("", inputs, (), weights, FloatFinish(), groups=channels, **window)


@dataclass(frozen=True, eq=False)
class PickChannels(Layer):
    """Whole channels of the input, reordered, repeated, left out or spaced with zeros."""

    picks: np.ndarray  # for each channel of the result, the input's channel, or -1 for zeros

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return len(self.picks), *shapes[0][2:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return operands[0][:, self.picks] * (self.picks >= 0)[:, None, None]


@dataclass(frozen=True, eq=False)
class DilatedConv(Layer):
    """A convolution whose taps lie `dilations` apart."""

    conv: Conv  # the taps side by side, with the strides, pads and finish
    dilations: tuple[int, int]

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that one window covers."""
        (rows, columns), (down, across) = self.conv.kernel, self.dilations
        return (rows - 1) * down + 1, (columns - 1) * across + 1

    def spread(self) -> Conv:
        """The same as a plain convolution, with zeros between the taps."""
        weights = np.zeros((*self.conv.weights.shape[:2], *self.span), np.float32)
        weights[..., :: self.dilations[0], :: self.dilations[1]] = self.conv.weights
        return replace(
            self.conv, name=self.name, inputs=self.inputs, outputs=self.outputs, weights=weights
        )

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        conv = self.conv
        return len(conv.weights), *window_counts(shapes[0][2:], self.span, conv.strides, conv.pads)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self.spread().evaluate(operands)
