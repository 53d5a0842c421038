"""What commands do, in terms that serve every chip.

A stream has no data-dependent control flow, so each chip's decoder turns it into these steps once,
checking every field and address. Memory is counted in entries of 16 bytes.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, MaxPool, Pass, Resample

ENTRY = 16
NO_ENTRY = -1  # among a tensor's entry numbers: zeros that are in no memory
ALL_LANES = 0xFFFF  # a bit for each byte of an entry
Shape = tuple[int, int, int]
EVERYTHING = (slice(None), slice(None))


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def consecutive(starts: np.ndarray, count: int, step: int = 1) -> np.ndarray:
    """`count` numbers from each start, along a new last axis."""
    if count > 8:
        return starts[..., None] + np.arange(0, count * step, step)
    numbers = np.empty((*starts.shape, count), starts.dtype)
    for index in range(count):  # numpy is slow at broadcasting along a short axis
        np.add(starts, index * step, out=numbers[..., index])
    return numbers


class Packing(NamedTuple):
    """What an entry holds: neighbouring columns of some channels, the channel varying fastest."""

    channels: int
    columns: int
    dtype: str = "int8"
    span: int = 1  # 2 for 15-bit values: an entry of bits 7 to 1, then one of bits 15 to 8

    def grid(self, shape: Shape) -> Shape:
        """The entries of a (C, H, W) tensor: channel groups, rows, entries in a row."""
        return -(-shape[0] // self.channels), shape[1], -(-shape[2] // self.columns) * self.span


BY_COLUMN = Packing(1, 16)
BY_COLUMN_16 = Packing(1, 8, "int16")
BY_EIGHT = Packing(8, 2)
BY_CHANNEL = Packing(16, 1)
BY_CHANNEL_15 = Packing(16, 1, "int16", span=2)
RGBA = Packing(4, 4)


class Deferred(NamedTuple):
    """Entry numbers, worked out only when needed. Equal ones stand for the same entries."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Hashable, ...]

    def __call__(self) -> np.ndarray:
        return self.function(*self.arguments)


class NmemTensor(NamedTuple):
    """Where a (C, H, W) tensor is in on-chip memory."""

    packing: Packing
    shape: Shape
    entries: Deferred  # as (channel groups, rows, entries in a row)
    first_lane: int = 0  # where channel 0 is among its entry's channels
    shares_entries: bool = False  # a write keeps the entries' other channels; else it clears them
    steps: tuple[int, int] = (1, 1)  # the view picks every n-th row and column of what was stored
    lanes: int = ALL_LANES  # the bytes of each entry that a write changes


class Transfer(NamedTuple):
    """A copy between DRAM and on-chip memory."""

    offset: int
    to_dram: bool
    address: int
    size: int  # bytes moved
    # Two arrays of one shape: entries counted from `address`, and on-chip entry numbers.
    entries: Callable[[], tuple[np.ndarray, np.ndarray]]


class DramCopy(NamedTuple):
    """Runs of `length` bytes, copied within DRAM."""

    offset: int
    sources: np.ndarray  # each run's address
    targets: np.ndarray
    length: int


@dataclass(frozen=True)
class Compute:
    """One layer, or a part of one. The fields are in the order of the work."""

    offset: int
    unit: str
    mode: int
    operands: tuple[NmemTensor, ...]
    layer: Conv | Dense | Add | Pass  # its inputs and outputs have no names
    crop: tuple[slice, slice] = EVERYTHING  # of the operands, before any padding
    resample: Resample | None = None  # of the operand; only a step without a `crop` has one
    resumes: bool = False  # goes on from the partial sums of the step before
    finishes: bool = True  # otherwise it only leaves partial sums
    keep: tuple[slice, slice] = EVERYTHING  # of the sums; the usual form of a stride
    activation: Pass | None = None  # where it follows a global sum
    pool: MaxPool | None = None
    result: NmemTensor | None = None
    first_channel: int = 0  # of the whole layer, which may take several steps
    core: int = 0  # each has its own partial sums
    weight_bytes: int = 0  # fetched from DRAM for this step

    @property
    def finish(self) -> FixedFinish:
        if not isinstance(self.layer.finish, FixedFinish):
            raise TypeError("a step is always fixed point")
        return self.layer.finish


class Together(NamedTuple):
    """One command on several cores. All of them read before any writes."""

    offset: int
    parts: tuple[Compute, ...]


class Gather(NamedTuple):
    """Single bytes, copied within on-chip memory."""

    offset: int
    sources: Deferred  # their addresses
    targets: Deferred


class Stop(NamedTuple):
    """The NPU waits while the CPU runs the next knot."""

    offset: int


Step = Transfer | DramCopy | Compute | Together | Gather | Stop


def computations(step: Step) -> tuple[Compute, ...]:
    """What a step computes, on one core or several."""
    if isinstance(step, Together):
        return step.parts
    return (step,) if isinstance(step, Compute) else ()


def as_conv(finish: FixedFinish, dtype: str = "int8") -> Conv:
    """A pass-through of such values as a depthwise 1x1 kernel, which can stride and pad."""
    channels = len(finish.bias)
    finish = replace(finish, sum_shift=finish.sum_shift - (8 if dtype == "int8" else 0))
    return Conv("", (), (), np.ones((channels, 1, 1, 1), np.int8), finish, groups=channels)
