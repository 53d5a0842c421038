"""Runs one knot of a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.core import kl520_knots
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.cpu_ops.firmware import kl520_shapes
from kneron_mdl.cpu_ops.operators._common import check_size
from kneron_mdl.cpu_ops.registry import run_operator
from kneron_mdl.cpu_ops.translation import KnotOperator, knot_operator, label
from kneron_mdl.cpu_ops.upsampling import NEAREST, ZERO_FILL, upsampling
from kneron_mdl.cpu_ops.views import long_axes
from kneron_mdl.graph import Graph, Layer, Operator, Resample
from kneron_mdl.parser.model import Knot

Buffer = bytes | bytearray | memoryview | np.ndarray

_OPERATORS: dict[int | None, str] = {kl520_knots.NEAREST: NEAREST, kl520_knots.ZERO_FILL: ZERO_FILL}


@dataclass(frozen=True, eq=False)
class KnotRoutine:
    """The `routine` of a lifted knot: all that it needs to run without its model."""

    knot: Knot
    target: str

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return run_knot_arrays(self.knot, self.target, arrays)


def as_resample(layer: Layer, graph: Graph) -> Resample | None:
    """An upsampling knot, lifted or compiled, as the layer that it equals. None for any other."""
    if not isinstance(layer, Operator) or layer.op_type not in (NEAREST, ZERO_FILL):
        return None
    if isinstance(layer.routine, KnotRoutine):
        moves_bytes = knot_operator(layer.routine.knot, layer.routine.target).moves_bytes
    else:  # unlike ONNX's Upsample, the compiler's has no operand for the scales
        nearest = layer.attributes.get("mode", "nearest") == "nearest"
        moves_bytes = nearest and len(layer.inputs) == 1 and not layer.routine
    if not moves_bytes:
        return None
    before, after = (graph.values[names[0]].shape for names in (layer.inputs, layer.outputs))
    nameless = upsampling(layer.op_type, before, after)
    return replace(nameless, name=layer.name, inputs=layer.inputs, outputs=layer.outputs)


def run_knot(knot: Knot, target: str, input_buffers: Sequence[Buffer]) -> list[bytearray]:
    """The DRAM bytes of a knot's outputs, from those of its inputs."""
    form = _prepare(knot, target, input_buffers)
    if form.moves_bytes:
        return [_move_bytes(knot, input_buffers[0])]
    arrays = [
        dram_formats.unpack(buffer, tensor, target)
        for buffer, tensor in zip(input_buffers, knot.inputs, strict=True)
    ]
    return [
        dram_formats.pack(result, tensor, target)
        for result, tensor in zip(_compute(knot, form, arrays), knot.outputs, strict=True)
    ]


def run_knot_arrays(knot: Knot, target: str, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The stored values of a knot's outputs, from those of its inputs."""
    form = _prepare(knot, target, arrays)
    for array, tensor in zip(arrays, knot.inputs, strict=True):
        if array.shape != tensor.shape:
            raise InputError(f"{label(knot)} reads {tensor.shape}, not {array.shape}")
    if form.moves_bytes:
        return [upsampling(_OPERATORS[knot.op_type], *kl520_shapes(knot)).evaluate(arrays)]
    return _compute(knot, form, arrays)


def _prepare(knot: Knot, target: str, inputs: Sequence[object]) -> KnotOperator:
    if len(inputs) != len(knot.inputs):
        raise InputError(f"{label(knot)} has {len(knot.inputs)} inputs, not {len(inputs)}")
    for tensor in knot.outputs:
        check_size(tensor.shape)
    return knot_operator(knot, target)


def _compute(knot: Knot, form: KnotOperator, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    values = [
        view.from_npu(dram_formats.dequantize(array, tensor))
        for array, tensor, view in zip(arrays, knot.inputs, form.input_views, strict=True)
    ]
    names = tuple(f"output {index}" for index in range(len(knot.outputs)))
    operator = Operator(
        knot.name, (), names, form.op_type, form.attributes, form.domain, form.opset
    )
    results = run_operator(
        operator, [values[x] if isinstance(x, int) else x for x in form.operands]
    )
    stored = []
    for result, tensor, view in zip(results, knot.outputs, form.output_views, strict=True):
        if long_axes(result.shape) != long_axes(view.shape):
            raise FormatError(
                f"{label(knot)} gives the shape {result.shape}, "
                f"but its output {tensor.name!r} has {view.shape}"
            )
        floats = view.to_npu(result.astype(np.float32, copy=False))
        try:
            stored.append(dram_formats.quantize(floats, tensor))
        except InputError as error:
            raise InputError(f"{label(knot)}: {error}") from error
    return stored


def _move_bytes(knot: Knot, buffer: Buffer) -> bytearray:
    """The firmware's picks reach into the padding columns, so these count as data here."""
    before, after = kl520_shapes(knot)
    channels, rows, columns = before
    shape = (1, rows, channels, kl520_knots.row_bytes(columns))
    source = np.frombuffer(buffer, np.uint8)
    if source.size < math.prod(shape):
        raise InputError(f"{label(knot)} reads {math.prod(shape)} bytes, not {source.size}")
    down, across = map(np.array, kl520_knots.sources(knot.op_type or 0, before, after))
    planes = source[: math.prod(shape)].reshape(shape).swapaxes(1, 2)
    moved = Resample("", (), (), down, across).evaluate([planes])[0].swapaxes(0, 1)
    result = np.zeros((after[1], channels, kl520_knots.row_bytes(after[2])), np.uint8)
    result[..., : moved.shape[2]] = moved
    return bytearray(result.data)
