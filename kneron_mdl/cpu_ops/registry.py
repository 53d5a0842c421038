"""Finds and calls the routine for an operator, built in or registered by the user."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar, overload

import numpy as np

from kneron_mdl.core.errors import Error, InputError, UnsupportedError
from kneron_mdl.core.operator_codes import operator_name
from kneron_mdl.graph import Operator

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

CUSTOM_DOMAIN = "kneron"
_ONNX_DOMAINS = ("", "ai.onnx")
_MODULES = "elementwise indexing linear normalization pooling reduction resize shape"


class Routine:
    """A function of operands, given by position, and attributes, given by name."""

    def __init__(self, function: Function, since: int = 1, custom: bool = False) -> None:
        self.function = function
        self.since = since
        self.custom = custom
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # some C functions have no signature
            parameters = []
        self.keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.names = {p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY}
        self.takes_anything = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def select(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes to pass. A user's function gets those that it asks for."""
        if self.custom:
            return {k: v for k, v in attributes.items() if self.takes_anything or k in self.names}
        if unknown := sorted(set(attributes) - self.keywords):
            raise UnsupportedError(f"the attribute {unknown[0]!r} is not supported")
        return {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}


_built_in: dict[str, list[Routine]] = {}
_custom: dict[str, Routine] = {}


def built_in(*names: str, since: int = 1) -> Callable[[F], F]:
    """Make a function the routine of ONNX operators, from the opset `since` on."""

    def add(function: F) -> F:
        for name in names:
            _built_in.setdefault(name, []).append(Routine(function, since))
        return function

    return add


@cache
def _built_in_routines() -> dict[str, list[Routine]]:
    for module in _MODULES.split():
        importlib.import_module(f"kneron_mdl.cpu_ops.operators.{module}")
    return _built_in


def _key(operator: str | int) -> str:
    if isinstance(operator, int):
        return operator_name(operator) or str(operator)
    if not isinstance(operator, str):
        raise InputError(f"an operator is given by its name or its code, not by {operator!r}")
    return operator


@overload
def register(operator: str | int) -> Callable[[F], F]: ...
@overload
def register(operator: str | int, function: F) -> F: ...
def register(operator: str | int, function: Any = None) -> Any:
    """Run `function` for an operator, in place of any built-in routine. Also a decorator.

    `operator` is a name, the type of a `Mystery` knot, an operator code, or the number of a legacy
    CPU node. The function gets the operands as arrays, fixed-point ones as float32, and by name
    those options that it declares; a knot also offers `output_shapes`. It returns an array, or a
    tuple of them. Register before opening the session that needs it.
    """
    key = _key(operator)
    if function is None:
        return lambda function: register(key, function)
    if not callable(function):
        raise InputError(f"the routine for {key!r} must be callable, not {function!r}")
    _custom[key] = Routine(function, custom=True)
    return function


def unregister(operator: str | int) -> None:
    """Undo `register`."""
    if _custom.pop(_key(operator), None) is None:
        raise InputError(f"nothing is registered for {operator!r}")


def is_custom(name: str) -> bool:
    return name in _custom


def built_in_names() -> list[str]:
    return sorted(_built_in_routines())


def operator_names() -> list[str]:
    """Every operator that `run_operator` can run now."""
    return sorted({*_built_in_routines(), *_custom})


def find_routine(op_type: str, opset: int, domain: str = "") -> Routine:
    if op_type in _custom:
        return _custom[op_type]
    routines = _built_in_routines().get(op_type, []) if domain in _ONNX_DOMAINS else []
    if usable := [routine for routine in routines if routine.since <= opset]:
        return max(usable, key=lambda routine: routine.since)
    raise UnsupportedError(
        f"there is no routine for the operator {op_type!r}; "
        f"supply one with cpu_ops.register({op_type!r}, function)"
    )


def run_operator(operator: Operator, operands: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The results of an operator, as ONNX defines them for its opset. None is an omitted operand.

    A result may be a view of an operand.
    """
    place = f"{operator.op_type!r} operator {operator.name!r}"
    count = len(operator.outputs)
    try:
        routine = find_routine(operator.op_type, operator.opset, operator.domain)
        keywords = routine.select(operator.attributes)
        if "output_count" in routine.keywords:
            keywords["output_count"] = count
        with np.errstate(all="ignore"):  # infinities and NaN are results like any other
            results = routine.function(*operands, **keywords)
        arrays = _as_arrays(results)
    except Error as error:
        raise type(error)(f"{place}: {error}") from error
    except Exception as error:  # numpy and users' code reject operands in many ways
        shapes = ", ".join("none" if x is None else str(np.shape(x)) for x in operands)
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{place} failed on operands of shape {shapes}: {cause}") from error
    if any(operator.outputs[len(arrays) :]):
        raise UnsupportedError(f"{place} has {count} outputs, but its routine gives {len(arrays)}")
    return arrays[:count]


def _as_arrays(results: Any) -> list[np.ndarray]:
    arrays = [np.asarray(x) for x in (results if isinstance(results, tuple | list) else [results])]
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise InputError("its routine did not return numbers")
    return arrays
