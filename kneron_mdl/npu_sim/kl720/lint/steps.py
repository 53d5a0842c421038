"""A stream as the linter reads it: steps between SYNCs, and the sizes that their commands imply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.isa import Command, execution_order
from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.features import CONVERT, POOLS
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.kl720.sizes import BY_COLUMN
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.npu_sim.steps import ENTRY, ceil_div
from kneron_mdl.parser.model import Model

# These only bound what real streams have used. The others keep data intact and units in step.
_ONLY_UNSEEN = ("S3", "S5", "C1", "C3", "C4", "C8", "P1", "W4")


@dataclass(frozen=True)
class Verdicts:
    """Reports broken rules by their numbers. Only a `certain` verdict can be an error."""

    faults: Faults
    certain: bool
    waived: Collection[str]

    def require(self, holds: object, rule: str, command: Command | None, problem: str) -> bool:
        """Note `problem` unless a condition holds, and return whether it does."""
        if not holds and rule not in self.waived:
            serious = self.certain and rule not in _ONLY_UNSEEN
            note = self.faults.error if serious else self.faults.warning
            note(command, f"rule {rule}: {problem}")
        return bool(holds)


class Area(NamedTuple):
    """A view, with the entries of each line that a command uses."""

    x: int
    y: int
    width: int
    lines: int
    entries: int

    @classmethod
    def of(cls, command: Command, view: str, elements: int) -> "Area":
        """The area of a view whose lines hold this many elements."""
        names = ("0.offset_x", "0.offset_y", "1.w", "1.h", "2.s")
        x, y, width, lines, step = (command[f"NMEM_{view}{name}"] for name in names)
        return cls(x, y, width, lines, elements * step)

    @property
    def columns(self) -> int:
        """How many columns of on-chip memory it takes."""
        return sizes.view_columns(self.lines, self.entries, max(self.width, 1))

    def column_numbers(self) -> np.ndarray:
        """Those columns, which wrap round."""
        return (self.x + np.arange(min(self.columns, COLUMNS))) % COLUMNS

    def overlaps(self, other: "Area") -> bool:
        """Whether the two share a column."""
        ahead = (other.x - self.x) % COLUMNS
        return ahead < self.columns or COLUMNS - ahead < other.columns


class ConvCommand:
    """A CONV command, with its sizes as (rows, columns)."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.mode = command["CONV.mode"]
        self.inputs = command["FMAP1.ch"]
        self.outputs = command["NEXT0.ch_end"] - command["NEXT0.ch_start"] + 1
        self.finishes = bool(command["CONV.full_ch"])
        self.in_passes = bool(command["CONV.ch_resume"]) or not self.finishes
        self.size = (command["FMAP0.row"], command["FMAP0.col"])
        self.crop_start = (command["FMCROP.row_st"], command["FMCROP.col_st"])
        self.crop = (
            command["FMOUT.row_out"] or self.size[0] - self.crop_start[0],
            command["FMOUT.col_out"] or self.size[1] - self.crop_start[1],
        )
        border = 2 * (self.mode in sizes.WINDOWED)
        self.sums = (
            self.crop[0] + command["ZPAD.t"] + command["ZPAD.b"] - border,
            self.crop[1] + command["ZPAD.l"] + command["ZPAD.r"] - border,
        )

    @property
    def is_known(self) -> bool:
        """Whether real streams have its mode and its width of data."""
        wide = self.command["CONV.oformat"] or self.command["CONV.16b"]
        return self.mode in sizes.BATCHES and not wide

    def has_stage(self, name: str) -> bool:
        """Whether "trim", "gap" or "relu" is on."""
        return bool(self.command["PCONV.en"] and self.command[f"PCONV.{name}"])

    @property
    def result(self) -> tuple[int, int]:
        """The size of what a finishing command stores."""
        if self.has_stage("gap"):
            return 1, 1
        if not self.has_stage("trim"):
            return self.sums
        down, across = self.command["TRIM.hm"], self.command["TRIM.w"] + 1
        return ceil_div(self.sums[0], down + (down < 2)), ceil_div(self.sums[1], across)

    @property
    def source(self) -> Area:
        """The tensor that it reads."""
        columns = self.size[1]
        elements = {records.CONV_RGBA: ceil_div(columns, 4), records.ADD: 2 * columns}
        return Area.of(self.command, "FM", elements.get(self.mode, columns))

    @property
    def destination(self) -> Area:
        """The tensor that a finishing command stores."""
        return Area.of(self.command, "ST", self.result[1])

    @property
    def has_partial_sums(self) -> bool:
        """Whether it adds up several blocks, in memory or with `sp`."""
        return self.is_known and sizes.has_partial_sums(self.mode, self.inputs, self.in_passes)

    @property
    def partial_sums(self) -> Area | None:
        """The on-chip memory that its partial sums need, if any."""
        if not self.has_partial_sums or self.command["CONV.sp"]:
            return None
        columns = self.sums[1] * max(self.command["NMEM_FM2.s"], 1)  # before any stride
        return Area.of(self.command, "PS", sizes.partial_sum_entries(self.mode, columns))


class PfuncCommand:
    """A PFUNC command: a pool, or else a conversion to 16W1C8B."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.pools = command["PFUNC.mode"] != CONVERT
        self.channels = command["PFMAP1.ch"]
        self.size = rows, columns = command["PFMAP0.row"], command["PFMAP0.col"]
        self.planes = ceil_div(self.channels, sizes.GROUP) if self.pools else self.channels
        self.window = POOLS.get((command["PFUNC.mode"], command["POOL.mode"]))
        self.source = Area.of(command, "PI", columns)
        self.rows, elements = rows, ceil_div(columns, ENTRY)
        if self.window:
            size, stride = self.window
            self.rows = (rows + command["PZPAD.t"] + command["PZPAD.b"] - size) // stride + 1
            elements = (columns + command["PZPAD.l"] + command["PZPAD.r"] - size) // stride + 1
        self.destination = Area.of(command, "PO", elements)

    @property
    def is_known(self) -> bool:
        """Whether these sizes are what it reads and writes."""
        command = self.command
        if self.window:
            return command["PFUNC"] == command["PFUNC.mode"] > 0 and not command["PFMCROP"]
        return command["PFUNC"] == BY_COLUMN << 8 | CONVERT

    @property
    def is_seen(self) -> bool:
        """Whether real streams have its mode too."""
        return self.is_known and self.window in (None, (2, 2))


class TransferCommand:
    """An RDMA or a WDMA."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.bank = command.arguments["bank"]
        self.unit = unit = f"{command.name}{min(self.bank, 2)}"
        outside, inside = ("SRC", "DST") if command.name == "RDMA" else ("DST", "SRC")
        self.numbers = [command[f"{unit}_{outside}{number}"] for number in range(4)]
        self.start, self.line_pitch, self.plane_pitch, self.length = self.numbers
        self.planes, self.lines = command[f"{unit}_BLK0.ch"], command[f"{unit}_BLK1.line"]
        self.on_chip_fields = command[f"{unit}_{inside}"]
        self.area = Area.of(command, command.name, self.length // ENTRY)

    @property
    def end(self) -> int:
        """The offset after its last byte in DRAM."""
        last_line = (self.planes - 1) * self.plane_pitch + (self.lines - 1) * self.line_pitch
        return self.start + last_line + self.length

    def line_starts(self) -> np.ndarray:
        """The offset in DRAM of each line, in rising order."""
        planes, lines = np.arange(self.planes)[:, None], np.arange(self.lines)
        return np.sort(self.start + planes * self.plane_pitch + lines * self.line_pitch, axis=None)


@dataclass
class Step:
    """Everything between two SYNCs."""

    opener: Command | None
    commands: list[Command] = field(default_factory=list)
    closer: Command | None = None

    def named(self, name: str) -> list[Command]:
        """Its commands of one kind."""
        return [command for command in self.commands if command.name == name]

    @cached_property
    def convs(self) -> list[ConvCommand]:
        """Its CONV commands, which should be one layer."""
        return list(map(ConvCommand, self.named("CONV")))

    @cached_property
    def pfuncs(self) -> list[PfuncCommand]:
        """Its PFUNC commands, of which there should be at most one."""
        return list(map(PfuncCommand, self.named("PFUNC")))

    @cached_property
    def loads(self) -> list[TransferCommand]:
        """Its RDMAs."""
        return list(map(TransferCommand, self.named("RDMA")))

    @cached_property
    def stores(self) -> list[TransferCommand]:
        """Its WDMAs, of which there should be at most one."""
        return list(map(TransferCommand, self.named("WDMA")))

    @cached_property
    def is_known(self) -> bool:
        """Whether it is known what each of its commands reads and writes."""
        waits = self.closer is not None and self.closer.arguments["wfc"]
        others = any(command.name == "?" or command["DMAFT.en"] for command in self.commands)
        units: Sequence[ConvCommand | PfuncCommand] = (*self.convs, *self.pfuncs)
        return not waits and not others and all(unit.is_known for unit in units)


def is_barrier(sync: Command | None) -> bool:
    """Whether this is the SYNC `bar`, which waits for all five queues."""
    return sync is not None and not any(sync.arguments[kind] for kind in ("abcd", "ab", "wfc"))


def read_steps(model: Model) -> list[Step]:
    """The steps in the order in which they run. The last has no closing SYNC."""
    steps = [Step(None)]
    for command in execution_order(model.target, model.commands):
        if command.name == "SYNC":
            steps[-1].closer = command
            steps.append(Step(command))
        else:
            steps[-1].commands.append(command)
    return steps
