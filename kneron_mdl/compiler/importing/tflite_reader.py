"""Reads the first subgraph of a TFLite file, through the classes generated from its schema."""

import math
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing.dilation import with_dilated_convolutions
from kneron_mdl.compiler.importing.operands import OPTIONS, Operand, OperandModel, Operation
from kneron_mdl.compiler.importing.operations import FOREIGN_DOMAIN
from kneron_mdl.compiler.importing.tracer import check_size
from kneron_mdl.core.errors import FormatError, UnsupportedError

tflite = require("tflite", "compile")

MAX_RANK = 16


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_TYPES = _names(tflite.TensorType)
_NOT_NUMBERS = ("STRING", "COMPLEX64", "COMPLEX128", "RESOURCE", "VARIANT", "BFLOAT16")
_OPTION_TABLES = _names(tflite.BuiltinOptions)
_INDEX_VECTORS = _names(tflite.SparseIndexVector)
# The options whose getter is not their own name in CamelCase.
_GETTERS = {
    "activation": lambda o: _names(tflite.ActivationFunctionType)[
        o.FusedActivationFunction()
    ].lower(),
    "padding": lambda o: _names(tflite.Padding)[o.Padding()].lower(),
    "strides": lambda o: (o.StrideH(), o.StrideW()),
    "dilations": lambda o: (o.DilationHFactor(), o.DilationWFactor()),
    "kernel": lambda o: (o.FilterHeight(), o.FilterWidth()),
    "keep_dims": lambda o: o.KeepDims() if hasattr(o, "KeepDims") else o.KeepNumDims(),
    "adjoint_x": lambda o: o.AdjX(),
    "adjoint_y": lambda o: o.AdjY(),
    "shape": lambda o: _numbers(o.NewShapeAsNumpy()),
    "axes": lambda o: _numbers(o.SqueezeDimsAsNumpy()),
    "symmetric": lambda o: o.Mode() == tflite.MirrorPadMode.SYMMETRIC,
}


def read_tflite(data: bytes) -> OperandModel:
    """The operands and operations of a file."""
    try:
        return with_dilated_convolutions(_read(tflite.Model.GetRootAs(data), data))
    except FormatError as error:
        raise FormatError(f"the TFLite model is damaged or cut short: {error}") from error
    except (struct.error, LookupError, TypeError, ValueError, AttributeError) as error:
        # The generated classes check nothing, and fail wherever an offset leads them.
        raise FormatError(
            f"the TFLite model is damaged or cut short: its tables disagree ({error!r})"
        ) from error


def _tables(parent: Any, field: str) -> list[Any]:
    return list(map(getattr(parent, field), range(getattr(parent, f"{field}Length")())))


def _numbers(vector: np.ndarray | int) -> tuple[Any, ...]:
    """The generated classes give 0 for a vector that is absent."""
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _read(model: Any, data: bytes) -> OperandModel:
    graph = _tables(model, "Subgraphs")[0]
    buffers = [_buffer(buffer, data) for buffer in _tables(model, "Buffers")]
    kinds = [_kind(code) for code in _tables(model, "OperatorCodes")]
    names, node_names = Names(), Names()
    operands = tuple(
        _operand(tensor, names.fresh(_text(tensor.Name()) or f"tensor_{index}"), buffers)
        for index, tensor in enumerate(_tables(graph, "Tensors"))
    )

    def indices(vector: np.ndarray | int, lowest: int = 0) -> tuple[int, ...]:
        found = _numbers(vector)
        if not all(lowest <= index < len(operands) for index in found):
            raise FormatError(f"it names a tensor beyond the {len(operands)} there are")
        return found

    operations = []
    for operator in _tables(graph, "Operators"):
        kind, domain = kinds[operator.OpcodeIndex()]
        inputs, outputs = indices(operator.InputsAsNumpy(), -1), indices(operator.OutputsAsNumpy())
        # The converter joins the names of all the operators that it has fused.
        name = node_names.fresh(operands[outputs[0]].name.split(";")[0] if outputs else kind)
        operations.append(Operation(name, kind, inputs, outputs, _options(operator, kind), domain))
    edges = indices(graph.InputsAsNumpy()), indices(graph.OutputsAsNumpy())
    return OperandModel(operands, tuple(operations), *edges)


def _kind(code: Any) -> tuple[str, str]:
    """An operation's name and domain."""
    number = code.BuiltinCode()
    kind = tflite.BUILTIN_OPCODE2NAME.get(number, f"BUILTIN_{number}")
    return (_text(code.CustomCode()) or kind, FOREIGN_DOMAIN) if kind == "CUSTOM" else (kind, "")


def _union(table: Any, kind: str) -> Any:
    member = getattr(tflite, kind)()
    member.Init(table.Bytes, table.Pos)
    return member


def _options(operator: Any, kind: str) -> dict[str, Any]:
    if operator.CustomOptionsLength():
        return {"custom_options": operator.CustomOptionsAsNumpy()}
    if kind not in OPTIONS or not operator.BuiltinOptionsType() or not operator.BuiltinOptions():
        return {}
    table = _union(operator.BuiltinOptions(), _OPTION_TABLES[operator.BuiltinOptionsType()])
    return {
        name: _GETTERS[name](table)
        if name in _GETTERS
        else getattr(table, name.title().replace("_", ""))()
        for name in OPTIONS[kind]
    }


def _operand(tensor: Any, name: str, buffers: list[memoryview]) -> Operand:
    shape, kind = _numbers(tensor.ShapeAsNumpy()), _TYPES.get(tensor.Type())
    if len(shape) > MAX_RANK:
        raise FormatError(f"tensor {name!r} has {len(shape)} axes")
    check_size(shape, f"tensor {name!r}")
    if kind is None or kind in _NOT_NUMBERS:
        raise UnsupportedError(
            f"tensor {name!r} has TFLite type {kind or tensor.Type()}, which is not a plain number"
        )
    dtype, data = "int8" if kind == "INT4" else kind.lower(), None
    raw = buffers[tensor.Buffer()] if tensor.Buffer() else None
    if raw:
        data = _array(tensor, name, shape, np.dtype(dtype), raw)
    elif 0 in shape or tensor.IsVariable():
        data = np.zeros(shape, dtype)
    operand = Operand(
        name, shape, dtype, data=data, signature=_numbers(tensor.ShapeSignatureAsNumpy())
    )
    if (table := tensor.Quantization()) is None:
        return operand
    scale, zero_point = _numbers(table.ScaleAsNumpy()), _numbers(table.ZeroPointAsNumpy())
    return replace(operand, scale=scale, zero_point=zero_point, axis=table.QuantizedDimension())


def _buffer(buffer: Any, data: bytes) -> memoryview:
    start = buffer.Offset()  # large models keep their weights behind the tables
    if start > 1:
        return memoryview(data)[start : start + buffer.Size()]
    return memoryview(buffer.DataAsNumpy() if buffer.DataLength() else b"")


def _array(
    tensor: Any, name: str, shape: tuple[int, ...], dtype: np.dtype, raw: memoryview
) -> np.ndarray:
    count = math.prod(shape)
    flat = np.frombuffer(raw, dtype.newbyteorder("<"), len(raw) // dtype.itemsize)
    if tensor.Type() == tflite.TensorType.INT4:
        low_half, high_half = (flat << 4) >> 4, flat >> 4  # both with their signs
        flat = np.stack([low_half, high_half], axis=1).ravel()[:count]
    if sparsity := tensor.Sparsity():
        return _densified(flat, shape, sparsity)
    if flat.size != count:
        raise FormatError(f"tensor {name!r} of shape {shape} has {flat.size} numbers")
    return flat.reshape(shape)


def _densified(stored: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """Each level runs over an axis, or one within a block, in full or at listed places."""
    order, levels = _numbers(sparsity.TraversalOrderAsNumpy()), _tables(sparsity, "DimMetadata")
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for number, axis in enumerate(_numbers(sparsity.BlockMapAsNumpy())):
        steps.append(steps[axis])
        steps[axis] *= levels[order.index(len(shape) + number)].DenseSize()
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.SPARSE_CSR:
            segments = _index_vector(level.ArraySegments(), level.ArraySegmentsType())
            indices = _index_vector(level.ArrayIndices(), level.ArrayIndicesType())
            if segments[-1] - segments[0] != len(indices):
                raise FormatError("a sparse tensor's segments do not cover its indices")
            places = np.repeat(places, np.diff(segments)) + indices * steps[axis]
        else:
            check_size((len(places), level.DenseSize()), "a sparse tensor")
            places = (places[:, None] + np.arange(level.DenseSize()) * steps[axis]).ravel()
    dense = np.zeros(math.prod(shape), stored.dtype)
    dense[places] = stored
    return dense.reshape(shape)


def _index_vector(table: Any, kind: int) -> np.ndarray:
    return np.array(_numbers(_union(table, _INDEX_VECTORS[kind]).ValuesAsNumpy()), np.int64)
