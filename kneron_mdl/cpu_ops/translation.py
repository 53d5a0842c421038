"""Says what a knot computes, as an ONNX operator."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kneron_mdl.core import kl520_knots
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import Error, FormatError, UnsupportedError
from kneron_mdl.cpu_ops import registry
from kneron_mdl.cpu_ops.firmware import firmware_refusal, kl520_shapes
from kneron_mdl.cpu_ops.views import AxisMap, onnx_view
from kneron_mdl.parser.model import Constant, Knot

Operand = int | np.ndarray | None


@dataclass(frozen=True, eq=False)
class KnotOperator:
    """A knot in ONNX's terms, on tensors in the shapes that the source network gave them."""

    op_type: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operands: tuple[Operand, ...] = ()  # a position in `knot.inputs`, a constant, or None
    opset: int = 13
    domain: str = ""
    # True: it moves the stored integers. False: it works on their float values.
    moves_bytes: bool = False
    input_views: tuple[AxisMap, ...] = ()
    output_views: tuple[AxisMap, ...] = ()


# Operators that came after opset 13, or that a knot states in the form of another opset.
_OPSETS = {
    **{"HardSwish": 14, "Trilu": 14, "LayerNormalization": 17, "GroupNormalization": 21},
    **dict.fromkeys(("Mish", "CenterCropPad", "LpPool", "ScatterND", "ScatterElements"), 18),
    **dict.fromkeys(("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), 18),
}
# The operands that hold indices or sizes. A setup.bin stores even these as floats.
_WHOLE_OPERANDS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Tile", "CumSum", "Trilu"), (1,)),
    **dict.fromkeys(("ScatterND", "ScatterElements", "CenterCropPad"), (1,)),
    **{"Slice": (1, 2, 3, 4), "Pad": (1, 3), "OneHot": (0, 1)},
}
# Options that are not stored read as 0, which these cannot mean.
_NEVER_ZERO = ("group", "p", "size", "blocksize", "cubic_coeff_a")
_NOT_ATTRIBUTES = ("broadcast", "momentum", "stash_type", "conv_pads")


def knot_operator(knot: Knot, target: str) -> KnotOperator:
    """What a knot computes. Raises UnsupportedError if that is unknown and nobody registered it."""
    try:
        return _translate(knot, target)
    except Error as error:
        raise type(error)(f"{label(knot)}: {error}") from error
    except (ValueError, IndexError, KeyError, TypeError, ArithmeticError) as error:
        raise FormatError(
            f"{label(knot)}: its operands or options make no sense "
            f"({type(error).__name__}: {error})"
        ) from error


def label(knot: Knot) -> str:
    """A knot as messages name it. Those of a legacy file have no name."""
    return f"{knot.operator} knot {knot.name!r}" if knot.name else f"{knot.operator} knot"


def _translate(knot: Knot, target: str) -> KnotOperator:
    form = KnotOperator(
        knot.operator,
        operands=_operands(knot),
        input_views=tuple(map(onnx_view, knot.inputs)),
        output_views=tuple(map(onnx_view, knot.outputs)),
    )
    names = _custom_names(knot)
    for name in filter(registry.is_custom, names):
        options = {**knot.options, "output_shapes": tuple(view.shape for view in form.output_views)}
        return replace(form, op_type=name, attributes=options, domain=registry.CUSTOM_DOMAIN)
    advice = f"supply a routine with cpu_ops.register({names[0]!r}, function)"
    if knot.op_type is not None:
        if reason := firmware_refusal(target, knot):
            raise UnsupportedError(f"{reason}; to run it all the same, {advice}")
        return _kl520_form(form, knot)
    if knot.operator not in _ADAPTERS and knot.operator not in registry.built_in_names():
        raise UnsupportedError(f"its arithmetic is not known here; {advice}")
    form = replace(form, attributes=_attributes(knot.options), opset=_OPSETS.get(form.op_type, 13))
    if form.op_type in ("Softmax", "LogSoftmax", "Hardmax"):
        return _softmax(form, split_as_matrix=not find_chip(target).softmax_on_one_axis)
    if form.op_type.startswith("Reduce"):
        return _reduce(form)
    return _ADAPTERS[form.op_type](form) if form.op_type in _ADAPTERS else form


def _custom_names(knot: Knot) -> list[str]:
    """The names under which a user's routine may stand for the knot, the most exact first."""
    if knot.op_type in (kl520_knots.NEAREST, kl520_knots.ZERO_FILL):
        return [str(knot.op_type)]
    if knot.op_type is not None:
        return [str(knot.op_type), knot.operator]
    kind = knot.operator == "Mystery" and (knot.options.get("type") or knot.options.get("op_type"))
    return [name for name in (kind, knot.operator, str(knot.opcode)) if name]


def _operands(knot: Knot) -> tuple[Operand, ...]:
    inputs: list[Operand] = list(range(len(knot.inputs)))
    weights: list[Operand] = [_array(constant) for constant in knot.weights]
    ordered = [(weights if kind == "weight" else inputs).pop(0) for kind in knot.operand_order]
    operands = ordered + inputs + weights
    whole = _WHOLE_OPERANDS.get(knot.operator, ())
    return tuple(
        _typed(x, k in whole) if isinstance(x, np.ndarray) else x for k, x in enumerate(operands)
    )


def _typed(values: np.ndarray, whole: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        if not whole:
            return values.astype(np.float32)
        if values.dtype.kind == "f":  # "to the end" is the largest int64, which a float overshoots
            values = values.clip(-(2.0**62), 2.0**62)
        return values.astype(np.int64)


def _array(constant: Constant) -> np.ndarray:
    if constant.dtype == "bfloat16":
        values = (np.frombuffer(constant.data, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(constant.data, np.dtype(constant.dtype).newbyteorder("<"))
    return values.reshape(constant.shape) if constant.shape or values.size == 1 else values


def _attributes(options: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for name, value in options.items():
        if isinstance(value, Mapping):  # the common part of the pooling options
            attributes.update(_attributes(value))
        elif value is None or name in _NOT_ATTRIBUTES or (name in _NEVER_ZERO and not value):
            continue
        elif isinstance(value, int | float) or len(value):
            attributes[name] = value
    return attributes


def _int64(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _shapes(form: KnotOperator) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return form.input_views[0].shape, form.output_views[0].shape


def _kl520_form(form: KnotOperator, knot: Knot) -> KnotOperator:
    before, after = kl520_shapes(knot)
    form = replace(form, moves_bytes=True)
    if knot.op_type == kl520_knots.NEAREST:
        return _upsample(replace(form, attributes={"mode": "nearest"}))
    channels = before[0]
    attributes = {
        "group": channels,
        "strides": (2, 2),
        "output_padding": (1 - after[1] % 2, 1 - after[2] % 2),
    }
    ones = np.ones((channels, 1, 1, 1), np.float32)
    return replace(form, op_type="ConvTranspose", attributes=attributes, operands=(0, ones))


def _reshape(form: KnotOperator) -> KnotOperator:
    """The firmware takes the result's shape from the output tensor."""
    op_type = "Expand" if form.op_type == "Expand" else "Reshape"
    operands = (form.operands[0], _int64(form.output_views[0].shape))
    return replace(form, op_type=op_type, attributes={}, operands=operands)


def _identity(form: KnotOperator) -> KnotOperator:
    return replace(form, op_type="Identity", attributes={}, operands=form.operands[:1])


def _softmax(form: KnotOperator, split_as_matrix: bool) -> KnotOperator:
    shape = form.input_views[0].shape
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if "axis" in form.attributes:
        axis = range(len(shape))[form.attributes["axis"]]
    elif len(long_axes) == 1:
        axis = long_axes[0]
    else:
        raise UnsupportedError("the file does not say along which axis it runs")
    several_axes = split_as_matrix and math.prod(shape[axis + 1 :]) > 1
    return replace(form, attributes={"axis": axis}, opset=11 if several_axes else 13)


def _reduce(form: KnotOperator) -> KnotOperator:
    attributes = dict(form.attributes)
    axes = attributes.pop("axes", None)
    if len(form.operands) > 1 and isinstance(form.operands[1], np.ndarray):
        axes = _typed(form.operands[1], whole=True).reshape(-1).tolist()
    form = replace(form, operands=form.operands[:1])
    if attributes.pop("noop_with_empty_axes", 0) and not axes:
        if form.op_type in ("ReduceMax", "ReduceMin"):  # older ONNX Runtimes fail on these
            return replace(form, op_type="Identity", attributes={})
        return replace(form, attributes={"noop_with_empty_axes": 1}, opset=18)
    if axes and form.op_type == "ReduceSum":
        return replace(form, attributes=attributes, operands=(*form.operands, _int64(axes)))
    return replace(form, attributes={**attributes, "axes": tuple(axes)} if axes else attributes)


def _clip(form: KnotOperator) -> KnotOperator:
    limits = [np.array(form.attributes[k], np.float32) for k in ("min", "max") if form.attributes]
    operands = form.operands if len(form.operands) > 1 else (*form.operands, *limits)
    return replace(form, attributes={}, operands=operands)


def _pad(form: KnotOperator) -> KnotOperator:
    operands = form.operands
    if len(operands) == 1:
        value = np.array(form.attributes.get("value", 0), np.float32)
        operands = (*operands, _int64(form.attributes["pads"]), value)
    mode = form.attributes.get("mode", "constant")
    opset = 19 if mode == "wrap" or len(operands) > 3 else 13
    return replace(form, attributes={"mode": mode}, operands=operands, opset=opset)


def _slice(form: KnotOperator) -> KnotOperator:
    operands = form.operands
    if len(operands) == 1:
        given = form.attributes
        count = len(given["starts"])
        axes, steps = given.get("axes", range(count)), given.get("steps", [1] * count)
        operands = (*operands, *map(_int64, (given["starts"], given["ends"], axes, steps)))
    return replace(form, attributes={}, operands=operands)


def _resize(form: KnotOperator) -> KnotOperator:
    """The two tensors' shapes say how much it grows, whichever operands the compiler kept."""
    before, after = _shapes(form)
    if form.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedError("the file does not say which operand is the region to crop")
    scales = np.divide(after, before, dtype=np.float32)
    if np.all(scales == np.floor(scales)):  # scales serve any batch size, but may round down
        return replace(form, operands=(0, None, scales))
    for given in form.operands:
        if not isinstance(given, np.ndarray) or given.shape != scales.shape:
            continue
        if np.array_equal(np.floor(given * np.array(before, np.float32)), after):
            return replace(form, operands=(0, None, given))
    return replace(form, operands=(0, None, None, _int64(after)))


def _upsample(form: KnotOperator) -> KnotOperator:
    mode = form.attributes.get("mode", "nearest")
    attributes = {
        "mode": "linear" if mode == "bilinear" else mode,
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    given = [form.attributes.get(name, 0) for name in ("vscale", "hscale")]
    operands = (*form.operands, np.array([1, 1, *given], np.float32))
    return _resize(replace(form, op_type="Resize", attributes=attributes, operands=operands))


def _shrunken_axis(form: KnotOperator) -> int:
    """The axis of an operator whose options the file cannot hold, if its shapes leave no doubt."""
    before, after = _shapes(form)
    axes = [
        axis
        for axis, size in enumerate(before)
        if size > 1
        and after[:axis] == before[:axis]
        and (
            after[axis:] == before[axis + 1 :]
            or (after[axis + 1 :] == before[axis + 1 :] and after[axis : axis + 1] < (size,))
        )
    ]
    if len(axes) != 1:
        raise UnsupportedError(f"no axis is stored, and {before} to {after} does not settle it")
    return axes[0]


def _arg_extreme(form: KnotOperator) -> KnotOperator:
    if form.attributes:
        return form
    before, after = _shapes(form)
    keepdims = int(len(before) == len(after))
    return replace(form, attributes={"axis": _shrunken_axis(form), "keepdims": keepdims})


def _split(form: KnotOperator) -> KnotOperator:
    axis = _shrunken_axis(form)
    sizes = _int64([view.shape[axis] for view in form.output_views])
    return replace(form, attributes={"axis": axis}, operands=(0, sizes))


def _top_k(form: KnotOperator) -> KnotOperator:
    axis = _shrunken_axis(form)
    count = _int64([form.output_views[0].shape[axis]])
    return replace(form, attributes={"axis": axis}, operands=(0, count))


def _layer_normalization(form: KnotOperator) -> KnotOperator:
    scale = form.operands[1]
    if form.attributes or not isinstance(scale, np.ndarray):
        return form
    return replace(form, attributes={"axis": -scale.ndim})


_ADAPTERS: dict[str, Callable[[KnotOperator], KnotOperator]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"), _reshape),
    **dict.fromkeys(("Cast", "CastLike", "Dropout"), _identity),
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "Clip": _clip,
    "LayerNormalization": _layer_normalization,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
    "Upsample": _upsample,
}
