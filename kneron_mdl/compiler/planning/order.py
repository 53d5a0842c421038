"""An order of the operations in which most operands are still on the chip when they are needed."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kneron_mdl.compiler.planning.ops import AnyOp, Op, PlannedTensor


def running_order(ops: Sequence[AnyOp]) -> list[AnyOp]:
    """Follow each result to its readers, and take short side branches before the main line.

    An operation leaves its input intact, so a side branch of one operation costs no second load.
    Knots wait until the NPU has nothing else to do, since a stop empties the chip.
    """
    position = {op: index for index, op in enumerate(ops)}
    readers: dict[PlannedTensor[Any], list[AnyOp]] = defaultdict(list)
    for op in ops:
        for tensor in dict.fromkeys(op.inputs):
            readers[tensor].append(op)
    made = {op.output for op in ops}
    missing = {op: len(made.intersection(op.inputs)) for op in ops}
    ready = [(op.is_knot, position[op]) for op in ops if not missing[op]]
    heapq.heapify(ready)
    done: dict[AnyOp, None] = {}

    def run(op: AnyOp) -> None:
        done[op] = None
        for reader in readers[op.output]:
            missing[reader] -= 1
            if not missing[reader] and reader.is_view:
                run(reader)
            elif not missing[reader]:
                heapq.heappush(ready, (reader.is_knot, position[reader]))

    def leads_on(op: AnyOp) -> bool:
        return any(missing[reader] == 1 and _computes(reader) for reader in readers[op.output])

    def open_readers(tensor: PlannedTensor[Any]) -> list[AnyOp]:
        return [
            op for op in readers[tensor] if not missing[op] and _computes(op) and op not in done
        ]

    last: AnyOp | None = None
    while len(done) < len(ops):
        near = open_readers(last.output) or open_readers(last.inputs[0]) if last else []
        last = min(near, key=leads_on) if near else ops[heapq.heappop(ready)[1]]
        if last in done:
            last = None
        else:
            run(last)
    return list(done)


def _computes(op: Op[Any]) -> bool:
    return not (op.is_knot or op.is_view)
