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

MAX_CHUNK = 112  # pixels of a task: whole tiles of 4 or 7, whose sums stay in the first cache
TAP_FITS = 1
ALIGNMENT = 64
SLACK_BYTES = 64  # whole vectors are read, so every tensor needs room after its last element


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
    STORE = 6


class Terms(IntEnum):
    """How much of a stage is needed."""

    SHIFTS = 0
    ADDS = 1
    MULTIPLIES = 2


class TileOp(NamedTuple):
    """One operation of a step's finish."""

    kind: OpKind
    tile: int = 0
    table: int = 0
    terms: Terms = Terms.MULTIPLIES
    source: BufferTensor = BufferTensor()


class StepKind(IntEnum):
    COPY = 0
    MAX_POOL = 1
    FINISH = 2
    TOTAL = 3
    CONV = 4
    DEPTHWISE = 5
    DENSE = 6
    WIDE_CONV = 7
    WIDE_DENSE = 8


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
    tap_offsets: int = 0
    block_ends: int = 0
    tap_flags: int = 0
    block_starts: int = 0
    table: int = 0
    taps: int = 0
    blocks: int = 0
    group_vectors: int = 1
    group_pitch: int = 0
    ops: int = 0
    op_count: int = 0


def encode(records: Sequence[KernelStep] | Sequence[TileOp]) -> np.ndarray:
    """The records as C reads them: every field an int64."""
    fields: list[int] = []
    for record in records:
        for field in record:
            fields.extend(field if isinstance(field, tuple) else (field,))
    return np.array(fields, np.int64)


def aligned_bytes(size: int, zeroed: bool = True) -> np.ndarray:
    """Bytes that start on a cache line."""
    raw = (np.zeros if zeroed else np.empty)(size + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes, zeroed=False).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def flag_taps(weights: np.ndarray, block_ends: np.ndarray, largest_input: int) -> np.ndarray:
    """For packed int8 weights (vector, tap, lane): which byte products cannot saturate."""
    if weights.dtype != np.int32 or not weights.flags.c_contiguous or weights.shape[2] > 16:
        raise InputError(f"{weights.dtype} {weights.shape} are not packed weights")
    flags = np.empty(weights.shape[:2], np.uint8)
    functions().km_flag_taps(
        weights.ctypes.data, flags.size, weights.shape[2], largest_input, flags.ctypes.data
    )
    flags[:, block_ends - 1] &= TAP_FITS
    flags[:-1] |= (flags[:-1] & flags[1:]) << 2
    return flags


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
            _check(step, buffers, kernels.lanes)
        self._kernels, self._count, self._threads = kernels, len(steps), threads
        self._steps, self._buffers = encode(steps), list(buffers)
        self._memory = (ctypes.c_void_p * len(buffers))(*(each.ctypes.data for each in buffers))
        self._steps_address = self._steps.ctypes.data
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


def _check(step: KernelStep, buffers: Sequence[np.ndarray], lanes: int) -> None:
    """The last line of defence: the planner has already checked the graph."""
    whole_rows = step.kind in (StepKind.COPY, StepKind.MAX_POOL)
    fits = step.chunk % step.result.columns == 0 if whole_rows else step.chunk <= MAX_CHUNK
    if not fits or min(step.chunk, step.span) < 1:
        raise InputError(f"{step.kind.name}: tasks of {step.chunk} by {step.span} are not allowed")
    for tensor in (step.source, step.result):
        inside = tensor.end + SLACK_BYTES <= buffers[tensor.buffer].nbytes
        if min(tensor) < 0 or min(tensor.rows, tensor.columns, tensor.channels) < 1 or not inside:
            raise InputError(f"{step.kind.name}: {tensor} lies outside its buffer")
    if step.tap_offsets:
        _check_taps(step, buffers, lanes)


def _check_taps(step: KernelStep, buffers: Sequence[np.ndarray], lanes: int) -> None:
    source, result, (down, across) = step.source, step.result, step.strides
    vectors = -(-result.channels // lanes)
    offsets, block_ends = buffers[step.tap_offsets], buffers[step.block_ends]
    last_window = (result.rows - 1) * down * source.row_pitch
    last_window += (result.columns - 1) * across * source.pixel_pitch
    last_group = (vectors - 1) // step.group_vectors * step.group_pitch
    extent = source.offset + last_window + last_group + int(offsets.max()) + 4
    sizes = len(offsets), len(block_ends), int(block_ends[-1]), buffers[step.weights].nbytes
    expected = step.taps, step.blocks, step.taps, 4 * vectors * step.taps * lanes
    if extent > buffers[source.buffer].nbytes or sizes != expected:
        raise InputError(f"{step.kind.name}: its taps do not fit its input or its weights")
