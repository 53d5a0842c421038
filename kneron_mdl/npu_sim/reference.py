"""The reference engine: one command at a time, on modelled on-chip memory."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.graph import FixedFinish
from kneron_mdl.npu_sim.dram import Dram
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import (
    ALL_LANES,
    ENTRY,
    Compute,
    DramCopy,
    Gather,
    NmemTensor,
    Step,
    Stop,
    Transfer,
    computations,
)
from kneron_mdl.parser.model import Model

# Called for each step or core that stores: with its (C, H, W) result, or the bytes that it moves.
Observed = Compute | Transfer | Gather
Observer = Callable[[Observed, np.ndarray], None]


class ReferenceEngine:
    """The definition of what a model computes. Making one checks every command."""

    def __init__(self, model: Model, rules: Rules | None = None) -> None:
        self._rules = rules or Rules()
        self._shifts = self._rules.shifts()
        self._steps = decode(model, self._rules).steps
        self._entry_count = find_chip(model.target).nmem_bytes // ENTRY

    def run(self, dram: Dram, observe: Observer | None = None) -> Iterator[None]:
        """Run the model on `dram`, yielding at each stop for a CPU knot."""
        return (None for step in self.each_step(dram, observe) if isinstance(step, Stop))

    def each_step(self, dram: Dram, observe: Observer | None = None) -> Iterator[Step]:
        """Run the model on `dram`, yielding every step once it is done."""
        nmem = np.zeros((self._entry_count + 1, ENTRY), np.uint8)  # NO_ENTRY finds the last
        partial: dict[int, np.ndarray] = {}  # by core
        for step in self._steps:
            stored: Sequence[tuple[Observed, np.ndarray | None]] = ()
            if isinstance(step, DramCopy):
                dram.copy(step.sources, step.targets, step.length)
            elif isinstance(step, Transfer):
                stored = [(step, _transfer(step, nmem, dram))]
            elif isinstance(step, Gather):
                stored = [(step, _gather(step, nmem.reshape(-1)))]
            else:
                stored = self._compute(computations(step), nmem, partial)
            for part, values in stored:
                if observe and values is not None:
                    observe(part, values)
            yield step

    def _compute(
        self, parts: Sequence[Compute], nmem: np.ndarray, partial: dict[int, np.ndarray]
    ) -> list[tuple[Compute, np.ndarray]]:
        start = np.zeros((), np.int64)
        sums = [self._sums(x, nmem, partial[x.core] if x.resumes else start) for x in parts]
        stored = []
        for step, own in zip(parts, sums, strict=True):
            if not step.finishes:
                partial[step.core] = own
            elif step.result:
                stored.append((step, self._finish(step, own)))
                _write(nmem, step.result, stored[-1][1])
        return stored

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
        shifts = self._rules.shifts(step.unit, step.finish.bits)
        result = step.finish.apply(sums[:, :, rows, columns], shifts)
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


def _gather(step: Gather, nmem_bytes: np.ndarray) -> np.ndarray:
    moved = nmem_bytes[step.targets()] = nmem_bytes[step.sources()]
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
    data = data.reshape(*entries.shape, ENTRY)
    if place.lanes != ALL_LANES:
        data = np.where(place.lanes >> np.arange(ENTRY) & 1, data, nmem[entries])
    nmem[entries] = data
