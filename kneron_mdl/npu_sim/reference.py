"""The reference engine: one command at a time, on modelled on-chip memory."""

from collections.abc import Callable, Iterator

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.graph import FixedFinish
from kneron_mdl.npu_sim.dram import Dram
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import ENTRY, Compute, DramCopy, NmemTensor, Stop, Transfer
from kneron_mdl.parser.model import Model

# Called for each step that stores: with its (C, H, W) result, or the entries it writes to DRAM.
Observer = Callable[[Compute | Transfer, np.ndarray], None]


class ReferenceEngine:
    """The definition of what a model computes. Making one checks every command."""

    def __init__(self, model: Model, rules: Rules | None = None) -> None:
        self._rules = rules or Rules()
        self._shifts = self._rules.shifts()
        self._steps = decode(model, self._rules).steps
        self._entry_count = find_chip(model.target).nmem_bytes // ENTRY

    def run(self, dram: Dram, observe: Observer | None = None) -> Iterator[None]:
        """Run the model on `dram`, yielding at each stop for a CPU knot."""
        nmem = np.zeros((self._entry_count, ENTRY), np.uint8)
        partial = np.zeros((), np.int64)
        for step in self._steps:
            stored = None
            if isinstance(step, Stop):
                yield
                continue
            if isinstance(step, DramCopy):
                dram.copy(step.sources, step.targets, step.length)
                continue
            if isinstance(step, Transfer):
                stored = _transfer(step, nmem, dram)
            else:
                sums = self._sums(step, nmem, partial if step.resumes else np.zeros((), np.int64))
                if not step.finishes:
                    partial = sums
                elif step.result:
                    stored = self._finish(step, sums)
                    _write(nmem, step.result, stored)
            if observe and stored is not None:
                observe(step, stored)

    def _sums(self, step: Compute, nmem: np.ndarray, partial: np.ndarray) -> np.ndarray:
        rows, columns = step.crop
        operands = [_read(nmem, place)[None, :, rows, columns] for place in step.operands]
        if step.resample:
            operands = [step.resample.evaluate(operands)]
        blocks = step.layer.block_sums(operands)
        if self._rules.narrowing == "block":
            return step.finish.accumulate(blocks, self._shifts, partial)
        exact = sum(blocks, np.zeros(()))
        if self._rules.narrowing == "command":
            return step.finish.accumulate([exact], self._shifts, partial)
        exact = exact + partial
        return step.finish.accumulate([exact], self._shifts) if step.finishes else exact

    def _finish(self, step: Compute, sums: np.ndarray) -> np.ndarray:
        rows, columns = step.keep
        result = step.finish.apply(sums[:, :, rows, columns], self._shifts)
        if step.activation:
            finish = step.activation.finish
            assert isinstance(finish, FixedFinish)
            result = finish.apply(result.astype(np.int64), self._shifts)
        # Storing keeps the order of values, so the maximum may be taken afterwards.
        return (step.pool.evaluate([result]) if step.pool else result)[0]


def reference_engine(model: Model, rules: Rules | None = None) -> ReferenceEngine:
    return ReferenceEngine(model, rules)


def _transfer(step: Transfer, nmem: np.ndarray, dram: Dram) -> np.ndarray | None:
    outside, inside = step.entries()
    memory = dram.entries_from(step.address)
    if not step.to_dram:
        nmem[inside] = memory[outside]
        return None
    moved = memory[outside] = nmem[inside]
    return moved


def _unpack(entries: np.ndarray, place: NmemTensor) -> np.ndarray:
    """Whole entries as (C, H, W), padding included."""
    packing = place.packing
    if packing.span == 2:
        low, high = entries[:, :, 0::2], entries[:, :, 1::2]
        entries = np.stack([low << 1, high], axis=-1)
    groups, rows, count = entries.shape[:3]
    values = entries.view(packing.dtype).reshape(groups, rows, count, packing.columns, -1)
    return values.transpose(0, 4, 1, 2, 3).reshape(-1, rows, count * packing.columns)


def _read(nmem: np.ndarray, place: NmemTensor) -> np.ndarray:
    channels, _, columns = place.shape
    return _unpack(nmem[place.entries()], place)[place.first_lane :][:channels, :, :columns]


def _write(nmem: np.ndarray, place: NmemTensor, tensor: np.ndarray) -> None:
    entries = place.entries()
    whole = _unpack(nmem[entries], place).copy()
    if not place.shares_entries:
        whole[:] = 0
    channels, rows, columns = tensor.shape
    whole[place.first_lane : place.first_lane + channels, :, :columns] = tensor
    groups, packing = len(entries), place.packing
    by_entry = whole.reshape(groups, packing.channels, rows, -1, packing.columns)
    data = np.ascontiguousarray(by_entry.transpose(0, 2, 3, 4, 1)).view(np.uint8)
    if packing.span == 2:
        data = np.concatenate([data[..., 0::2] >> 1, data[..., 1::2]], axis=-1)
    nmem[entries] = data.reshape(*entries.shape, ENTRY)
