"""The caller's arrays: checked, and converted to and from what a model computes on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.arrays import fits
from kneron_mdl.data.input_checks import check_values
from kneron_mdl.parser import Tensor
from kneron_mdl.runtime.memory import Memory, stores_alike
from kneron_mdl.runtime.tensor_info import TensorInfo, TensorList

Target = np.ndarray | Memory | None  # where an output goes; None makes a new array


def gather(infos: TensorList, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
    """One argument for each input, from positions, names, one list or one mapping."""
    if len(positional) == 1 and not isinstance(only := positional[0], np.ndarray):
        if isinstance(only, Mapping):
            positional, named = [], {**only, **named}
        elif _is_list_of_arrays(only):
            positional = only
    if len(positional) == 2 and isinstance(positional[1], Mapping):
        raise InputError(
            "unlike ONNX Runtime's, this run takes no list of outputs: call run({name: array})"
        )
    if len(positional) == len(infos) and not named:
        return positional
    if len(positional) > len(infos):
        raise InputError(
            f"the model has {len(infos)} input(s), but {len(positional)} were given; "
            "a batch is one array, stacked along its first axis"
        )
    given = dict(enumerate(positional))
    for key, value in named.items():
        if infos[key].index in given:
            raise InputError(f"{_label(infos[key])} was given twice")
        given[infos[key].index] = value
    for info in infos:
        if info.index not in given:
            raise InputError(f"{_label(info)} of shape {info.shape} is missing")
    return [given[info.index] for info in infos]


def bind_inputs(
    infos: TensorList, given: Sequence[Any], raw: bool, copy: bool, warned: set[Any]
) -> tuple[list[np.ndarray], int]:
    """The model's own inputs and the batch size. With `copy`, they share nothing with `given`.

    An input that loses much in quantisation gives a warning, unless its index is in `warned`.
    """
    arrays, counts = [], set()
    for info, value in zip(infos, given, strict=True):
        array, is_raw = _contents(info, value, raw)
        counts.add(_sample_count(info, array.shape))
        source = info.in_model_order(array)
        converted = _to_stored(info, source) if is_raw else _from_real(info, source)
        checked = None if is_raw or info.index in warned else info.stored
        if checked is not None and check_values(source, converted, checked, _label(info)):
            warned.add(info.index)
        arrays.append(converted.copy() if copy and converted is source else converted)
    if len(counts) > 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"the inputs differ in batch size: {shapes}")
    return arrays, max(counts, default=1)


def bind_targets(infos: TensorList, out: Any, raw: bool, count: int) -> list[Target]:
    """A checked target for each output, from one array, a list or a mapping."""
    targets: list[Target] = [None] * len(infos)
    if isinstance(out, Mapping):
        for key, target in out.items():
            targets[infos[key].index] = target
    else:
        targets = list(out) if isinstance(out, list | tuple) else [out]
        if len(targets) != len(infos):
            raise InputError(f"the model has {len(infos)} outputs, but `out` has {len(targets)}")
    for info, target in zip(infos, targets, strict=True):
        if target is not None:
            rows, *rest = info.shape or (1,)
            shape = info.shape if count == 1 else (count * rows, *rest)
            _check_target(info, target, raw, shape)
    return targets


def deliver(
    infos: TensorList, results: Sequence[np.ndarray], targets: Sequence[Target] | None, raw: bool
) -> list[np.ndarray]:
    """The model's results as the caller wants them, in `targets` where there are some."""
    outputs = []
    for info, result in zip(infos, results, strict=True):
        target = targets[info.index] if targets else None
        if target is not None:
            outputs.append(_write(info, result, target, raw))
        elif raw or info.stored is None:
            outputs.append(info.in_caller_order(result))
        else:
            outputs.append(info.in_caller_order(dram_formats.dequantize(result, info.stored)))
    return outputs


def require_stored(info: TensorInfo) -> Tensor:
    """How a compiled model stores the tensor; an error for a source model."""
    if info.stored is None:
        raise InputError("a source model has no stored integers; use run, or compile it to a NEF")
    return info.stored


def _label(info: TensorInfo, role: str = "input") -> str:
    return f"{role} {info.index} ({info.name!r})"


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(item, Memory) or hasattr(item, "__array__") for item in value
    )


def _contents(info: TensorInfo, value: Any, raw: bool) -> tuple[np.ndarray, bool]:
    """The array, and whether it holds stored integers."""
    if isinstance(value, Memory):
        if value.fixed_point is None:
            return value.array, raw
        if stores_alike(value.fixed_point, info.stored):
            return value.array, True
        return value.real(), False
    if isinstance(value, str | bytes) or hasattr(value, "__fspath__") or hasattr(value, "getpixel"):
        raise InputError(f"{_label(info)} takes an array; for a picture use run_pictures")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{_label(info)} takes an array: {error}") from error
    if array.dtype == object and not array.ndim:
        raise InputError(f"{_label(info)} takes an array, not {type(value).__name__}")
    return array, raw


def _sample_count(info: TensorInfo, shape: tuple[int, ...]) -> int:
    wanted = info.shape
    if shape == wanted or fits(shape, wanted):
        return 1
    if len(wanted) > 1 and wanted[0] == 1 and fits(shape, (-1, *wanted[1:])) and shape[0] > 0:
        return shape[0]
    layout = f" ({info.layout})" if info.layout else ""
    raise InputError(
        f"{_label(info)} has the shape {wanted}{layout}, but the array has the shape {shape}"
        + _shape_hint(info, shape)
    )


def _shape_hint(info: TensorInfo, shape: tuple[int, ...]) -> str:
    if (1, *shape) == info.shape:
        return "; add the batch axis with x[None]"
    other = "NHWC" if info.layout == "NCHW" else "NCHW"
    if info.layout and shape[-3:] == info.with_layout(other).shape[1:]:
        return f"; it looks like {other}, so transpose it or call set_input_layout"
    return "" if info.stored else "; resize_input changes the shape of a source model"


def _to_stored(info: TensorInfo, array: np.ndarray) -> np.ndarray:
    stored = require_stored(info)
    if array.dtype.kind == "f" and info.raw_dtype != "float32":
        raise InputError(
            f"{_label(info)} takes {info.raw_dtype} integers in a raw run, not the type "
            f"{array.dtype}; use run for real values"
        )
    return dram_formats.as_stored(array, stored)


def _from_real(info: TensorInfo, array: np.ndarray) -> np.ndarray:
    if not info.dtype.startswith("float"):
        return _as_whole_numbers(info, array)
    if array.dtype.kind != "f":
        hint = "; use run_raw for stored integers, or run_pictures for pixels"
        raise InputError(
            f"{_label(info)} takes floats, not the type {array.dtype}"
            + (hint if info.stored and array.dtype.kind in "iu" else "")
        )
    if info.stored is not None:
        return dram_formats.quantize(array, info.stored)
    if np.isnan(array.min(initial=0)):
        raise InputError(f"the values for {_label(info)} contain NaN")
    return array.astype(info.dtype, copy=False)


def _as_whole_numbers(info: TensorInfo, array: np.ndarray) -> np.ndarray:
    if array.dtype == info.dtype:
        return array
    if array.dtype.kind not in "iub":
        raise InputError(f"{_label(info)} takes {info.dtype}, not the type {array.dtype}")
    converted = array.astype(info.dtype)
    if not np.array_equal(converted, array):
        raise InputError(f"{_label(info)} takes {info.dtype}, which cannot hold the array's values")
    return converted


def _takes_raw(target: Target, raw: bool) -> bool:
    return raw or (isinstance(target, Memory) and target.fixed_point is not None)


def _check_target(info: TensorInfo, target: Any, raw: bool, shape: Sequence[int]) -> np.ndarray:
    label = _label(info, "output")
    array = target.array if isinstance(target, Memory) else target
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise InputError(f"{label} needs a writable array or Memory in `out`")
    fixed_point = target.fixed_point if isinstance(target, Memory) else None
    if fixed_point is not None and not stores_alike(fixed_point, info.stored):
        raise InputError(f"the Memory for {label} holds another fixed point; add it to the roles")
    dtype = info.raw_dtype if _takes_raw(target, raw) else info.dtype
    if array.dtype != dtype or not fits(array.shape, shape):
        raise InputError(
            f"{label} is {dtype} {tuple(shape)}, but `out` has {array.dtype} {array.shape}"
        )
    return array


def _write(info: TensorInfo, result: np.ndarray, target: Target, raw: bool) -> np.ndarray:
    shape = [result.shape[axis] for axis in np.argsort(info.model_axes())]
    array = _check_target(info, target, raw, shape if info.transposed else result.shape)
    view = info.in_model_order(array)
    if info.stored is None or result.dtype.kind == "f" or _takes_raw(target, raw):
        view[...] = result
    else:
        np.divide(result, dram_formats.factor(info.stored), out=view, dtype=np.float32)
    return array
