"""Whole tensors in the making: what the bands and channel chunks of a stream belong to."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kneron_mdl.graph import Layer
from kneron_mdl.npu_sim.steps import Compute


class NotLiftable(Exception):
    """The stream is sound, but does not amount to layers on whole tensors."""


class Height:
    """The number of rows, shared by all tensors that must have the same.

    It is open until something relies on where the tensor ends: padding, a sum over all of it, or
    leaving the NPU. Until then more bands may come.
    """

    def __init__(self, final: int | None = None) -> None:
        self._parent: Height | None = None
        self._final = final
        self._seen = final or 0

    def _root(self) -> "Height":
        root = self
        while root._parent:
            root = root._parent
        if root is not self:
            self._parent = root
        return root

    def extend_to(self, rows: int) -> None:
        root = self._root()
        root._seen = max(root._seen, rows)
        if root._final is not None and root._seen > root._final:
            raise NotLiftable(f"a tensor of {root._seen} rows is taken to end at {root._final}")

    def close(self, rows: int) -> None:
        root = self._root()
        if not root._final == root._seen == rows:
            root.extend_to(rows)
            root._final = rows
            root.extend_to(rows)

    def settle(self, natural: int) -> int:
        """The final height: `natural`, unless the stream says otherwise."""
        root = self._root()
        if root._final is None:
            root._final = max(root._seen, natural)
        return root._final

    def share(self, other: "Height") -> None:
        mine, theirs = self._root(), other._root()
        if mine is not theirs:
            theirs._parent = mine
            mine.extend_to(theirs._seen)
            if theirs._final is not None:
                mine.close(theirs._final)

    @property
    def seen(self) -> int:
        return self._root()._seen


class Run(NamedTuple):
    """Channels `start` to `stop - 1` of a node."""

    node: "TracedTensor"
    start: int
    stop: int


Runs = tuple[Run, ...]


@dataclass
class Traffic:
    """The bytes that a layer moves between the NPU and DRAM for one input."""

    read: int = 0
    written: int = 0
    weights: int = 0
    # The parts in which the chip computes the layer.
    steps: list[Compute] = field(default_factory=list, compare=False, repr=False)

    def add(self, other: "Traffic") -> None:
        """Count another part of the same layer."""
        self.read += other.read
        self.written += other.written
        self.weights += other.weights
        self.steps += other.steps


class RowRule(NamedTuple):
    """The rows of a resampled tensor, however many it turns out to have."""

    factor: int
    spaced: bool  # each source row stands once, with filled rows after it; else it is repeated
    top: int  # filled rows before the first

    def sources(self, rows: np.ndarray) -> np.ndarray:
        """The source row of each of these, or -1."""
        source, copy = np.divmod(rows - self.top, self.factor)
        return np.where((source < 0) | (copy > 0) & self.spaced, -1, source)


@dataclass(eq=False)
class TracedTensor:
    """A tensor and the layer that makes it. The layer's names and bottom padding come last."""

    layer: Layer | None  # None: an input, a constant, or a knot's result
    operands: tuple[Runs, ...]
    channels: int
    width: int
    height: Height
    summed_rows: int | None = None  # the rows that a convolution adds up into one
    name: str = ""
    row_rule: RowRule | None = None  # of a `Resample`
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def whole(self) -> Runs:
        return (Run(self, 0, self.channels),)


def channel_count(runs: Runs) -> int:
    count = 0
    for _, start, stop in runs:  # a third of the time of `sum`, and asked at every step
        count += stop - start
    return count


def cut(runs: Runs, start: int, stop: int) -> Runs:
    """Channels `start` to `stop - 1` of the runs laid end to end."""
    if not start and len(runs) == 1 and stop >= runs[0].stop - runs[0].start > 0:
        return runs
    pieces = []
    for node, first, last in runs:
        if start < last - first and stop > 0:
            pieces.append(Run(node, first + max(start, 0), min(first + stop, last)))
        start, stop = start - (last - first), stop - (last - first)
    return tuple(pieces)


def join(runs: Runs) -> Runs:
    """The same channels, with neighbouring runs of one node as one."""
    if len(runs) == 1:
        return runs
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].node is run.node and joined[-1].stop == run.start:
            run = run._replace(start=joined.pop().start)
        joined.append(run)
    return tuple(joined)


def has_parts(item: object) -> bool:
    """Whether it is a dataclass. Asked very often, and `is_dataclass` is slow at saying no."""
    return hasattr(item, "__dataclass_fields__")


def same(a: Any, b: Any) -> bool:
    """Equality by content, through dataclasses and arrays."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and not np.count_nonzero(a != b)
    if not has_parts(a):
        return bool(a == b)
    return all(map(same, vars(a).values(), vars(b).values()))
