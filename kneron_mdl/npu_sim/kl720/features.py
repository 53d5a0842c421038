"""Which KL720 field values are known."""

import math
from functools import cache

from kneron_mdl.npu_sim.decoder import Decoder
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720.records import (
    ADD,
    BATCH,
    BODY_ENTRIES,
    BYPASS,
    CONV1,
    CONV3,
    CONV_RGBA,
    DENSE,
    GROUPED,
    RESIZING,
    UPSAMPLE_COLUMNS,
    UPSAMPLE_ROWS,
    ZERO_FILL,
)
from kneron_mdl.npu_sim.steps import BY_CHANNEL, BY_CHANNEL_15, BY_COLUMN, BY_COLUMN_16, ENTRY

CONVERT, POOL_2X2 = 1, 5
MAXIMUM, MINIMUM, AVERAGE = range(3)  # POOL.op
RELU, LEAKY, PRELU, RELU6 = range(4)  # RELU.mode
# For each PFUNC.mode and POOL.mode that go together: the window and the stride.
POOLS = {
    **{(0, 1): (2, 1), (0, 2): (2, 2), (0, 3): (3, 1), (0, 4): (3, 2), (0, 5): (3, 3)},
    **{(4, 6): (2, 1), (5, 2): (2, 2), (6, 7): (3, 1), (7, 8): (3, 2), (8, 5): (3, 3)},
}
PACKINGS = (BY_CHANNEL, BY_CHANNEL_15, BY_COLUMN, BY_COLUMN_16)  # by PFUNC's format numbers
COPY_READ, COPY_WRITE = 2, 3  # `dm` and `sm` of a copy within DRAM

# What the vendor's compiler calls the modes that no real file uses.
_CONV_MODES = {
    2: "3x3 on 8 channels",
    3: "3x3 on 4 channels",
    4: "3x3 on 2 channels",
    8: "zero-fill deconvolution",
    10: "matrix product",
    11: "product",
    12: "square",
    13: "horizontal upsampling",
    14: "vertical upsampling",
    17: "channel accumulation",
}
_RELU_MODES = {2: "PReLU", 3: "ReLU6", 4: "sigmoid", 5: "tanh"}
_PFUNC_MODES = {2: "pattern", 3: "weights to feature map"}
_POOL_OPERATIONS = ("maximum", "minimum", "average")
_FORMATS = dict(enumerate(("1W16C8B", "1W16C8BHL", "16W1C8B", "8W1C16B")))
_BATCHES = {CONV1: BATCH, DENSE: BATCH, CONV_RGBA: 4, 2: 2, 3: 4, 4: 8}


def check(notes: Decoder, command: Command) -> None:
    """Note what is unknown, unconfirmed or inferred about a command."""
    notes.unknown(f"the flag of {command.name}", command.arguments.get("flag"))
    if command.name == "GETW":
        notes.expect_zero(["GETW4.base"])
        notes.unknown(
            "a refetch that moves the write position",
            command.arguments["refetch"] and command["GETW3.wptr"],
        )
    elif command.name == "CONV":
        _check_conv(notes, command)
    elif command.name == "PFUNC":
        _check_pfunc(notes, command)
    else:
        _check_transfer(notes, command)


def transfer_registers(command: Command) -> tuple[str, str, str]:
    """How the names of a transfer's DRAM, on-chip and block registers begin."""
    unit = f"{command.name}{command.arguments['bank']}"
    outside, inside = ("SRC", "DST") if command.name == "RDMA" else ("DST", "SRC")
    return f"{unit}_{outside}", f"{unit}_{inside}", f"{unit}_BLK"


@cache
def dram_fields(outside: str) -> tuple[str, ...]:
    """A transfer's start, line pitch, plane pitch and line length."""
    return tuple(f"{outside}{number}" for number in range(4))


def _check_view(notes: Decoder, name: str) -> None:
    for field in (f"NMEM_{name}1.w", f"NMEM_{name}2.s"):
        notes.unknown(f"{field} = 0", not notes.command[field])


def _check_transfer(notes: Decoder, command: Command) -> None:
    name, bank = command.name, command.arguments["bank"]
    if bank > (2 if name == "RDMA" else 1):
        notes.unknown(f"{name} bank {bank}")
        return
    outside, inside, _ = transfer_registers(command)
    field, copying = (f"{inside}.dm", COPY_READ) if name == "RDMA" else (f"{inside}.sm", COPY_WRITE)
    notes.expect_zero([f"{outside}4.base"])
    notes.expect(field, copying if command["DMAFT.en"] else 0)
    if command["DMAFT.en"]:
        notes.inferred("a copy within DRAM")
        return
    _check_view(notes, name)
    uneven = math.gcd(*command.read(dram_fields(outside))) % ENTRY
    notes.unknown(f"an {name} address, pitch or length that is no multiple of 16", uneven)
    notes.unconfirmed("an RDMA from the output buffer", (name, bank) == ("RDMA", 1))
    notes.unconfirmed(f"an {name} that starts at a later line", command[inside])


def _check_conv(notes: Decoder, command: Command) -> None:
    notes.expect_zero(["IROW.max", *(["NZPAD.v"] if command["ZPAD"] else [])])
    mode, finishes = command["CONV.mode"], command["CONV.full_ch"]
    _check_view(notes, "FM")
    if finishes:
        _check_view(notes, "ST")
        _check_stages(notes, command, mode)
    if not notes.expect("CONV.mode", *BODY_ENTRIES, *RESIZING, names=_CONV_MODES):
        return
    if mode in _CONV_MODES:
        notes.inferred(f"CONV.mode = {mode} ({_CONV_MODES[mode]})")
    for field in ("CONV.pformat", "CONV.acc"):
        notes.unknown(
            f"{field} = {command[field]} in mode {mode}", command[field] != (mode == DENSE)
        )
    notes.unknown(f"CONV.16b in mode {mode}", command["CONV.16b"] and mode not in (BYPASS, ADD))
    notes.inferred("16-bit data", command["CONV.16b"] or (finishes and command["CONV.oformat"]))
    _check_channels(notes, command, mode)
    notes.unknown("an add on a view that skips entries", mode == ADD and command["NMEM_FM2"] != 1)
    if mode in (DENSE, ADD, BYPASS, *RESIZING):
        notes.unknown(f"partial sums in mode {mode}", command["CONV.ch_resume"] or not finishes)
    if mode in (DENSE, ADD, *RESIZING):
        notes.unknown(f"padding in mode {mode}", command["ZPAD"])
    if mode in RESIZING:
        _check_resizing(notes, command, mode)
    if mode == DENSE:
        plain = (
            command["FMAP0.row"],
            command["FMAP0.col"],
            command["FMAP1.ch"] % 16,
            command["FMCROP"],
        )
        notes.unknown(
            "a dense layer on a tensor that is not 1x1",
            plain != (8, 1, 0, 0) or command["NMEM_FM2"] != 1,
        )
        notes.unknown(
            "a dense layer without a global sum", command["PCONV"] & 0x80000006 != 0x80000002
        )


def _check_channels(notes: Decoder, command: Command, mode: int) -> None:
    inputs, outputs = command["FMAP1.ch"], command["NEXT0.ch_end"] - command["NEXT0.ch_start"] + 1
    notes.unknown(f"{outputs} output channels in mode {mode}", outputs % _BATCHES.get(mode, 1))
    if mode not in (CONV1, CONV3, CONV_RGBA, DENSE):
        notes.unknown(
            f"{inputs} input channels for {outputs} outputs in mode {mode}",
            inputs != outputs * GROUPED.get(mode, 1),
        )
    notes.unknown(f"{inputs} input channels in mode {mode}", mode == CONV_RGBA and inputs > 4)


def _check_resizing(notes: Decoder, command: Command, mode: int) -> None:
    notes.unknown(f"a PCONV stage in mode {mode}", command["PCONV"] & 0x7FFFFFFF)
    notes.unknown(f"16-bit results in mode {mode}", command["CONV.oformat"])
    if mode == ZERO_FILL:
        return
    notes.unknown("bilinear upsampling", not (command["US.near"] and command["US.near_left"]))
    notes.expect_zero(["US.extrapo"])
    notes.unknown("HUS.out = 0", mode == UPSAMPLE_COLUMNS and not command["HUS.out"])
    if mode == UPSAMPLE_ROWS:
        notes.expect("VUS.line", *range(1, 9))


def _check_stages(notes: Decoder, command: Command, mode: int) -> None:
    if not command["PCONV.en"]:
        notes.unknown(f"storing sums without PCONV in mode {mode}", mode not in (BYPASS, *RESIZING))
        return
    notes.expect_zero(("PCONV.bshift", "PCONV.bias", "PCONV.16b"))
    if command["PCONV.trim"]:
        notes.expect_zero(("TRIM.wo", "TRIM.wv", "TRIM.ho"))
        notes.expect("TRIM.hm", 0, 3, 4, *((1, 2) if command["CONV.vstride2"] else ()))
    elif command["NMEM_FM2"] == 1:
        notes.expect_zero(("CONV.hstride2", "CONV.vstride2"))
    if command["PCONV.relu"]:
        kind = command["RELU.mode"]
        notes.expect("RELU.mode", RELU, LEAKY, PRELU, RELU6, names=_RELU_MODES)
        notes.unconfirmed("the rounding of leaky ReLU", kind == LEAKY)
        if kind in (PRELU, RELU6):
            notes.inferred(_RELU_MODES[kind])
        notes.inferred("an activation after a global sum", command["PCONV.gap"])
    notes.unconfirmed("the shifts of a global sum", command["PCONV.gap"])


def _check_pfunc(notes: Decoder, command: Command) -> None:
    notes.expect_zero(["PIROW.max"])
    _check_view(notes, "PI")
    _check_view(notes, "PO")
    mode, formats = command["PFUNC.mode"], (command["PFUNC.iformat"], command["PFUNC.oformat"])
    if not notes.expect("PFUNC.mode", CONVERT, *(pool for pool, _ in POOLS), names=_PFUNC_MODES):
        return
    known = [notes.expect(f"PFUNC.{side}format", *_FORMATS) for side in "io"]
    if not all(known):
        return
    conversion = f"from {_FORMATS[formats[0]]} to {_FORMATS[formats[1]]}"
    notes.unknown(f"conversion {conversion}", formats[0] % 2 != formats[1] % 2)
    notes.inferred("16-bit data", formats[0] % 2)
    notes.inferred("a PFUNC that starts within a group", command["PFMAP2.ch_st"] % 16)
    if mode == CONVERT:
        notes.unknown("padding in a layout conversion", command["PZPAD"])
        notes.inferred(f"conversion {conversion}", formats[0] > 1)
        return
    notes.unknown(f"a pool {conversion}", formats not in ((0, 0), (1, 1)))
    windows = (own for pool, own in POOLS if pool == mode)
    if notes.expect("POOL.mode", *windows, names={0: "regions"}) & notes.expect("POOL.op", 0, 1, 2):
        size, stride = POOLS[mode, command["POOL.mode"]]
        operation = _POOL_OPERATIONS[command["POOL.op"]]
        is_real = mode == POOL_2X2 and command["POOL.op"] == MAXIMUM
        notes.inferred(f"the {size}x{size} {operation} with stride {stride}", not is_real)
        notes.inferred("the padding of a pool", command["PZPAD"])
