"""Collects ONNX operators one by one, folding constants and inferring shapes on the way.

Every front end ends here, so that one set of rules makes layers for all of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import (
    CAPTURED,
    node_proto,
    onnx,
    type_proto,
    value_from_proto,
)
from kneron_mdl.compiler.importing.cut import has_trained_weights
from kneron_mdl.compiler.importing.folding import Folder
from kneron_mdl.core.errors import Error, FormatError, InputError, UnsupportedError
from kneron_mdl.data.arrays import looks_channels_last
from kneron_mdl.graph import Graph, Operator, Value

MAX_ELEMENTS = 1 << 28
_SHAPE_DATA_ELEMENTS = 1024  # larger constants never decide a shape
_QDQ, _OPSET_OF_16_BIT_QDQ = ("QuantizeLinear", "DequantizeLinear"), 21

Shapes = Mapping[str, Sequence[int]] | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Node:
    """An operator of the source file, which may become several ONNX operators."""

    name: str
    op_type: str

    def __str__(self) -> str:
        return f"node {self.name} ({self.op_type})"


@dataclass(frozen=True)
class Untraced:
    """A tensor that could not be traced. That matters only if an output needs it."""

    error: Error
    after_weights: bool  # whether a trained layer is among the nodes that are lost with it
    sources: tuple[str, ...]  # the traced tensors that it is computed from


def is_static(value: Value) -> bool:
    """Whether all of a tensor's sizes are known before the model runs."""
    return all(size >= 0 for size in value.shape)


def is_contributed_qdq(operator: Operator) -> bool:
    """Whether this is ONNX Runtime's own form of a quantising operator, which has 16 bits early."""
    return operator.domain == "com.microsoft" and operator.op_type in _QDQ


def check_size(shape: Iterable[int], place: object) -> None:
    """Refuse a tensor that is too large, before anything is allocated for it."""
    shape = tuple(shape)
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise UnsupportedError(
            f"{place}: a tensor of shape {shape} has more than the {MAX_ELEMENTS} elements allowed"
        )


class Tracer:
    """The operators, constants and shapes of a model as far as it has been read."""

    def __init__(self, opsets: Mapping[str, int], taken: Iterable[str]) -> None:
        self.opsets = dict(opsets)
        self.names = Names(taken)
        self.inputs: list[str] = []
        self.operators: list[Operator] = []
        self.values: dict[str, Value] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.origins: dict[str, Node] = {}  # by the operator's name
        self.declared: dict[str, Value] = {}  # what the file says, for when inference cannot
        self.pixel_scaling: tuple[float, float] | None = None  # mean and std, if the file tells
        self.is_channels_last = False  # by the convention of the file's format
        self.guessed_input: tuple[str, Sequence[int]] | None = None  # one that has 1 for open sizes
        self.folder = Folder()
        self.results: dict[str, Sequence[str]] = {}  # by the name of a node
        self.untraced: dict[str, Untraced] = {}
        self.node = Node("", "")
        self._node_names = Names()
        self._old_batch = 1

    def graph(self, outputs: Iterable[str]) -> Graph:
        """The operators so far, as a graph with these outputs."""
        outputs = tuple(outputs)
        if not outputs:
            raise FormatError("the model has no outputs")
        for name in outputs:
            if name in self.untraced:
                raise self.untraced[name].error
            if name not in self.values:
                raise FormatError(f"no node makes the output {name!r}")
        layers = tuple(self.operators)
        return Graph(tuple(self.inputs), outputs, layers, self.values, self.constants)

    def add_inputs(self, declared: Mapping[str, Value | None], shapes: Shapes) -> None:
        """Add the model's inputs. An open batch size becomes 1; `shapes` overrides the file."""
        chosen = _shapes_by_name(shapes, list(declared))
        for name, value in declared.items():
            dtype = value.dtype if value and value.dtype != "float16" else "float32"
            self.values[name] = Value(_input_shape(name, value, chosen.get(name)), dtype)
            self.inputs.append(name)
            if value and value.shape and self.values[name].shape[0] == 1:
                self._old_batch = max(self._old_batch, value.shape[0])

    def set_constant(self, name: str, array: np.ndarray) -> str:
        """Define a constant, and return its name. Half precision becomes float32."""
        if array.dtype == np.float16:
            array = array.astype(np.float32)
        self.constants[name] = array
        self.values[name] = Value(array.shape, array.dtype.name)
        return name

    def follow(
        self, node: Node, inputs: Sequence[str], outputs: Sequence[str], read: Callable[[], None]
    ) -> None:
        """Have `read` add the operators of a node. An error is kept until an output needs it."""
        self.node, self.results[node.name] = node, [name for name in outputs if name]
        causes = [self.untraced[name] for name in inputs if name in self.untraced]
        try:
            if not causes:
                return read()
            error = causes[0].error
        except Error as ours:
            error = ours
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as other:
            error = FormatError(f"{node}: its operands or options do not fit ({other!r})")
        if not any(outputs):
            raise error
        constants = [self.constants[name] for name in inputs if name in self.constants]
        trained = has_trained_weights(node.op_type, constants) or any(
            x.after_weights for x in causes
        )
        sources: dict[str, None] = {}
        for name in inputs:
            if name in self.untraced:
                sources.update(dict.fromkeys(self.untraced[name].sources))
            elif name in self.values and name not in self.constants:
                sources[name] = None
        self.untraced.update(
            dict.fromkeys(filter(None, outputs), Untraced(error, trained, tuple(sources)))
        )

    def apply(self, op_type: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        """Add an operator with one result, and name that. Arrays become constants."""
        result = self.names.fresh(f"{self.node.name}/{op_type}")
        self.add(op_type, operands, [result], attributes)
        return result

    def add(
        self,
        op_type: str,
        operands: Iterable[str | np.ndarray],
        outputs: Iterable[str],
        attributes: Mapping[str, Any],
        domain: str = "",
    ) -> None:
        """Add an operator, or compute it now if its operands are constants."""
        inputs = tuple(x if isinstance(x, str) else self._literal(x) for x in operands)
        if self._old_batch > 1 and op_type in ("Reshape", "Resize") and not domain:
            inputs = self._with_batch_of_one(inputs)
        name = self._node_names.fresh(self.node.name)
        opset = self.opsets.setdefault(domain, 1)
        operator = Operator(name, inputs, tuple(outputs), op_type, attributes, domain, opset)
        self._check_names(operator)
        standard = operator
        if is_contributed_qdq(operator):
            standard = replace(operator, domain="", opset=_OPSET_OF_16_BIT_QDQ)
        results = self._infer(standard)
        if attributes.get("ceil_mode") and not domain and len(results) == 1:
            standard = operator = self._without_empty_windows(operator, results)
        if not standard.domain and self._fold(standard, results):
            return
        self.values.update(results)
        self.operators.append(operator)
        self.origins[name] = self.node

    def _literal(self, array: np.ndarray) -> str:
        return self.set_constant(self.names.fresh(f"{self.node.name}/constant"), np.asarray(array))

    def _with_batch_of_one(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """Exporters write a fixed batch size into these operators' last input."""
        sizes, source = self.constants.get(inputs[-1]), self.values.get(inputs[0])
        if (
            sizes is None
            or sizes.dtype != np.int64
            or sizes.ravel()[:1].tolist() != [self._old_batch]
        ):
            return inputs
        if inputs[0] in self.constants or source is None or source.shape[:1] != (1,):
            return inputs
        return (*inputs[:-1], self._literal(np.concatenate([[1], sizes[1:]])))

    def _check_names(self, operator: Operator) -> None:
        for name in filter(None, operator.inputs):
            if name not in self.values:
                raise FormatError(f"{self.node}: nothing makes its input {name!r}")
        if not any(operator.outputs):
            raise FormatError(f"{self.node}: it has no output")
        for name in operator.outputs:
            if name in self.values:
                raise FormatError(f"{self.node}: its output {name!r} is made twice")

    def _infer(self, operator: Operator) -> dict[str, Value]:
        operands = [name for name in operator.inputs if name]
        inferred = {} if operator.domain else self._infer_standard(operator, operands)
        results = {}
        for name in filter(None, operator.outputs):
            value = inferred.get(name) or self.declared.get(name)
            if value is None and operator.domain and operands:
                value = self.values[operands[0]]
            if value is None:
                raise UnsupportedError(f"{self.node}: the rank of its output {name!r} is not known")
            check_size(value.shape, self.node)
            results[name] = value
        if operator.op_type == "Reshape" and not operator.domain:
            self._check_reshape(self.values[operands[0]], results[operator.outputs[0]])
        return results

    def _infer_standard(self, operator: Operator, operands: list[str]) -> dict[str, Value | None]:
        if not onnx.defs.has(operator.op_type, operator.opset):
            raise UnsupportedError(
                f"{self.node}: ONNX has no operator {operator.op_type} in opset {operator.opset}"
            )
        small = {
            name: onnx.numpy_helper.from_array(self.constants[name], name)
            for name in operands
            if name in self.constants and self.constants[name].size <= _SHAPE_DATA_ELEMENTS
        }
        self._check_window(operator)
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(operator.op_type, operator.opset),
                node_proto(operator),
                {name: type_proto(self.values[name]) for name in operands},
                small,
                opset_imports=[onnx.helper.make_opsetid(*item) for item in self.opsets.items()],
            )
        except Exception as error:  # the C++ checks raise several unrelated types
            shapes = ", ".join(str(self.values[name].shape) for name in operands)
            reason = str(error).split("\n")[0]
            raise FormatError(f"{self.node}: {reason} (its inputs are {shapes})") from error
        return {name: value_from_proto(proto) for name, proto in types.items()}

    def _check_window(self, operator: Operator) -> None:
        """Older releases of onnx divide by these without looking."""
        if operator.op_type.endswith(("Conv", "Pool", "ConvTranspose")):
            for key in ("strides", "dilations", "kernel_shape", "group"):
                sizes = np.asarray(operator.attributes.get(key, 1))
                if sizes.dtype.kind != "i" or (sizes < 1).any():
                    raise FormatError(f"{self.node}: {key} is {sizes}; expected positive integers")

    def _without_empty_windows(self, pool: Operator, results: dict[str, Value]) -> Operator:
        """Rounding up adds no window that starts beyond the input, whatever old onnx infers."""
        ((name, value),), attributes = results.items(), dict(pool.attributes)
        sizes, counts = np.array(self.values[pool.inputs[0]].shape[2:]), np.array(value.shape[2:])
        strides = np.array(attributes.get("strides", 1))
        before, after = np.reshape(attributes.get("pads", [0] * 2 * len(sizes)), (2, -1))
        span = (np.array(attributes["kernel_shape"]) - 1) * attributes.get("dilations", 1) + 1
        most = (sizes + before - 1) // strides + 1
        if (
            sizes.min() < 0
            or (counts <= most).all()
            or attributes.get("auto_pad", "")[:4] == "SAME"
        ):
            return pool
        counts = np.minimum(counts, most)
        results[name] = replace(value, shape=(*value.shape[:2], *counts.tolist()))
        needed = np.maximum((counts - 1) * strides + span - sizes - before, 0)
        if attributes.get("count_include_pad") and (needed > after).any():
            return pool  # more padding would change the divisor
        attributes |= {"ceil_mode": 0, "pads": [*before.tolist(), *needed.tolist()]}
        return replace(pool, attributes=attributes | {"auto_pad": "NOTSET"})

    def _check_reshape(self, source: Value, result: Value) -> None:
        known = is_static(source) and is_static(result)
        if known and math.prod(source.shape) != math.prod(result.shape):
            raise FormatError(
                f"{self.node}: cannot reshape {source.shape} to {result.shape}; "
                "if the input was resized, the model has its old size built in"
            )

    def _fold(self, operator: Operator, results: Mapping[str, Value]) -> bool:
        """Compute an operator now if it does not depend on the model's inputs."""
        operands = [name for name in operator.inputs if name]
        if operator.op_type in ("Shape", "Size") and is_static(self.values[operands[0]]):
            shape = np.array(self.values[operands[0]].shape, np.int64)
            part = shape[operator.attributes.get("start") : operator.attributes.get("end")]
            arrays = [part if operator.op_type == "Shape" else np.array(shape.prod())]
        elif (
            any(name not in self.constants for name in operands)
            or operator.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
            or CAPTURED in operator.attributes
        ):
            return False
        elif operator.op_type == "Identity":
            arrays = [self.constants[operands[0]]]
        else:
            constants = {name: self.constants[name] for name in operands}
            shapes = (value.shape for value in results.values())
            arrays = self.folder.compute(operator, constants, shapes, self.node)
        for name, array in zip(results, arrays, strict=True):
            self.set_constant(name, array)
        return True


def _shapes_by_name(shapes: Shapes, names: list[str]) -> Mapping[str, Sequence[int]]:
    if not shapes:
        return {}
    listed = ", ".join(map(repr, names))
    if not isinstance(shapes, Mapping):
        if len(names) != 1:
            raise InputError(f"say which input the shape is for; the inputs are {listed}")
        return {names[0]: shapes}
    for name in shapes:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; its inputs are {listed}")
    return shapes


def open_size_error(name: str, shape: Sequence[int] | None) -> InputError:
    """The error for an input whose sizes the file leaves open."""
    sizes = "x".join(str(n) if n > 0 else "?" for n in shape) if shape else "not given"
    example = "1x224x224x3" if shape and looks_channels_last(shape) else "1x3x224x224"
    return InputError(
        f"input {name!r}: its shape is {sizes}; fix it with --input-shape (input_shapes in "
        f"Python), for instance {example}"
    )


def _input_shape(name: str, value: Value | None, chosen: Sequence[int] | None) -> tuple[int, ...]:
    if chosen is not None:
        shape = tuple(int(size) for size in chosen)
        if value and len(shape) == len(value.shape) - 1:
            shape = (1, *shape)
        if (value and len(shape) != len(value.shape)) or min(shape, default=1) < 1:
            like = f" like the model's own {value.shape}" if value else ""
            raise InputError(f"input {name!r}: expected positive sizes{like}, got {tuple(chosen)}")
    elif value is None or min(value.shape[1:], default=1) < 1:
        raise open_size_error(name, value.shape if value else None)
    else:
        shape = tuple(max(size, 1) for size in value.shape)
    check_size(shape, f"input {name!r}")
    return shape
