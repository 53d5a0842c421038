"""Finds the layer that a tile belongs to, and so the tags of its results.

Tiles belong to one layer if they apply the same weights to the same channels. What a step reads in
an order that no kernel explains becomes a `Rearrange`.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import Conv, Pass
from kneron_mdl.npu_sim.lifting.element_tags import (
    CHANNEL_MASK,
    PADDING,
    POSITION_MASK,
    POSITION_SHIFT,
    TENSOR_SHIFT,
    UNKNOWN,
    WIDE,
    ZERO,
    Tagged,
    padding_as_zeros,
    positions,
    tensor_numbers,
)
from kneron_mdl.npu_sim.lifting.grids import Source, Tap, Tensors, TiledLayer, pooled_position
from kneron_mdl.npu_sim.lifting.nodes import NotLiftable, Traffic, same
from kneron_mdl.npu_sim.lifting.operands import (
    NOWHERE,
    Scrambled,
    aligned,
    cut_sources,
    find_sources,
)
from kneron_mdl.npu_sim.lifting.tile_passes import (
    Passes,
    Reading,
    Readings,
    identities,
    only_copies,
    picked,
)
from kneron_mdl.npu_sim.steps import ENTRY, EVERYTHING, Compute


class Read(NamedTuple):
    """One core's part of one pass, with its operands cropped and padded."""

    step: Compute
    operands: tuple[Tagged, ...]


Series = list[list[Read]]  # by pass, then by core


_Operands = tuple[tuple[Source, ...], ...]


class _Home(NamedTuple):
    """The tensor that holds a group of channels, and the first of them there."""

    number: int
    channel: int
    tiled: TiledLayer


class TileJoiner:
    """Adds tiles to the layers of `tensors`. `fetched` is the traffic for the next of them."""

    def __init__(self, tensors: Tensors) -> None:
        self.fetched = Traffic()
        self._tensors = tensors
        # By what the channels of a layer have in common, then by what makes one group of them.
        self._groups: dict[Hashable, dict[Hashable, _Home]] = {}
        self._commands: dict[Hashable, list[_Home]] = {}  # the homes of all groups of a command
        self._passes: dict[Hashable, Passes] = {}  # by the layers of the steps
        self._readings = Readings()
        self._rearranged: dict[Hashable, np.ndarray] = {}

    def settle(self) -> None:
        """No more tiles come for the layers so far."""
        self._tensors.settle()
        self._groups.clear()
        self._commands.clear()

    def results(self, series: Series) -> list[Tagged]:
        """What each core stores at the end of a series of passes."""
        last = series[-1][0].step
        if not last.pool and only_copies(last):
            copied = (read.operands[0] for read in series[-1])
            return [Tagged(padding_as_zeros(tags), span) for tags, span in copied]
        try:
            return self._under_kernel(series)
        except Scrambled:
            return self._scrambled(series)

    def _under_kernel(self, series: Series) -> list[Tagged]:
        """The results of a series whose operands are channels of whole tensors."""
        last, passes = series[-1][0].step, self._passes_of(series)
        reads = [read for cores in series for read in cores]
        found = [
            find_sources(_flattened([read.operands[index] for read in reads]), passes.weighted)
            for index in range(len(last.operands))
        ]
        places = found[0][1]
        is_padded = min(own.item(own.argmin()) for _, own in found) == NOWHERE
        if is_padded and not isinstance(passes.layers[-1], Conv):
            raise Scrambled
        operands = (found[0][0], *(aligned(sources, own, places) for sources, own in found[1:]))
        planes = [read.operands[0].tags.shape[1:] for read in reads]
        if passes.used_taps.size == 1 and not is_padded and last.keep == EVERYTHING:
            reading = Reading((Tap(0, 0, 0, 0),), places, planes, places[:0])
        else:
            reading = self._readings.find(places, planes, passes, last.keep)
        homes = self._homes(passes, operands, reading.taps, len(last.finish.bias) // ENTRY)
        for tiled in dict.fromkeys(home.tiled for home in homes):
            tiled.computed.append(reading.places)
            tiled.padding.append(reading.padding)
        self._tensors.nodes[homes[0].number].traffic.add(self.fetched)
        self.fetched = Traffic()
        places, sizes = (
            (pooled_position(), [(1, 1)]) if last.finish.pools else (reading.places, reading.sizes)
        )
        corners = np.array([[_stem(home.number, last) + home.channel] for home in homes])
        return [Tagged(part, ENTRY) for part in _split(corners + (places << POSITION_SHIFT), sizes)]

    def _passes_of(self, series: Series) -> Passes:
        steps, cores = [each[0].step for each in series], [read.step.core for read in series[-1]]
        if any([read.step.core for read in each] != cores for each in series[:-1]):
            raise NotLiftable("the passes of one layer run on different cores")
        key = (*(step.layer for step in steps), steps[-1].pool)
        if key not in self._passes:
            self._passes[key] = Passes(steps)
        return self._passes[key]

    def _homes(
        self, passes: Passes, operands: _Operands, taps: tuple[Tap, ...], groups: int
    ) -> list[_Home]:
        """Where each group of a tile's channels belongs. Tiles may cut a layer's differently."""
        command = (passes, operands, taps)
        if known := self._commands.get(command):
            return known

        def inputs(first: int, stop: int) -> _Operands:
            if not passes.keeps_channels:
                return operands
            return tuple([cut_sources(each, ENTRY * first, ENTRY * stop) for each in operands])

        shared, by_group = identities(passes.layers, groups)
        alike = self._groups.setdefault((shared, taps), {})
        keys = [(own, inputs(g, g + 1)) for g, own in enumerate(by_group)]
        homes: list[_Home] = []
        for is_new, run in groupby(keys, lambda key: key not in alike):
            if not is_new:
                homes += map(alike.__getitem__, run)
                continue
            first, count = len(homes), len(list(run))
            channels, layers = np.arange(ENTRY * first, ENTRY * (first + count)), passes.layers
            own = layers if count == groups else [picked(layer, channels) for layer in layers]
            tiled = TiledLayer(own, inputs(first, first + count), taps)
            number = self._tensors.new(ENTRY * count, tiled)
            homes += [_Home(number, ENTRY * g, tiled) for g in range(count)]
        alike.update(zip(keys, homes, strict=True))
        self._commands[command] = homes
        return homes

    def _scrambled(self, series: Series) -> list[Tagged]:
        """The results of a step whose operands are elements in some other order."""
        if len(series) > 1:
            raise NotLiftable("the passes of one layer do not read one tensor under one kernel")
        if results := self._before_the_scrambling(series[0]):
            return results
        results, weighted = [], self._passes_of(series).weighted[:, None, None]
        for step, operands in series[0]:
            own = []
            for operand in operands:
                tags = operand.by_channel()
                is_stale = ~weighted & (tensor_numbers(tags) == UNKNOWN)
                own.append(
                    Tagged(self._rearrange(np.where(is_stale, ZERO << TENSOR_SHIFT, tags)), 1)
                )
            results += self._under_kernel([[Read(step, tuple(own))]])
        return results

    def _rearrange(self, tags: np.ndarray) -> np.ndarray:
        """The tags of a new tensor that holds these elements."""
        key = (tags.shape, tags.tobytes())
        if key not in self._rearranged:
            number, is_wide = self._tensors.new(len(tags), tags[None]), bool((tags & WIDE).any())
            self._rearranged[key] = self._tensors.whole_tags(number, tags.shape[1:], is_wide)
        return self._rearranged[key]

    def _before_the_scrambling(self, reads: Sequence[Read]) -> list[Tagged] | None:
        """Apply a scaling to the tensors that its elements come from, if it treats each of their
        channels in one way. Only the model's outputs then need rearranging."""
        step = reads[0].step
        layer = self._passes_of([list(reads)]).layers[0]
        is_scaling = isinstance(layer, Conv) and layer.is_depthwise and layer.kernel == (1, 1)
        if not (is_scaling or isinstance(layer, Pass)) or step.finish.pools:
            return None
        kept = [read.operands[0].by_channel()[:, step.keep[0], step.keep[1]] for read in reads]
        tags = np.concatenate([each.reshape(len(each), -1) for each in kept], axis=1)
        numbers = tensor_numbers(tags)
        if ((numbers == ZERO) | (numbers == PADDING)).any():
            return None
        rows = np.broadcast_to(np.arange(len(tags))[:, None], tags.shape)
        is_data = numbers != UNKNOWN  # the rest stays unknown
        channel_tags, first, which = np.unique(
            tags[is_data] & ~POSITION_MASK, return_index=True, return_inverse=True
        )
        like = rows[is_data][first]  # for each channel read, one that it is read as
        if not same(picked(layer, like[which]), picked(layer, rows[is_data])):
            return None
        made = np.zeros(len(channel_tags), np.int64)
        for source in dict.fromkeys(tensor_numbers(channel_tags).tolist()):
            is_own = tensor_numbers(channel_tags) == source
            runs = np.split(
                channels := channel_tags[is_own] & CHANNEL_MASK,
                np.flatnonzero(np.diff(channels) != 1) + 1,
            )
            sources = tuple(Source(source, int(run[0]), int(run[-1]) + 1) for run in runs)
            tiled = TiledLayer([picked(layer, like[is_own])], (sources,), (Tap(0, 0, 0, 0),))
            shared, (own,) = identities(tiled.passes, 1)
            alike = self._groups.setdefault((shared, None), {})
            if (own, sources) not in alike:
                alike[own, sources] = _Home(self._tensors.new(len(channels), tiled), 0, tiled)
            number, _, tiled = alike[own, sources]
            tiled.computed.append(positions(tags[numbers == source]))
            made[is_own] = _stem(number, step) + np.arange(len(channels))
        tags[is_data] = made[which] | tags[is_data] & POSITION_MASK
        return [Tagged(part, 1) for part in _split(tags, [each.shape[1:] for each in kept])]


def _flattened(operands: Sequence[Tagged]) -> Tagged:
    """The places of all these tiles in one row for each channel."""
    span = min(operand.span for operand in operands)
    tiles = (each.tags if each.span == span else each.by_channel() for each in operands)
    return Tagged(np.concatenate([tags.reshape(len(tags), -1) for tags in tiles], axis=1), span)


def _split(tags: np.ndarray, sizes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The opposite of `_flattened`, for tiles of these rows and columns."""
    edges = pairwise(accumulate(map(math.prod, sizes), initial=0))
    return [
        tags[:, start:stop].reshape(-1, *size)
        for (start, stop), size in zip(edges, sizes, strict=True)
    ]


def _stem(number: int, step: Compute) -> int:
    """What the tags of a step's results have in common."""
    return number << TENSOR_SHIFT | WIDE * (step.finish.dtype == "int16")
