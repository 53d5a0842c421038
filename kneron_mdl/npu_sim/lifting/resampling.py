"""Recognises a tensor whose rows and columns are repeated, spaced out or bordered by a constant.

The chips make such tensors in many ways: with upsampling modes, by interleaving copies, or by
writing into a filled buffer. All leave the same tags, so they are found when they are read.
"""

from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import Conv, Resample
from kneron_mdl.npu_sim.lifting.memory import Source, Tags, Window, irregular_groups, split_tags
from kneron_mdl.npu_sim.lifting.nodes import Height, RowRule, TracedTensor, channel_count
from kneron_mdl.npu_sim.steps import Packing


def constant_result(layer: object) -> int | None:
    """The one value that a 1x1 kernel of zeros stores, which is how a stream fills memory."""
    if not isinstance(layer, Conv) or layer.kernel != (1, 1) or layer.weights.any():
        return None
    results = np.unique(layer.finish.apply(np.zeros((1, len(layer.weights), 1, 1), np.int64)))
    return int(results[0]) if len(results) == 1 else None


class _Picks(NamedTuple):
    """What one channel group of a band holds: rows and columns of a source, or -1 for `fill`."""

    source: Source
    group: int
    rows: np.ndarray
    columns: np.ndarray
    fill: int


class Resampler:
    """Gives each such tensor a `Resample` layer. Its bands may come in several reads."""

    def __init__(self, tags: Tags, nodes: list[TracedTensor]) -> None:
        self._tags, self._nodes = tags, nodes
        self._known: dict[tuple[Source, bytes], list[tuple[TracedTensor, RowRule, int]]] = {}

    def regular(self, tags: np.ndarray, packing: Packing) -> np.ndarray:
        """The (groups, rows, entries) tags, with those of resampled groups given to new layers."""
        tags = tags.copy()
        for index in irregular_groups(tags) if packing.columns == 1 else ():
            plane = tags[index]
            picks = self._picks(plane, packing)
            if picks and (found := self._place(picks)):
                node, row = found
                window = Window(node.whole, (row, 0), (len(plane), node.width))
                plane[:] = self._tags.make(
                    packing, window, (1, len(plane), plane.shape[1]), picks.group
                )[0]
        return tags

    def _fill_of(self, source: Source) -> int | None:
        if len(source.runs) == 1:
            return constant_result(source.runs[0].node.layer)
        return source.fill

    def _picks(self, plane: np.ndarray, packing: Packing) -> _Picks | None:
        """None unless the plane is one source's, picked by rows and columns, and not simply so."""
        number, group, row, entry = split_tags(plane)
        fills = {n: self._fill_of(self._tags.sources[n]) for n in set(number.ravel().tolist())}
        real = [n for n, fill in fills.items() if fill is None]
        constants = {fill for fill in fills.values() if fill is not None}
        if len(real) != 1 or len(constants) > 1:
            return None
        source, is_real = self._tags.sources[real[0]], number == real[0]
        y, x = np.unravel_index(is_real.argmax(), plane.shape)
        rows, entries = np.where(is_real, row, -1)[:, x], np.where(is_real, entry, -1)[y]
        columns = entries[:: packing.span] // packing.span
        whole = (columns[:, None] * packing.span + np.arange(packing.span)).ravel()
        fits = (
            source.packing == packing
            and source.runs
            and np.array_equal(np.maximum(whole, -1), entries)
            and np.array_equal(is_real, np.outer(rows >= 0, entries >= 0))
            and ((row == rows[:, None]) & (entry == entries) & (group == group[y, x]))[
                is_real
            ].all()
        )
        simple = not constants and all((np.diff(picks) == 1).all() for picks in (rows, columns))
        if not fits or simple:
            return None
        return _Picks(source, int(group[y, x]), rows, columns, min(constants, default=0))

    def _place(self, picks: _Picks) -> tuple[TracedTensor, int] | None:
        """The layer that the band belongs to, and the band's first row in it."""
        source = picks.source
        known = self._known.setdefault((source, picks.columns.tobytes()), [])
        for node, rule, fill in known:
            same_fill = fill == picks.fill or min(*picks.rows, *picks.columns) >= 0
            if same_fill and (row := _first_row(rule, picks)) is not None:
                node.height.extend_to(row + len(picks.rows))
                return node, row
        rule = _guess_rule(picks.rows)
        if (row := _first_row(rule, picks)) is None:
            return None
        layer = Resample("", (), (), picks.rows, picks.columns, picks.fill)
        channels = channel_count(source.runs)
        node = TracedTensor(layer, (source.runs,), channels, len(picks.columns), Height())
        node.row_rule = rule
        node.height.extend_to(row + len(picks.rows))
        for run in source.runs[1:]:
            source.runs[0].node.height.share(run.node.height)
        known.append((node, rule, picks.fill))
        self._nodes.append(node)
        return node, row


def _guess_rule(rows: np.ndarray) -> RowRule:
    """The first band that is seen says how rows repeat, and how high the border above them is."""
    places = np.flatnonzero(rows >= 0)
    gap = int(np.diff(places).max(initial=1))
    factor = gap if gap > 1 else int(np.unique(rows[places], return_counts=True)[1].max())
    return RowRule(factor, spaced=gap > 1, top=max(int(places[0] - factor * rows[places[0]]), 0))


def _first_row(rule: RowRule, picks: _Picks) -> int | None:
    """Where the band starts in a tensor that follows the rule, if it fits in there."""
    rows = picks.rows
    first = int(np.argmax(rows >= 0))
    start = rule.top + rule.factor * int(rows[first]) - first
    if not rule.spaced and rows.max() > rows[first]:  # the band may begin amid a row's copies
        start += rule.factor - int((rows == rows[first]).sum())
    expected = rule.sources(np.arange(start, start + len(rows)))
    end = int(rows.max()) + 1
    if start < 0 or not np.array_equal(np.where(expected < end, expected, -1), rows):
        return None
    if expected.max() >= end:  # the border below shows where the source ends
        for run in picks.source.runs:
            run.node.height.close(end)
    return start
