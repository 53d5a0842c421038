"""Each kind of float layer in PyTorch, which gives its gradients."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.compiler.training._torch import torch
from kneron_mdl.compiler.weights import own_finish
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    MaxPool,
    Pass,
    Resample,
    Slice,
    SummingLayer,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import Pads

Operands = Sequence[torch.Tensor]  # the inputs, then any weights and bias

differentiable: LayerTable[torch.Tensor] = LayerTable("the trainer")
functional = torch.nn.functional


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A float32 copy."""
    return torch.from_numpy(np.array(array, np.float32))


@differentiable.register(Conv)
def _conv(layer: Conv, operands: Operands) -> torch.Tensor:
    x, weights, bias = operands
    x = _padded(x, layer.pads, 0)
    return _finish(layer, functional.conv2d(x, weights, bias, layer.strides, groups=layer.groups))


@differentiable.register(Dense)
def _dense(layer: Dense, operands: Operands) -> torch.Tensor:
    x, weights, bias = operands
    return _finish(layer, functional.linear(x.flatten(1), weights, bias)[:, :, None, None])


@differentiable.register(Add)
def _add(layer: Add, operands: Operands) -> torch.Tensor:
    return _finish(layer, operands[0] + operands[1])


@differentiable.register(Pass)
def _pass(layer: Pass, operands: Operands) -> torch.Tensor:
    return _finish(layer, operands[0])


@differentiable.register(MaxPool)
def _max_pool(layer: MaxPool, operands: Operands) -> torch.Tensor:
    x = _padded(operands[0], layer.pads, 0 if layer.zero_padding else -np.inf)
    return functional.max_pool2d(x, layer.kernel, layer.strides)


@differentiable.register(Concat)
def _concat(layer: Concat, operands: Operands) -> torch.Tensor:
    return torch.cat(list(operands), dim=1)


@differentiable.register(Slice)
def _slice(layer: Slice, operands: Operands) -> torch.Tensor:
    return operands[0][:, layer.start : layer.stop]


@differentiable.register(Resample)
def _resample(layer: Resample, operands: Operands) -> torch.Tensor:
    bordered = _padded(operands[0], (0, 0, 1, 1), 0)  # index -1 is now a zero
    return bordered[:, :, layer.rows.tolist()][..., layer.columns.tolist()]


def _padded(x: torch.Tensor, pads: Pads, fill: float) -> torch.Tensor:
    top, left, bottom, right = pads
    return functional.pad(x, (left, right, top, bottom), value=fill) if any(pads) else x


def _finish(layer: SummingLayer, v: torch.Tensor) -> torch.Tensor:
    finish = own_finish(layer)

    def each(per_channel: np.ndarray) -> torch.Tensor:
        return as_tensor(per_channel)[:, None, None]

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
