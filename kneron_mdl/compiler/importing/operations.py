"""Traces the operations of TFLite and NNAPI as ONNX operators."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kneron_mdl.compiler.importing import mediapipe, window_operations
from kneron_mdl.compiler.importing.operands import Operand, OperandModel, Operation, hidden_limit
from kneron_mdl.compiler.importing.tracer import Node, Shapes, Tracer
from kneron_mdl.compiler.importing.translating import (
    Options,
    Translation,
    cast,
    constant,
    int64s,
    ints,
)
from kneron_mdl.core.errors import FormatError, UnsupportedError

OPSET = 17
FOREIGN_DOMAIN = "tflite"  # for the operations that have no translation here

_LIMITS = {"relu6": (0, 6), "relu_n1_to_1": (-1, 1), "relu_0_to_1": (0, 1)}
_SAME_NAME_IN_ONNX = (
    *("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Tanh", "Elu", "Exp", "Log", "Sqrt", "Abs"),
    *("Neg", "Floor", "Ceil", "Round", "Sin", "Cos", "Less", "Greater", "Equal", "Sign"),
)
_SAME_AS_IN_ONNX = {
    **{name.upper(): name for name in _SAME_NAME_IN_ONNX},
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY"), "Identity"),
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "ADD_N": "Sum",
    "LOGISTIC": "Sigmoid",
    "HARD_SWISH": "HardSwish",
    "LOG_SOFTMAX": "LogSoftmax",
    "SELECT_V2": "Where",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "LOGICAL_NOT": "Not",
    "RANGE": "Range",
}
# A quantised result of these may have a range from 0 in place of a ReLU.
_MAY_HIDE_RELU = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    *("ADD", "ADD_N", "SUB", "MUL", "DIV"),
)


def trace_operations(model: OperandModel, shapes: Shapes) -> tuple[Tracer, list[str]]:
    """The traced operators and the names of the outputs. Quantised tensors become float."""
    operands = model.operands
    tracer = Tracer({"": OPSET}, (operand.name for operand in operands))
    tracer.add_inputs({operands[i].name: operands[i].value for i in model.inputs}, shapes)
    tracer.is_channels_last = True
    for operand in (operands[index] for index in model.inputs):
        chosen = operand.name in shapes if isinstance(shapes, Mapping) else bool(shapes)
        if not chosen and (1, -1) in list(zip(operand.shape, operand.signature, strict=False))[1:]:
            tracer.guessed_input = operand.name, operand.signature
    tracer.pixel_scaling = operands[model.inputs[0]].pixel_scaling if model.inputs else None
    for operation in model.operations:
        node = Node(operation.name, operation.kind)
        inputs = [operands[index].name if index >= 0 else "" for index in operation.inputs]
        for operand in (operands[index] for index in operation.inputs if index >= 0):
            if operand.data is not None and operand.name not in tracer.values:
                tracer.folder.note_stored(operand.data.size)
                try:
                    tracer.set_constant(operand.name, operand.real_data())
                except (IndexError, ValueError) as error:
                    raise FormatError(
                        f"{node}: the scales of {operand.name!r} do not fit"
                    ) from error
        outputs = [operands[index] for index in operation.outputs]
        read = partial(_trace, tracer, operation, inputs, outputs)
        tracer.follow(node, inputs, [operand.name for operand in outputs], read)
    return tracer, [operands[index].name for index in model.outputs]


def _trace(t: Tracer, operation: Operation, inputs: list[str], outputs: list[Operand]) -> None:
    for name in filter(None, inputs):
        if name not in t.values:
            raise FormatError(f"{t.node}: nothing makes its input {name!r}")
    known = mediapipe.TRANSLATIONS if operation.domain == FOREIGN_DOMAIN else TRANSLATIONS
    if operation.domain not in ("", FOREIGN_DOMAIN) or operation.kind not in known:
        t.declared.update({x.name: x.value for x in outputs if x.shape})
        names, domain = [operand.name for operand in outputs], operation.domain or FOREIGN_DOMAIN
        t.add(operation.kind, inputs, names, operation.options, domain)
        return
    options = {**operation.options, "count": len(outputs), "dtype": outputs[0].value.dtype}
    results = known[operation.kind](t, inputs, options)
    for result, operand in zip(
        [results] if isinstance(results, str) else results, outputs, strict=True
    ):
        result = _activate(t, result, options.get("activation", "none"))
        if operand.is_quantized and operation.kind in _MAY_HIDE_RELU:
            high = hidden_limit(operand.scale[0], (*operand.zero_point, 0)[0], operand.dtype)
            result = result if high is None else _clip(t, result, 0, high)
        t.add("Identity", [result], [operand.name], {})


def _activate(t: Tracer, x: str, activation: str) -> str:
    if activation in _LIMITS:
        return _clip(t, x, *_LIMITS[activation])
    if activation not in ("none", "relu", "tanh"):
        raise UnsupportedError(f"{t.node}: unknown activation {activation!r}")
    return x if activation == "none" else t.apply(activation.capitalize(), x)


def _clip(t: Tracer, x: str, low: float, high: float) -> str:
    return t.apply("Clip", x, np.array(low, np.float32), np.array(high, np.float32))


def _fully_connected(t: Tracer, x: Sequence[str], options: Options) -> str:
    if options.get("weights_format"):
        raise UnsupportedError(f"{t.node}: its weights are shuffled for one kind of processor")
    rows = t.apply("Reshape", x[0], int64s([-1, t.values[x[1]].shape[1]]))
    result = t.apply("Gemm", rows, *x[1:3], transB=1)
    if options.get("keep_dims"):
        return t.apply("Reshape", result, int64s([*t.values[x[0]].shape[:-1], -1]))
    return result


def _batch_matmul(t: Tracer, x: Sequence[str], options: Options) -> str:
    operands = []
    for name, key in zip(x, ("adjoint_x", "adjoint_y"), strict=True):
        *batch, rows, columns = range(len(t.values[name].shape))
        turned = options.get(key)
        operands.append(
            t.apply("Transpose", name, perm=[*batch, columns, rows]) if turned else name
        )
    return t.apply("MatMul", *operands)


def _softmax(t: Tracer, x: Sequence[str], options: Options) -> str:
    beta = options.get("beta", 1)
    return t.apply(
        "Softmax", x[0] if beta == 1 else t.apply("Mul", x[0], np.array(beta, np.float32))
    )


def _reshape(t: Tracer, x: Sequence[str], options: Options) -> str:
    if len(x) > 1 and x[1] and len(t.values[x[1]].shape) == 1:
        return t.apply("Reshape", x[0], cast(t, x[1], "int64"))
    return t.apply("Reshape", x[0], int64s(options["shape"]))


def _squeeze(t: Tracer, x: Sequence[str], options: Options) -> str:
    return t.apply("Squeeze", x[0], *([int64s(options["axes"])] if options.get("axes") else []))


def _pad(t: Tracer, x: Sequence[str], options: Options) -> str:
    amounts = constant(t, x[1]).T.ravel().astype(np.int64)
    return t.apply("Pad", x[0], amounts, *(constant(t, name).reshape(()) for name in x[2:]))


def _mirror_pad(t: Tracer, x: Sequence[str], options: Options) -> str:
    result, mode = x[0], "symmetric" if options.get("symmetric") else "reflect"
    for axis, amounts in enumerate(constant(t, x[1])):
        if amounts.any():
            if amounts.max() > t.values[result].shape[axis]:
                raise FormatError(f"{t.node}: it mirrors more than there is")
            picks = np.pad(np.arange(t.values[result].shape[axis]), amounts, mode)  # type: ignore[call-overload]
            result = t.apply("Gather", result, picks, axis=axis)
    return result


def _reduce(op_type: str) -> Translation:
    def translate(t: Tracer, x: Sequence[str], options: Options) -> str:
        axes, keep = ints(t, x[1]), int(options.get("keep_dims", False))
        if op_type == "ReduceSum":
            return t.apply(op_type, x[0], int64s(axes), keepdims=keep)
        return t.apply(op_type, x[0], axes=axes, keepdims=keep)

    return translate


def _position_of(op_type: str) -> Translation:
    def translate(t: Tracer, x: Sequence[str], options: Options) -> str:
        result = t.apply(op_type, x[0], axis=ints(t, x[1])[0], keepdims=0)
        return cast(t, result, options["dtype"])

    return translate


def _top_k(t: Tracer, x: Sequence[str], options: Options) -> list[str]:
    values, places = (t.names.fresh(f"{t.node.name}/TopK") for _ in range(2))
    t.add("TopK", [x[0], int64s(ints(t, x[1]))], [values, places], {})
    return [values, cast(t, places, "int32")]


def _floor_divide(t: Tracer, x: Sequence[str], options: Options) -> str:
    if np.dtype(options["dtype"]).kind == "f":
        return t.apply("Floor", t.apply("Div", *x))
    return t.apply("Div", t.apply("Sub", x[0], t.apply("Mod", *x)), x[1])  # Div alone truncates


def _floor_modulo(t: Tracer, x: Sequence[str], options: Options) -> str:
    return t.apply("Sub", x[0], t.apply("Mul", _floor_divide(t, x, options), x[1]))


def _select(t: Tracer, x: Sequence[str], options: Options) -> str:
    """Unlike in SELECT_V2, a condition with one axis runs along the first."""
    missing = range(len(t.values[x[0]].shape), len(t.values[x[1]].shape))
    condition = t.apply("Unsqueeze", x[0], int64s(missing)) if missing else x[0]
    return t.apply("Where", condition, *x[1:])


def _reverse(t: Tracer, x: Sequence[str], options: Options) -> str:
    axes = int64s(ints(t, x[1]))
    last, before_first = np.full_like(axes, -1), np.full_like(axes, -(1 << 31))
    return t.apply("Slice", x[0], last, before_first, axes, last)


def _gelu(t: Tracer, x: Sequence[str], options: Options) -> str:
    def times(x: str, factor: float) -> str:
        return t.apply("Mul", x, np.array(factor, np.float32))

    if options.get("approximate"):
        cube = t.apply("Mul", _square(t, x[0]), x[0])
        inner = t.apply("Add", x[0], times(cube, 0.044715))
        gate = t.apply("Tanh", times(inner, np.sqrt(2 / np.pi)))
    else:
        gate = t.apply("Erf", times(x[0], np.sqrt(0.5)))
    return t.apply("Mul", times(x[0], 0.5), t.apply("Add", gate, np.ones((), np.float32)))


def _split(t: Tracer, x: str, axis: int, sizes: list[int]) -> list[str]:
    rest = t.values[x].shape[axis] - sum(sizes) - 1
    outputs = [t.names.fresh(f"{t.node.name}/Split") for _ in sizes]
    t.add("Split", [x, int64s([rest if n < 0 else n for n in sizes])], outputs, {"axis": axis})
    return outputs


def _split_evenly(t: Tracer, x: Sequence[str], options: Options) -> list[str]:
    """TFLite gives the axis first; the builder gives it as an option."""
    axis, count = options["axis"] if len(x) == 1 else ints(t, x[0])[0], options["count"]
    return _split(t, x[-1], axis, [t.values[x[-1]].shape[axis] // count] * count)


def _unpack(t: Tracer, x: Sequence[str], options: Options) -> list[str]:
    axis = options.get("axis", 0)
    parts = _split(t, x[0], axis, [1] * options["count"])
    return [t.apply("Squeeze", part, int64s([axis])) for part in parts]


def _pack(t: Tracer, x: Sequence[str], options: Options) -> str:
    axis = options.get("axis", 0)
    return t.apply("Concat", *(t.apply("Unsqueeze", part, int64s([axis])) for part in x), axis=axis)


def _slice(t: Tracer, x: Sequence[str], options: Options) -> str:
    starts, ends = ints(t, x[1]), t.values[x[0]].shape
    spans = zip(starts, ints(t, x[2]), ends, strict=True)
    stops = [end if size < 0 else start + size for start, size, end in spans]
    return t.apply("Slice", x[0], int64s(starts), int64s(stops))


def _strided_slice(t: Tracer, x: Sequence[str], options: Options) -> str:
    shape, index = t.values[x[0]].shape, _numpy_index(t, x, options)
    result = np.broadcast_to(0, shape)[tuple(index)].shape
    index = [item for item in index if item is not None]
    if ... in index:
        at = index.index(...)
        index[at : at + 1] = [slice(None)] * (len(shape) - len(index) + 1)
    bounds = []
    for axis, item in enumerate(index):
        picks = range(shape[axis])[item]
        picks = range(picks, picks + 1) if isinstance(picks, int) else picks
        stop = picks.stop if picks.stop >= 0 else -shape[axis] - 1
        bounds.append((picks.start, stop, axis, picks.step))
    part = t.apply("Slice", x[0], *map(int64s, zip(*bounds, strict=True))) if bounds else x[0]
    return t.apply("Reshape", part, int64s(result), allowzero=1)


def _numpy_index(t: Tracer, x: Sequence[str], options: Options) -> list[Any]:
    """What a strided slice's bounds and bit masks stand for."""
    index: list[Any] = []
    for bit, (start, stop, step) in enumerate(zip(*(ints(t, n) for n in x[1:4]), strict=True)):
        flags = {key for key in options if key.endswith("_mask") and options[key] >> bit & 1}
        if flags & {"ellipsis_mask", "new_axis_mask"}:
            index.append(... if "ellipsis_mask" in flags else None)
        elif "shrink_axis_mask" in flags:
            index.append(start)
        else:
            end = None if "end_mask" in flags else stop + start * options.get("offset", 0)
            index.append(slice(None if "begin_mask" in flags else start, end, step))
    return index


def _square(t: Tracer, x: str) -> str:
    return t.apply("Mul", x, x)


def _l2_normalize(t: Tracer, x: Sequence[str], options: Options) -> str:
    length = t.apply("ReduceL2", x[0], axes=[-1])
    return t.apply("Div", x[0], t.apply("Max", length, np.array(1e-6, np.float32)))


def _plain(op_type: str) -> Translation:
    return lambda t, x, o: t.apply(op_type, *x)


def _activation(name: str) -> Translation:
    return lambda t, x, o: _activate(t, x[0], name)


TRANSLATIONS: dict[str, Translation] = {
    **{kind: _plain(op_type) for kind, op_type in _SAME_AS_IN_ONNX.items()},
    **{name.upper(): _activation(name) for name in ("relu", *_LIMITS)},
    **window_operations.TRANSLATIONS,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "MEAN": _reduce("ReduceMean"),
    "SUM": _reduce("ReduceSum"),
    "REDUCE_MAX": _reduce("ReduceMax"),
    "REDUCE_MIN": _reduce("ReduceMin"),
    "REDUCE_PROD": _reduce("ReduceProd"),
    "ARG_MAX": _position_of("ArgMax"),
    "ARG_MIN": _position_of("ArgMin"),
    "TOPK_V2": _top_k,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": _floor_modulo,
    "GELU": _gelu,
    "NOT_EQUAL": lambda t, x, o: t.apply("Not", t.apply("Equal", *x)),
    "SELECT": _select,
    "REVERSE_V2": _reverse,
    "FILL": lambda t, x, o: t.apply("Expand", x[1], cast(t, x[0], "int64")),
    "BROADCAST_TO": lambda t, x, o: t.apply("Expand", x[0], cast(t, x[1], "int64")),
    "ZEROS_LIKE": lambda t, x, o: t.apply(
        "Expand", np.zeros((), o["dtype"]), t.apply("Shape", x[0])
    ),
    "GATHER_ND": lambda t, x, o: t.apply("GatherND", x[0], cast(t, x[1], "int64")),
    "SOFTMAX": _softmax,
    "L2_NORMALIZATION": _l2_normalize,
    "LEAKY_RELU": lambda t, x, o: t.apply("LeakyRelu", x[0], alpha=float(o["alpha"])),
    "SQUARE": lambda t, x, o: _square(t, x[0]),
    "SQUARED_DIFFERENCE": lambda t, x, o: _square(t, t.apply("Sub", *x)),
    "RSQRT": lambda t, x, o: t.apply("Reciprocal", t.apply("Sqrt", x[0])),
    "CONCATENATION": lambda t, x, o: t.apply("Concat", *x, axis=o.get("axis", 0)),
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda t, x, o: t.apply("Unsqueeze", x[0], int64s(ints(t, x[1]))),
    "TRANSPOSE": lambda t, x, o: t.apply("Transpose", x[0], perm=ints(t, x[1])),
    "TILE": lambda t, x, o: t.apply("Tile", x[0], int64s(ints(t, x[1]))),
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "SPLIT": _split_evenly,
    "SPLIT_V": lambda t, x, o: _split(t, x[0], ints(t, x[2])[0], ints(t, x[1])),
    "PACK": _pack,
    "UNPACK": _unpack,
    "GATHER": lambda t, x, o: t.apply("Gather", *x, axis=o.get("axis", 0)),
    "CAST": lambda t, x, o: cast(t, x[0], o["dtype"]),
    "SHAPE": lambda t, x, o: cast(t, t.apply("Shape", x[0]), o["dtype"]),
}
