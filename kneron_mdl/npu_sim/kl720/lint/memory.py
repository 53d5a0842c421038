"""Rules M, D and Q6: where tensors lie on the chip, and what transfers move."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.lint.steps import Area, ConvCommand, Step, TransferCommand, Verdicts
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.steps import ENTRY, ceil_div
from kneron_mdl.parser.model import Model

_BUFFERS = {"RDMA": {0: "work", 2: "input"}, "WDMA": {0: "work", 1: "output"}}
_LATER = 0  # the queue of the loads for a later step


class _Use(NamedTuple):
    command: Command
    area: Area
    lines: int  # up to the last that the command touches
    writes: bool


def check(model: Model, steps: Sequence[Step], verdicts: Verdicts) -> None:
    """Note what breaks the rules M1 to M4, D1 and Q6."""
    written: dict[int, Area] = {}  # by their first columns
    all_known = all(step.is_known for step in steps)
    for step in steps:
        for transfer in (*step.loads, *step.stores):
            _check_transfer(model, transfer, verdicts)
        if not step.is_known:
            continue
        uses = list(_uses(step))
        for use in uses:
            _check_view(use, verdicts)
            if all_known:
                _check_same_view(use, written, verdicts)
        _check_results(step, verdicts)
        for conv in step.convs:
            _check_partial_sums(conv, verdicts)
        _check_later_loads(step, uses, verdicts)


def _uses(step: Step) -> Iterator[_Use]:
    def moved(transfer: TransferCommand, writes: bool) -> _Use:
        return _Use(transfer.command, transfer.area, transfer.planes * transfer.lines, writes)

    later = [load for load in step.loads if load.command.arguments["queue"] == _LATER]
    yield from (moved(load, True) for load in step.loads if load not in later)
    for conv in step.convs:
        command = conv.command
        lines = command["FMAP2.line"] + ceil_div(conv.inputs, sizes.GROUP) * conv.size[0]
        # A dense layer reads on past the end of its input, where its weights are zero.
        lines = 0 if conv.mode == records.DENSE else lines * (1 + command["NMEM_FM2.l"])
        yield _Use(command, conv.source, lines, False)
        if conv.finishes:
            lines = ceil_div(command["NEXT0.ch_end"] + 1, sizes.GROUP) * conv.result[0]
            yield _Use(command, conv.destination, lines, True)
    for pfunc in step.pfuncs:
        lines = ceil_div(pfunc.channels, sizes.GROUP) * pfunc.size[0]
        yield _Use(pfunc.command, pfunc.source, lines, False)
        yield _Use(pfunc.command, pfunc.destination, pfunc.planes * pfunc.rows, True)
    yield from (moved(store, False) for store in step.stores)
    yield from (moved(load, True) for load in later)


def _check_view(use: _Use, verdicts: Verdicts) -> None:
    command, area, lines, _ = use
    holds = area.y == 0 and area.x < COLUMNS and area.width and lines <= area.lines
    problem = "a view is misplaced, too low for its tensor, or larger than the chip's memory"
    verdicts.require(holds and area.columns <= COLUMNS, "M1", command, problem)


def _check_same_view(use: _Use, written: dict[int, Area], verdicts: Verdicts) -> None:
    command, area, _, writes = use
    if writes:
        if written.get(area.x) != area:
            for x in [x for x, old in written.items() if old.overlaps(area)]:
                del written[x]
        written[area.x] = area
    else:
        old = written.get(area.x)
        same_folds = old and (area.entries <= area.width or old.lines == area.lines)
        problem = "it reads a tensor through another view than it was written with"
        verdicts.require(old and old.width == area.width and same_folds, "M2", command, problem)


def _check_results(step: Step, verdicts: Verdicts) -> None:
    problem = "its result overlaps another tensor of its step, and not in place"
    used = []
    for conv in step.convs:
        used += [conv.source, *filter(None, [conv.partial_sums])]
        if conv.finishes:
            source, result = conv.source, conv.destination
            same_view = conv.mode in (records.BYPASS, records.SCALE) and source == result
            unpadded = conv.mode == records.DEPTHWISE and not conv.command["ZPAD"]
            in_place = source.x == result.x and (same_view or unpadded)
            scratch = conv.partial_sums and conv.partial_sums.overlaps(result)
            apart = in_place or not result.overlaps(source)
            verdicts.require(apart and not scratch, "M3", conv.command, problem)
    for pfunc in step.pfuncs:
        result = pfunc.destination
        in_place = pfunc.pools and result.x == pfunc.source.x and result.entries <= result.width
        others = [x for x in (*used, pfunc.source) if not (in_place and x.x == result.x)]
        verdicts.require(not any(map(result.overlaps, others)), "M3", pfunc.command, problem)


def _check_partial_sums(conv: ConvCommand, verdicts: Verdicts) -> None:
    if area := conv.partial_sums:
        rows = conv.sums[0] * (1 + conv.command["NMEM_FM2.l"])
        holds = area.width and area.width % 4 == 0 and area.lines >= rows
        problem = "its view for partial sums is too small, of a wrong width, or overlaps its input"
        verdicts.require(holds and not area.overlaps(conv.source), "M4", conv.command, problem)


def _check_transfer(model: Model, transfer: TransferCommand, verdicts: Verdicts) -> None:
    command = transfer.command
    name = _BUFFERS[command.name].get(transfer.bank)
    if not verdicts.require(name, "D1", command, f"it uses bank {transfer.bank}") or name is None:
        return
    size = model.segments[name].size + (model.spare_bytes if name == "work" else 0)
    whole = not any(number % ENTRY for number in transfer.numbers)
    filled = transfer.planes and transfer.lines and transfer.length
    problem = f"it is empty, not in whole entries, or leaves the {name} buffer"
    verdicts.require(whole and filled and transfer.end <= size, "D1", command, problem)
    adjoining = transfer.planes == 1 or command[f"{transfer.unit}_BLK0.line_c"] == transfer.lines
    plain = not transfer.on_chip_fields and command[f"NMEM_{command.name}2"] == 1
    problem = "it skips lines or entries of on-chip memory"
    verdicts.require(adjoining and plain, "D1", command, problem)


def _check_later_loads(step: Step, uses: Sequence[_Use], verdicts: Verdicts) -> None:
    for load in step.loads:
        command = load.command
        if any(_share_dram(load, store) for store in step.stores):
            verdicts.require(False, "Q6", command, "it reads what a WDMA of its step writes")
        if command.arguments["queue"] == _LATER:
            others = [use.area for use in uses if use.command.name != "RDMA"]
            others += filter(None, (conv.partial_sums for conv in step.convs))
            problem = "it loads for a later step into memory that its own step uses"
            verdicts.require(not any(map(load.area.overlaps, others)), "Q6", command, problem)


def _share_dram(load: TransferCommand, store: TransferCommand) -> bool:
    """Whether a load that runs beside a store reads bytes that the store writes."""
    beside = load.command.arguments["queue"] == _LATER
    if not beside or load.bank or store.bank or load.end <= store.start or store.end <= load.start:
        return False
    if max(load.planes * load.lines, store.planes * store.lines) > COLUMNS * 32:
        return False  # it does not fit on the chip, which rule M1 says
    reads, writes = load.line_starts(), store.line_starts()
    first = np.searchsorted(writes, reads - store.length, side="right")
    return bool((first < np.searchsorted(writes, reads + load.length)).any())
