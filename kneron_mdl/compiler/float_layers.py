"""Kinds of layer that source models have and no chip does, until they are rewritten."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.graph import Conv, FloatFinish, Layer, Operator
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


@dataclass(frozen=True, eq=False)
class Interpolate(Layer):
    """Bilinear resizing. Beyond the first and the last sample, the input goes on unchanged."""

    rows: np.ndarray  # evenly spaced: for each row of the result, its place among the input's
    columns: np.ndarray

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][1], len(self.rows), len(self.columns)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        x = operands[0]
        down, across = (
            np.maximum(1 - np.abs(places.clip(0, size - 1)[:, None] - np.arange(size)), 0)
            for places, size in zip((self.rows, self.columns), x.shape[2:], strict=True)
        )
        return (down @ x @ across.T).astype(x.dtype)


@dataclass(frozen=True, eq=False)
class Curve(Layer):
    """Any function of one value, such as SiLU, as the ONNX operators that compute it."""

    label: str  # for reports
    argument: str  # the name under which the steps read the input
    steps: tuple[Operator, ...]  # the last one makes the result
    constants: Mapping[str, np.ndarray]  # single numbers, or (C, 1, 1)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        arrays = {**self.constants, self.argument: operands[0]}
        for step in self.steps:
            (result,) = cpu_ops.run_operator(step, [arrays.get(name) for name in step.inputs])
            arrays[step.outputs[0]] = result
        return result


@dataclass(frozen=True, eq=False)
class Product(Layer):
    """The first input times the second, which has its shape, or (1, C, 1, 1), or (1, 1, H, W)."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        _, channels, rows, columns = shapes[0]
        fitting = ((channels, rows, columns), (channels, 1, 1), (1, rows, columns))
        self.expect(len(shapes) == 2 and shapes[1][1:] in fitting, "factors that fit", shapes)
        return shapes[0][1:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return operands[0] * operands[1]
