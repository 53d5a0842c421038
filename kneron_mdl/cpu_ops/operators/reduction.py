"""The Reduce operators."""

from collections.abc import Callable

import numpy as np

from kneron_mdl.cpu_ops.operators._common import Array, Ints, axes_of, ints
from kneron_mdl.cpu_ops.registry import built_in

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Array:
    return np.asarray(x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True))


def _limits(x: Array) -> tuple[float, float]:
    if x.dtype.kind == "b":
        return False, True
    if x.dtype.kind == "f":
        return -np.inf, np.inf
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


def _max(x: Array, axes: Axes) -> Array:
    return np.max(x, axes, keepdims=True, initial=_limits(x)[0])


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = _max(x, axes).astype(np.float64)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.float64), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _max,
    "ReduceMean": lambda x, axes: _sum(x, axes) / np.prod([x.shape[k] for k in axes]),
    "ReduceMin": lambda x, axes: np.min(x, axes, keepdims=True, initial=_limits(x)[1]),
    "ReduceProd": lambda x, axes: np.prod(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}


def _routine(reduction: Callable[[Array, Axes], Array]) -> Callable[..., Array]:
    def reduce(
        x: Array,
        operand: Ints = None,
        *,
        axes: Ints = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        given = ints(operand) or ints(axes)
        chosen = () if noop_with_empty_axes and not given else tuple(axes_of(given, x.ndim))
        result = np.asarray(reduction(x, chosen)).astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(chosen)

    return reduce


for _name, _reduction in _REDUCTIONS.items():
    built_in(_name)(_routine(_reduction))
