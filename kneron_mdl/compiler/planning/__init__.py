"""The planner that all targets share: the order of operations, their tiling, the work buffer."""

from collections.abc import Sequence

from kneron_mdl.compiler.planning.memory import WorkBuffer, plan_work_buffer
from kneron_mdl.compiler.planning.ops import AnyOp
from kneron_mdl.compiler.planning.tiling import (
    Chain,
    ChainDraft,
    Effort,
    cheapest,
    find_cuts,
    least_memory,
)

# The lengths bound the search, whose time grows with them; benchmarks/code_generation.py times it.
_EFFORTS = {
    "performance": Effort(longest_whole=96, longest_banded=20, patience=1),
    "memory": Effort(longest_whole=96, longest_banded=28, patience=8),
    "compile-time": Effort(longest_whole=12, longest_banded=2, patience=0),
}
PREFERENCES = tuple(_EFFORTS)
# The estimate of the work buffer in a `Cut` is rough, so "memory" tries limits around the lowest.
_MEMORY_SLACK = (1.0, 1.05, 1.1, 1.2, 1.35, 1.5, 2.0)


def plan(
    ops: Sequence[AnyOp], draft: type[ChainDraft[AnyOp]], preference: str
) -> tuple[list[Chain[AnyOp]], WorkBuffer]:
    """Cut operations, in running order, into chains for the chip that `draft` describes.

    A work buffer that the chip cannot address overrules the preference.
    """
    cuts = find_cuts(ops, draft, _EFFORTS[preference])
    limits = [float("inf")]
    if preference == "memory":
        limits += [least_memory(cuts) * slack for slack in reversed(_MEMORY_SLACK)]
    plans = []
    for path in dict.fromkeys(tuple(cheapest(cuts, limit)) for limit in limits):
        chains = [draft.chain(ops[cut.start : cut.stop], cut.bands) for cut in path]
        plans.append((chains, plan_work_buffer(chains, draft.chip.rows_first)))
    chains, work = min(plans, key=lambda each: each[1].size)
    if work.size >= draft.max_work_bytes and preference != "memory":
        return plan(ops, draft, "memory")
    return chains, work
