"""Follows copies of single channels, which leave an entry holding parts of several tensors."""

import numpy as np

from kneron_mdl.npu_sim.lifting.memory import PLACE_BITS, Source, Tags
from kneron_mdl.npu_sim.lifting.nodes import Run, Runs, cut, join
from kneron_mdl.npu_sim.steps import BY_CHANNEL, ENTRY


def copy_lanes(
    tags: Tags, old: np.ndarray, copied: np.ndarray, start: int, to: int, count: int
) -> np.ndarray:
    """The tags `old`, after `count` bytes from `start` in `copied` have been written at `to`."""
    place = copied & (1 << PLACE_BITS) - 1
    # Bytes of another row or column cannot belong to the same tensor.
    kept = np.where(old & (1 << PLACE_BITS) - 1 == place, old >> PLACE_BITS, 0)
    pairs = np.stack([kept.ravel(), copied.ravel() >> PLACE_BITS])
    distinct, which = np.unique(pairs, axis=1, return_inverse=True)
    heads = []
    for kept_tag, copied_tag in (distinct.T << PLACE_BITS).tolist():
        before, source = tags.source_of(kept_tag), tags.source_of(copied_tag)
        lanes = list(_lanes(tags, kept_tag if before.columns == source.columns else 0))
        if not before.lanes:  # what lies beyond the bytes written is stale
            lanes[to:] = [()] * (ENTRY - to)
        lanes[to : to + count] = _lanes(tags, copied_tag)[start : start + count]
        known = join(tuple(run for lane in lanes[: [*lanes, ()].index(())] for run in lane))
        heads.append(tags.first_tag(Source(BY_CHANNEL, known, source.columns, tuple(lanes))))
    return np.array(heads, np.int64)[which.ravel()].reshape(old.shape) | place


def _lanes(tags: Tags, tag: int) -> tuple[Runs, ...]:
    """The channel in each byte of an entry, as one run, or none where that is not known."""
    source, first = tags.source_of(tag), ENTRY * tags.group_of(tag)
    runs: tuple[Run, ...] = source.runs if source.packing == BY_CHANNEL else ()
    return source.lanes or tuple(cut(runs, first + lane, first + lane + 1) for lane in range(ENTRY))
