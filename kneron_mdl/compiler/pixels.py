"""What the device's input bytes stand for, and how a model's own normalisation is folded in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.fusion import fused, is_linear, with_input_step
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import Walk, rewrite
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.dram_formats.preprocessing import input_radix
from kneron_mdl.graph import Conv, FloatFinish, Graph, Layer, Pass

# The chip pads with the byte 0. Up to this many steps from a model's own zero, that will do.
_PADDING_TOLERANCE = 32

PerChannel = float | Sequence[float] | None


@dataclass(frozen=True, eq=False)
class Normalization:
    """The model's input is the device's value times `scale`, plus `bias`, for each channel."""

    scale: np.ndarray
    bias: np.ndarray
    text: str

    @classmethod
    def of(
        cls, mean: PerChannel, std: PerChannel, channels: int, preprocessing: Preprocessing
    ) -> "Normalization":
        """For a model that takes (pixel - mean) / std. Fractions mean pixels from 0 to 1."""
        means = _per_channel("mean", 0 if mean is None else mean, channels)
        stds = _per_channel("std", 1 if std is None else std, channels)
        if (stds <= 0).any():
            raise InputError(f"std is {stds.tolist()}; expected positive numbers")
        small = max(np.abs(means).max(), stds.max()) <= 1
        white = 255 if small and (means.any() or (stds != 1).any()) else 1
        step = 2.0 ** input_radix(preprocessing)
        subtract, halve = dram_formats.NORMALIZATIONS[preprocessing.normalize]
        scale = step * (1 + halve) / white / stds
        bias = ((128 * subtract + halve / 2) / white - means) / stds
        pixel = "pixel / 255" if white == 255 else "pixel"
        text = f"({pixel} - {_listed(means)}) / {_listed(stds)}"
        return cls(scale.astype(np.float32), bias.astype(np.float32), text)

    def to_model(self, x: np.ndarray) -> np.ndarray:
        """The device's values as the source model takes them."""
        return x * self.scale[:, None, None] + self.bias[:, None, None]

    def to_device(self, x: np.ndarray) -> np.ndarray:
        """An input of the source model as the device's values."""
        return (x - self.bias[:, None, None]) / self.scale[:, None, None]

    def prepended(self, graph: Graph, target: Target) -> Graph:
        """The graph that takes the device's values."""
        old, names = graph.inputs[0], Names.beside(graph)
        new = names.fresh(f"{old}/device")
        step = Pass(names.fresh("normalize"), (new,), (old,), FloatFinish(self.scale, self.bias))
        values = {**graph.values, new: graph.values[old]}
        longer = replace(graph, inputs=(new,), layers=(step, *graph.layers), values=values)
        return fused(longer, target)


def _per_channel(what: str, numbers: float | Sequence[float], channels: int) -> np.ndarray:
    array = np.asarray(numbers, np.float64).ravel()
    if array.size not in (1, channels) or not np.isfinite(array).all():
        raise InputError(f"{what} is {array.tolist()}; expected 1 or {channels} finite numbers")
    return np.broadcast_to(array, channels)


def _listed(numbers: np.ndarray) -> str:
    return f"{numbers[0]:g}" if not np.ptp(numbers) else f"[{', '.join(f'{x:g}' for x in numbers)}]"


def swap_red_and_blue(x: np.ndarray) -> np.ndarray:
    """An NCHW picture in the other order of colours."""
    _require_three_channels(x.shape)
    return x[:, ::-1]


def with_red_and_blue_swapped(graph: Graph, target: Target) -> Graph:
    """The graph that takes the other order of colours. Plain convolutions do that at no cost."""
    old = graph.inputs[0]
    _require_three_channels(graph.values[old].shape)
    readers = [layer for layer in graph.layers if old in layer.inputs]
    convolutions = [x for x in readers if isinstance(x, Conv) and x.groups == 1]
    if readers == convolutions and old not in graph.outputs:
        swapped: dict[Layer, Layer] = {
            x: replace(x, weights=x.weights[:, ::-1].copy()) for x in convolutions
        }
        return replace(graph, layers=tuple(swapped.get(layer, layer) for layer in graph.layers))
    names = Names.beside(graph)
    new, weights = (
        names.fresh(f"{old}/rgb"),
        np.eye(3, dtype=np.float32)[::-1, :, None, None].copy(),
    )
    step = Conv(names.fresh("swap_colours"), (new,), (old,), weights=weights, finish=FloatFinish())
    values = {**graph.values, new: graph.values[old]}
    return fused(replace(graph, inputs=(new,), layers=(step, *graph.layers), values=values), target)


def _require_three_channels(shape: Sequence[int]) -> None:
    if len(shape) != 4 or shape[1] != 3:
        raise InputError(f"bgr needs an input of 3 channels, not one of the shape {tuple(shape)}")


def with_normalization_folded(graph: Graph, radix: int) -> Graph:
    """Fold a leading scale and shift into the padded convolutions behind it, if the border allows.

    They then pad with the device's zero in place of the model's. A shift beyond the tolerance stays
    a layer of its own.
    """
    first, finish = graph.layers[0], float_finish(graph.layers[0])
    if not isinstance(first, Pass) or not finish or not is_linear(finish) or finish.bias is None:
        return graph
    bias, result = finish.bias, first.outputs[0]
    scale = np.ones_like(bias) if finish.scale is None else finish.scale
    close = (np.abs(bias) * 2.0**radix <= _PADDING_TOLERANCE * np.abs(scale)).all()
    only_convs = all(isinstance(x, Conv) for x in graph.layers if result in x.inputs)
    if not close or not only_convs or result in graph.outputs:
        return graph

    def fold(layer: Layer, walk: Walk) -> Layer | None:
        if not isinstance(layer, Conv) or layer.inputs != (result,):
            return None
        return replace(with_input_step(layer, scale, bias), inputs=first.inputs)

    return rewrite(graph, fold)
