"""The KL520's rules that can be read from the registers alone, without the weights."""

import numpy as np

from kneron_mdl.npu_sim.isa import Command, execution_order, instruction_set, words
from kneron_mdl.npu_sim.kl520 import records
from kneron_mdl.npu_sim.kl520.features import CONVOLUTIONS, transfer_fields
from kneron_mdl.npu_sim.kl520.nmem import COLUMNS, ROWS, BankView
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.npu_sim.steps import ENTRY, ceil_div
from kneron_mdl.parser.model import Model

_INPUT_SET = 2

KEEPS_MEMORY_AT_STOP = False  # real streams load everything again after a stop


def check(model: Model, faults: Faults) -> None:
    """Note every broken rule in `faults`."""
    _check_words(model, faults)
    queued, in_use = 0, False
    for command in execution_order(model.target, model.commands):
        if command.name == "SYNC":
            in_use = False
        elif command.name == "GETW":
            if in_use:
                faults.error(
                    command,
                    "it restarts the weight queue while a CONV may still read it",
                    "no SYNC between",
                )
            if queued > 0:
                faults.warning(
                    command, "the weights fetched before were not used up", f"{queued} bytes"
                )
            queued = command["GETW1.len"]
        elif command.name == "CONV":
            taken = _weight_bytes(command)
            queued, in_use = queued - taken, in_use or taken > 0
            _check_views(command, faults)
        elif command.name in ("RDMA", "WDMA"):
            _check_buffer(model, command, faults)
        elif command.name == "INTR" and queued > 0:
            faults.warning(
                command, "the weights fetched before were not used up", f"{queued} bytes"
            )
            queued = 0


def spoil_scratch(command: Command, memory: np.ndarray, mark: int) -> None:
    """Put `mark` into the items of `memory`, one for each entry, that partial sums overwrite."""
    if view := _scratch_of(command):
        columns = _columns(view)
        memory.reshape(2, ROWS, COLUMNS)[view.bank - 1, :, columns.start : columns.stop] = mark


def _scratch_of(command: Command) -> BankView | None:
    """Where a convolution keeps its partial sums, if that is within a bank."""
    view = BankView.of(command, "PS")
    is_sound = view.bank in (1, 2) and _columns(view).stop <= COLUMNS
    return view if command["CONV.mode"] in CONVOLUTIONS and is_sound else None


def _columns(view: BankView) -> range:
    return range(view.offset_x, view.offset_x + ceil_div(view.h * view.strips, ROWS) * view.w)


def _overlap(one: BankView, other: BankView) -> bool:
    a, b = _columns(one), _columns(other)
    return one.bank == other.bank and max(a.start, b.start) < min(a.stop, b.stop)


def _check_words(model: Model, faults: Faults) -> None:
    isa = instruction_set(model.target)
    limit = isa.register("CLEN")[1].mask
    if len(model.commands) > limit:
        faults.error(
            None, "the stream is too long for the NPU", f"{len(model.commands)} bytes, over {limit}"
        )
    for word in dict.fromkeys(words(model.commands)):
        if isa.is_write(word) and (fields := isa.decode_write(word)):
            name = isa.registers[fields["half"] >> 1].owner
            if fields["queue"] != isa.default_queue.get(name, 0):
                problem = "a register is written on another queue than the command that reads it"
                faults.error(None, problem, f"{name} on queue {fields['queue']}")


def _output_channels(command: Command) -> int:
    return command["NEXT0.ch_end"] - command["NEXT0.ch_start"] + 1


def _weight_bytes(command: Command) -> int:
    if not (command["CONV.en"] or command["PCONV.en"]):
        return 0
    mode = command["CONV.mode"]
    special = {records.DEPTHWISE: 1, records.DENSE: command["FMAP0.row"] * command["FMAP0.col"]}
    return _output_channels(command) * records.record_size(
        mode, special.get(mode, command["FMAP1.ch"])
    )


def _check_views(command: Command, faults: Faults) -> None:
    mode = command["CONV.mode"]
    source, sums, result = (BankView.of(command, name) for name in ("FM", "PS", "ST"))
    if mode in (records.PASS8, records.PASS16):
        source = sums
    if mode == records.ADD:
        if _overlap(result, sums) or (_overlap(result, source) and result != source):
            faults.error(command, "an add may overwrite only its first operand, entry for entry")
    elif command["STORE.en"] and _overlap(result, source):
        faults.error(command, "its result overwrites its input while that is being read")
    if mode in CONVOLUTIONS:
        _check_scratch(command, faults, source, result)


def _check_scratch(command: Command, faults: Faults, source: BankView, result: BankView) -> None:
    scratch = _scratch_of(command)
    if scratch is None:
        faults.error(command, "its area for partial sums is not within on-chip memory")
        return
    if _overlap(scratch, source) or _overlap(scratch, result):
        detail = (
            f"columns {scratch.offset_x} to {_columns(scratch).stop - 1} of bank {scratch.bank}"
        )
        faults.error(command, "its partial sums overwrite its input or its result", detail)
    rows = command["FMAP0.row"] + command["ZPAD.t"] + command["ZPAD.b"]
    columns = command["FMAP0.col"] + command["ZPAD.l"] + command["ZPAD.r"]
    lines = rows * (_output_channels(command) if command["CONV.ps_och"] else 1)
    entries = ceil_div(2 * columns, ENTRY)
    if scratch.h < lines or scratch.w * scratch.strips < entries:
        detail = (
            f"{scratch.h} lines of {scratch.w * scratch.strips} entries, for {lines} of {entries}"
        )
        faults.error(command, "its area for partial sums is too small", detail)


def _check_buffer(model: Model, command: Command, faults: Faults) -> None:
    """The firmware may move the input, so it is read through its own register set only."""
    if (command.name, command.arguments["bank"]) not in (
        ("RDMA", 0),
        ("RDMA", _INPUT_SET),
        ("WDMA", 0),
    ):
        return
    address, pitch, length, rows = transfer_fields(command)
    names = ["work", "output"]
    if command.arguments["bank"] == _INPUT_SET:
        address, names = address + model.segments["input"].address, ["input"]
    end = address + (rows - 1) * pitch + length
    for name in names:
        segment = model.segments[name]
        size = segment.size + (model.spare_bytes if name == "work" else 0)
        if segment.address <= address and end <= segment.address + size:
            return
    note = faults.error if command.name == "WDMA" else faults.warning
    note(command, f"it leaves the {' or '.join(names)} buffer", f"{address:#x} to {end:#x}")
