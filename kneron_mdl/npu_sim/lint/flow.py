"""Follows which entries of DRAM and on-chip memory hold data, to find reads that come too soon."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.graph import Conv, Dense
from kneron_mdl.npu_sim.dram import buffer_range
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.npu_sim.steps import (
    ENTRY,
    NO_ENTRY,
    Compute,
    Gather,
    NmemTensor,
    Step,
    Transfer,
    ceil_div,
    computations,
)
from kneron_mdl.parser.model import Model, Tensor

# A transfer may carry along entries that nothing has filled, such as the end of a last strip.
_UNTOUCHED, _JUNK, _DATA = 0, 1, 2


class Access(NamedTuple):
    """Entries that a command touches."""

    in_dram: bool
    writes: bool
    entries: np.ndarray


class Flow:
    """`rules` is the module `lint` in the chip's folder, if it has one."""

    def __init__(self, model: Model, faults: Faults, rules: ModuleType | None) -> None:
        self._model, self._faults, self._rules = model, faults, rules
        self._buffers = buffer_range(model)
        self._dram = np.zeros(len(self._buffers) // ENTRY, np.uint8)
        self._chip = np.zeros(find_chip(model.target).nmem_bytes // ENTRY, np.uint8)
        self._knots = iter(model.cpu_knots)
        for tensor in (*model.inputs, *model.constants):
            self._entries_of(tensor)[:] = _DATA

    def run(self, command: Command, step: Step) -> list[Access]:
        """Follow one command, and return what it touches."""
        if isinstance(step, Transfer):
            return self._transfer(command, step)
        if isinstance(step, Gather):
            sources, targets = step.sources() // ENTRY, step.targets() // ENTRY
            self._chip[targets] = _DATA
            return [Access(False, False, sources), Access(False, True, targets)]
        parts = computations(step)
        reads = [access for part in parts for access in self._reads(command, part)]
        if self._rules:
            self._rules.spoil_scratch(command, self._chip, _JUNK)
        written = [part.result.entries() for part in parts if part.result]
        for entries in written:
            self._chip[entries] = _DATA
        return reads + [Access(False, True, entries) for entries in written]

    def stop(self, command: Command) -> None:
        """Follow the next CPU knot."""
        knot = next(self._knots)
        for tensor in knot.inputs:
            self._expect_data(
                command, tensor, "the knot that runs here reads bytes that nothing wrote"
            )
        for tensor in knot.outputs:
            self._entries_of(tensor)[:] = _DATA
        if self._rules and not self._rules.KEEPS_MEMORY_AT_STOP:
            self._chip[:] = _UNTOUCHED

    def end(self, command: Command) -> None:
        """Check that the outputs are complete."""
        for tensor in self._model.outputs:
            self._expect_data(command, tensor, "the model ends before an output is complete")

    def _entries_of(self, tensor: Tensor) -> np.ndarray:
        first = (tensor.address - self._buffers.start) // ENTRY
        if tensor.address not in self._buffers:  # a constant among the weights
            return np.full(1, _DATA, np.uint8)
        return self._dram[first : first + ceil_div(tensor.size, ENTRY)]

    def _expect_data(self, command: Command, tensor: Tensor, problem: str) -> None:
        if missing := np.count_nonzero(self._entries_of(tensor) != _DATA):
            detail = f"{missing * ENTRY} of the {tensor.size} bytes at {tensor.address:#x}"
            self._faults.error(command, problem, detail)

    def _transfer(self, command: Command, step: Transfer) -> list[Access]:
        outside, inside = step.entries()
        outside = outside + (step.address - self._buffers.start) // ENTRY
        if step.to_dram:
            moved = self._chip[inside]
            if moved.max() != _DATA:
                self._faults.error(command, "it stores on-chip memory that nothing wrote")
                moved[:] = _DATA  # one report is enough
            self._dram[outside] = np.maximum(moved, _JUNK)
        else:
            moved = self._dram[outside]
            if moved.min() == _UNTOUCHED:
                address = self._buffers.start + ENTRY * int(outside[moved == _UNTOUCHED].min())
                self._faults.error(command, "it loads DRAM that nothing wrote", f"at {address:#x}")
                moved[:] = _DATA
            self._chip[inside] = moved
        return [Access(True, step.to_dram, outside), Access(False, not step.to_dram, inside)]

    def _reads(self, command: Command, step: Compute) -> Iterator[Access]:
        for place in step.operands:
            entries = _cropped(step, place)
            unfilled = ((self._chip[entries] != _DATA) & (entries != NO_ENTRY)).any(axis=(1, 2))
            if unfilled.any() and (unfilled & _weighted_groups(step, place)).any():
                self._faults.error(command, "it reads on-chip memory that nothing wrote")
            yield Access(False, False, entries[entries != NO_ENTRY])


def _cropped(step: Compute, place: NmemTensor) -> np.ndarray:
    rows, columns = step.crop
    return place.entries()[:, rows, columns if place.packing.columns == 1 else slice(None)]


def _weighted_groups(step: Compute, place: NmemTensor) -> np.ndarray:
    """For each group of input channels, whether it affects the result: padding has no weights."""
    used = np.zeros(place.packing.grid(place.shape)[0] * place.packing.channels, bool)
    layer = step.layer
    if isinstance(layer, Dense) or (isinstance(layer, Conv) and layer.groups == 1):
        weights = layer.weights.reshape(*layer.weights.shape[:2], -1)
        used[: weights.shape[1]] = np.asarray(weights.any(axis=(0, 2)))[: len(used)]
    else:
        used[:] = True
    return np.asarray(used.reshape(-1, place.packing.channels).any(axis=1))
