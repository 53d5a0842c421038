"""An order of the operations in which most operands are still on the chip when they are needed."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from kneron_mdl.compiler.targets.kl520.ops import KNOT, WINDOW, Op, Tensor


def running_order(ops: Sequence[Op]) -> list[Op]:
    """Follow each result to its readers, and take short side branches before the main line.

    An operation leaves its input intact, so a side branch of one operation costs no second load.
    Knots wait until the NPU has nothing else to do, since a stop empties the chip.
    """
    position = {op: index for index, op in enumerate(ops)}
    readers: dict[Tensor, list[Op]] = defaultdict(list)
    for op in ops:
        for tensor in dict.fromkeys(op.inputs):
            readers[tensor].append(op)
    made = {op.output for op in ops}
    missing = {op: len(made.intersection(op.inputs)) for op in ops}
    ready = [(op.mode == KNOT, position[op]) for op in ops if not missing[op]]
    heapq.heapify(ready)
    done: dict[Op, None] = {}

    def run(op: Op) -> None:
        done[op] = None
        for reader in readers[op.output]:
            missing[reader] -= 1
            if not missing[reader] and reader.mode == WINDOW:
                run(reader)
            elif not missing[reader]:
                heapq.heappush(ready, (reader.mode == KNOT, position[reader]))

    def leads_on(op: Op) -> bool:
        return any(missing[reader] == 1 and reader.mode >= 0 for reader in readers[op.output])

    def open_readers(tensor: Tensor) -> list[Op]:
        return [op for op in readers[tensor] if not missing[op] and op.mode >= 0 and op not in done]

    last: Op | None = None
    while len(done) < len(ops):
        near = open_readers(last.output) or open_readers(last.inputs[0]) if last else []
        last = min(near, key=leads_on) if near else ops[heapq.heappop(ready)[1]]
        if last in done:
            last = None
        else:
            run(last)
    return list(done)
