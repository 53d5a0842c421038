"""The records of src/plan.h, and running a list of them."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.native.library import KernelSet, functions

MAX_CHUNK = 112  # pixels of a task: whole tiles, whose sums stay in the first cache
LOOK_UP_CHANNELS = 4  # a look-up's tables are filled up to a multiple of this
ALIGNMENT = 64
WIDEST_TAP = 32  # bytes; a diagonal one, for two vectors
SLACK_BYTES = 64  # whole vectors are read, so every tensor needs room at both ends


class BufferTensor(NamedTuple):
    """Where a value lies in a numbered buffer. The offset and the pitches are in bytes."""

    buffer: int = 0
    offset: int = 0
    element_bytes: int = 0
    rows: int = 0
    columns: int = 0
    channels: int = 0
    row_pitch: int = 0
    pixel_pitch: int = 0
    channel_pitch: int = 0

    @property
    def end(self) -> int:
        """The offset after the last element."""
        last = (self.rows - 1) * self.row_pitch + (self.columns - 1) * self.pixel_pitch
        return self.offset + last + (self.channels - 1) * self.channel_pitch + self.element_bytes


class OpKind(IntEnum):
    LOAD = 0
    STAGE = 1
    LEAKY = 2
    WIDE = 3
    WIDE_LEAKY = 4
    ADD = 5
    ADD_LOADED = 6
    STORE = 7


class Terms(IntEnum):
    """How much of a stage is needed."""

    NOTHING = 0
    SHIFTS = 1
    ADDS = 2
    MULTIPLIES = 3


class TileOp(NamedTuple):
    """One operation of a step's finish."""

    kind: OpKind
    tile: int = 0
    table: int = 0
    terms: Terms = Terms.MULTIPLIES
    clips: bool = True
    source: BufferTensor = BufferTensor()


class StepKind(IntEnum):
    COPY = 0
    MAX_POOL = 1
    RESAMPLE = 2
    GATHER = 3
    LOOK_UP = 4
    SPREAD = 5
    FINISH = 6
    TOTAL = 7
    CONV = 8
    DEPTHWISE = 9
    DENSE = 10
    WIDE_CONV = 11
    WIDE_DENSE = 12


WHOLE_ROWS = (StepKind.COPY, StepKind.MAX_POOL, StepKind.RESAMPLE, StepKind.GATHER)  # their tasks


class Form(IntEnum):
    """What a kernel reads at a time."""

    BYTES = 0
    WORDS = 1
    DIAGONALS = 2
    OWN_BYTES = 3
    RAISED_BYTES = 4


class KernelStep(NamedTuple):
    """One pass of a kernel over a tensor. Tables and weights are buffer numbers."""

    kind: StepKind
    source: BufferTensor
    result: BufferTensor
    chunk: int = 1
    span: int = 1
    kernel: tuple[int, int] = (0, 0)
    strides: tuple[int, int] = (0, 0)
    top: int = 0
    left: int = 0
    fill: int = 0
    weights: int = 0
    program: int = 0
    units: int = 0
    table: int = 0
    form: Form = Form.BYTES
    separate: bool = False
    reach: tuple[int, int] = (0, 0)  # the lowest and the highest offset of a tap
    ops: int = 0
    op_count: int = 0


def most_pixels(kind: StepKind) -> int:
    """Of a task that is not whole rows. A look-up keeps no tiles."""
    return 3 * MAX_CHUNK if kind == StepKind.LOOK_UP else MAX_CHUNK


def encode(records: Sequence[KernelStep] | Sequence[TileOp]) -> np.ndarray:
    """The records as C reads them: every field an int64."""
    fields: list[int] = []
    for record in records:
        for field in record:
            fields.extend(field if isinstance(field, tuple) else (field,))
    return np.array(fields, np.int64)


def address(array: np.ndarray) -> int:
    """Where an array's first element is."""
    return int(array.__array_interface__["data"][0])


def aligned_bytes(size: int, zeroed: bool = True) -> np.ndarray:
    """Bytes that start on a cache line."""
    raw = (np.zeros if zeroed else np.empty)(size + ALIGNMENT, np.uint8)
    skip = -address(raw) % ALIGNMENT
    return raw[skip : skip + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes, zeroed=False).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class NativePlan:
    """Steps bound to their buffers and their threads. One caller at a time."""

    def __init__(
        self,
        kernels: KernelSet,
        steps: Sequence[KernelStep],
        buffers: Sequence[np.ndarray],
        threads: int,
    ) -> None:
        for step in steps:
            _check(step, buffers)
        self._kernels, self._count, self._threads = kernels, len(steps), threads
        self._steps, self._buffers = encode(steps), list(buffers)
        self._memory = (ctypes.c_void_p * len(buffers))(*map(address, buffers))
        self._steps_address = address(self._steps)
        self._pool: _Pool | None = None

    def run(self, timed: bool = False) -> np.ndarray | None:
        """Run every step in one call; if `timed`, return each step's seconds."""
        if self._threads > 1 and (self._pool is None or self._pool.process != os.getpid()):
            self._pool = _Pool(self._threads, self._count)
        pool = self._pool
        seconds = np.zeros(self._count) if timed else None
        functions().km_run(
            self._kernels.address,
            self._steps_address,
            self._count,
            self._memory,
            pool and pool.address,
            None if seconds is None else seconds.ctypes.data,
        )
        return seconds

    def close(self) -> None:
        """End the worker threads. Another run starts new ones."""
        self._pool = None


class _Pool:
    """Worker threads. They do not follow a fork, so a child process starts its own."""

    def __init__(self, threads: int, steps: int) -> None:
        self.process = os.getpid()
        self.address = functions().km_pool_open(threads, steps)
        if not self.address:
            raise MemoryError
        # Not at exit: a daemon thread may still be inside a run.
        weakref.finalize(self, _close_pool, self.address, self.process).atexit = False


def _close_pool(address: int, process: int) -> None:
    if process == os.getpid():
        functions().km_pool_close(address)


def _check(step: KernelStep, buffers: Sequence[np.ndarray]) -> None:
    """The last line of defence: the planner has already checked the graph."""
    whole_rows = step.kind in WHOLE_ROWS
    fits = (
        step.chunk % step.result.columns == 0
        if whole_rows
        else step.chunk <= most_pixels(step.kind)
    )
    if not fits or min(step.chunk, step.span) < 1:
        raise InputError(f"{step.kind.name}: tasks of {step.chunk} by {step.span} are not allowed")
    for tensor in (step.source, step.result):
        inside = tensor.end + SLACK_BYTES <= buffers[tensor.buffer].nbytes
        if min(tensor) < 0 or min(tensor.rows, tensor.columns, tensor.channels) < 1 or not inside:
            raise InputError(f"{step.kind.name}: {tensor} lies outside its buffer")
    source, result, (down, across) = step.source, step.result, step.strides
    last_window = (result.rows - 1) * down * source.row_pitch
    last_window += (result.columns - 1) * across * source.pixel_pitch
    first, last = source.offset + step.reach[0], source.offset + last_window + step.reach[1]
    if step.program and (first < 0 or last + WIDEST_TAP > buffers[source.buffer].nbytes):
        raise InputError(f"{step.kind.name}: its taps do not fit its input")
