"""How the inputs of a dense layer lie on the KL520, which decides how its sums are grouped.

The layer has a weight for every byte of its input in chnl8, which comes in runs of 64 channels. An
input with few channels is therefore folded first: copies move squares of 2x2 pixels into channels.
"""

import math
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.kernels import REQUANTISE, UNIT_WEIGHT, copy_finish
from kneron_mdl.compiler.targets.kl520.geometry import ENTRY_BYTES, MAX_SIDE
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, Dense
from kneron_mdl.npu_sim.steps import Shape, ceil_div

DENSE_BLOCK = 16  # entries
_RUN = 64  # channels
_FOLD_BYTES = 16384  # about the weights of the copies, which folding must save to be worth it


def dense_lines(shape: Shape) -> int:
    """The entries in one column of the input."""
    return 4 * ceil_div(shape[0], _RUN) * shape[1]


def dense_entries(shape: Shape) -> int:
    """The entries of the whole input."""
    return dense_lines(shape) * shape[2]


def dense_needs_column(shape: Shape) -> bool:
    """The order of the entries is unknown for such an input, unless it is made one column."""
    return shape[2] > 1 and dense_lines(shape) > DENSE_BLOCK


def dense_parts(shape: Shape) -> tuple[np.ndarray, int]:
    """The number of the 16-channel entry that holds each input, and the count of entries."""
    channels, rows, columns = shape
    channel, y, x = np.ogrid[:channels, :rows, :columns]
    group, quarter = channel // _RUN, channel // 16 % 4
    if dense_needs_column(shape):
        entry = ((4 * y + quarter) * ceil_div(channels, _RUN) + group) * columns + x
    else:
        entry = x * dense_lines(shape) + 4 * (group * rows + y) + quarter
    return entry.astype(np.int32).ravel(), dense_entries(shape)


def fold_shapes(shape: Shape) -> list[Shape]:
    """The shape, and what each fold makes of it while the channels fit into one run."""
    shapes = [shape]
    while max(shape[1:]) > 1 and (channels := shape[0] * math.prod(_square(shape))) <= _RUN:
        shape = (channels, ceil_div(shape[1], 2), ceil_div(shape[2], 2))
        shapes.append(shape)
    return shapes


def read_shape(shape: Shape, outputs: int) -> Shape:
    """The shape in which a new dense layer reads an input: its own, or the folded one."""
    folded = fold_shapes(shape)[-1]
    saved = (dense_entries(shape) - dense_entries(folded)) * ENTRY_BYTES * outputs
    return folded if saved > _FOLD_BYTES or dense_entries(shape) > MAX_SIDE else shape


def fold(shape: Shape) -> Conv:
    """A nameless copy that makes the next of `fold_shapes`."""
    square = _square(shape)
    count = shape[0] * math.prod(square)
    weights = (np.eye(count, dtype=np.int8) * np.int8(UNIT_WEIGHT)).reshape(count, -1, *square)
    pads = (0, 0, shape[1] % square[0], shape[2] % square[1])
    return Conv("", (), (), weights, copy_finish(count), (2, 2), pads, block_channels=8)


def with_parts(layer: Dense, shape: Shape) -> Dense:
    """The layer with its inputs dealt into the entries in which the chip will meet them."""
    read = read_shape(shape, len(layer.weights))
    parts, count = dense_parts(read)
    return replace(layer, parts=parts[_places(shape, read)], part_count=count)


def as_read(layer: Dense, shape: Shape) -> tuple[Dense, list[Shape]]:
    """The layer on the tensor that its parts ask for, and the shapes to fold on the way there."""
    shapes = fold_shapes(shape)
    for count in (0, len(shapes) - 1):
        parts, entries = dense_parts(shapes[count])
        places = _places(shape, shapes[count])
        if layer.part_count == entries and _same_groups(layer.parts, parts[places]):
            weights = layer.weights
            if count:
                weights = np.zeros((len(weights), len(parts)), np.int8)
                weights[:, places] = layer.weights
            return replace(layer, weights=weights, parts=parts), shapes[:count]
    raise UnsupportedError(
        f"its parts are not the chip's {dense_entries(shape)} entries; {REQUANTISE}"
    )


def _square(shape: Shape) -> tuple[int, int]:
    return min(shape[1], 2), min(shape[2], 2)


def _places(shape: Shape, folded: Shape) -> np.ndarray:
    """Where each element of a tensor is in one of its `fold_shapes`."""
    channel, y, x = np.indices(shape).reshape(3, -1)
    shapes = fold_shapes(shape)
    for rows, columns in map(_square, shapes[: shapes.index(folded)]):
        channel, y, x = (channel * rows + y % 2) * columns + x % 2, y // 2, x // 2
    return np.ravel_multi_index((channel, y, x), folded)


def _same_groups(given: np.ndarray | None, parts: np.ndarray) -> bool:
    given = np.zeros_like(parts) if given is None else given
    pairs = np.unique(given.astype(np.int64) * (int(parts.max()) + 1) + parts)
    return len(pairs) == len(np.unique(given)) == len(np.unique(parts))
