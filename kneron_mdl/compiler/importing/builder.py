"""Builds a model from Python, in the manner of Android's NNAPI."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from kneron_mdl._support.files import PathLike
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing.network import place
from kneron_mdl.compiler.importing.operands import OPTIONS, Operand, OperandModel, Operation
from kneron_mdl.compiler.importing.operations import TRANSLATIONS, trace_operations
from kneron_mdl.compiler.importing.ordering import runnable_order
from kneron_mdl.compiler.importing.tracer import check_size
from kneron_mdl.compiler.rewrites import EXACT_REWRITES
from kneron_mdl.compiler.targets import find_target
from kneron_mdl.core.errors import FormatError, InputError, StateError
from kneron_mdl.graph import Graph

# Beside those of TFLite files. `parts` and `unused_*` have no effect.
_MORE_OPTIONS = {
    "SPLIT": ("axis",),
    "PACK": ("parts",),
    "UNPACK": ("parts",),
    "RESIZE_BILINEAR": ("size", "unused_height", "unused_width"),
    "RESIZE_NEAREST_NEIGHBOR": ("size",),
}


class Builder:
    """Collects operands and operations; `finish` gives the float `Graph`.

    Tensors are channels-last, and operations have TFLite's names and order of operands.
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._operations: list[Operation] = []
        self._edges: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self._names, self._node_names = Names(), Names()
        self._extension_data: dict[int, bytes] = {}
        self._model: OperandModel | None = None

    def add_operand(
        self,
        shape: Sequence[int] = (),
        dtype: npt.DTypeLike = "float32",
        scale: float | None = None,
        zero_point: int = 0,
        name: str | None = None,
    ) -> int:
        """Add a tensor and return its index. With a `scale`, real = (q - zero_point) * scale.

        The shape of an operation's result is inferred, so it may be left out.
        """
        self._require_open()
        index, kind = len(self._operands), _number_type(dtype)
        check_size(shape, f"operand {index}")
        sizes = tuple(int(size) for size in shape)
        operand = Operand(self._names.fresh(name or f"operand_{index}"), sizes, kind.name)
        if scale is not None:
            operand = _quantized(operand, [scale], zero_point)
        self._operands.append(operand)
        return index

    def add_constant(self, value: npt.ArrayLike, **described: Any) -> int:
        """`add_operand` and `set_value` in one. Python floats become float32."""
        array = np.asarray(value)
        index = self.add_operand(
            array.shape, "float32" if array.dtype == float else array.dtype, **described
        )
        self.set_value(index, array)
        return index

    def set_per_channel_quantization(
        self, operand: int, scales: Sequence[float], axis: int = 0
    ) -> None:
        """Give a constant a symmetric scale for each index of `axis`."""
        old = self._operand(operand)
        if not -len(old.shape) <= axis < len(old.shape) or old.shape[axis] != len(scales):
            raise InputError(
                f"operand {old.name}: {len(scales)} scales do not fit axis {axis} of {old.shape}"
            )
        self._operands[operand] = replace(_quantized(old, scales, 0), axis=axis)

    def set_value(self, operand: int, value: npt.ArrayLike) -> None:
        """Make an operand a constant. The value is copied."""
        old, array = self._operand(operand), np.asarray(value)
        if array.shape != old.shape and (array.ndim != 1 or array.size != math.prod(old.shape)):
            raise InputError(
                f"operand {old.name} has the shape {old.shape}, its value {array.shape}"
            )
        _number_type(array.dtype)
        with np.errstate(all="ignore"):
            data = array.astype(old.dtype).reshape(old.shape)
        if data.dtype.kind != "f" and not np.array_equal(data.ravel(), array.ravel()):
            raise InputError(f"operand {old.name}: its value does not fit into {old.dtype}")
        self._operands[operand] = replace(old, data=data)

    def set_value_from_file(self, operand: int, file: PathLike | int, offset: int = 0) -> None:
        """Make an operand a constant that is mapped, not copied, from a path or a file descriptor.

        The numbers are little-endian, in row-major order.
        """
        old = self._operand(operand)
        dtype = np.dtype(old.dtype).newbyteorder("<")
        end = offset + math.prod(old.shape) * dtype.itemsize
        try:
            with open(file, "rb", closefd=not isinstance(file, int)) as stream:
                size = os.fstat(stream.fileno()).st_size
                if not 0 <= offset < end <= size:
                    raise InputError(
                        f"operand {old.name} needs bytes {offset} to {end} of {file}, "
                        f"which has {size}"
                    )
                data = np.memmap(stream, dtype, "r", offset, (math.prod(old.shape),))
        except OSError as error:
            raise InputError(f"operand {old.name}: cannot map {file}: {error.strerror}") from error
        self._operands[operand] = replace(old, data=np.asarray(data).reshape(old.shape))

    def set_extension_data(self, operand: int, data: bytes) -> None:
        """Attach bytes that a custom operation gets as its attribute `operand_<position>_data`."""
        self._operand(operand)
        self._extension_data[operand] = bytes(data)

    def add_operation(
        self,
        kind: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        name: str | None = None,
        **options: Any,
    ) -> None:
        """Add an operation such as "CONV_2D", or a custom one such as "com.example.Warp"."""
        for index in (*inputs, *outputs):
            self._operand(index)
        domain, _, kind = kind.rpartition(".")
        if not domain:
            kind = kind.upper()
            _check_options(kind, options)
        if not outputs:
            raise InputError(f"{kind} needs at least one output")
        name = self._node_names.fresh(name or f"{kind.lower()}_{len(self._operations)}")
        self._operations.append(
            Operation(name, kind, tuple(inputs), tuple(outputs), options, domain)
        )

    def apply(
        self, kind: str, *inputs: int | np.ndarray, name: str | None = None, **options: Any
    ) -> int:
        """Add an operation with one float result and return that. Arrays become constants."""
        indices = [self.add_constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        result = self.add_operand(name=name)
        self.add_operation(kind, indices, [result], name, **options)
        return result

    def identify_inputs_and_outputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Say which operands are the model's inputs and outputs, in order."""
        for index in (*inputs, *outputs):
            self._operand(index)
        self._edges = (tuple(inputs), tuple(outputs))

    def finish(self, relax_to_float16: bool = False) -> Graph:
        """Check the model and end the building. Relaxing rounds constants to half precision."""
        self._require_open()
        if self._edges is None:
            raise StateError("call identify_inputs_and_outputs before finish")
        operands = tuple(map(_halved, self._operands) if relax_to_float16 else self._operands)
        try:
            order = runnable_order([(op.name, op.inputs, op.outputs) for op in self._operations])
            operations = tuple(self._with_extension_data(self._operations[i]) for i in order)
            model = OperandModel(operands, operations, *self._edges)
            tracer, outputs = trace_operations(model, None)
            for lost in tracer.untraced.values():
                raise lost.error
            graph = place(tracer, outputs, find_target(), EXACT_REWRITES).graph
        except FormatError as error:
            raise InputError(str(error)) from error
        for operand in operands:
            made = tracer.values.get(operand.name)
            if made and operand.shape and min(operand.shape) > 0 and made.shape != operand.shape:
                raise InputError(
                    f"operand {operand.name} is declared as {operand.shape}, "
                    f"but comes out as {made.shape}"
                )
        self._model = model
        return graph

    @property
    def model(self) -> OperandModel:
        """The operands and operations of a finished model."""
        if self._model is None:
            raise StateError("call finish on the builder before using its model")
        return self._model

    def _with_extension_data(self, operation: Operation) -> Operation:
        attached = {
            f"operand_{position}_data": np.frombuffer(self._extension_data[index], np.uint8)
            for position, index in enumerate((*operation.inputs, *operation.outputs))
            if index in self._extension_data and operation.domain
        }
        return replace(operation, options={**operation.options, **attached})

    def _require_open(self) -> None:
        if self._model is not None:
            raise StateError("the model is finished and cannot change")

    def _operand(self, index: int) -> Operand:
        self._require_open()
        if not isinstance(index, int | np.integer) or not 0 <= index < len(self._operands):
            raise InputError(
                f"there is no operand {index!r}; {len(self._operands)} have been added"
            )
        return self._operands[index]


def _number_type(dtype: npt.DTypeLike) -> np.dtype:
    try:
        kind = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"unknown type {dtype!r}") from error
    if kind.kind not in "fiub":
        raise InputError(f"operands hold numbers, not {kind}")
    return kind


def _quantized(operand: Operand, scales: Sequence[float], zero_point: int) -> Operand:
    if np.dtype(operand.dtype).kind not in "iu":
        raise InputError(f"operand {operand.name}: only integers have a scale, not {operand.dtype}")
    if not all(0 < scale < math.inf for scale in scales):
        raise InputError(f"operand {operand.name}: scales must be positive and finite")
    limits = np.iinfo(operand.dtype)
    if not limits.min <= zero_point <= limits.max:
        raise InputError(
            f"operand {operand.name}: the zero point {zero_point} is not a {operand.dtype}"
        )
    return replace(operand, scale=tuple(map(float, scales)), zero_point=(zero_point,))


def option_names(kind: str) -> list[str]:
    """The keywords that an operation takes."""
    return sorted({*OPTIONS.get(kind, ()), *_MORE_OPTIONS.get(kind, ())})


def _check_options(kind: str, options: dict[str, Any]) -> None:
    if kind not in TRANSLATIONS:
        raise InputError(
            f"unknown operation {kind!r}; choose from {', '.join(sorted(TRANSLATIONS))}"
        )
    if unknown := options.keys() - set(option_names(kind)):
        choices = ", ".join(option_names(kind)) or "none"
        raise InputError(f"{kind} has no option {min(unknown)!r}; it has {choices}")


def _halved(operand: Operand) -> Operand:
    if operand.data is None or operand.data.dtype != np.float32:
        return operand
    return replace(operand, data=operand.data.clip(-65504, 65504).astype(np.float16))
