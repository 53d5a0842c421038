"""Reads the first subgraph of a TFLite file."""

import math
from typing import Any

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing import tflite_schema as schema
from kneron_mdl.compiler.importing.dilation import with_dilated_convolutions
from kneron_mdl.compiler.importing.operands import Operand, OperandModel, Operation
from kneron_mdl.compiler.importing.operations import FOREIGN_DOMAIN
from kneron_mdl.compiler.importing.tracer import check_size
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.core.flatbuffer import Table, Vector, root

MAX_RANK = 16


def is_tflite(data: bytes) -> bool:
    return data[4:8] == b"TFL3"


def read_tflite(data: bytes) -> OperandModel:
    try:
        return with_dilated_convolutions(_read(root(memoryview(data), schema.TABLES)))
    except FormatError as error:
        raise FormatError(f"the TFLite model is damaged or cut short: {error}") from error
    except (IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(
            f"the TFLite model is damaged: its tables disagree ({error!r})"
        ) from error


def _read(model: Table) -> OperandModel:
    graph = model.get("subgraphs")[0]
    names, node_names = Names(), Names()
    operands = tuple(
        _operand(model, tensor, names.fresh(tensor.get("name") or f"tensor_{index}"))
        for index, tensor in enumerate(graph.get("tensors"))
    )

    def indices(table: Table, field: str, lowest: int = 0) -> tuple[int, ...]:
        found = _numbers(table.get(field))
        if not all(lowest <= index < len(operands) for index in found):
            raise FormatError(
                f"a list of {field} names a tensor beyond the {len(operands)} there are"
            )
        return found

    operations = []
    for operator in graph.get("operators") or ():
        kind, domain = _kind(model.get("operator_codes")[operator.get("code_index")])
        inputs, outputs = indices(operator, "inputs", -1), indices(operator, "outputs")
        # The converter joins the names of all the operators that it has fused.
        name = node_names.fresh(operands[outputs[0]].name.split(";")[0] if outputs else kind)
        operations.append(Operation(name, kind, inputs, outputs, _options(operator, kind), domain))
    return OperandModel(
        operands, tuple(operations), indices(graph, "inputs"), indices(graph, "outputs")
    )


def _numbers(vector: Vector | None) -> tuple[Any, ...]:
    return tuple(np.frombuffer(vector.raw(), f"<{vector.kind}").tolist()) if vector else ()


def _kind(code: Table) -> tuple[str, str]:
    number = max(code.get("code"), code.get("old_code"))
    kind = (
        schema.OPERATIONS[number] if 0 <= number < len(schema.OPERATIONS) else f"BUILTIN_{number}"
    )
    return (code.get("custom_code") or kind, FOREIGN_DOMAIN) if kind == "CUSTOM" else (kind, "")


def _options(operator: Table, kind: str) -> dict[str, Any]:
    if custom := operator.get("custom_options"):
        return {"custom_options": np.frombuffer(custom.raw(), np.uint8)}
    slots = schema.OPTIONS.get(kind)
    table = operator.union("options", f"Options {slots}") if slots else None
    if slots is None or table is None:
        return {}
    options = {name: table.get(name) for name in (slot.split(":")[0] for slot in slots.split())}
    for name in ("strides", "dilations", "kernel"):
        if f"{name}_x" in options:
            options[name] = (options.pop(f"{name}_y"), options.pop(f"{name}_x"))
    for name, choices in (("padding", schema.PADDINGS), ("activation", schema.ACTIVATIONS)):
        if name in options:
            options[name] = choices[options[name]]
    return {k: _numbers(v) if v is None or isinstance(v, Vector) else v for k, v in options.items()}


def _operand(model: Table, tensor: Table, name: str) -> Operand:
    shape, code = _numbers(tensor.get("shape")), tensor.get("type")
    if len(shape) > MAX_RANK:
        raise FormatError(f"tensor {name!r} has {len(shape)} axes")
    check_size(shape, f"tensor {name!r}")
    if code not in schema.DTYPES:
        raise UnsupportedError(
            f"tensor {name!r} has TFLite type {code}, which is not a plain number"
        )
    data = None
    raw = _buffer(model, tensor.get("buffer"))
    if raw or 0 in shape or tensor.get("is_variable"):
        data = _array(tensor, name, shape, raw)
    table = tensor.get("quantization")
    if table is None:
        return Operand(name, shape, schema.DTYPES[code], data=data)
    scale, zero_point = _numbers(table.get("scale")), _numbers(table.get("zero_point"))
    return Operand(name, shape, schema.DTYPES[code], scale, zero_point, table.get("axis"), data)


def _buffer(model: Table, index: int) -> memoryview | bytes:
    if not index:
        return b""
    buffer = model.get("buffers")[index]
    start = buffer.get("offset")  # large models keep their weights behind the tables
    if start > 1:
        return model.data[start : start + buffer.get("size")]
    return buffer.get("data").raw() if buffer.get("data") else b""


def _array(tensor: Table, name: str, shape: tuple[int, ...], raw: memoryview | bytes) -> np.ndarray:
    dtype, count = np.dtype(schema.DTYPES[tensor.get("type")]), math.prod(shape)
    if not raw:
        return np.zeros(shape, dtype)
    flat = np.frombuffer(raw, dtype.newbyteorder("<"), len(raw) // dtype.itemsize)
    if tensor.get("type") == schema.INT4:
        flat = np.stack([flat << 4 >> 4, flat >> 4], axis=1).ravel()[:count]
    if sparsity := tensor.get("sparsity"):
        return _densified(flat, shape, sparsity)
    if flat.size != count:
        raise FormatError(f"tensor {name!r} of shape {shape} has {flat.size} numbers")
    return flat.reshape(shape)


def _densified(stored: np.ndarray, shape: tuple[int, ...], sparsity: Table) -> np.ndarray:
    """Each level runs over an axis, or one within a block, in full or at listed places."""
    order, block_map = _numbers(sparsity.get("order")), _numbers(sparsity.get("block_map"))
    levels = list(sparsity.get("levels"))
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for number, axis in enumerate(block_map):
        steps.append(steps[axis])
        steps[axis] *= levels[order.index(len(shape) + number)].get("size")
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.get("compressed"):
            segments, indices = (_index_vector(level, field) for field in ("segments", "indices"))
            if segments[-1] - segments[0] != len(indices):
                raise FormatError("a sparse tensor's segments do not cover its indices")
            places = np.repeat(places, np.diff(segments)) + indices * steps[axis]
        else:
            check_size((len(places), level.get("size")), "a sparse tensor")
            places = (places[:, None] + np.arange(level.get("size")) * steps[axis]).ravel()
    dense = np.zeros(math.prod(shape), stored.dtype)
    dense[places] = stored
    return dense.reshape(shape)


def _index_vector(level: Table, field: str) -> np.ndarray:
    table = level.union(field, schema.INDEX_VECTORS[level.get(f"{field}_type")])
    return np.array(_numbers(table.get("values") if table else None), np.int64)
