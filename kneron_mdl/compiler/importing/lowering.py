"""The state that the rules share while they turn operators into layers.

Layers work on (1, C, H, W) values, while the source has tensors of any layout. A view says that a
source tensor holds the same numbers as such a value. Each layer is followed by host operators that
rebuild the source's tensor, and those that nothing reads are dropped afterwards. That is how the
transposes of a channels-last network vanish.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing.rearranging import Chain, any_chain, numbered, resampling
from kneron_mdl.compiler.importing.tracer import check_size, is_static
from kneron_mdl.compiler.support import MOVES, HostOperator, NotOnNpu, in_tail
from kneron_mdl.graph import Concat, Graph, Layer, Operator, Value

Axes = tuple[int, int | None, int]

REARRANGES = "only rearranges data, at the edge of the NPU's part"
REARRANGES_ON_HOST = "it rearranges data that is on the host"
_FROM_HOST = "its input comes from the host, so the NPU would gain nothing"


@dataclass(frozen=True)
class TensorView:
    """The source tensor's elements, in order, are those of `value` as CHW or as HWC."""

    value: str
    channels_last: bool = False


@dataclass(frozen=True)
class Moved:
    """A source tensor whose elements are only moved ones of values."""

    values: tuple[str, ...]  # with the same rows and columns
    numbers: np.ndarray  # for each element, its place in their concatenation


def image_shape(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """A tensor of up to two spatial axes as (1, C, H, W)."""
    channels, *spatial = (shape[-1], *shape[1:-1]) if channels_last else shape[1:]
    return 1, channels, *(1, 1, *spatial)[-2:]


class Lowering:
    """The layers so far, and the views of the source's tensors."""

    node: Operator  # the one that is being lowered

    def __init__(self, source: Graph, on_host: Container[str], tail: Container[str]) -> None:
        self.on_host, self.tail = on_host, tail  # names of operators
        operators = (x for x in source.layers if isinstance(x, Operator) and not x.domain)
        self.opset = next((operator.opset for operator in operators), Operator.opset)
        self.layers: list[Layer] = []
        self.values = dict(source.values)
        self.constants = dict(source.constants)
        self.views: dict[str, TensorView] = {}
        self.makers = {name: layer for layer in source.layers for name in layer.outputs}
        self.order = {name: number for number, name in enumerate(self.makers)}
        self.reader_counts = Counter(x for layer in source.layers for x in set(layer.inputs))
        self.reader_counts.update(source.outputs)
        self.curves: set[str] = set()  # the source tensors that a `Curve` makes
        self.moved: dict[str, Moved] = {}  # by source tensor
        self._computed: set[str] = set()  # the values that layers make
        self.inputs = source.inputs
        self.names = Names.beside(source)
        self._bridges: dict[tuple[str, tuple[int, ...], bool], TensorView] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a source tensor or of a layer's value."""
        return self.values[name].shape

    def maker(self, name: str, op_type: str) -> Operator | None:
        """The operator that makes a source tensor, if it is of this type."""
        maker = self.makers.get(name)
        return maker if isinstance(maker, Operator) and maker.op_type == op_type else None

    def constant(self, node: Operator, index: int, default: Any = None) -> Any:
        """A constant operand; `default` stands for an omitted one."""
        if index >= len(node.inputs) or not node.inputs[index]:
            return default
        if node.inputs[index] not in self.constants:
            raise NotOnNpu(f"its operand {node.inputs[index]!r} is not a constant")
        return self.constants[node.inputs[index]]

    def view(self, name: str) -> TensorView:
        """The view of a tensor that is on the NPU already."""
        if name not in self.views:
            self.require_float(name)
            ends_moves = self.node.op_type not in MOVES and self.node.name not in self.tail
            if name in self.moved and ends_moves and self.is_image(name):
                return self.arranged(name, image_shape(self.shape(name), False), False)
            if name in self.inputs:
                raise NotOnNpu(f"the NPU takes one picture or vector, not {self.shape(name)}")
            raise NotOnNpu(_FROM_HOST)
        return self.views[name]

    def is_image(self, name: str) -> bool:
        """Whether a source tensor has a batch of 1, channels and at most two spatial axes."""
        return len(self.shape(name)) in (2, 3, 4) and self.shape(name)[0] == 1

    def origin(self, name: str) -> Moved:
        """Where the elements of a tensor come from that has a view, or has been moved."""
        return self.moved.get(name) or self.viewed(name)

    def viewed(self, name: str) -> Moved:
        """Where the elements of a tensor lie in the value of its view."""
        view = self.views[name]
        numbers = numbered(self.shape(view.value))
        numbers = numbers.transpose(0, 2, 3, 1) if view.channels_last else numbers
        return Moved((view.value,), numbers.reshape(self.shape(name)))

    def require_float(self, name: str) -> None:
        """Give up on an operand that no layer can read."""
        value = self.values[name]
        if name in self.constants:
            raise NotOnNpu(f"its operand {name!r} is a constant; the NPU reads those as weights")
        if value.dtype != "float32":
            raise NotOnNpu(f"it works on {value.dtype}; the NPU's layers stand for float32")
        if not is_static(value) or 0 in value.shape:
            raise NotOnNpu("the size of its input depends on the data")

    def refuse_in_tail(self, node: Operator, reason: str = "") -> None:
        """Give up on work that is worth the chip's while only if a trained layer follows."""
        if node.name in self.tail:
            raise NotOnNpu(reason or in_tail(node.op_type))

    def image(self, name: str) -> str:
        """The value for a tensor that the source reads as (1, C, H, W) or (1, C, W)."""
        self.require_image(name)
        return self._as_image(name, False).value

    def require_image(self, name: str) -> None:
        """Give up on an operand that is not one picture or one sequence."""
        self.require_float(name)
        shape = self.shape(name)
        if len(shape) not in (3, 4):
            raise NotOnNpu(f"the NPU has one or two spatial axes, and the input is {shape}")
        if shape[0] != 1:
            raise NotOnNpu(f"the batch is {shape[0]}; make it 1 with --input-shape")

    def _as_image(self, name: str, channels_last: bool) -> TensorView:
        view = self.arranged(name, image_shape(self.shape(name), channels_last), channels_last)
        own = self.views.get(name)
        if self.node.name in self.tail and not (own and own.value == view.value):
            raise NotOnNpu(_FROM_HOST)
        return view

    def arranged(self, name: str, shape: tuple[int, ...], channels_last: bool) -> TensorView:
        """A view of a source tensor with this shape and order, through the host if need be."""
        view = self.views.get(name)
        if view and self.shape(view.value) == shape and self.has_order(view, channels_last):
            return TensorView(view.value, channels_last)
        if name in self.makers and self.makers[name].name in self.tail:
            raise NotOnNpu(_FROM_HOST)
        if value := self._moved_on_chip(name, shape, channels_last):
            return TensorView(value, channels_last)
        if self.shape(name) == shape and not channels_last:
            return TensorView(name)
        key = (name, shape, channels_last)
        if key not in self._bridges:
            value = self.names.fresh(f"{name}/nchw")
            if channels_last:
                staged = self._reshape(name, (1, *shape[2:], shape[1]))
                self._rearrange("Transpose", (staged,), value, shape, perm=[0, 3, 1, 2])
            else:
                self._reshape(name, shape, value)
            self._bridges[key] = TensorView(value, channels_last)
        return self._bridges[key]

    def _moved_on_chip(self, name: str, shape: tuple[int, ...], channels_last: bool) -> str | None:
        """Spares the way through the host, which a NEF cannot take between two layers."""
        if known := self._bridges.get((name, shape, channels_last)):
            return known.value
        maker = self.makers.get(name)
        if not isinstance(maker, Operator) or maker.name in self.on_host:
            return None
        if self.node.name in self.tail:
            return None
        in_view = name in self.views and self.views[name].value in self._computed
        origin = self.origin(name) if in_view or name in self.moved else None
        if origin is None or not self._computed.issuperset(origin.values):
            return None
        _, channels, rows, columns = shape
        image = origin.numbers.reshape(channels, rows, columns)
        if channels_last:
            image = image.reshape(rows, columns, channels).transpose(2, 0, 1)
        reader, self.node = self.node, maker  # which goes to the host if these layers are refused
        x = self.joined(origin.values)
        chain = any_chain(self.shape(x)[1:], image)
        value = None if chain is None else self.emit_chain(x, chain)
        self.node = reader
        if value:
            self._bridges[name, shape, channels_last] = TensorView(value, channels_last)
        return value

    def has_order(self, view: TensorView, channels_last: bool) -> bool:
        """Whether the viewed tensor's elements are in this order; both hold for a thin one."""
        _, channels, rows, columns = self.shape(view.value)
        return view.channels_last == channels_last or channels == 1 or rows * columns == 1

    def channel_order(self, name: str, axis: int) -> bool:
        """Whether channels come last, given that `axis` of a source tensor runs over them."""
        view, shape = self.view(name), self.shape(name)
        axis %= len(shape)
        for last, others in ((False, shape[:axis]), (True, shape[axis + 1 :])):
            whole = shape[axis] == self.shape(view.value)[1] and math.prod(others) == 1
            if whole and self.has_order(view, last):
                return last
        raise NotOnNpu(f"the NPU does this along the channels only, not axis {axis} of {shape}")

    def image_axes(self, name: str, channels_last: bool = False) -> tuple[TensorView, Axes]:
        """A view of a tensor, and which of its axes are the channels, rows (if any) and columns.

        `channels_last` is for a tensor that is not laid out as a value yet.
        """
        shape = self.shape(name)
        self.require_float(name)
        if not self.is_image(name) or len(shape) == 2:
            raise NotOnNpu(f"its input {shape} is not laid out as channels, rows and columns")
        own = self.own_order(name)
        channels_last = channels_last if own is None else own
        columns = len(shape) - 1 - channels_last
        axes = (
            len(shape) - 1 if channels_last else 1,
            columns - 1 if len(shape) == 4 else None,
            columns,
        )
        return self._as_image(name, channels_last), axes

    def own_order(self, name: str) -> bool | None:
        """Whether a tensor is its value with the channels last, or first; None if neither."""
        view = self.views.get(name)
        if view is None or not self.is_image(name):
            return None
        for last in (view.channels_last, not view.channels_last):
            fits = self.shape(view.value) == image_shape(self.shape(name), last)
            if fits and self.has_order(view, last):
                return last
        return None

    def channels_at_the_end(self, name: str) -> TensorView:
        """A view in which the last axis of a tensor runs over the channels."""
        shape = self.shape(name)
        if name in self.views:
            with contextlib.suppress(NotOnNpu):
                return TensorView(self.views[name].value, self.channel_order(name, -1))
        rows = shape[1] if len(shape) == 4 and shape[0] == 1 else 1
        return self.arranged(name, (1, shape[-1], rows, math.prod(shape[:-1]) // rows), True)

    def per_channel(self, name: str, view: TensorView, constant: np.ndarray) -> np.ndarray:
        """A constant that is broadcast against a source tensor, as one number a channel."""
        shape = self.shape(name)
        channels = self.shape(view.value)[1]
        if math.prod(np.broadcast_shapes(shape, constant.shape)) != math.prod(shape):
            raise NotOnNpu("the NPU does not broadcast its input")
        if constant.size == 1:
            return np.full(channels, constant.item(), np.float32)
        spread = np.broadcast_to(constant, np.broadcast_shapes(shape, constant.shape))
        table = (
            spread.reshape(-1, channels) if view.channels_last else spread.reshape(channels, -1).T
        )
        if not np.array_equal(table, np.broadcast_to(table[0], table.shape), equal_nan=True):
            raise NotOnNpu("its constant varies with the position; the NPU has one a channel")
        return table[0].astype(np.float32)

    def emit(self, layer: Layer) -> str:
        """Add a nameless layer for the current node, and name its result."""
        node = self.node
        name = self.names.fresh(f"{node.outputs[0]}/nchw")
        layer = replace(layer, name=node.name, outputs=(name,))
        self.values[name] = layer.infer([self.values[x] for x in layer.inputs])
        check_size(self.shape(name), f"node {node.name}")
        self.layers.append(layer)
        self._computed.add(name)
        return name

    def emit_chain(self, x: str, chain: Chain) -> str:
        """Add layers that each read the result of the one before, and name the last result."""
        for layer in chain:
            x = self.emit(replace(layer, inputs=(x,)))
        return x

    def resampled(self, x: str, *picks: np.ndarray) -> str:
        """These rows and columns of a value."""
        return self.emit_chain(x, resampling(self.shape(x)[1:], *picks))

    def joined(self, values: tuple[str, ...]) -> str:
        """A value with the channels of all of these."""
        return values[0] if len(values) == 1 else self.emit(Concat("", values, ()))

    def finish(self, node: Operator, value: str, channels_last: bool, output: int = 0) -> None:
        """Say that a value is the node's output, and rebuild that tensor for the host."""
        name, shape = node.outputs[output], self.shape(value)
        if math.prod(shape) != math.prod(self.shape(name)):
            raise NotOnNpu(f"the NPU's result would be {shape}, not {self.shape(name)}")
        view = self.views[name] = TensorView(value, channels_last)
        moved = not self.has_order(view, False)
        if shape == self.shape(name) and not moved and self._is_unread(value):
            self.layers[-1] = replace(self.layers[-1], outputs=(name,))
            self.views[name] = TensorView(name, channels_last)
            self._computed.add(name)
            return
        hwc = (1, *shape[2:], shape[1])
        if moved:
            staged = name if hwc == self.shape(name) else self.names.fresh(f"{name}/nhwc")
            value = self._rearrange("Transpose", (value,), staged, hwc, perm=[0, 2, 3, 1])
        if value != name:
            self._reshape(value, self.shape(name), name)

    def put(self, node: Operator, layer: Layer, channels_last: bool = False) -> None:
        """Replace a node by one layer."""
        self.finish(node, self.emit(layer), channels_last)

    def keep(self, node: Operator, reason: str) -> None:
        """Leave a node to the host."""
        self.layers.append(HostOperator(**vars(node), reason=reason))

    def checkpoint(self) -> tuple[int, int]:
        """What `roll_back` needs."""
        return len(self.layers), len(self._bridges)

    def roll_back(self, checkpoint: tuple[int, int], node: Operator) -> None:
        """Forget what a rule did before it gave up."""
        del self.layers[checkpoint[0] :]
        while len(self._bridges) > checkpoint[1]:
            self._bridges.popitem()
        for name in node.outputs:
            self.views.pop(name, None)

    def _is_unread(self, value: str) -> bool:
        """Whether `emit` has only just made this value, so that it can still be renamed."""
        if not self.layers or isinstance(self.layers[-1], HostOperator):
            return False
        shared = value in self.makers or any(x.value == value for x in self._bridges.values())
        last = self.layers[-1]
        return (last.name, last.outputs) == (self.node.name, (value,)) and not shared

    def _reshape(self, source: str, shape: tuple[int, ...], result: str | None = None) -> str:
        if result is None and self.shape(source) == shape:
            return source
        sizes = self.names.fresh(f"{source}/shape")
        self.constants[sizes] = np.array(shape, np.int64)
        self.values[sizes] = Value((len(shape),), "int64")
        result = result or self.names.fresh(f"{source}/reshaped")
        return self._rearrange("Reshape", (source, sizes), result, shape)

    def _rearrange(
        self,
        op_type: str,
        inputs: tuple[str, ...],
        result: str,
        shape: tuple[int, ...],
        **more: Any,
    ) -> str:
        name = self.names.fresh(f"{result}/{op_type}")
        operator = Operator(name, inputs, (result,), op_type, more, opset=self.opset)
        self.keep(operator, REARRANGES)
        self.values[result] = Value(shape)
        return result
