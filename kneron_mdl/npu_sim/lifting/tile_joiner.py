"""Finds the layer that a tile belongs to, and so the tags of its results.

Tiles belong to one layer if they apply the same weights to the same channels. What a step reads in
an order that no kernel explains becomes a `Rearrange`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import Conv, FixedFinish, Layer, Pass
from kneron_mdl.graph.shapes import windows
from kneron_mdl.npu_sim.lifting.channels import channel_bytes, fingerprint, outline, per_channel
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
    find_kernel,
    find_sources,
)
from kneron_mdl.npu_sim.steps import ENTRY, Compute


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
        self._groups: dict[Hashable, _Home] = {}  # by what makes a group of output channels
        self._commands: dict[Hashable, list[_Home]] = {}  # the same for all groups of a command
        self._rearranged: dict[Hashable, np.ndarray] = {}

    def settle(self) -> None:
        """No more tiles come for the layers so far."""
        self._tensors.settle()
        self._groups.clear()
        self._commands.clear()

    def results(self, series: Series) -> list[Tagged]:
        """What each core stores at the end of a series of passes."""
        last = series[-1][0].step
        if _only_copies(last) and not last.pool:
            copied = (read.operands[0] for read in series[-1])
            return [Tagged(padding_as_zeros(tags), span) for tags, span in copied]
        try:
            return self._under_kernel(series)
        except Scrambled:
            return self._scrambled(series)

    def _under_kernel(self, series: Series) -> list[Tagged]:
        """The results of a series whose operands are channels of whole tensors."""
        last, passes = series[-1][0].step, _passes(series)
        reads = [read for cores in series for read in cores]
        found = [
            find_sources(_flattened([read.operands[index] for read in reads]), _weighted(series))
            for index in range(len(last.operands))
        ]
        places = found[0][1]
        if not isinstance(passes[-1], Conv) and min(own.min() for _, own in found) == NOWHERE:
            raise Scrambled
        operands = (found[0][0], *(aligned(sources, own, places) for sources, own in found[1:]))
        under = _windows(reads, places, last)
        sizes = [window.shape[:2] for window in under[: len(series[0])]]
        by_pass = np.concatenate([w.reshape(-1, *w.shape[2:]) for w in under])
        by_tap = np.moveaxis(by_pass.reshape(len(series), -1, *by_pass.shape[1:]), 1, -1)
        is_used = (by_tap != NOWHERE).any(axis=-1)
        if isinstance(passes[-1], Conv):
            has_weight = np.stack(
                [p.weights.any(axis=(0, 1)) for p in passes if isinstance(p, Conv)]
            )
            is_used &= has_weight if (is_used & has_weight).any() else True
        read_at = by_tap[is_used]
        offsets, places = find_kernel(read_at)
        used = zip(np.argwhere(is_used).tolist(), offsets, strict=True)
        taps = tuple(Tap(number, row, column, by) for (number, row, column), by in used)
        homes = self._homes(passes, operands, taps, len(last.finish.bias) // ENTRY)
        padding = (places + np.array(offsets)[:, None])[read_at == NOWHERE]
        for tiled in dict.fromkeys(home.tiled for home in homes):
            tiled.computed.append(places)
            tiled.padding.append(padding)
        self._tensors.nodes[homes[0].number].traffic.add(self.fetched)
        self.fetched = Traffic()
        if last.finish.pools:
            places, sizes = pooled_position(), [(1, 1)]
        corners = np.array([[_stem(home.number, last) + home.channel] for home in homes])
        return [Tagged(part, ENTRY) for part in _split(corners + (places << POSITION_SHIFT), sizes)]

    def _homes(
        self, passes: Sequence[Layer], operands: _Operands, taps: tuple[Tap, ...], groups: int
    ) -> list[_Home]:
        """Where each group of a tile's channels belongs. Tiles may cut a layer's differently."""
        command = (tuple(map(fingerprint, passes)), operands, taps)
        if command in self._commands:
            return self._commands[command]
        keeps_channels = not isinstance(passes[0], Conv) or passes[0].is_depthwise

        def inputs(first: int, stop: int) -> _Operands:
            cuts = (cut_sources(each, ENTRY * first, ENTRY * stop) for each in operands)
            return tuple(cuts) if keeps_channels else operands

        shared = (tuple(map(outline, passes)), taps)
        numbers = np.concatenate([channel_bytes(layer, groups) for layer in passes], axis=1)
        keys = [(shared, inputs(g, g + 1), numbers[g].tobytes()) for g in range(groups)]
        homes: list[_Home] = []
        for is_new, run in groupby(range(groups), lambda g: keys[g] not in self._groups):
            if not is_new:
                homes += [self._groups[keys[g]] for g in run]
                continue
            first, count = len(homes), len(list(run))
            own = [_picked(layer, np.arange(ENTRY * count) + ENTRY * first) for layer in passes]
            tiled = TiledLayer(own, inputs(first, first + count), taps)
            number = self._tensors.new(ENTRY * count, tiled)
            homes += [_Home(number, ENTRY * g, tiled) for g in range(count)]
        self._groups.update(zip(keys, homes, strict=True))
        self._commands[command] = homes
        return homes

    def _scrambled(self, series: Series) -> list[Tagged]:
        """The results of a step whose operands are elements in some other order."""
        if len(series) > 1:
            raise NotLiftable("the passes of one layer do not read one tensor under one kernel")
        if results := self._before_the_scrambling(series[0]):
            return results
        results, weighted = [], _weighted(series)[:, None, None]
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
        layer = _passes([list(reads)])[0]
        is_scaling = isinstance(layer, Conv) and layer.is_depthwise and layer.kernel == (1, 1)
        if not (is_scaling or isinstance(layer, Pass)) or step.finish.pools:
            return None
        kept = [read.operands[0].by_channel()[:, step.keep[0], step.keep[1]] for read in reads]
        tags = np.concatenate([each.reshape(len(each), -1) for each in kept], axis=1)
        numbers = tensor_numbers(tags)
        if np.isin(numbers, (ZERO, PADDING)).any():
            return None
        rows = np.broadcast_to(np.arange(len(tags))[:, None], tags.shape)
        is_data = numbers != UNKNOWN  # the rest stays unknown
        channel_tags, first, which = np.unique(
            tags[is_data] & ~POSITION_MASK, return_index=True, return_inverse=True
        )
        like = rows[is_data][first]  # for each channel read, one that it is read as
        if not same(_picked(layer, like[which]), _picked(layer, rows[is_data])):
            return None
        made = np.zeros(len(channel_tags), np.int64)
        for source in np.unique(tensor_numbers(channel_tags)).tolist():
            is_own = tensor_numbers(channel_tags) == source
            picked = np.split(
                channels := channel_tags[is_own] & CHANNEL_MASK,
                np.flatnonzero(np.diff(channels) != 1) + 1,
            )
            sources = tuple(Source(source, int(run[0]), int(run[-1]) + 1) for run in picked)
            tiled = TiledLayer([_picked(layer, like[is_own])], (sources,), (Tap(0, 0, 0, 0),))
            key = (fingerprint(tiled.passes[0]), sources)
            if key not in self._groups:
                self._groups[key] = _Home(self._tensors.new(len(channels), tiled), 0, tiled)
            number, _, tiled = self._groups[key]
            tiled.computed.append(positions(tags[numbers == source]))
            made[is_own] = _stem(number, step) + np.arange(len(channels))
        tags[is_data] = made[which] | tags[is_data] & POSITION_MASK
        return [Tagged(part, 1) for part in _split(tags, [each.shape[1:] for each in kept])]


def _only_copies(step: Compute) -> bool:
    bits = 16 if step.operands[0].packing.dtype == "int16" else 8
    neutral = replace(FixedFinish.neutral(len(step.finish.bias)), bits=bits)
    return isinstance(step.layer, Pass) and same(step.finish, neutral)


def _passes(series: Series) -> list[Layer]:
    """The layer of each pass, without the padding of its tile."""
    steps = [cores[0].step for cores in series]
    last = steps[-1]
    if last.pool:
        if not _only_copies(last):
            raise NotLiftable("one command both computes and pools")
        return [last.pool]
    layers = [step.layer for step in steps]
    for cores, layer in zip(series[:-1], layers, strict=False):
        if (
            not isinstance(layer, Conv)
            or [read.step.core for read in cores] != [read.step.core for read in series[-1]]
            or outline(replace(layer, pads=(0,) * 4, finish=last.finish))
            != outline(replace(last.layer, pads=(0,) * 4) if isinstance(last.layer, Conv) else None)
            or not np.array_equal(cores[0].step.finish.sum_shift, last.finish.sum_shift)
        ):
            raise NotLiftable("the passes of one layer differ in their kind, cores or shift")
    return [replace(x, pads=(0, 0, 0, 0)) if isinstance(x, Conv) else x for x in layers]


def _weighted(series: Series) -> np.ndarray:
    """For each input channel, whether it affects the result."""
    weighted = np.zeros(series[0][0].step.operands[0].shape[0], bool)
    for (step, _), *_ in series:
        if not isinstance(step.layer, Conv):
            return ~np.zeros_like(weighted)
        weighted |= step.layer.weights.any(axis=(int(step.layer.is_depthwise), 2, 3))
    return weighted


def _flattened(operands: Sequence[Tagged]) -> Tagged:
    """The places of all these tiles in one row for each channel."""
    span = min(operand.span for operand in operands)
    tiles = (each.tags if each.span == span else each.by_channel() for each in operands)
    return Tagged(np.concatenate([tags.reshape(len(tags), -1) for tags in tiles], axis=1), span)


def _split(tags: np.ndarray, sizes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The opposite of `_flattened`, for tiles of these rows and columns."""
    parts = np.split(tags, np.cumsum([math.prod(size) for size in sizes[:-1]], dtype=int), axis=-1)
    return [part.reshape(*tags.shape[:-1], *size) for part, size in zip(parts, sizes, strict=True)]


def _windows(reads: Sequence[Read], places: np.ndarray, last: Compute) -> list[np.ndarray]:
    """For each read, the positions under the kernel: (rows, columns, kernel rows, columns)."""
    mover = last.pool or last.layer
    kernel, strides = getattr(mover, "kernel", (1, 1)), getattr(mover, "strides", (1, 1))
    planes = _split(places, [read.operands[0].tags.shape[1:] for read in reads])
    return [windows(plane, kernel, strides)[last.keep] for plane in planes]


def _stem(number: int, step: Compute) -> int:
    """What the tags of a step's results have in common."""
    return number << TENSOR_SHIFT | WIDE * (step.finish.dtype == "int16")


def _picked(layer: Layer, channels: np.ndarray) -> Layer:
    """The layer that makes only these of a layer's channels."""
    picked: Layer = per_channel([layer], lambda arrays: arrays[0][channels])
    return (
        replace(picked, groups=len(channels))
        if isinstance(picked, Conv) and picked.groups > 1
        else picked
    )
