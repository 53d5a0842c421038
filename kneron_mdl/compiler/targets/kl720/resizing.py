"""Nearest resizing by any ratio, which the KL520 leaves to its firmware.

Over a stretch of an axis the picks follow a ratio of small numbers: a repetition, and then a
stride. The stretches are padded with zeros to their places and added, so no value changes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.compiler.targets.kl720 import support
from kneron_mdl.compiler.targets.kl720.resampling import padded_copy
from kneron_mdl.compiler.targets.restating import Restating, fixed_finish
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Add, Conv, FixedFinish, Layer, Pass, Resample

_STRIDES = (1, 2, 3, 4)  # larger ones give longer stretches, but the other axis grows with them
_LONGEST_REPETITION = 224  # for a short axis; a long one never grows beyond its final length
_OTHER_WEIGHT_SHIFT = 4  # a copy with a weight of 1, not 16; the chip shifts its sums by fours


class Stretch(NamedTuple):
    """Picks that are `first + (phase + stride * i) // factor`, for `length` values of i."""

    length: int
    first: int
    factor: int
    stride: int
    phase: int

    @property
    def stop(self) -> int:
        """The sample after the last that it reads."""
        return self.first + (self.phase + self.stride * (self.length - 1)) // self.factor + 1


def in_stretches(layer: Layer, walk: Restating) -> Layer | None:
    """The rows first, while they are short, and then the columns."""
    if not isinstance(layer, Resample):
        return None
    if not support.whole_ratio_refusal(layer, walk.chw(layer.inputs[0])):
        return None
    source = walk.planar(layer.inputs[0])
    for axis, picks in enumerate((layer.rows, layer.columns)):
        along = _Axis(walk, axis, f"{layer.name}/{('rows', 'columns')[axis]}")
        source = along.resized(source, list(stretches(picks)))
    return in_place_of(layer, Pass("", (), (), FixedFinish.neutral(walk.chw(source)[0])), source)


def stretches(picks: np.ndarray) -> Iterator[Stretch]:
    """Picks that never fall, as the longest stretches from the start on."""
    ratio = len(picks) / int(picks[-1] - picks[0] + 1)
    room = max(len(picks), _LONGEST_REPETITION)
    ratios = [
        (factor, stride)
        for stride in _STRIDES
        for factor in _factors_around(stride * ratio)
        if math.gcd(factor, stride) == 1
    ]
    while len(picks):
        found = (_longest(picks[: room // stride], factor, stride) for factor, stride in ratios)
        stretch = max(found, key=lambda each: each.length)
        yield stretch
        picks = picks[stretch.length :]


def _factors_around(number: float) -> list[int]:
    """The nearest on either side that the chip can repeat columns by."""
    below, above = max(math.floor(number), 1), math.ceil(number)
    while not support.is_repetition(below):
        below -= 1
    while not support.is_repetition(above):
        above += 1
    return sorted({below, above})


def _longest(picks: np.ndarray, factor: int, stride: int) -> Stretch:
    # Each pick allows `factor` phases. The stretch ends where they have none in common.
    phases = factor * (picks - picks[0]) - stride * np.arange(len(picks))
    least, beyond = np.maximum.accumulate(phases), np.minimum.accumulate(phases) + factor
    count = int(np.count_nonzero(least < beyond))
    return Stretch(count, int(picks[0]), factor, stride, int(least[count - 1]))


class _Axis:
    """Adds layers that work along the rows or along the columns, and leave the other alone."""

    def __init__(self, walk: Restating, axis: int, name: str) -> None:
        self._walk, self._axis, self._name = walk, axis, name

    def resized(self, source: str, parts: Sequence[Stretch]) -> str:
        """The stretches, one after another. By halves, so that few layers have the full size."""
        if len(parts) == 1:
            (part,) = parts
            source = self._picked(source, np.arange(part.first, part.stop).repeat(part.factor))
            return self._picked(source, part.phase + part.stride * np.arange(part.length))
        middle = len(parts) // 2
        first = self._half(source, parts[:middle], weight_shift=_OTHER_WEIGHT_SHIFT)
        last = self._half(source, parts[middle:], weight_shift=0)
        halves = self._padded(first, 0, self._size(last)), self._padded(last, self._size(first), 0)
        total = Add("", (), (), FixedFinish.neutral(self._walk.chw(first)[0]), saturate=True)
        return self._walk.insert(total, f"{self._name}/joined", *halves)

    def _half(self, source: str, parts: Sequence[Stretch], weight_shift: int) -> str:
        """Each half is cut out with its own weight: lifting takes equal copies for bands of one."""
        start = parts[0].first
        copy = self._copy(source, -start, parts[-1].stop - self._size(source))
        weights = copy.weights >> weight_shift
        finish = fixed_finish(copy)
        finish = replace(finish, sum_shift=finish.sum_shift - weight_shift)
        copy = replace(copy, weights=weights, finish=finish)
        half = self._walk.insert(copy, f"{self._name}/half", source)
        return self.resized(half, [part._replace(first=part.first - start) for part in parts])

    def _copy(self, source: str, before: int, after: int) -> Conv:
        pads = (0, before, 0, after) if self._axis else (before, 0, after, 0)
        return padded_copy(self._walk, source, pads)

    def _size(self, name: str) -> int:
        return self._walk.chw(name)[1 + self._axis]

    def _picked(self, source: str, picks: np.ndarray) -> str:
        if np.array_equal(picks, np.arange(self._size(source))):
            return source
        both = [np.arange(size) for size in self._walk.chw(source)[1:]]
        both[self._axis] = picks
        return self._walk.insert(
            Resample("", (), (), both[0], both[1]), f"{self._name}/picked", source
        )

    def _padded(self, source: str, before: int, after: int) -> str:
        while before or after:
            near, far = min(before, support.MAX_PAD), min(after, support.MAX_PAD)
            source = self._walk.insert(
                self._copy(source, near, far), f"{self._name}/placed", source
            )
            before, after = before - near, after - far
        return source
