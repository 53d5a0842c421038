"""The layers that learn: the chip's own numbers forwards, and float gradients backwards."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.quantization.graphs import factor_of, quantize_graph
from kneron_mdl.compiler.quantization.noise import FixedRunner
from kneron_mdl.compiler.training._torch import torch
from kneron_mdl.compiler.training.split import Split
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FloatFinish,
    Graph,
    Layer,
    MaxPool,
    Pass,
    Slice,
)

_RANGE_DECAY = 0.998  # for each update, so that a range follows shrinking values too
_LARGEST = 1e9
Tensors = dict[str, torch.Tensor]


def _float(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32))


class Network:
    """Float weights, and the range seen in each channel. Together they fix the integer layers."""

    def __init__(self, split: Split) -> None:
        self._split, self._graph = split, split.learning
        self.parameters: Tensors = {}
        self.statistics: Tensors = {}  # empty until `calibrate`
        self._fixed: Graph | None = None
        for layer in self._graph.layers:
            if isinstance(layer, Conv | Dense):
                bias = layer.finish.bias
                own = {
                    "weights": layer.weights,
                    "bias": np.zeros(len(layer.weights)) if bias is None else bias,
                }
                for role, array in own.items():
                    self.parameters[f"{layer.name}/{role}"] = _float(array).requires_grad_()

    def calibrate(self, features: Mapping[str, np.ndarray]) -> None:
        """Take the first ranges from some inputs."""
        with torch.no_grad():
            values = self._inputs(features)
            for layer in self._graph.layers:
                if layer.name == self._split.new_head:
                    self._standardise(values[layer.inputs[0]].flatten(1))
                values[layer.outputs[0]] = self._compute(layer, values)
            self.update_ranges(values)

    def _standardise(self, x: torch.Tensor) -> None:
        """A new head learns on centred features of like size, which takes far fewer steps."""
        deviation = x.std(dim=0, correction=0)
        floor = deviation.mean() if deviation.any() else 1
        self.statistics["head/mean"] = x.mean(dim=0)
        self.statistics["head/deviation"] = (deviation + floor) / 2

    def update_ranges(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, value in values.items():
            low, high = value.detach().amin(dim=(0, 2, 3)), value.detach().amax(dim=(0, 2, 3))
            before = self.statistics.get(f"range/{name}", torch.zeros(2, 1)) * _RANGE_DECAY
            ends = [torch.minimum(before[0], low), torch.maximum(before[1], high)]
            self.statistics[f"range/{name}"] = torch.stack(ends)
        self.changed()

    def changed(self) -> None:
        self._fixed = None

    def is_sound(self) -> bool:
        """Whether all numbers are still of a size that can be quantised."""
        numbers = (*self.parameters.values(), *self.statistics.values())
        return all(x.detach().abs().max() < _LARGEST for x in numbers)

    def fixed(self) -> Graph:
        """The layers as the chip will hold them."""
        if self._fixed is None and not self._graph.layers:
            self._fixed = self._graph
        if self._fixed is None:
            ranges = {name: self.statistics[f"range/{name}"].numpy() for name in self._graph.values}
            graph = replace(self._graph, layers=tuple(map(self._with_weights, self._graph.layers)))
            pairs = {name: (ends[0], ends[1]) for name, ends in ranges.items()}
            self._fixed = quantize_graph(graph, ranges=pairs, radix=self._split.radix)
        return self._fixed

    def forward(self, features: Mapping[str, np.ndarray]) -> tuple[Tensors, Tensors]:
        """Every value as the chip has it, and as its layer would make it without rounding."""
        fixed = self.fixed()
        with ExitStack() as stack:
            stored = FixedRunner(fixed, stack)(features)
        values = self._inputs(features)
        unrounded = dict(values)
        for layer in self._graph.layers:
            name = layer.outputs[0]
            y = unrounded[name] = self._compute(layer, values)
            exact = torch.from_numpy(stored[name] / factor_of(fixed.values[name]))
            values[name] = exact + (y - y.detach())  # the gradient passes straight through
        return values, unrounded

    def _inputs(self, features: Mapping[str, np.ndarray]) -> Tensors:
        return {
            name: _float(features[name]) * 2.0**-self._split.radix for name in self._graph.inputs
        }

    def _weights(self, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
        weights, bias = (self.parameters[f"{layer.name}/{role}"] for role in ("weights", "bias"))
        if layer.name != self._split.new_head:
            return weights, bias
        weights = weights / self.statistics["head/deviation"]
        return weights, bias - weights @ self.statistics["head/mean"]

    def _with_weights(self, layer: Layer) -> Layer:
        if not isinstance(layer, Conv | Dense):
            return layer
        weights, bias = (x.detach().numpy().copy() for x in self._weights(layer))
        return replace(layer, weights=weights, finish=replace(layer.finish, bias=bias))

    def _compute(self, layer: Layer, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
        functions, x = torch.nn.functional, values[layer.inputs[0]]
        if isinstance(layer, Conv | MaxPool) and any(layer.pads):
            top, left, bottom, right = layer.pads
            fill = -np.inf if isinstance(layer, MaxPool) and not layer.zero_padding else 0.0
            x = functions.pad(x, (left, right, top, bottom), value=fill)
        if isinstance(layer, Conv):
            return _finish(
                layer,
                functions.conv2d(x, *self._weights(layer), layer.strides, groups=layer.groups),
            )
        if isinstance(layer, Dense):
            return _finish(
                layer, functions.linear(x.flatten(1), *self._weights(layer))[:, :, None, None]
            )
        if isinstance(layer, Add | Pass):
            return _finish(layer, x + values[layer.inputs[1]] if isinstance(layer, Add) else x)
        if isinstance(layer, MaxPool):
            return functions.max_pool2d(x, layer.kernel, layer.strides)
        if isinstance(layer, Concat):
            return torch.cat([values[name] for name in layer.inputs], dim=1)
        if isinstance(layer, Slice):
            return x[:, layer.start : layer.stop]
        return functions.interpolate(x, self._graph.values[layer.outputs[0]].shape[2:])


def _finish(layer: Conv | Dense | Add | Pass, v: torch.Tensor) -> torch.Tensor:
    finish = layer.finish
    if not isinstance(finish, FloatFinish):
        raise TypeError("the layers that learn are float")

    def each(per_channel: np.ndarray) -> torch.Tensor:
        return _float(per_channel)[:, None, None]

    if isinstance(layer, Add | Pass):  # the others have both among their parameters
        v = v if finish.scale is None else v * each(finish.scale)
        v = v if finish.bias is None else v + each(finish.bias)
    if finish.slope is not None:
        v = torch.where(v < 0, v * each(finish.slope), v)
    if finish.low is not None:
        v = v.clamp(min=each(finish.low))
    if finish.high is not None:
        v = v.clamp(max=each(finish.high))
    return v.mean(dim=(2, 3), keepdim=True) if finish.global_average else v
