"""Layers on whole (1, C, H, W) tensors, in float or in fixed point.

A kind of layer is one class: `infer` is its shape rule, and `evaluate` its plain meaning, which
every engine must equal.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph.arithmetic import sat8
from kneron_mdl.graph.finishes import Finish, FixedFinish
from kneron_mdl.graph.shapes import Pads as Pads
from kneron_mdl.graph.shapes import Value, pad, window_counts, windows

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layer:
    """Reads and writes the graph's values by name.

    A new kind defines `evaluate`, and `result_shape` or `infer` unless its result is like its
    first operand.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def kind(self) -> str:
        """What reports and messages call this kind of layer."""
        return type(self).__name__

    def infer(self, operands: Sequence[Value]) -> Value:
        """The shape and type of the result. Raises InputError if the operands do not fit."""
        shapes = [operand.shape for operand in operands]
        self.expect({len(shape) for shape in shapes} == {4}, "(1, C, H, W) inputs", shapes)
        shape = (shapes[0][0], *self.result_shape(shapes))
        if min(shape) < 1:
            raise InputError(f"layer {self.name}: an input of {shapes[0]} leaves no result")
        return Value(shape, operands[0].dtype)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The (C, H, W) that operands of these (1, C, H, W) give, before any global pooling."""
        return shapes[0][1:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        """The result for a batch of each operand."""
        raise UnsupportedError(f"layer {self.name}: {self.kind} does not say what it computes")

    def evaluate_all(self, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """A result for each of `outputs`. Only a kind that has several overrides this."""
        return [self.evaluate(operands)]

    def multiply_accumulates(self, operands: Sequence[Value]) -> int:
        """The products that one input needs."""
        return 0

    def expect(self, holds: bool, what: str, shapes: Sequence[Shape]) -> None:
        """For shape rules: raise an error that names the layer unless a condition holds."""
        if not holds:
            raise InputError(f"layer {self.name}: expected {what}, got {list(shapes)}")


class SummingLayer(Layer):
    """Makes sums and hands them to its `finish`, whose type says if it is float or fixed point."""

    finish: Finish

    def block_sums(self, operands: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """The sums of each block in turn, as float64, which holds integer sums exactly."""
        raise NotImplementedError

    def infer(self, operands: Sequence[Value]) -> Value:
        shape = super().infer(operands).shape
        return Value((*shape[:2], 1, 1) if self.finish.pools else shape, self.finish.dtype)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self.finish.apply(self.finish.accumulate(self.block_sums(operands)))


@dataclass(frozen=True, eq=False)
class Conv(SummingLayer):
    """A convolution over zero padding: plain, grouped or depthwise.

    Fixed point narrows the sum after each block. The blocks are, for each pass in turn, the runs
    of `block_channels` input channels of the group.
    """

    weights: np.ndarray  # (out, in / groups, rows, columns), float32 or int8
    finish: Finish
    strides: tuple[int, int] = (1, 1)
    pads: Pads = (0, 0, 0, 0)
    groups: int = 1
    block_channels: int | None = None  # None: all channels are one block
    passes: np.ndarray | None = None  # (rows, columns): each tap's pass, from 0. None: one pass

    @property
    def kernel(self) -> tuple[int, int]:
        """The window's rows and columns."""
        return self.weights.shape[2], self.weights.shape[3]

    @property
    def is_depthwise(self) -> bool:
        """Whether each channel is made from the input channel of its own number alone."""
        return self.weights.shape[:2] == (self.groups, 1)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        wanted = self.weights.shape[1] * self.groups
        self.expect(shapes[0][1] == wanted, f"{wanted} input channels", shapes)
        size = window_counts(shapes[0][2:], self.kernel, self.strides, self.pads)
        return len(self.weights), *size

    def multiply_accumulates(self, operands: Sequence[Value]) -> int:
        return self.weights.size * math.prod(self.result_shape([operands[0].shape])[1:])

    def block_sums(self, operands: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        channels, group_inputs, *kernel = self.weights.shape
        taps = windows(pad(operands[0].astype(np.float64), self.pads), kernel, self.strides)
        batch, _, rows, columns = taps.shape[:4]
        taps = taps.reshape(batch, self.groups, group_inputs, *taps.shape[2:])
        weights = self.weights.reshape(self.groups, -1, group_inputs, *kernel).astype(np.float64)
        passes = np.zeros(kernel, np.int32) if self.passes is None else self.passes
        block = self.block_channels or group_inputs
        for number in range(passes.max() + 1):
            ky, kx = np.nonzero(passes == number)
            for first in range(0, group_inputs, block):
                chosen = slice(first, first + block)
                w = weights[:, :, chosen][..., ky, kx].reshape(*weights.shape[:2], -1)
                patches = np.moveaxis(taps[:, :, chosen][..., ky, kx], -1, 3)
                sums = w @ patches.reshape(batch, self.groups, -1, rows * columns)
                yield sums.reshape(batch, channels, rows, columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class BytewiseConv(Conv):
    """A convolution of 15-bit values as several of their low and high bytes, added up as they come.

    Each pass is made once for each of these terms. `weights` repeats the first term's.
    """

    term_weights: np.ndarray  # (out, terms, in / groups, rows, columns)
    term_shifts: np.ndarray  # (out, terms), in place of the finish's `sum_shift`
    high: tuple[bool, ...]  # for each term: it reads bits 15 to 8, or else bits 7 to 1

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        x, finish, total = operands[0], self.finish, np.zeros((), np.int64)
        assert isinstance(finish, FixedFinish)
        passes = np.zeros(self.kernel, np.int32) if self.passes is None else self.passes
        for number, (term, high) in product(range(passes.max() + 1), enumerate(self.high)):
            weights = self.term_weights[:, term] * (passes == number)
            sums = replace(self, weights=weights, passes=None).block_sums(
                [x >> 8 if high else x >> 1 & 0x7F]
            )
            total = replace(finish, sum_shift=self.term_shifts[:, term]).accumulate(
                sums, start=total
            )
        return finish.apply(total)


@dataclass(frozen=True, eq=False)
class Dense(SummingLayer):
    """A matrix product with the input flattened in (C, H, W) order; the result is (1, out, 1, 1).

    Fixed point deals the inputs into `part_count` parts, some of which may be empty. Each part is
    one block and is finished by itself, bias included; `finish.global_sum` then adds them up.
    """

    weights: np.ndarray  # (out, C * H * W), float32 or int8
    finish: Finish
    parts: np.ndarray | None = None  # (C * H * W,): each input's part. None: one part
    part_count: int = 1

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        outputs, inputs = self.weights.shape
        self.expect(math.prod(shapes[0][1:]) == inputs, f"{inputs} inputs", shapes)
        return outputs, 1, 1

    def multiply_accumulates(self, operands: Sequence[Value]) -> int:
        return self.weights.size

    def block_sums(self, operands: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        flat = operands[0].astype(np.float64).reshape(len(operands[0]), -1)
        parts = np.zeros(flat.shape[1], np.int32) if self.parts is None else self.parts
        members = (parts == part for part in range(self.part_count))
        yield np.stack([flat[:, m] @ self.weights[:, m].T for m in members], axis=2)[..., None]


@dataclass(frozen=True, eq=False)
class Add(SummingLayer):
    """The sum of two tensors of one shape. Fixed point has one block, as for `Pass`."""

    finish: Finish
    saturate: bool = False  # fixed point: limit a + b to int8 first
    factors: np.ndarray | None = None  # fixed point, (2, C): the block is a * f[0] + b * f[1]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        self.expect(len(shapes) == 2 and shapes[0] == shapes[1], "two inputs of one shape", shapes)
        return shapes[0][1:]

    def block_sums(self, operands: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        a, b = (x.astype(np.float64) for x in operands)
        if self.factors is not None:
            yield a * self.factors[0, :, None, None] + b * self.factors[1, :, None, None]
        else:
            yield widening(operands[0].dtype.name) * (sat8(a + b) if self.saturate else a + b)


@dataclass(frozen=True, eq=False)
class Pass(SummingLayer):
    """Only a finish: a rescale, an activation or a global average.

    Fixed point has the one block `256 * x` for an int8 input, or `x` for an int16 one.
    """

    finish: Finish

    def block_sums(self, operands: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        yield widening(operands[0].dtype.name) * operands[0].astype(np.float64)


def widening(dtype: str) -> int:
    """What an operand is multiplied by where no weight does it: an int8 fills the high byte."""
    return 256 if dtype == "int8" else 1


@dataclass(frozen=True, eq=False)
class MaxPool(Layer):
    """The maximum of each window that fits into the padded input."""

    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: Pads = (0, 0, 0, 0)
    zero_padding: bool = False  # the padding counts as 0, as on the chips; otherwise it never wins

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][1], *window_counts(shapes[0][2:], self.kernel, self.strides, self.pads)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        x = operands[0]
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        padded = pad(x, self.pads, 0 if self.zero_padding else lowest)
        return windows(padded, self.kernel, self.strides).max(axis=(-2, -1))


@dataclass(frozen=True, eq=False)
class MinPool(MaxPool):
    """Like `MaxPool`, but the minimum, and for integers only."""

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        x = operands[0]
        padded = pad(x, self.pads, 0 if self.zero_padding else np.iinfo(x.dtype).max)
        return windows(padded, self.kernel, self.strides).min(axis=(-2, -1))


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """The inputs joined along the channels, values unchanged."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        self.expect(len({shape[2:] for shape in shapes}) == 1, "equal rows and columns", shapes)
        return sum(shape[1] for shape in shapes), *shapes[0][2:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(operands, axis=1)


@dataclass(frozen=True, eq=False)
class Slice(Layer):
    """Channels `start` to `stop - 1` of the input."""

    start: int
    stop: int

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        inside = 0 <= self.start < self.stop <= shapes[0][1]
        self.expect(inside, f"channels up to {self.stop}", shapes)
        return self.stop - self.start, *shapes[0][2:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return operands[0][:, self.start : self.stop]


@dataclass(frozen=True, eq=False)
class PadChannels(Layer):
    """The input, followed by `count` channels of zeros."""

    count: int

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        self.expect(self.count >= 0, "a count from 0", shapes)
        return shapes[0][1] + self.count, *shapes[0][2:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return np.pad(operands[0], ((0, 0), (0, self.count), (0, 0), (0, 0)))


@dataclass(frozen=True, eq=False)
class Rearrange(Layer):
    """Any elements of the inputs, in any shape: transposes, reshapes and joins in one."""

    # In the result's shape: places among all inputs' elements, laid end to end; -1 for a zero.
    indices: np.ndarray

    def infer(self, operands: Sequence[Value]) -> Value:
        shapes = [operand.shape for operand in operands]
        inside = (self.indices >= -1) & (self.indices < sum(map(math.prod, shapes)))
        self.expect(bool(inside.all()), "inputs with all the elements that it picks", shapes)
        self.expect(len({x.dtype for x in operands}) == 1, "inputs of one type", shapes)
        return Value(self.indices.shape, operands[0].dtype)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        count = len(operands[0])
        zeros = np.zeros((count, 1), operands[0].dtype)
        joined = np.concatenate([*(x.reshape(count, -1) for x in operands), zeros], axis=1)
        return joined.take(self.indices, axis=1).reshape(-1, *self.indices.shape[1:])


@dataclass(frozen=True, eq=False)
class Resample(Layer):
    """Whole rows and columns of the input, repeated, left out or spaced with a constant."""

    rows: np.ndarray  # for each row of the result, the input's row, or -1 for `fill`
    columns: np.ndarray
    fill: int = 0

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        for picks, size in zip((self.rows, self.columns), shapes[0][2:], strict=True):
            inside = picks.ndim == 1 and bool(((picks >= -1) & (picks < size)).all())
            self.expect(inside, "an input with all the rows and columns that it picks", shapes)
        return shapes[0][1], len(self.rows), len(self.columns)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        bordered = pad(operands[0], (0, 0, 1, 1), self.fill)  # which index -1 now finds
        return bordered.take(self.columns, axis=3).take(self.rows, axis=2)


@dataclass(frozen=True, eq=False)
class Operator(Layer):
    """Anything that the NPU does not do, under its ONNX name: a CPU knot or a host operator.

    Its operands may have any rank, and may be constants of the graph; "" is an omitted one.
    """

    op_type: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = 13
    # From the operands that are not omitted to the results. Lifting gives each CPU knot its own.
    routine: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]] | None = None

    @property
    def kind(self) -> str:
        return self.op_type

    def infer(self, operands: Sequence[Value]) -> Value:
        raise InputError(f"layer {self.name}: the shape of an operator's result must be given")

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self.evaluate_all(operands)[0]

    def evaluate_all(self, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if self.routine is None:
            raise UnsupportedError(
                f"layer {self.name} runs on a CPU, and no routine for it was given"
            )
        return self.routine(operands)
