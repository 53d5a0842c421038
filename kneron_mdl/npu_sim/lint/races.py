"""Finds commands that may run at the same time and touch the same memory.

Each queue runs in order, and the queues run side by side. A SYNC waits for all of them, and a
KL720 command can be told to follow another unit. This is inferred from the real streams.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.npu_sim.dram import buffer_range
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.npu_sim.lint.flow import Access
from kneron_mdl.npu_sim.steps import ENTRY
from kneron_mdl.parser.model import Model

_FOLLOWS = {"after_conv": "CONV", "after_pfunc": "PFUNC", "after_wdma": "WDMA"}


class Races:
    """Commands are numbered from 1. Each queue knows up to which number the others are done."""

    def __init__(self, model: Model, faults: Faults) -> None:
        self._faults = faults
        self._sizes = {
            True: len(buffer_range(model)) // ENTRY,
            False: find_chip(model.target).nmem_bytes // ENTRY,
        }
        self._commands: list[Command] = []
        self._finished = 0  # by the latest barrier
        self._known: dict[int, dict[int, int]] = defaultdict(dict)
        self._latest: dict[str, dict[int, int]] = {}  # by unit: what its latest command comes after
        # By queue, memory and kind of access: the last command to touch each entry.
        self._touched: dict[tuple[int, bool, bool], np.ndarray] = {}

    def barrier(self) -> None:
        """Note that all commands so far have finished."""
        self._finished = len(self._commands)

    def interrupt(self, command: Command) -> None:
        """Check that nothing is still running when the CPU takes over."""
        if self._finished < len(self._commands):
            problem = "the CPU is interrupted while the NPU may still be writing"
            self._faults.error(command, problem, "no SYNC after the last command")

    def start(self, command: Command, accesses: Sequence[Access]) -> None:
        """Check a command against those that may still be running, and note what it touches."""
        self._commands.append(command)
        queue, number = command.arguments["queue"], len(self._commands)
        known = self._known[queue]
        for flag, unit in _FOLLOWS.items():
            if command.arguments.get(flag):
                for other, count in self._latest.get(unit, {}).items():
                    known[other] = max(known.get(other, 0), count)
        for access in accesses:
            self._check(command, access, known)
        for in_dram, writes, entries in accesses:
            key = (queue, in_dram, writes)
            if key not in self._touched:
                self._touched[key] = np.zeros(self._sizes[in_dram], np.int32)
            self._touched[key][entries] = number
        known[queue] = number
        self._latest[command.name] = dict(known)

    def _check(self, command: Command, access: Access, known: dict[int, int]) -> None:
        for (queue, in_dram, writes), numbers in self._touched.items():
            settled = max(self._finished, known.get(queue, 0))
            if in_dram != access.in_dram or not (writes or access.writes):
                continue
            if self._known[queue].get(queue, 0) <= settled:
                continue
            if (number := int(numbers[access.entries].max(initial=0))) > settled:
                rival = self._commands[number - 1]
                memory = "DRAM" if in_dram else "on-chip memory"
                problem = (
                    f"it shares {memory} with a command on another queue, with no SYNC between"
                )
                self._faults.error(command, problem, f"{rival.name} at {rival.offset:#x}")
