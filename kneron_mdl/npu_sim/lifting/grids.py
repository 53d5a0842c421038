"""From the places at which tiles computed a layer to that layer on a whole tensor.

While a stream is followed, a result's position is that of the middle of its kernel in the model's
input. So tiles may come in any order and size. Only at the end do the positions of a tensor show
its grid, and the grids of a layer's input and result its strides and padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Conv, Layer, MaxPool, PadChannels, Rearrange, SummingLayer
from kneron_mdl.npu_sim.lifting.element_tags import (
    AXIS_BITS,
    CHANNEL_MASK,
    FIRST_TENSOR,
    MAX_TENSORS,
    POSITION_SHIFT,
    TENSOR_SHIFT,
    UNKNOWN,
    WIDE,
    ZERO,
    positions,
    tensor_numbers,
)
from kneron_mdl.npu_sim.lifting.kernels import MAX_KERNEL_SIDE, Sweep, end_padding
from kneron_mdl.npu_sim.lifting.nodes import Height, NotLiftable, Run, Runs, TracedTensor

_MARGIN = 1024  # the position of row and column 0, which leaves room for padding before them
Grid = tuple[range, range]  # the positions of a tensor's rows, and of its columns


class Source(NamedTuple):
    """Channels of an operand: those of the tensor `number`, at `shift` from the common position."""

    number: int
    start: int
    stop: int
    shift: int = 0


class Tap(NamedTuple):
    """One place in the kernel of one pass, and where it lies from the result's position."""

    pass_number: int
    row: int
    column: int
    offset: int


@dataclass(eq=False)
class TiledLayer:
    """A layer of which more tiles may come."""

    passes: Sequence[Layer]
    operands: tuple[tuple[Source, ...], ...]
    taps: tuple[Tap, ...]
    computed: list[np.ndarray] = field(default_factory=list)  # positions of results
    padding: list[np.ndarray] = field(default_factory=list)  # positions that were read as zeros


def split_offset(offset: int) -> tuple[int, int]:
    """A difference of positions as rows and columns."""
    rows = offset + (1 << AXIS_BITS - 1) >> AXIS_BITS
    return rows, offset - (rows << AXIS_BITS)


def _axes(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return places >> AXIS_BITS, places & (1 << AXIS_BITS) - 1


def _covering(places: np.ndarray) -> range:
    """The shortest even series that holds all these rows, or columns."""
    first = int(places.min())
    steps = np.flatnonzero(np.bincount(places - first))
    return range(first, first + int(steps[-1]) + 1, int(np.gcd.reduce(steps)) or 1)


class Tensors:
    """The tensors by number. `settle` turns those that tiles are still adding to into nodes."""

    def __init__(self) -> None:
        self.nodes: dict[int, TracedTensor] = {}
        self.made: list[TracedTensor] = []  # in an order in which they can be computed
        self._grids: dict[int, Grid] = {}
        self._open: dict[int, TiledLayer | np.ndarray] = {}  # or the tags that it rearranges
        self._padded: dict[tuple[Runs, int], TracedTensor] = {}

    def new(self, channels: int, content: TiledLayer | np.ndarray | None = None) -> int:
        """The number of a new tensor. One without content comes from outside the NPU."""
        number = FIRST_TENSOR + len(self.nodes)
        if number >= MAX_TENSORS or channels > CHANNEL_MASK:
            raise NotLiftable(f"it has over {MAX_TENSORS} tensors, or over {CHANNEL_MASK} channels")
        self.nodes[number] = TracedTensor(None, (), channels, 1, Height())
        if content is not None:
            self._open[number] = content
        return number

    def whole_tags(self, number: int, size: Sequence[int], is_wide: bool) -> np.ndarray:
        """Give a tensor that no tiles compute its size, and return its (C, H, W) tags."""
        rows, columns = size
        if max(rows, columns) >= 1 << AXIS_BITS - 1:
            raise NotLiftable(f"a tensor has {1 << AXIS_BITS - 1} rows or columns, or more")
        self._set_grid(number, (range(_MARGIN, _MARGIN + rows), range(_MARGIN, _MARGIN + columns)))
        channels = np.arange(self.nodes[number].channels)[:, None, None]
        plane = self.plane(number) << POSITION_SHIFT
        return np.asarray(number << TENSOR_SHIFT | WIDE * is_wide | plane | channels)

    def plane(self, number: int) -> np.ndarray:
        """The (H, W) positions of a settled tensor."""
        rows, columns = map(np.array, self._grids[number])
        return np.asarray(rows[:, None] << AXIS_BITS | columns)

    def settle(self) -> None:
        """No more tiles come for the layers so far."""
        for number, content in self._open.items():
            node = self.nodes[number]
            if isinstance(content, TiledLayer):
                self._settle_layer(number, content)
            else:
                node.layer, node.operands = self.rearranging(content)
            self.made.append(node)
        self._open.clear()

    def rearranging(self, tags: np.ndarray) -> tuple[Rearrange, tuple[Runs, ...]]:
        """The layer that puts settled tensors' elements in the places of their tags."""
        numbers, indices = tensor_numbers(tags), np.full(tags.shape, -1, np.int64)
        if (numbers == UNKNOWN).any() or numbers.max() < FIRST_TENSOR:
            raise NotLiftable("it reads memory that holds no tensor")
        operands: list[Runs] = []
        before = 0
        for number in dict.fromkeys(numbers[numbers >= FIRST_TENSOR].tolist()):
            own, (rows, columns) = tags[numbers == number], self._grids[number]
            channel, (row, column) = own & CHANNEL_MASK, _axes(positions(own))
            line = channel * len(rows) + (row - rows.start) // rows.step
            place = line * len(columns) + (column - columns.start) // columns.step
            indices[numbers == number] = before + place
            operands.append((Run(self.nodes[number], 0, int(channel.max()) + 1),))
            before += operands[-1][0].stop * len(rows) * len(columns)
        return Rearrange("", (), (), indices), tuple(operands)

    def runs(self, sources: Sequence[Source]) -> Runs:
        """The channels of an operand, with a layer that appends those that are zeros."""
        runs: Runs = ()
        for number, start, stop, _ in sources:
            if number != ZERO:
                runs += (Run(self.nodes[number], start, stop),)
                continue
            if not runs:
                raise NotLiftable("the first channels of a tensor hold no data")
            if (runs, stop) not in self._padded:
                first, layer = runs[0].node, PadChannels("", (), (), stop)
                channels = stop + sum(run.stop - run.start for run in runs)
                node = TracedTensor(layer, (runs,), channels, first.width, first.height)
                self._padded[runs, stop] = node
                self.made.append(node)
            runs = self._padded[runs, stop].whole
        return runs

    def common_grid(self, sources: Sequence[Source]) -> Grid:
        """The grid of an operand, whose channels must all lie on it."""
        grids = set()
        for source in sources:
            if source.number != ZERO:
                pairs = zip(self._grids[source.number], split_offset(source.shift), strict=True)
                rows, columns = (range(a.start - by, a.stop - by, a.step) for a, by in pairs)
                grids.add((rows, columns))
        if len(grids) > 1:
            raise NotLiftable("a layer reads tensors of two sizes, or different parts of them")
        return grids.pop()

    def _set_grid(self, number: int, grid: Grid) -> None:
        self._grids[number], node = grid, self.nodes[number]
        node.height, node.width = Height(len(grid[0])), len(grid[1])

    def _settle_layer(self, number: int, tiled: TiledLayer) -> None:
        node, layer = self.nodes[number], tiled.passes[-1]
        node.operands = tuple(map(self.runs, tiled.operands))
        source = self.common_grid([source for operand in tiled.operands for source in operand])
        computed = np.concatenate(tiled.computed)
        if any(map(len, tiled.padding)):
            rows, columns = _axes(np.concatenate(tiled.padding))
            inside = (source[0].start <= rows) & (rows <= source[0][-1])
            if (inside & (source[1].start <= columns) & (columns <= source[1][-1])).any():
                raise NotLiftable("it pads inside a tensor")
        if isinstance(layer, Conv | MaxPool):
            rows, columns = _axes(computed)
            grid = _covering(rows), _covering(columns)
            layer = _on_whole_input(layer, tiled, source, grid)
        elif isinstance(layer, SummingLayer) and layer.finish.pools:
            if not len(computed) == len(set(computed.tolist())) == len(source[0]) * len(source[1]):
                raise NotLiftable("it adds up only a part of a tensor")
            grid = (range(_MARGIN, _MARGIN + 1),) * 2
        else:
            grid = source
        node.layer = layer
        self._set_grid(number, grid)


def pooled_position() -> np.ndarray:
    """The position of a global average."""
    return np.array([_MARGIN << AXIS_BITS | _MARGIN])


def _on_whole_input(
    layer: Conv | MaxPool, tiled: TiledLayer, source: Grid, result: Grid
) -> Conv | MaxPool:
    """The layer with all its passes in one kernel, and the strides and padding of the grids."""
    places, sweeps, sizes = [], [], []
    for offsets, read, made in zip(
        zip(*(split_offset(tap.offset) for tap in tiled.taps), strict=True),
        source,
        result,
        strict=True,
    ):
        first, stride = min(offsets), made.step if len(made) > 1 else 0
        # A single row has no step of its own.
        step = read.step if len(read) > 1 else math.gcd(stride, *(at - first for at in offsets))
        step = step or 1
        places.append([(at - first) // step for at in offsets])
        sizes.append(max(places[-1]) + 1)
        sweeps.append(
            Sweep((made.start + first - read.start) // step, stride // step or 1, len(made))
        )
    if max(sizes) > MAX_KERNEL_SIDE or len(set(zip(*places, strict=True))) < len(tiled.taps):
        raise NotLiftable("the passes of one layer do not make up one kernel")
    right = end_padding(len(source[1]), sizes[1], sweeps[1])
    strides, pads = (
        (sweeps[0].stride, sweeps[1].stride),
        (-sweeps[0].start, -sweeps[1].start, 0, right),
    )
    if isinstance(layer, MaxPool):
        if math.prod(sizes) != len(tiled.taps):
            raise NotLiftable("a pool's window has gaps")
        return replace(layer, kernel=(sizes[0], sizes[1]), strides=strides, pads=pads)
    weights = np.zeros((*layer.weights.shape[:2], *sizes), np.int8)
    numbers, in_use = np.zeros(sizes, np.int32), sorted({tap.pass_number for tap in tiled.taps})
    convs = [each for each in tiled.passes if isinstance(each, Conv)]
    for tap, row, column in zip(tiled.taps, *places, strict=True):
        weights[:, :, row, column] = convs[tap.pass_number].weights[:, :, tap.row, tap.column]
        numbers[row, column] = in_use.index(tap.pass_number)
    passes = numbers if in_use[1:] else None
    return replace(layer, weights=weights, strides=strides, pads=pads, passes=passes)
