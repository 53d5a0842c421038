"""A legal graph as the planner sees it: operations, on tensors that have a format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, Protocol, TypeVar

from kneron_mdl.graph import (
    Concat,
    Conv,
    FixedFinish,
    Layer,
    MaxPool,
    Operator,
    Slice,
    SummingLayer,
)
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.steps import Shape

Rows = tuple[int, int]  # the first, and the one after the last


class HasRows(Protocol):
    """How a chip stores a tensor."""

    @property
    def row_bytes(self) -> int:
        """The bytes that one row of all channels takes in DRAM."""


AnyLayout = TypeVar("AnyLayout", bound=HasRows)


@dataclass(eq=False)
class PlannedTensor(Generic[AnyLayout]):
    """A value in one format."""

    name: str
    shape: Shape
    layout: AnyLayout
    readers: int = 0
    never_negative: bool = False
    pinned: bool = False  # needs a buffer of its own even if every reader finds it on the chip
    is_edge: bool = False  # that buffer is the model's input, or among its outputs
    sinks: list[tuple["PlannedTensor[AnyLayout]", int]] = field(
        default_factory=list
    )  # concats, and channels there
    parts: tuple["PlannedTensor[AnyLayout]", ...] = ()  # of a concat
    parent: "PlannedTensor[AnyLayout] | None" = (
        None  # of a slice, or of a concat within a larger one
    )
    first_channel: int = 0  # within the parent

    @property
    def rows(self) -> int:
        return self.shape[1]

    @cached_property
    def row_bytes(self) -> int:
        return self.layout.row_bytes

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def owner(self) -> "PlannedTensor[AnyLayout]":
        """The tensor in whose buffer this one lies."""
        return self.parent or self

    @property
    def sources(self) -> tuple["PlannedTensor[AnyLayout]", ...]:
        """The results that must be there before this can be read."""
        return self.parts or self.owner.parts or (self.owner,)


@dataclass(eq=False)
class Op(Generic[AnyLayout]):
    """Work that the chip does for a band of rows at a time. Each target adds how."""

    name: str
    layer: Layer | None  # None for a change of format
    inputs: tuple[PlannedTensor[AnyLayout], ...]
    output: PlannedTensor[AnyLayout]
    pool: MaxPool | None = None  # the layer itself, or a 2x2 pool that follows it at once
    row_factor: int = 1  # the rows of the result that each row of the input becomes
    seconds_by_rows: dict[tuple[int, int], float] = field(default_factory=dict)  # the planner's

    @cached_property
    def is_knot(self) -> bool:
        """Whether the NPU stops and the CPU does it."""
        return isinstance(self.layer, Operator)

    @cached_property
    def is_view(self) -> bool:
        """Whether it only names bytes in DRAM, which is no work."""
        return isinstance(self.layer, Concat | Slice)

    @cached_property
    def weight_bytes(self) -> int:
        """What each band fetches."""
        raise NotImplementedError

    def work(self, read: int, made: int) -> Iterator[tuple[Layer, Shape]]:
        """What a band that reads and makes so many rows computes: layers, with their inputs."""
        raise NotImplementedError

    @cached_property
    def finish(self) -> FixedFinish | None:
        """What happens to the sums, if it makes any."""
        finish = self.layer.finish if isinstance(self.layer, SummingLayer) else None
        return finish if isinstance(finish, FixedFinish) else None

    @cached_property
    def is_global(self) -> bool:
        """Whether it needs its whole input at once."""
        return self.is_knot or bool(self.finish and self.finish.global_sum)

    @cached_property
    def kernel(self) -> tuple[int, int]:
        return self.layer.kernel if isinstance(self.layer, Conv) else (1, 1)

    @cached_property
    def window(self) -> tuple[int, int, int]:
        """How the result's rows follow from the input's: kernel, stride and top padding."""
        layer = self.layer
        if isinstance(layer, MaxPool):
            return layer.kernel[0], layer.strides[0], layer.pads[0]
        if not isinstance(layer, Conv):
            return 1, 1, 0
        if self.pool:
            return layer.kernel[0] + 1, 2, layer.pads[0]
        return layer.kernel[0], layer.strides[0], layer.pads[0]

    def band_pads(self, rows: Rows) -> Pads:
        """The layer's padding for the band that makes these rows."""
        if not isinstance(self.layer, Conv | MaxPool):
            return 0, 0, 0, 0
        kernel, stride, top = self.window
        below = (rows[1] - 1) * stride - top + kernel - self.inputs[0].rows
        return max(top - rows[0] * stride, 0), self.layer.pads[1], max(below, 0), self.layer.pads[3]

    def connect(self) -> None:
        """Note in the tensors how this operation uses them."""
        first = self.inputs[0]
        if isinstance(self.layer, Concat):
            self.output.parts, channel = self.inputs, 0
            for part in self.inputs:
                part.sinks.append((self.output, channel))
                channel += part.shape[0]
        elif isinstance(self.layer, Slice):
            self.output.parent = first.owner
            self.output.first_channel = first.first_channel + self.layer.start
            first.owner.pinned = True
        else:
            for tensor in self.inputs:
                tensor.readers += 1


AnyOp = TypeVar("AnyOp", bound=Op[Any])


def nest_concats(ops: Sequence[Op[Any]]) -> None:
    """Let a concat lie within a larger one that has the same parts, so that each is stored once."""
    whole_needed = {op.inputs[0] for op in ops if op.is_knot}
    concats = [op.output for op in ops if op.output.parts]
    for inner in sorted(concats, key=lambda tensor: -tensor.shape[0]):
        if inner.is_edge or inner in whole_needed:
            continue
        starts = list(accumulate((part.shape[0] for part in inner.parts[:-1]), initial=0))
        places = list(zip(inner.parts, starts, strict=True))
        for outer, channel in inner.parts[0].sinks:
            if outer.shape[0] > inner.shape[0] and all(
                (outer, channel + at) in part.sinks for part, at in places
            ):
                inner.parent, inner.first_channel = outer, channel
                for part, at in places:
                    part.sinks.remove((inner, at))
                break
    for tensor in (op.output for op in ops):
        if (inner := tensor.owner).parent:
            tensor.parent = inner.parent
            tensor.first_channel += inner.first_channel
