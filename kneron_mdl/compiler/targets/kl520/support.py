"""Which layer shapes the KL520 can run, and how it groups their sums."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kneron_mdl.compiler.targets.kernels import (
    crops,
    groups_align,
    kernel_passes,
    result_size,
    ungrouped,
)
from kneron_mdl.compiler.targets.kl520 import geometry
from kneron_mdl.compiler.targets.kl520.dense import DENSE_BLOCK, DenseInput
from kneron_mdl.compiler.targets.kl520.geometry import Format, layout_of
from kneron_mdl.core import kl520_knots
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.cpu_ops.upsampling import NEAREST, ZERO_FILL
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FloatFinish,
    Layer,
    MaxPool,
    Operator,
    Pass,
    Resample,
    Slice,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.npu_sim.steps import Shape

MAX_KERNEL = 9
MAX_PAD = 8
STRIDES = (1, 2, 4)
POINTWISE_BLOCK, SPATIAL_BLOCK = 64, 8  # input channels between two roundings of the sum

_REASONS: LayerTable[str | None] = LayerTable("the KL520")


def fit_layer(layer: Layer, input_shape: Sequence[int]) -> Layer:
    """A float layer with the chip's blocks, passes and parts, ready to be quantised.

    The chip rounds a sum after each block, so this grouping is part of a fixed-point layer's value.
    """
    if isinstance(layer, Dense):
        _, channels, rows, columns = input_shape
        usual = DenseInput((channels, rows, columns))
        proven = usual.entries % DENSE_BLOCK == 0 and not usual.is_column
        if proven or max(rows, columns) > 3 or not isinstance(layer.finish, FloatFinish):
            return DenseInput.cheapest(usual.shape, len(layer.weights)).dealt(layer)
        weights = layer.weights.reshape(-1, channels, rows, columns)
        layer = Conv(layer.name, layer.inputs, layer.outputs, weights, layer.finish)
    if not isinstance(layer, Conv):
        return layer
    passes = kernel_passes(layer.weights.shape[2:])
    if layer.is_depthwise:
        return replace(layer, block_channels=None, passes=passes)
    block = POINTWISE_BLOCK if is_pointwise(layer) else SPATIAL_BLOCK
    if not groups_align(layer, block):
        layer = ungrouped(layer)
    return replace(layer, block_channels=block, passes=passes)


def is_pointwise(layer: Conv) -> bool:
    return layer.weights.shape[2:] == (1, 1) and max(layer.pads) <= 0


def unsupported_reason(layer: Layer, input_shapes: Sequence[Sequence[int]]) -> str | None:
    """Why the NPU cannot run a layer of this shape, or None if it can. Numbers play no part."""
    if layer not in _REASONS:
        return f"the NPU has no such operation as {layer.kind}"
    for shape in input_shapes:
        if len(shape) != 4 or shape[0] != 1:
            return f"the NPU takes tensors of shape (1, C, H, W), not {tuple(shape)}"
        if reason := _size_reason((shape[1], shape[2], shape[3])):
            return reason
    joined = input_shapes if isinstance(layer, Concat) else input_shapes[:1]
    return _REASONS(layer, (sum(shape[1] for shape in joined), *input_shapes[0][2:]))


@_REASONS.register(Concat, Slice)
def _channels_reason(layer: Layer, shape: Shape) -> str | None:
    return _size_reason(shape)


@_REASONS.register(Add, Pass)
def _average_reason(layer: Add | Pass, shape: Shape) -> str | None:
    _, rows, columns = shape
    plane = layout_of(Format.SEQ8, (1, rows, columns)).compute_view(rows)
    if layer.finish.pools and plane.columns > geometry.BANK_COLUMNS:
        return f"a channel of {rows}x{columns} is too large to be averaged on the chip at once"
    return None


def _size_reason(shape: Shape) -> str | None:
    if max(shape) > geometry.MAX_SIDE:
        return f"a tensor of {shape} exceeds {geometry.MAX_SIDE} channels, rows or columns"
    layout = layout_of(Format.SEQ8, shape)
    if (
        layout.transfer_view(shape[1]) is None
        or layout.compute_view(1).columns >= geometry.BANK_COLUMNS
    ):
        return (
            f"one row of a tensor of {shape} takes {layout.row_bytes} bytes, "
            "too many for one transfer; use a narrower input"
        )
    return None


@_REASONS.register(Conv)
def _conv_reason(layer: Conv, shape: Shape) -> str | None:
    outputs, _, *kernel = layer.weights.shape
    if max(kernel) > MAX_KERNEL:
        return f"its kernel is {kernel[0]}x{kernel[1]}; the limit is {MAX_KERNEL}x{MAX_KERNEL}"
    if not set(layer.strides) <= set(STRIDES):
        return f"its strides are {tuple(layer.strides)}; the NPU can do 1, 2 and 4"
    if max(layer.pads) > MAX_PAD:
        return f"it pads by {max(layer.pads)}; the limit is {MAX_PAD}"
    if crops(layer, shape):
        return "it crops its input, which the NPU cannot do"
    rows = min(kernel[0], shape[1])
    in_pieces = layer.is_depthwise and max(kernel) > 3
    needed = layout_of(Format.SEQ8, (1 if in_pieces else shape[0], *shape[1:])).compute_view(rows)
    if needed.columns > geometry.BANK_COLUMNS:
        return (
            f"the {rows} rows of its input of {shape} that one window covers do not fit on the chip"
        )
    return _size_reason((outputs, *result_size(layer, shape)))


@_REASONS.register(Dense)
def _dense_reason(layer: Dense, shape: Shape) -> str | None:
    source = DenseInput.cheapest(shape, len(layer.weights))
    if source.entries > geometry.MAX_SIDE:
        return (
            f"its {math.prod(shape)} inputs take {source.entries} entries of on-chip memory; "
            f"a dense layer can read {geometry.MAX_SIDE}"
        )
    row = layout_of(source.format, shape, uncut=True).compute_view(1)
    if row.columns >= geometry.BANK_COLUMNS:
        return f"one row of its input of {shape} does not fit on the chip"
    return _size_reason((len(layer.weights), 1, 1))


@_REASONS.register(MaxPool)
def _pool_reason(layer: MaxPool, shape: Shape) -> str | None:
    (rows, columns), (step, column_step) = layer.kernel, layer.strides
    if rows != columns:
        return f"its window is {rows}x{columns}; the NPU pools squares only"
    if max(layer.pads) > rows // 2:
        return f"it pads by {max(layer.pads)}, more than half of its window"
    if crops(layer, shape):
        return "it crops its input, which the NPU cannot do"
    if layer.kernel == shape[1:] and result_size(layer, shape) == (1, 1) and max(layer.pads) <= 0:
        return None
    if step != column_step or step & (step - 1):
        return f"its strides are {tuple(layer.strides)}; the NPU needs one power of two for both"
    return None


def knot_number(layer: Operator, before: Sequence[int], after: Sequence[int]) -> int:
    """The firmware's routine for an operator, which the shapes of its data then define."""
    if layer.op_type == ZERO_FILL:
        number = kl520_knots.ZERO_FILL
    elif (
        layer.op_type in ("Upsample", "Resize")
        and layer.attributes.get("mode", "nearest") == "nearest"
    ):
        number = kl520_knots.NEAREST
    else:
        raise UnsupportedError(f"neither the NPU nor the firmware can run this {layer.op_type}")
    if len(before) != 4 or len(after) != 4:
        raise UnsupportedError(f"a knot takes tensors of shape (1, C, H, W), not {tuple(before)}")
    if reason := kl520_knots.refusal(number, tuple(before[1:]), tuple(after[1:])):
        raise UnsupportedError(reason)
    return number


@_REASONS.register(Resample)
def _resample_reason(layer: Resample, shape: Shape) -> str | None:
    try:
        as_knot(layer, shape)
    except UnsupportedError as error:
        return str(error)
    return _size_reason((shape[0], len(layer.rows), len(layer.columns)))


def as_knot(layer: Resample, shape: Shape) -> Operator:
    """The firmware's routine that picks these rows and columns."""
    after = (shape[0], len(layer.rows), len(layer.columns))
    spaces = min(layer.rows.min(), layer.columns.min()) < 0
    number, op_type = (
        (kl520_knots.ZERO_FILL, ZERO_FILL) if spaces else (kl520_knots.NEAREST, NEAREST)
    )
    rows, columns = kl520_knots.sources(number, shape, after)
    if layer.rows.tolist() != rows or layer.columns.tolist() != columns[: after[2]]:
        raise UnsupportedError("it crops, or picks other pixels than the firmware's upsampling")
    if spaces and layer.fill:
        raise UnsupportedError("the firmware spaces pixels with zeros only")
    options = {} if spaces else {"mode": "nearest"}
    return Operator(layer.name, layer.inputs, layer.outputs, op_type, options)
