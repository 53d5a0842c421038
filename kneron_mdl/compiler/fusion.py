"""Joins neighbouring float layers, and drops those that nothing reads."""

import math
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from kneron_mdl.compiler.support import float_finish, is_upsample
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import Walk, in_place_of, pruned, rewrite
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
    Resample,
    Slice,
)

Weighted = TypeVar("Weighted", bound=Conv | Dense)


def fused(graph: Graph, target: Target) -> Graph:
    """The same function with fewer layers, all of which the target can still run."""
    join = partial(_join_with_maker, target)
    graph = rewrite(pruned(graph), join, _slice_of_selection)
    graph = rewrite(graph, partial(_drop_idle_limit, upper_bounds(graph)))
    return rewrite(graph, join)


def is_linear(finish: FloatFinish) -> bool:
    """Whether the finish only scales and adds."""
    steps = (finish.slope, finish.low, finish.high)
    return all(step is None for step in steps) and not finish.global_average


def with_input_step(layer: Weighted, scale: np.ndarray, bias: np.ndarray) -> Weighted:
    """The layer that takes `x` where this one takes `x * scale + bias`, padding aside."""
    finish = layer.finish
    assert isinstance(finish, FloatFinish)
    groups = layer.groups if isinstance(layer, Conv) else 1
    inputs = len(scale) // groups
    weights = layer.weights.reshape(groups, len(layer.weights) // groups, inputs, -1)
    moved = (weights.sum(axis=3, dtype=np.float64) @ bias.reshape(groups, inputs, 1)).ravel()
    moved = moved * _or(finish.scale, 1) + _or(finish.bias, 0)
    weights = weights * scale.astype(np.float32).reshape(groups, 1, inputs, 1)
    finish = replace(finish, bias=moved.astype(np.float32))
    return replace(layer, weights=weights.reshape(layer.weights.shape), finish=finish)  # type: ignore[return-value]


def _or(array: np.ndarray | None, default: float) -> np.ndarray:
    return np.array(default, np.float32) if array is None else array


def _join_with_maker(target: Target, layer: Layer, walk: Walk) -> Layer | None:
    if len(layer.inputs) != 1 or not walk.has_one_reader(layer.inputs[0]):
        return None
    maker = walk.maker(layer.inputs[0])
    joined = maker and _join(maker, layer, walk)
    if maker is None or joined is None:
        return None
    joined = replace(joined, inputs=maker.inputs, outputs=layer.outputs)
    sources = [walk.shape(name) for name in maker.inputs]
    return None if target.refusal(joined, sources, walk.shape(layer.outputs[0])) else joined


def _join(first: Layer, second: Layer, walk: Walk) -> Layer | None:
    """One layer that does both."""
    if composed := _composed(first, second, walk.shape(first.inputs[0])):
        return composed
    before, after = float_finish(first), float_finish(second)
    if before is None:
        return None
    source = walk.shape(first.inputs[0])
    joined: Layer | None = None
    if isinstance(second, Pass) and after and not (before.global_average or after.global_average):
        joined = _append_finish(first, before, after)
    elif isinstance(first, Pass) and isinstance(second, Conv | Dense) and is_linear(before):
        bias = np.broadcast_to(_or(before.bias, 0), source[1])
        if isinstance(second, Dense) or not (any(second.pads) and bias.any()):
            joined = with_input_step(second, np.broadcast_to(_or(before.scale, 1), source[1]), bias)
    elif isinstance(first, Conv) and isinstance(second, Conv | MaxPool) and _only_pads(first):
        top, left, bottom, right = (a + b for a, b in zip(first.pads, second.pads, strict=True))
        if isinstance(second, Conv):
            joined = replace(second, pads=(top, left, bottom, right))
        elif not any(second.pads):
            joined = replace(second, pads=(top, left, bottom, right), zero_padding=True)
    return joined


def _selects(layer: Conv) -> bool:
    """Whether each result of a convolution is a copy of one element of its own block, or zero."""
    finish, weights = float_finish(layer), layer.weights.reshape(len(layer.weights), -1)
    bare = finish is not None and finish.scale is None and finish.bias is None and is_linear(finish)
    if not bare or layer.groups > 1 or any(layer.pads) or layer.kernel != layer.strides:
        return False
    return bool(((weights == 0) | (weights == 1)).all() and weights.sum(axis=1).max() <= 1)


def _composed(first: Layer, second: Layer, source: tuple[int, ...]) -> Conv | None:
    """Fold a shuffle or a space-to-depth into its neighbour, if that takes no more products."""
    if not (
        isinstance(first, Conv) and isinstance(second, Conv) and first.groups == second.groups == 1
    ):
        return None
    finish = float_finish(first)
    if second.kernel == (1, 1) and _selects(second) and finish and not finish.global_average:
        picks = second.weights.argmax(axis=1).ravel()
        if second.weights.sum() < len(picks) or len(picks) > len(first.weights):
            return None
        fields = {k: v[picks] for k, v in vars(finish).items() if isinstance(v, np.ndarray)}
        return replace(first, weights=first.weights[picks], finish=replace(finish, **fields))
    down, across = first.kernel
    if not _selects(first) or source[2] % down or source[3] % across:
        return None
    shape = (len(second.weights), source[1], second.kernel[0] * down, second.kernel[1] * across)
    if math.prod(shape) > second.weights.size + first.weights.size:
        return None
    weights = np.einsum("omij,mcuv->ociujv", second.weights, first.weights, optimize=True)
    top, left, bottom, right = second.pads
    return replace(
        second,
        weights=np.ascontiguousarray(weights).reshape(shape),
        strides=(second.strides[0] * down, second.strides[1] * across),
        pads=(top * down, left * across, bottom * down, right * across),
    )


def _slice_of_selection(layer: Layer, walk: Walk) -> Layer | None:
    """ShuffleNet splits what it has shuffled. Selecting each part lets it join its reader."""
    source = layer.inputs[0] if isinstance(layer, Slice) else ""
    maker = walk.maker(source)
    if not (isinstance(layer, Slice) and isinstance(maker, Conv) and _selects(maker)):
        return None
    only_parts = all(isinstance(reader, Slice) for reader in walk.readers(source))
    if not only_parts or source in walk.source.outputs:
        return None
    part = replace(maker, weights=maker.weights[layer.start : layer.stop])
    return in_place_of(layer, part, *maker.inputs)


def _only_pads(layer: Conv) -> bool:
    finish = layer.finish
    bare = isinstance(finish, FloatFinish) and finish.scale is None and finish.bias is None
    copies = layer.weights.shape == (layer.groups, 1, 1, 1) and (layer.weights == 1).all()
    return bool(bare and copies and is_linear(finish) and layer.strides == (1, 1))  # type: ignore[arg-type]


def _append_finish(layer: Layer, before: FloatFinish, after: FloatFinish) -> Layer | None:
    assert isinstance(layer, Conv | Dense | Add | Pass)
    affine = after.scale is not None or after.bias is not None
    if not is_linear(before):
        if affine or after.slope is not None or before.low is None or after.low is None:
            return None
        highs = [high for high in (before.high, after.high) if high is not None]
        return replace(layer, finish=replace(before, high=np.min(highs, axis=0) if highs else None))
    if not affine:
        return replace(layer, finish=replace(after, scale=before.scale, bias=before.bias))
    if isinstance(layer, Add):
        return None
    channels = len(after.scale if after.scale is not None else _or(after.bias, 0))
    scale = np.broadcast_to(_or(before.scale, 1) * _or(after.scale, 1), channels)
    bias = np.broadcast_to(_or(before.bias, 0) * _or(after.scale, 1) + _or(after.bias, 0), channels)
    if isinstance(layer, Pass):
        return replace(layer, finish=replace(after, scale=scale.copy(), bias=bias.copy()))
    weights = layer.weights * scale.reshape(-1, *[1] * (layer.weights.ndim - 1))
    return replace(layer, weights=weights, finish=replace(after, scale=None, bias=bias.copy()))


def upper_bounds(graph: Graph) -> dict[str, float]:
    """For each value that is never negative, its upper limit, which may be infinite."""
    bounds: dict[str, float] = {}
    for layer in graph.layers:
        finish = float_finish(layer)
        known = [bounds[name] for name in layer.inputs if name in bounds]
        if finish and finish.low is not None and finish.low.min() >= 0:
            bounds[layer.outputs[0]] = float(_or(finish.high, np.inf).max())
        elif len(known) == len(layer.inputs) and _keeps_bounds(layer):
            bounds[layer.outputs[0]] = max(known)
    return bounds


def _keeps_bounds(layer: Layer) -> bool:
    if finish := float_finish(layer):
        bare = finish.scale is None and finish.bias is None
        return _only_pads(layer) if isinstance(layer, Conv) else isinstance(layer, Pass) and bare
    return isinstance(layer, MaxPool | Concat | Slice | Resample) or is_upsample(layer)


def _drop_idle_limit(bounds: dict[str, float], layer: Layer, walk: Walk) -> str | None:
    """Quantised models repeat a limit after every operator, where it cannot be reached."""
    finish = float_finish(layer) if isinstance(layer, Pass) else None
    if not finish or finish.low is None or finish.global_average or not _keeps_bounds(layer):
        return None
    source, limit = layer.inputs[0], float(_or(finish.high, np.inf).min())
    return source if source in bounds and bounds[source] <= limit * (1 + 1e-5) else None
