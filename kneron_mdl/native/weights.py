"""Calls src/weights.c, which turns a layer's taps into the programs that its kernels run."""

from typing import NamedTuple

import numpy as np

from kneron_mdl.native.library import functions
from kneron_mdl.native.plan import address, aligned_bytes


class Taps(NamedTuple):
    """Which weights meet which bytes of a window."""

    weights: np.ndarray  # int8 (outputs, columns)
    columns: np.ndarray  # int32 (taps, 4 or 2): the column for each int8 or int16; -1 for none
    offsets: np.ndarray  # int32: each tap's distance from the window's first byte
    block_ends: np.ndarray  # int32, in taps
    group_vectors: int  # after this many vectors of outputs,
    group_pitch: int  # the input lies this many bytes further on


class PackedWeights(NamedTuple):
    weights: np.ndarray
    program: np.ndarray
    units: np.ndarray
    reach: tuple[int, int]  # the lowest and the highest offset of a tap in use


def pack(
    taps: Taps,
    starts: np.ndarray,
    lanes: int,
    widest: int,
    raised_by: int,
    limit: int,
    keeps_blocks: bool,
) -> PackedWeights:
    """The arguments are the fields of `km_packing`."""
    weights = np.ascontiguousarray(taps.weights)
    vectors, blocks = -(-len(weights) // lanes), len(taps.block_ends)
    most_taps = len(taps.offsets) * (2 if limit else 1)  # pages that stay unused cost nothing
    packed = aligned_bytes(vectors * (most_taps + blocks) * lanes * 4, zeroed=False)
    program = np.empty(vectors * (most_taps + 3 * blocks + 1), np.int32)
    units = np.zeros((vectors, 4), np.int64)
    arrays = weights, taps.columns, taps.offsets, taps.block_ends, starts, units, program, packed
    sizes = *weights.shape, blocks, lanes, 4 // taps.columns.shape[1], widest
    settings = taps.group_vectors, taps.group_pitch, raised_by, limit, keeps_blocks
    job = np.array([*map(address, arrays), *sizes, *settings, 0, 0], np.int64)
    size = functions().km_pack(address(job))
    if size < 0:
        raise MemoryError
    return PackedWeights(packed[:size], program, units, (int(job[-2]), int(job[-1])))
