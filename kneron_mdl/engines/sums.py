"""What both fast engines need to know about the sums of a convolution or a dense layer."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kneron_mdl.engines.stages import INT32_LIMIT
from kneron_mdl.graph import Conv, Dense

Range = tuple[int, int]
LANE_BITS = 30  # of an int32 lane, those that hold a total; the rest is room for a block's sum
SUM_LIMIT = 1 << LANE_BITS - 1


@dataclass(eq=False)
class WeightedSums:
    """The exact sums, or if `narrowed`, the running total of `width` bits over the blocks.

    A dense layer has one row of results for each part.
    """

    layer: Conv | Dense
    sum_shift: np.ndarray
    input_range: Range
    input_type: str
    width: int

    @cached_property
    def weights(self) -> np.ndarray:
        """(outputs, inputs of one output)."""
        return self.layer.weights.reshape(len(self.layer.weights), -1)

    @cached_property
    def shifts(self) -> Range:
        """The lowest and the highest `sum_shift`."""
        return int(self.sum_shift.min()), int(self.sum_shift.max())

    @cached_property
    def block_of(self) -> np.ndarray:
        """The block of each column of `weights`, from 0. Only a dense layer has empty blocks."""
        layer = self.layer
        if isinstance(layer, Dense):
            return np.zeros(self.weights.shape[1], np.intp) if layer.parts is None else layer.parts
        _, channels, rows, columns = layer.weights.shape
        runs = np.arange(channels) // (layer.block_channels or channels)
        if layer.passes is None:
            return runs.repeat(rows * columns)
        passes = np.cumsum(np.bincount(layer.passes.ravel()) > 0)[layer.passes] - 1
        return (passes * (runs[-1] + 1) + runs[:, None, None]).ravel()

    @cached_property
    def blocks(self) -> int:
        if isinstance(self.layer, Dense):
            return self.layer.part_count
        return int(self.block_of.max()) + 1

    @property
    def largest_input(self) -> int:
        return max(-self.input_range[0], self.input_range[1], 1)

    @cached_property
    def sum_bound(self) -> int:
        """A bound on the size of a block's sum."""
        return int(np.bincount(self.block_of).max()) * 128 * self.largest_input

    @property
    def narrowed(self) -> bool:
        """Whether the sums have to be rounded block by block."""
        several = isinstance(self.layer, Conv) and self.blocks > 1
        return several or self.sum_bound >= INT32_LIMIT / 2

    def blocks_cannot_show(self) -> bool:
        """Whether a convolution's several blocks can neither round nor saturate."""
        if self.blocks == 1 or self.shifts[1] > 0:
            return False
        room = ((1 << self.width - 1) - 1 >> -self.sum_shift) // self.largest_input
        for rows in (slice(1), slice(None)):  # most layers fail at their first channel
            if (np.abs(self.weights[rows], dtype=np.int32).sum(axis=1) > room[rows]).any():
                return False
        return True

    @cached_property
    def total_bound(self) -> int:
        """A bound on the last block's sum plus the total before it, in the units of the sums."""
        left, right = max(-self.shifts[0], 0), max(self.shifts[1], 0)
        unsaturated = self.blocks * ((self.sum_bound << left) + (1 << right))
        return min(unsaturated, (1 << self.width - 1 + right) + (self.sum_bound << left))

    @cached_property
    def fits_int32(self) -> bool:
        """Whether int32 lanes hold the layer's sums and totals."""
        if not self.narrowed:
            return True
        left, right = max(-self.shifts[0], 0), self.shifts[1]
        # A total that would need more bits than a lane has must be unable to saturate.
        total = self.blocks * (self.sum_bound + (1 << max(right, 0)))
        has_room = self.width + right <= LANE_BITS or total < SUM_LIMIT
        return has_room and left < self.width and self.sum_bound << left < SUM_LIMIT


def scale_factors(layer: Conv, shape: tuple[int, ...]) -> np.ndarray | None:
    """Each channel's one weight, if a convolution of such an input only scales each element.

    A chip without a layer for that uses a diagonal matrix, or the middle of a depthwise kernel.
    """
    weights, (top, left, bottom, right) = layer.weights, layer.pads
    channels, _, rows, columns = weights.shape
    in_place = 0 <= top == rows - 1 - bottom < rows and 0 <= left == columns - 1 - right < columns
    if channels != shape[1] or tuple(layer.strides) != (1, 1) or not in_place:
        return None
    if np.count_nonzero(weights[0]) > 1 or not (layer.groups == 1 or layer.is_depthwise):
        return None
    middle = weights[:, :, top, left]
    factors = middle[:, 0] if layer.is_depthwise else middle.diagonal()
    return factors if np.count_nonzero(factors) == np.count_nonzero(weights) else None


def without_idle_rows(layer: Conv, rows: int, result_rows: int) -> Conv:
    """The layer with zeros in the kernel rows that meet only the padding of so low an input."""
    top, height = layer.pads[0], layer.kernel[0]
    first, stop = top - (result_rows - 1) * layer.strides[0], top + rows
    if first <= 0 and stop >= height:
        return layer
    in_use = (np.arange(height) >= first) & (np.arange(height) < stop)
    return replace(layer, weights=layer.weights * in_use[:, None])
