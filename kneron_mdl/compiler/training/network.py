"""The layers that learn: the chip's own numbers forwards, and float gradients backwards."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.quantization.graphs import quantize_graph
from kneron_mdl.compiler.training._torch import torch
from kneron_mdl.compiler.training.layers import as_tensor, differentiable
from kneron_mdl.compiler.training.split import Split
from kneron_mdl.cpu_ops import as_resample
from kneron_mdl.dram_formats import factor
from kneron_mdl.engines import open_engine
from kneron_mdl.graph import Conv, Dense, Graph, Layer

_RANGE_DECAY = 0.998  # for each update, so that a range can halve in about 350 updates
_LARGEST = 1e9
Tensors = dict[str, torch.Tensor]


class LearningLayers:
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
                    self.parameters[f"{layer.name}/{role}"] = as_tensor(array).requires_grad_()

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
        """Widen each channel's range to hold these values, after letting it shrink a little."""
        for name, value in values.items():
            low, high = value.detach().amin(dim=(0, 2, 3)), value.detach().amax(dim=(0, 2, 3))
            before = self.statistics.get(f"range/{name}", torch.zeros(2, 1)) * _RANGE_DECAY
            ends = [torch.minimum(before[0], low), torch.maximum(before[1], high)]
            self.statistics[f"range/{name}"] = torch.stack(ends)
        self.changed()

    def changed(self) -> None:
        """Note that the integer layers must be made again."""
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
            self._fixed = quantize_graph(
                graph, ranges=pairs, radix=self._split.radix, target=self._split.target
            )
        return self._fixed

    def forward(self, features: Mapping[str, np.ndarray]) -> tuple[Tensors, Tensors]:
        """Every value as the chip has it, and as its layer would make it without rounding."""
        fixed = self.fixed()
        if not fixed.layers:
            return {}, {}
        with open_engine(fixed) as engine:
            stored = engine.run_all([features[name] for name in fixed.inputs])
        values = self._inputs(features)
        unrounded = dict(values)
        for layer in self._graph.layers:
            name = layer.outputs[0]
            y = unrounded[name] = self._compute(layer, values)
            exact = torch.from_numpy(stored[name] / factor(fixed.values[name]))
            values[name] = exact + (y - y.detach())  # the gradient passes straight through
        return values, unrounded

    def _inputs(self, features: Mapping[str, np.ndarray]) -> Tensors:
        return {
            name: as_tensor(features[name]) * 2.0**-self._split.radix for name in self._graph.inputs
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
        weights = self._weights(layer) if isinstance(layer, Conv | Dense) else ()
        layer, inputs = as_resample(layer, self._graph) or layer, layer.inputs
        return differentiable(layer, [*(values[name] for name in inputs), *weights])
