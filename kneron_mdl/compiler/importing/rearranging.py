"""Layers that move a value's elements, given as the numbers of those elements in their new places.

A chain is a list of nameless layers, each of which reads the result of the one before.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.float_layers import DilatedConv, PickChannels
from kneron_mdl.compiler.rewrites.resampling import spaced
from kneron_mdl.graph import Conv, Dense, FloatFinish, Layer, Resample

Chain = list[Layer]
Sizes = Sequence[int]  # channels, rows and columns

_MOST_WEIGHTS = 1 << 22  # of one layer that only moves elements
_MOST_TAPS_IN_ONE_STEP = 16


def numbered(shape: Sizes) -> np.ndarray:
    """Each element's own number."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def direct_chain(source: Sizes, image: np.ndarray) -> Chain | None:
    """For picks along each axis, a space-to-depth or a depth-to-space; None for anything else."""
    chains = (form(source, image) for form in (_picks, _space_to_depth, _depth_to_space))
    return next((chain for chain in chains if chain is not None), None)


def any_chain(source: Sizes, image: np.ndarray) -> Chain | None:
    """If need be, by way of the channels: any move of a small tensor can be done there."""
    if (chain := direct_chain(source, image)) is not None:
        return chain
    _, rows, columns = image.shape
    for block in ((rows, 1), (1, columns), (rows, columns)):
        middle = _folded(image, block)
        first = direct_chain(source, middle)
        second = direct_chain(middle.shape, _unfolded(numbered(middle.shape), block))
        if first is not None and second is not None:
            return first + second
    return None


def weight_count(source: Sizes, chain: Chain) -> int:
    """About how many weights a chain takes on a chip."""
    picked = sum(len(x.picks) for x in chain if isinstance(x, PickChannels))
    return picked * source[0] + sum(x.weights.size for x in chain if isinstance(x, Conv | Dense))


def resampling(source: Sizes, rows: np.ndarray, columns: np.ndarray) -> Chain:
    """These rows and columns; no layer if they are all of them."""
    if all(map(np.array_equal, (rows, columns), map(np.arange, source[1:]))):
        return []
    return [Resample("", (), (), rows, columns)]


def transposed(
    source: Sizes,
    layer: Conv,
    cropped: Sequence[int],
    size: Sequence[int],
    dilations: tuple[int, int] = (1, 1),
) -> Chain:
    """The transposed form of a convolution, less `cropped` at the top and left, up to `size`."""
    picks = list(map(spaced, source[1:], layer.strides))
    top, left = ((layer.kernel[i] - 1) * dilations[i] - cropped[i] for i in (0, 1))
    bottom, right = (size[i] + cropped[i] - len(picks[i]) for i in (0, 1))
    mirrored = np.ascontiguousarray(layer.weights[..., ::-1, ::-1])
    plain = replace(layer, weights=mirrored, strides=(1, 1), pads=(top, left, bottom, right))
    last = plain if dilations == (1, 1) else DilatedConv("", (), (), plain, dilations)
    return [*resampling(source, *picks), last]


def _folded(image: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    """With each pixel of a block as a channel of its own."""
    (channels, rows, columns), (down, across) = image.shape, block
    blocks = image.reshape(channels, rows // down, down, columns // across, across)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(-1, rows // down, columns // across)


def _unfolded(image: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    (_, rows, columns), (down, across) = image.shape, block
    blocks = image.reshape(-1, down, across, rows, columns)
    return blocks.transpose(0, 3, 1, 4, 2).reshape(-1, rows * down, columns * across)


def _one_hot(places: np.ndarray, count: int) -> np.ndarray:
    return (places[..., None] == np.arange(count)).astype(np.float32)


def _picks(source: Sizes, image: np.ndarray) -> Chain | None:
    edges = (image[:, 0, 0], image[0, :, 0], image[0, 0])
    channels, rows, columns = (np.unravel_index(edges[axis], source)[axis] for axis in range(3))
    if not np.array_equal(image, np.ravel_multi_index(np.ix_(channels, rows, columns), source)):
        return None
    same = np.array_equal(channels, np.arange(source[0]))
    picked: Chain = [] if same else [PickChannels("", (), (), channels)]
    return picked + resampling(source, rows, columns)


def _space_to_depth(source: Sizes, image: np.ndarray) -> Chain | None:
    (channels, rows, columns), (count, new_rows, new_columns) = source, image.shape
    down, across = rows // new_rows, columns // new_columns
    if (down * new_rows, across * new_columns) != (rows, columns):
        return None
    corners = np.unravel_index(image[:, 0, 0], source)
    steps = np.add.outer(np.arange(new_rows) * down * columns, np.arange(new_columns) * across)
    inside = corners[1].max() < down and corners[2].max() < across
    if not inside or not np.array_equal(image, image[:, :1, :1] + steps):
        return None
    window = (channels, down, across)
    if count * math.prod(window) > _MOST_WEIGHTS:
        return None
    weights = _one_hot(np.ravel_multi_index(corners, window), math.prod(window))
    if new_rows * new_columns == 1:
        return [Dense("", (), (), weights, FloatFinish())]
    return [Conv("", (), (), weights.reshape(count, *window), FloatFinish(), (down, across))]


def _depth_to_space(source: Sizes, image: np.ndarray) -> Chain | None:
    (channels, rows, columns), (count, *size) = source, image.shape
    block = size[0] // rows, size[1] // columns
    if [block[0] * rows, block[1] * columns] != size:
        return None
    folded, taps = _folded(image, block), math.prod(block)
    picks = folded[:, 0, 0] // (rows * columns)
    if not np.array_equal(folded, numbered(source)[picks]):
        return None
    if taps > _MOST_TAPS_IN_ONE_STEP and len(np.unique(picks)) == len(picks):
        return _placed_and_summed(source, picks, block)
    if count * taps * channels > _MOST_WEIGHTS:
        return None
    weights = _one_hot(picks.reshape(count, *block), channels).transpose(0, 3, 1, 2)
    return transposed(source, Conv("", (), (), weights, FloatFinish(), block), (0, 0), size)


def _placed_and_summed(source: Sizes, picks: np.ndarray, block: tuple[int, int]) -> Chain | None:
    """A depth-to-space with large blocks: each channel goes to its pixel, then they are joined."""
    (channels, rows, columns), taps = source, math.prod(block)
    if channels * max(taps, len(picks) // taps) > _MOST_WEIGHTS:
        return None
    places = np.full(channels, -1)  # among the result's channels, with their blocks
    places[picks] = np.arange(len(picks))
    kernels = _one_hot(places % taps, taps).reshape(channels, 1, *block)
    place = Conv("", (), (), kernels, FloatFinish(), block, groups=channels)
    sums = _one_hot(places // taps, len(picks) // taps).T[..., None, None].copy()
    size = rows * block[0], columns * block[1]
    return [*transposed(source, place, (0, 0), size), Conv("", (), (), sums, FloatFinish())]
