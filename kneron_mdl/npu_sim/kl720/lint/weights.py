"""Rules W: how weights are fetched, and the order and the headers of their records."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.compression import MAX_PLAIN_BYTES, TABLE_BYTES, CodeTable
from kneron_mdl.npu_sim.kl720.lint.steps import ConvCommand, Step, Verdicts, is_barrier
from kneron_mdl.npu_sim.kl720.sizes import CONV_FLAG, GAP_FLAG, POOL_FLAGS, RELU_FLAG
from kneron_mdl.npu_sim.steps import ENTRY
from kneron_mdl.parser.model import Model


def check(model: Model, steps: Sequence[Step], verdicts: Verdicts) -> None:
    """Note what breaks the rules W1 to W7, up to the first record that is out of place."""
    queue = _Queue(model, verdicts)
    for step in steps:
        fetched = all(queue.fetch(command, step) for command in step.named("GETW"))
        if not (fetched and step.is_known and queue.take(step)):
            return
        if is_barrier(step.closer):
            problem = "fetched records are still unused at this barrier"
            verdicts.require(not len(queue.headers), "W7", step.closer, problem)


class _Queue:
    """The plain weights that are fetched and not yet used, with each entry read as a header."""

    def __init__(self, model: Model, verdicts: Verdicts) -> None:
        self._stored = np.frombuffer(model.weights, np.uint8)
        self._verdicts = verdicts
        self._table: CodeTable | None = None
        self._last: tuple[int, np.ndarray] | None = None  # its stored size and its plain entries
        self._queued = 0
        self.headers = np.zeros(0, records.HEADER)

    def fetch(self, command: Command, step: Step) -> bool:
        require = self._verdicts.require
        if command.arguments["refetch"]:
            whole = self._last and (command["GETW2.rptr"], command["GETW3"]) == (self._last[0], 0)
            first = is_barrier(step.opener) and command is step.commands[0]
            problem = "a refetch comes right after a barrier and repeats the whole fetch before it"
            if not require(whole and first, "W2", command, problem):
                return False
        else:
            start, size = command["GETW0.sa"], command["GETW1.len"]
            aligned = start % sizes.FETCH_ALIGNMENT == size % sizes.FETCH_ALIGNMENT == 0
            flags = (command["GETW.flush"], command["GETW.fack"]) == (self._last is None, 0)
            problem = "it is unaligned, leaves the weights, or has `flush` without being first"
            holds = aligned and start + size <= len(self._stored) and flags
            if not require(holds, "W1", command, problem):
                return False
            self._last = size, self._plain(command, self._stored[start : start + size])
        if self._last:
            more = self._last[1]
            self.headers = np.concatenate([self.headers, more]) if len(self.headers) else more
        self._queued += self.headers.nbytes
        return self._queued <= MAX_PLAIN_BYTES  # beyond this, the decoder calls the model damaged

    def _plain(self, command: Command, stored: np.ndarray) -> np.ndarray:
        if command["GETW.decompress"]:
            if self._table is None:
                self._table, stored = CodeTable(stored[:TABLE_BYTES]), stored[TABLE_BYTES:]
            stored = self._table.expand(stored) if len(stored) else stored
        return stored[: len(stored) // ENTRY * ENTRY].view(records.HEADER)

    def take(self, step: Step) -> bool:
        """Use up a step's records. With a pool, its 16 follow those of every 16 channels."""
        pool = next((pfunc for pfunc in step.pfuncs if pfunc.pools), None)
        pools = pool.planes if pool else 0
        for conv in step.convs:
            first, last = conv.command["NEXT0.ch_start"], conv.command["NEXT0.ch_end"]
            if conv.outputs < 1 or conv.outputs % sizes.BATCHES[conv.mode] or conv.inputs < 1:
                return False  # rule C2 says so
            if not pool:
                if not self._take_conv(conv, conv.outputs):
                    return False
                continue
            while first <= last:
                count = min(last + 1, (first // sizes.GROUP + 1) * sizes.GROUP) - first
                first += count
                if not self._take_conv(conv, count):
                    return False
                if conv.finishes and first % sizes.GROUP == 0 and pools:
                    pools -= 1
                    if not self._take_pool(pool.command, 1):
                        return False
        return not pool or self._take_pool(pool.command, pools)

    def _next(self, command: Command, count: int, entries: int) -> np.ndarray | None:
        size = count * (1 + entries)
        problem = "its records have not been fetched"
        if not self._verdicts.require(size <= len(self.headers), "W5", command, problem):
            return None
        taken, self.headers = self.headers[: size : 1 + entries], self.headers[size:]
        return taken

    def _take_pool(self, command: Command, groups: int) -> bool:
        found = self._next(command, groups * sizes.GROUP, 0)
        problem = "pool records do not come after those of every 16 output channels"
        holds = (
            found is None or ((found["marker"] == 0xFFFF) & (found["flags"] == POOL_FLAGS)).all()
        )
        return self._verdicts.require(holds, "W6", command, problem) and found is not None

    def _take_conv(self, conv: ConvCommand, channels: int) -> bool:
        require, command, mode = self._verdicts.require, conv.command, conv.mode
        groups, entries = records.records_per_channel(mode, conv.inputs), records.BODY_ENTRIES[mode]
        found = self._next(command, channels * groups, entries)
        if found is None:
            return False
        framed = found["marker"] == 0xFFFF
        mixed = (framed & (found["flags"] == POOL_FLAGS)).any()
        framed &= (found["mode"] == mode) & (found["entries"] == entries)
        if not require(not mixed, "W6", command, "there are pool records among its own"):
            return False
        if not require(framed.all(), "W3", command, "its records are not those of its mode"):
            return False
        batch = sizes.BATCHES[mode]
        flags = np.full((groups, 1), CONV_FLAG)
        flags[0] |= RELU_FLAG * conv.has_stage("relu") | GAP_FLAG * conv.has_stage("gap")
        found = found.reshape(-1, groups, min(batch, channels))
        counted = (found["countdown"] == np.arange(batch, 0, -1)[: found.shape[2]]).all()
        holds = counted and (found["flags"] == flags).all() and not found["reserved"].any()
        require(holds, "W3", command, "the flags or the countdown of a record are wrong")
        require(_has_seen_shifts(mode, found), "W4", command, "no real record has such shifts")
        return True


def _has_seen_shifts(mode: int, headers: np.ndarray) -> bool:
    allowed = {records.DENSE: sizes.DENSE_SUM_SHIFTS, records.BYPASS: (0,), records.ADD: (0,)}
    fine = headers["fine_shift"]
    return bool(
        -sizes.MAX_FINE_GAIN <= fine.min() <= fine.max() <= 0
        and headers["relu"].max() >> 4 <= sizes.MAX_RELU_GAIN
        and set(np.unique(headers["sum_shift"]).tolist()) <= {*allowed.get(mode, sizes.SUM_SHIFTS)}
    )
