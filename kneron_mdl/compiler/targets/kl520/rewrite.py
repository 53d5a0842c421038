"""Restating a graph in layers that each are one operation of the KL520, with no value changed."""

from dataclasses import replace

from kneron_mdl.compiler.targets.finishes import channels_of, has_activation, has_neutral_sums
from kneron_mdl.compiler.targets.kernels import depthwise_copy, pass_count, used_pads
from kneron_mdl.compiler.targets.kl520 import geometry, kernels
from kneron_mdl.compiler.targets.kl520.dense import DenseInput
from kneron_mdl.compiler.targets.kl520.finishes import (
    legal_finish,
    only_stores,
    unit_scale,
)
from kneron_mdl.compiler.targets.kl520.geometry import BANK_COLUMNS, BANK_ROWS, Format
from kneron_mdl.compiler.targets.kl520.support import as_knot, knot_number, unsupported_reason
from kneron_mdl.compiler.targets.restating import Restating, fixed_finish
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.core.chips import KL520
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
from kneron_mdl.npu_sim.steps import Shape, ceil_div

# A depthwise layer is cut into pieces that can make this many rows at a time, the height of the
# last maps of an ImageNet network.
_PIECE_ROWS = 7
_RESTATE: LayerTable[Layer | str] = LayerTable("the KL520's code generator")


def restated(graph: Graph) -> Graph:
    """The graph in the chip's layers, but as yet without regard to on-chip formats."""
    return Restating(graph, KL520.name, _check, _global_sum_apart, _RESTATE).run()


def _check(layer: Layer, walk: Restating) -> None:
    if layer in _RESTATE and not isinstance(layer, Operator):
        for name in layer.inputs:
            walk.check_operand(name, may_be_wide=isinstance(layer, Pass))
        if reason := unsupported_reason(layer, [walk.shape(name) for name in layer.inputs]):
            raise UnsupportedError(reason)


def _global_sum_apart(layer: Layer, walk: Restating) -> Layer | None:
    """Outside a dense layer, a global sum needs a pass-through that does nothing else."""
    if not isinstance(layer, Conv | Add | Pass) or not layer.finish.pools:
        return None
    finish = legal_finish(fixed_finish(layer))
    if isinstance(layer, Pass) and only_stores(finish):
        return None
    wide = replace(layer, finish=replace(finish, global_sum=None, bits=16))
    source = walk.insert(wide, f"{layer.name}/before_sum", *layer.inputs)
    total = replace(FixedFinish.neutral(len(finish.bias)), global_sum=finish.global_sum)
    return in_place_of(layer, Pass("", (), (), replace(total, bits=finish.bits)), source)


@_RESTATE.register(Conv)
def _conv(layer: Conv, walk: Restating) -> Layer | str:
    source, finish = layer.inputs[0], legal_finish(fixed_finish(layer))
    if max(layer.strides) > 2:
        first = replace(layer, strides=(min(layer.strides[0], 2), min(layer.strides[1], 2)))
        source = walk.insert(first, f"{layer.name}/stride_2", source)
        rest = (ceil_div(layer.strides[0], 2), ceil_div(layer.strides[1], 2))
        return in_place_of(layer, replace(depthwise_copy(len(finish.bias)), strides=rest), source)
    layer = kernels.legal_conv(layer, finish, walk.chw(source), source == walk.picture)
    if layer.groups > 1 and layer.passes is not None:
        return _in_pieces(layer, walk, finish, _depthwise_piece(layer, walk.chw(source)))
    return walk.add(layer)


@_RESTATE.register(Dense)
def _dense(layer: Dense, walk: Restating) -> str:
    finish, source = legal_finish(fixed_finish(layer)), layer.inputs[0]
    read = DenseInput.of(layer, walk.chw(source))
    if finish.scale or finish.gain is not None or not finish.global_sum:
        raise UnsupportedError(
            "a dense layer on the chip ends in a global sum and has no scale or activation; "
            "store 16 bits and give those to a following Pass"
        )
    if read.format == Format.SEQ8 and isinstance(walk.maker(source), Concat | Slice):
        source = walk.copy(source)  # its rows may lie apart, within a larger tensor
    return walk.add(replace(read.dealt(layer), inputs=(walk.planar(source),), finish=finish))


@_RESTATE.register(Add)
def _add(layer: Add, walk: Restating) -> str:
    finish = legal_finish(fixed_finish(layer))
    if not layer.saturate:
        raise UnsupportedError("the chip limits a sum of two tensors to int8; set `saturate`")
    if not has_neutral_sums(finish):
        raise UnsupportedError("an add on the chip has no shift or bias")
    if has_activation(finish) and not finish.scale:  # no real add activates unscaled
        finish = replace(finish, scale=unit_scale(len(finish.bias)))
    return walk.add(replace(layer, inputs=tuple(map(walk.planar, layer.inputs)), finish=finish))


@_RESTATE.register(Pass)
def _pass(layer: Pass, walk: Restating) -> Layer | str:
    finish, source = legal_finish(fixed_finish(layer)), walk.planar(layer.inputs[0])
    channels, rows, columns = walk.chw(source)
    narrow = walk.values[source].dtype == "int8"
    if not has_neutral_sums(finish):
        if not narrow or finish.sum_shift.any():
            raise UnsupportedError("a pass-through on the chip has no shift or bias")
        return in_place_of(layer, depthwise_copy(channels, finish), source)
    if finish.global_sum and narrow:
        fitting = BANK_COLUMNS // ceil_div(columns, 16) * BANK_ROWS // rows
        return _in_pieces(replace(layer, inputs=(source,), finish=finish), walk, finish, fitting)
    if only_stores(finish) and not finish.global_sum:  # real copies all rescale
        finish = replace(finish, scale=unit_scale(channels))
    return walk.add(replace(layer, inputs=(source,), finish=finish))


@_RESTATE.register(MaxPool)
def _pool(layer: MaxPool, walk: Restating) -> str:
    source = walk.planar(layer.inputs[0])
    windows = kernels.pool_windows(layer, walk.chw(source)) or [(1, 1, (0, 0, 0, 0))]
    for number, (size, step, pads) in enumerate(windows, 1):
        pads = used_pads(pads, (size, size), (step, step), walk.chw(source))
        if any(pads) and not layer.zero_padding and source not in walk.never_negative:
            source, pads = walk.padded_with_lowest(source, pads, layer.name), (0, 0, 0, 0)
        stage: Layer = MaxPool("", (), (), (size, size), (step, step), pads, zero_padding=True)
        if size == 1:
            stage = replace(depthwise_copy(walk.chw(source)[0]), strides=(step, step))
        if number < len(windows):
            stage = walk.named(stage, f"{layer.name}/stage_{number}", source)
        else:
            stage = in_place_of(layer, stage, source)
        source = walk.visit(stage) if size == 1 else walk.add(stage)
    return source


@_RESTATE.register(Concat)
def _concat(layer: Concat, walk: Restating) -> str:
    return walk.flat_concat(layer)


@_RESTATE.register(Slice)
def _slice(layer: Slice, walk: Restating) -> str:
    return walk.add(replace(layer, inputs=(walk.planar(layer.inputs[0]),)))


@_RESTATE.register(Resample)
def _resample(layer: Resample, walk: Restating) -> Layer:
    return as_knot(layer, walk.chw(layer.inputs[0]))


@_RESTATE.register(Operator)
def _knot(layer: Operator, walk: Restating) -> Layer | str:
    source, result = layer.inputs[0], layer.outputs[0]
    knot_number(layer, walk.shape(source), walk.shape(result))
    walk.check_operand(source)
    knot = replace(layer, inputs=(walk.for_dram(source),), outputs=(result,))
    value = replace(walk.values[result], dtype="int8")
    if reason := unsupported_reason(Concat("", (), ()), [value.shape]):
        raise UnsupportedError(reason)
    if any(isinstance(x, Conv | Dense | Pass | MaxPool) for x in walk.readers(result)):
        return walk.add(knot, value)
    # Real streams always have work between two stops, and between the last one and the end.
    raw = walk.add(walk.named(knot, f"{layer.name}/knot", *knot.inputs), value)
    return in_place_of(layer, walk.copier(raw), raw)


def _in_pieces(layer: Conv | Pass, walk: Restating, finish: FixedFinish, most: int) -> str:
    """Add a layer whose channels are independent, at most `most` of them at a time."""
    channels = len(finish.bias)
    if channels <= most or most < 1 or finish.bits != 8:
        return walk.add(layer)
    size, pieces = ceil_div(channels, ceil_div(channels, most)), []
    for start in range(0, channels, size):
        part = slice(start, min(start + size, channels))
        label = f"{start}-{part.stop - 1}"
        cut = Slice("", (), (), start, part.stop)
        source = walk.add(walk.named(cut, f"{layer.name}/input_{label}", *layer.inputs))
        piece = replace(layer, finish=channels_of(finish, part))
        if isinstance(piece, Conv):
            piece = replace(piece, weights=piece.weights[part], groups=part.stop - start)
        pieces.append(walk.add(walk.named(piece, f"{layer.name}/{label}", source)))
    return walk.add(Concat(layer.name, tuple(pieces), layer.outputs))


def _depthwise_piece(layer: Conv, shape: Shape) -> int:
    """The channels of a depthwise layer in passes whose sums and results share a bank.

    No stream shows how to address a later group of input channels, so all go at once.
    """
    kernel, (top, left, bottom, right) = layer.kernel, layer.pads
    extra = [3 * pass_count(size) - 3 for size in kernel]
    rows = min(_PIECE_ROWS * layer.strides[0] + kernel[0] - 1, shape[1] + top + bottom)
    scratch = geometry.scratch_view(rows + extra[0], shape[2] + left + right + extra[1], 16, 1)
    width = ceil_div(ceil_div(shape[2] + left + right, layer.strides[1]), 16)
    room = (BANK_COLUMNS - width - scratch.width) * BANK_ROWS
    return room // (scratch.width * scratch.lines + width * _PIECE_ROWS)
