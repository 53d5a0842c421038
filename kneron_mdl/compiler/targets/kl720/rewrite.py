"""Restating a graph in layers that each are one operation of the KL720, with no value changed.

What remains: convolutions with stride 1, 2 or 3, pools, bare additions, plain repetitions of rows
and columns, and concats and slices at multiples of 16 channels.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets import kernels
from kneron_mdl.compiler.targets.finishes import channels_of, has_activation, has_neutral_sums
from kneron_mdl.compiler.targets.kernels import exact_pads, result_size
from kneron_mdl.compiler.targets.kl720 import finishes, pools, resizing, support
from kneron_mdl.compiler.targets.kl720.finishes import legal_finish
from kneron_mdl.compiler.targets.kl720.geometry import Layout
from kneron_mdl.compiler.targets.kl720.resampling import padded_copy, repeated, resample
from kneron_mdl.compiler.targets.restating import Restating, fixed_finish
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.core.chips import KL720
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    Pass,
    Resample,
    Slice,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.npu_sim.kl720 import sizes
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import BY_CHANNEL, ceil_div

WIDE_SUM_SHIFT = 16  # a dense layer's 32-bit sums lose this many bits besides their record's shift
_RESTATE: LayerTable[Layer | str] = LayerTable("the KL720's code generator")
_RESTATE.register(MaxPool)(pools.composed_pool)
_RESTATE.register(Resample)(resample)


def restated(graph: Graph, own_pools: bool) -> Graph:
    """The graph in the chip's layers, with or without those pools that no real stream has."""
    optional = [pools.own_pool] if own_pools else []
    return Restating(graph, KL720.name, _check, *optional, resizing.in_stretches, _RESTATE).run()


def only_leaves(name: str, graph: Graph, readers: Sequence[Layer]) -> bool:
    """Whether a value is one of the graph's outputs, and nothing else."""
    return graph.outputs.count(name) == 1 and not readers


def _check(layer: Layer, walk: Restating) -> None:
    if layer in _RESTATE and not isinstance(layer, Operator):
        for name in layer.inputs:
            walk.check_operand(name)
        if reason := support.shape_refusal(layer, [walk.shape(name) for name in layer.inputs]):
            raise UnsupportedError(reason)


@_RESTATE.register(Conv)
def _conv(layer: Conv, walk: Restating) -> Layer | str:
    source, finish = layer.inputs[0], legal_finish(fixed_finish(layer), sizes.SUM_SHIFTS)
    kernels.check_passes(layer)
    if not kernels.has_blocks(layer, GROUP):
        raise UnsupportedError(
            f"it does not round its sums after every {GROUP} input channels, as the chip does; "
            + kernels.REQUANTISE
        )
    if finish.global_sum:
        raise UnsupportedError("a global sum on the chip is a layer of its own")
    if layer.passes is not None and has_activation(finish):
        bare = replace(layer, finish=finishes.without_relu(finish))
        sums = walk.insert(bare, f"{layer.name}/before_relu", source)
        return in_place_of(layer, Pass("", (), (), finishes.only_relu(finish)), sums)
    layer = _with_simplest_strides(replace(layer, finish=finish), walk)
    return _in_equal_strides(layer, walk) or walk.add(layer)


def _with_simplest_strides(layer: Conv, walk: Restating) -> Conv:
    """An axis with one window takes the other's stride, and the far pads follow from the sizes."""
    shape = walk.chw(layer.inputs[0])
    counts = result_size(layer, shape)
    moving = [stride for stride, count in zip(layer.strides, counts, strict=True) if count > 1]
    rows, columns = layer.strides if len(moving) == 2 else (max(moving, default=1),) * 2
    layer = replace(layer, strides=(rows, columns))
    return replace(layer, pads=exact_pads(layer, counts, shape[1:]))


def _in_equal_strides(layer: Conv, walk: Restating) -> Layer | None:
    """The chip has 2 or 3 along both axes, and for a 1x1 convolution only 2 on even sizes."""
    source, (down, across) = layer.inputs[0], layer.strides
    pointwise = layer.kernel == (1, 1) and source != walk.picture
    if (down, across) == (1, 1):
        return None
    if pointwise and not layer.is_depthwise:
        if (down, across) == (2, 2) and layer.pads == (0, 0, -1, -1) and _can_skip(source, walk):
            return None
        pick = replace(padded_copy(walk, source, layer.pads), strides=layer.strides)
        picked = walk.insert(pick, f"{layer.name}/picked", source)
        return replace(layer, inputs=(picked,), strides=(1, 1), pads=(0, 0, 0, 0))
    if down == across in sizes.STRIDES:
        return None
    if step := next((x for x in sizes.STRIDES if down % x == across % x == 0), None):
        first = walk.insert(replace(layer, strides=(step, step)), f"{layer.name}/strided", source)
        rest = replace(padded_copy(walk, first), strides=(down // step, across // step))
        return in_place_of(layer, rest, first)
    last = replace(layer, pads=(0, 0, 0, 0))
    if not pointwise or any(layer.pads[:2]) or max(layer.pads) > 0:
        source = walk.insert(replace(layer, strides=(1, 1)), f"{layer.name}/stride_1", source)
        last = padded_copy(walk, source)
    # Repeating the axis that lacks a factor of the other's stride gives it that factor.
    step = support.prime_factors(down * across)[0]
    factors = [step if stride % step else 1 for stride in (down, across)]
    larger = repeated(walk, source, factors[0], factors[1], layer.name)
    last = replace(last, strides=(down * factors[0], across * factors[1]))
    counts = result_size(layer, walk.chw(layer.inputs[0]))
    return in_place_of(
        layer, replace(last, pads=exact_pads(last, counts, walk.chw(larger)[1:])), larger
    )


def _can_skip(source: str, walk: Restating) -> bool:
    """Whether a view can take every second column, and lifting can tell what it then holds."""
    channels, _, columns = walk.chw(source)
    is_computed = isinstance(walk.maker(source), Conv | Add | Pass | MaxPool)
    return is_computed and Layout(BY_CHANNEL, channels, columns).view(1).width % 2 == 0


@_RESTATE.register(Dense)
def _dense(layer: Dense, walk: Restating) -> str:
    """Only lifted vendor models have these."""
    shifts = [shift + WIDE_SUM_SHIFT for shift in sizes.DENSE_SUM_SHIFTS]
    finish, source = legal_finish(fixed_finish(layer), shifts), walk.planar(layer.inputs[0])
    channels, *size = walk.chw(source)
    parts = np.arange(channels) // GROUP % sizes.DENSE_ROWS
    dealt = layer.part_count == sizes.DENSE_ROWS and np.array_equal(np.asarray(layer.parts), parts)
    if size != [1, 1] or not dealt or not finish.global_sum:
        raise UnsupportedError(f"its sums are not grouped as the chip's are; {kernels.REQUANTISE}")
    return walk.add(replace(layer, inputs=(source,), finish=finish))


@_RESTATE.register(Add)
def _add(layer: Add, walk: Restating) -> Layer | str:
    finish = legal_finish(fixed_finish(layer), [0])
    layer = replace(layer, inputs=tuple(map(walk.planar, layer.inputs)), finish=finish)
    if has_neutral_sums(finish) and not has_activation(finish) and not finish.global_sum:
        return walk.add(layer)
    if not layer.saturate:
        raise UnsupportedError("the chip stores a sum as int8 before anything else; set `saturate`")
    bare = replace(layer, finish=FixedFinish.neutral(len(finish.bias)))
    total = walk.insert(bare, f"{layer.name}/sum", *layer.inputs)
    return in_place_of(layer, Pass("", (), (), finish), total)


@_RESTATE.register(Pass)
def _pass(layer: Pass, walk: Restating) -> str:
    finish, source = legal_finish(fixed_finish(layer), [0]), walk.planar(layer.inputs[0])
    layer = replace(layer, inputs=(source,), finish=finish)
    channels, rows, columns = walk.chw(source)
    # A global sum needs all rows at once, so many channels take turns.
    step = GROUP * max(COLUMNS // 2 // Layout(BY_CHANNEL, GROUP, columns).view(rows).columns, 1)
    if (
        not finish.global_sum
        or Layout(BY_CHANNEL, channels, columns).view(rows).columns < COLUMNS - GROUP
    ):
        return walk.add(layer)
    pieces = []
    for start in range(0, channels, step):
        part = slice(start, min(start + step, channels))
        name = f"{layer.name}/{start}-{part.stop - 1}"
        cut = walk.add(walk.named(Slice("", (), (), start, part.stop), f"{name}/input", source))
        pieces.append(
            walk.add(walk.named(replace(layer, finish=channels_of(finish, part)), name, cut))
        )
    return walk.add(Concat(layer.name, tuple(pieces), layer.outputs))


@_RESTATE.register(Operator)
def _operator(layer: Operator, walk: Restating) -> Layer:
    picks = support.as_resample(layer, walk.shape(layer.inputs[0]), walk.shape(layer.outputs[0]))
    if picks is layer:
        raise UnsupportedError(f"the NPU has no {layer.op_type}, and compiled models have no knots")
    return picks


@_RESTATE.register(Concat)
def _concat(layer: Concat, walk: Restating) -> Layer | str:
    """Parts are filled up to whole groups, and a 1x1 convolution then closes the gaps."""
    counts = [walk.chw(name)[0] for name in layer.inputs]
    name = layer.outputs[0]
    if not any(count % GROUP for count in counts[:-1]) or only_leaves(
        name, walk.source, walk.readers(name)
    ):
        return walk.flat_concat(layer)
    parts, picks, start = list(layer.inputs), list[int](), 0
    for index, count in enumerate(counts):
        picks += range(start, start + count)
        whole = ceil_div(count, GROUP) * GROUP
        if count < whole and index < len(parts) - 1:
            filling = _selection([*range(count), *[-1] * (whole - count)], count)
            parts[index] = walk.insert(filling, f"{layer.name}/filled", parts[index])
        start += whole
    gapped = walk.insert(Concat("", (), ()), f"{layer.name}/with_gaps", *parts)
    return in_place_of(layer, _selection(picks, walk.chw(gapped)[0]), gapped)


@_RESTATE.register(Slice)
def _slice(layer: Slice, walk: Restating) -> Layer | str:
    source = layer.inputs[0]
    if layer.start % GROUP == 0 and source != walk.picture:
        return walk.add(layer)
    return in_place_of(
        layer, _selection(range(layer.start, layer.stop), walk.chw(source)[0]), source
    )


def _selection(picks: Sequence[int], channels: int) -> Conv:
    """A nameless 1x1 convolution that copies these channels; -1 stands for zeros."""
    weights = (np.array(picks)[:, None] == np.arange(channels)) * np.int8(kernels.UNIT_WEIGHT)
    finish = kernels.copy_finish(len(picks))
    return Conv("", (), (), weights[..., None, None], finish, block_channels=GROUP)
