"""Restating a graph in layers that each are one operation of the KL720, with no value changed.

What remains: convolutions with stride 1 or 2, 2x2 pools, bare additions, plain repetitions of rows
and columns, and concats and slices at multiples of 16 channels.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets import kernels
from kneron_mdl.compiler.targets.finishes import channels_of, has_neutral_sums
from kneron_mdl.compiler.targets.kernels import depthwise_copy, result_size
from kneron_mdl.compiler.targets.kl720 import finishes, support
from kneron_mdl.compiler.targets.kl720.finishes import has_activation, legal_finish
from kneron_mdl.compiler.targets.kl720.geometry import Layout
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
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.kl720 import sizes
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import BY_CHANNEL, ceil_div

WIDE_SUM_SHIFT = 16  # a dense layer's 32-bit sums lose this many bits besides their record's shift
_RESTATE: LayerTable[Layer | str] = LayerTable("the KL720's code generator")


def restated(graph: Graph) -> Graph:
    """The graph in the chip's layers."""
    return Restating(graph, KL720.name, _check, _RESTATE).run()


def only_leaves(name: str, graph: Graph, readers: Sequence[Layer]) -> bool:
    """Whether a value is one of the graph's outputs, and nothing else."""
    return graph.outputs.count(name) == 1 and not readers


def _check(layer: Layer, walk: Restating) -> None:
    if layer in _RESTATE and not isinstance(layer, Operator):
        for name in layer.inputs:
            walk.check_operand(name)
        if reason := support.shape_refusal(layer, [walk.shape(name) for name in layer.inputs]):
            raise UnsupportedError(reason)


def _copy(walk: Restating, source: str, pads: Pads = (0, 0, 0, 0)) -> Conv:
    return replace(depthwise_copy(walk.chw(source)[0]), pads=pads)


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
        return in_place_of(layer, Pass("", (), (), finishes.relu_finish(len(finish.bias))), sums)
    layer = _with_simplest_strides(replace(layer, finish=finish), walk)
    return _in_halving_steps(layer, walk) or walk.add(layer)


def _with_simplest_strides(layer: Conv, walk: Restating) -> Conv:
    """An axis with one window takes the other's stride, and the far pads follow from the sizes."""
    shape = walk.chw(layer.inputs[0])
    counts = result_size(layer, shape)
    moving = [stride for stride, count in zip(layer.strides, counts, strict=True) if count > 1]
    rows, columns = layer.strides if len(moving) == 2 else (max(moving, default=1),) * 2
    layer = replace(layer, strides=(rows, columns))
    return replace(layer, pads=_exact_pads(layer, counts, shape[1:]))


def _exact_pads(layer: Conv | MaxPool, counts: Sequence[int], size: Sequence[int]) -> Pads:
    """The pads with which the last window ends at the edge. A negative one crops."""
    bottom, right = (
        (counts[axis] - 1) * layer.strides[axis]
        + layer.kernel[axis]
        - layer.pads[axis]
        - size[axis]
        for axis in (0, 1)
    )
    return layer.pads[0], layer.pads[1], bottom, right


def _in_halving_steps(layer: Conv, walk: Restating) -> Layer | None:
    """The chip's only stride is 2 along both axes, and its 1x1 convolutions have none of use."""
    source, (down, across) = layer.inputs[0], layer.strides
    pointwise = layer.kernel == (1, 1) and source != walk.picture
    if (down, across) == (1, 1):
        return None
    if pointwise and not layer.is_depthwise:
        pick = replace(_copy(walk, source, layer.pads), strides=layer.strides)
        picked = walk.insert(pick, f"{layer.name}/picked", source)
        return replace(layer, inputs=(picked,), strides=(1, 1), pads=(0, 0, 0, 0))
    if (down, across) == (2, 2):
        return None
    if min(down, across) > 1:
        halved = walk.insert(replace(layer, strides=(2, 2)), f"{layer.name}/stride_2", source)
        rest = replace(_copy(walk, halved), strides=(down // 2, across // 2))
        return in_place_of(layer, rest, halved)
    last = replace(layer, pads=(0, 0, 0, 0))
    if not pointwise or any(layer.pads[:2]) or max(layer.pads) > 0:
        source = walk.insert(replace(layer, strides=(1, 1)), f"{layer.name}/stride_1", source)
        last = _copy(walk, source)
    # Doubling the axis that has no stride gives it one.
    doubled = _repeated(walk, source, 1 + (down == 1), 1 + (across == 1), layer.name)
    last = replace(last, strides=(max(down, 2), max(across, 2)))
    counts = result_size(layer, walk.chw(layer.inputs[0]))
    return in_place_of(
        layer, replace(last, pads=_exact_pads(last, counts, walk.chw(doubled)[1:])), doubled
    )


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


@_RESTATE.register(MaxPool)
def _pool(layer: MaxPool, walk: Restating) -> Layer | str:
    """Along each axis, a 2x2 pool halves an even window that has an even stride.

    On doubled samples, less the first, it shortens any window by one; with the first it changes
    nothing, which serves an axis that is done.
    """
    source = walk.planar(layer.inputs[0])
    counts = result_size(layer, walk.chw(source))
    source = _padded_for_pool(layer, walk, source, _exact_pads(layer, counts, walk.chw(source)[1:]))
    # For a single window any stride will do, and one that stays even halves it to the end.
    axes = [
        (kernel, stride if count > 1 else 1 << kernel.bit_length())
        for kernel, stride, count in zip(layer.kernel, layer.strides, counts, strict=True)
    ]
    while max(kernel for kernel, _ in axes) > 1:
        halves = [kernel % 2 == stride % 2 == 0 for kernel, stride in axes]
        source = _repeated(walk, source, 2 - halves[0], 2 - halves[1], layer.name)
        skips = [
            int(kernel > 1 and not half) for (kernel, _), half in zip(axes, halves, strict=True)
        ]
        axes = [
            (kernel // 2, stride // 2) if half else (kernel - skip, stride)
            for (kernel, stride), half, skip in zip(axes, halves, skips, strict=True)
        ]
        wanted = [
            (count - 1) * stride + kernel
            for (kernel, stride), count in zip(axes, counts, strict=True)
        ]
        pool = MaxPool("", (), (), (2, 2), (2, 2), (-skips[0], -skips[1], 0, 0))
        pads = _exact_pads(pool, wanted, walk.chw(source)[1:])
        if min(pads) < -1 or any(skips):
            source = walk.insert(_copy(walk, source, pads), f"{layer.name}/cropped", source)
        pool = replace(pool, pads=(0, 0, 0, 0))
        if list(counts) == wanted and max(kernel for kernel, _ in axes) == 1:
            return walk.add(in_place_of(layer, pool, source))
        source = walk.add(walk.named(pool, f"{layer.name}/pooled", source))
    pick = replace(_copy(walk, source), strides=(axes[0][1], axes[1][1]))
    return in_place_of(
        layer, replace(pick, pads=_exact_pads(pick, counts, walk.chw(source)[1:])), source
    )


def _padded_for_pool(layer: MaxPool, walk: Restating, source: str, pads: Pads) -> str:
    """The source with its padding, and cropped at the top and on the left."""
    top, left, bottom, right = (max(pad, 0) for pad in pads)
    outer = (top, left, bottom, right)
    if any(outer) and not layer.zero_padding and source not in walk.never_negative:
        source, outer = walk.padded_with_lowest(source, outer, layer.name), (0, 0, 0, 0)
    pads = (outer[0] + min(pads[0], 0), outer[1] + min(pads[1], 0), outer[2], outer[3])
    return (
        walk.insert(_copy(walk, source, pads), f"{layer.name}/padded", source)
        if any(pads)
        else source
    )


@_RESTATE.register(Operator)
def _operator(layer: Operator, walk: Restating) -> Layer:
    resample = support.as_resample(layer, walk.shape(layer.inputs[0]), walk.shape(layer.outputs[0]))
    if resample is layer:
        raise UnsupportedError(f"the NPU has no {layer.op_type}, and compiled models have no knots")
    return resample


@_RESTATE.register(Resample)
def _resample(layer: Resample, walk: Restating) -> Layer | str:
    source = walk.planar(layer.inputs[0])
    rows, columns = map(support.repetition, (layer.rows, layer.columns), walk.chw(source)[1:])
    *first_factors, last_factor = support.prime_factors(columns.factor) or [1]
    for factor in first_factors:
        wider = _repeat(walk, source, (1, False), (factor, columns.spaced))
        source = walk.add(walk.named(wider, f"{layer.name}/widened", source))
    last = _repeat(walk, source, rows[:2], (last_factor, columns.spaced))
    pads = (rows.before, columns.before, rows.after, columns.after)
    if rows.factor * last_factor > 1:
        if not any(pads):
            return walk.add(in_place_of(layer, last, source))
        source = walk.add(walk.named(last, f"{layer.name}/repeated", source))
    return in_place_of(layer, _copy(walk, source, pads), source)


def _repeat(walk: Restating, source: str, *axes: tuple[int, bool]) -> Resample:
    """For the rows and for the columns: a factor, and whether zeros stand in for the copies."""
    picks = []
    for size, (factor, spaced) in zip(walk.chw(source)[1:], axes, strict=True):
        sample, phase = np.divmod(np.arange(size * factor), factor)
        picks.append(np.where(spaced & (phase > 0), -1, sample))
    return Resample("", (), (), picks[0], picks[1])


def _repeated(walk: Restating, source: str, down: int, across: int, base: str) -> str:
    if down * across == 1:
        return source
    layer = _repeat(walk, source, (down, False), (across, False))
    return walk.add(walk.named(layer, f"{base}/doubled", source))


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
