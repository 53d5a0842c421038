"""Repeating, spacing and padding rows and columns, with copies alone."""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.kernels import depthwise_copy, exact_pads
from kneron_mdl.compiler.targets.kl720 import support
from kneron_mdl.compiler.targets.restating import Restating
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Conv, Layer, Resample
from kneron_mdl.graph.shapes import Pads


def padded_copy(walk: Restating, source: str, pads: Pads = (0, 0, 0, 0)) -> Conv:
    """A layer without names that pads a value with zeros. A negative pad crops."""
    return replace(depthwise_copy(walk.chw(source)[0]), pads=pads)


def resample(layer: Resample, walk: Restating) -> Layer | str:
    """Plain repetitions, by one prime factor of the columns at a time, and then the padding."""
    source = walk.planar(layer.inputs[0])
    if max(map(support.skipping, (layer.rows, layer.columns))) > 1:
        return _skipped_first(layer, walk, source)
    rows, columns = map(support.repetition, (layer.rows, layer.columns), walk.chw(source)[1:])
    down = rows[:2]
    if rows.factor > 2 and columns.factor > 1:  # rows go through DRAM, so while they are short
        taller = _repeat(walk, source, down, (1, False))
        source, down = walk.add(walk.named(taller, f"{layer.name}/heightened", source)), (1, False)
    *first_factors, last_factor = support.prime_factors(columns.factor) or [1]
    for factor in first_factors:
        wider = _repeat(walk, source, (1, False), (factor, columns.spaced))
        source = walk.add(walk.named(wider, f"{layer.name}/widened", source))
    last = _repeat(walk, source, down, (last_factor, columns.spaced))
    pads = (rows.before, columns.before, rows.after, columns.after)
    if rows.factor * last_factor > 1:
        if not any(pads):
            return walk.add(in_place_of(layer, last, source))
        source = walk.add(walk.named(last, f"{layer.name}/repeated", source))
    return in_place_of(layer, padded_copy(walk, source, pads), source)


def _skipped_first(layer: Resample, walk: Restating, source: str) -> Layer:
    """A copy with strides, and then whatever is left to do along the other axis."""
    strides, starts, counts, rest = [], [], [], []
    size = walk.chw(source)[1:]
    for picks, length in zip((layer.rows, layer.columns), size, strict=True):
        skips = support.skipping(picks) > 1
        strides.append(support.skipping(picks))
        starts.append(int(picks[0]) if skips else 0)
        counts.append(len(picks) if skips else length)
        rest.append(np.arange(len(picks)) if skips else picks)
    copy = padded_copy(walk, source, (-starts[0], -starts[1], 0, 0))
    copy = replace(copy, strides=(strides[0], strides[1]))
    copy = replace(copy, pads=exact_pads(copy, counts, size))
    if all(np.array_equal(x, np.arange(count)) for x, count in zip(rest, counts, strict=True)):
        return in_place_of(layer, copy, source)
    source = walk.insert(copy, f"{layer.name}/skipped", source)
    return replace(layer, inputs=(source,), rows=rest[0], columns=rest[1])


def _repeat(walk: Restating, source: str, *axes: tuple[int, bool]) -> Resample:
    """For the rows and for the columns: a factor, and whether zeros stand in for the copies."""
    picks = []
    for size, (factor, spaced) in zip(walk.chw(source)[1:], axes, strict=True):
        sample, phase = np.divmod(np.arange(size * factor), factor)
        picks.append(np.where(spaced & (phase > 0), -1, sample))
    return Resample("", (), (), picks[0], picks[1])


def repeated(walk: Restating, source: str, down: int, across: int, base: str) -> str:
    """The name of a value with each row `down` times, and each column `across` times."""
    if down * across == 1:
        return source
    layer = _repeat(walk, source, (down, False), (across, False))
    return walk.add(walk.named(layer, f"{base}/doubled", source))
