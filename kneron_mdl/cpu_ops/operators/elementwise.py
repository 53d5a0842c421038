"""Arithmetic, logic and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.cpu_ops.operators._common import Array, check_broadcast, choose
from kneron_mdl.cpu_ops.registry import built_in

_UNARY: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
_BINARY: dict[str, np.ufunc] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
_VARIADIC: dict[str, np.ufunc] = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}

# By the numbers of ONNX's TensorProto.DataType.
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2"}
_TYPES |= {11: "f8", 12: "u4", 13: "u8"}


# A ufunc would take a surplus operand for its output, so each is wrapped.
def _unary(ufunc: np.ufunc) -> Callable[..., Array]:
    return lambda x: ufunc(x)


def _binary(ufunc: np.ufunc) -> Callable[..., Array]:
    return lambda a, b: _fold(ufunc, a, b)


def _fold(ufunc: np.ufunc, *operands: Array) -> Array:
    check_broadcast(*operands)
    return functools.reduce(ufunc, operands)


for _name, _ufunc in _UNARY.items():
    built_in(_name)(_unary(_ufunc))
for _name, _ufunc in _BINARY.items():
    built_in(_name)(_binary(_ufunc))
for _name, _ufunc in _VARIADIC.items():
    built_in(_name)(functools.partial(_fold, _ufunc))


@built_in("Exp")
def exp(x: Array) -> Array:
    # Through float64, so that the last bit does not depend on the processor.
    return np.exp(x, dtype=np.float64).astype(x.dtype)


@built_in("Div")
def div(a: Array, b: Array) -> Array:
    check_broadcast(a, b)
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b  # towards zero


@built_in("Mod")
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return _fold(np.fmod if fmod else np.mod, a, b)


@built_in("Pow")
def power(a: Array, b: Array) -> Array:
    return _fold(np.power, a, b).astype(a.dtype, copy=False)


@built_in("BitShift")
def bit_shift(a: Array, b: Array, *, direction: str) -> Array:
    choose("direction", direction, ("LEFT", "RIGHT"))
    return _fold(np.left_shift if direction == "LEFT" else np.right_shift, a, b)


@built_in("Mean")
def mean(*operands: Array) -> Array:
    return _fold(np.add, *operands) / len(operands)


@built_in("Where")
def where(condition: Array, a: Array, b: Array) -> Array:
    check_broadcast(condition, a, b)
    return np.where(condition, a, b)


@built_in("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return (np.isneginf(x) & bool(detect_negative)) | (np.isposinf(x) & bool(detect_positive))


@built_in("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    if to not in _TYPES:
        raise UnsupportedError(f"ONNX element type {to} is not supported")
    return x.astype(_TYPES[to])


@built_in("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(like.dtype)


@built_in("Identity")
def identity(x: Array) -> Array:
    return x


@built_in("Dropout")
def dropout(
    x: Array,
    rate: Array | None = None,
    training: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    is_test: int = 1,
) -> tuple[Array, Array]:
    if training is not None and training.any() and (rate is None or rate.any()):
        raise UnsupportedError("training mode is not supported")
    return x, np.broadcast_to(True, x.shape)


@built_in("Clip")
def clip_by_attributes(x: Array, *, min: float = -math.inf, max: float = math.inf) -> Array:
    return np.minimum(np.maximum(x, min), max)


@built_in("Clip", since=11)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@built_in("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@built_in("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@built_in("PRelu")
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * np.broadcast_to(slope, x.shape), x)


@built_in("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@built_in("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@built_in("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@built_in("Selu")
def selu(x: Array, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Array:
    return gamma * elu(x, alpha=alpha)


@built_in("Sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@built_in("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@built_in("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@built_in("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@built_in("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@built_in("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@built_in("Mish")
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@built_in("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


@built_in("Erf")
def erf(x: Array) -> Array:
    values = np.fromiter(map(math.erf, x.flat), np.float64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


@built_in("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    choose("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))
