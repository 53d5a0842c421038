"""Which KL520 field values are known, and which of those no board result confirms."""

from kneron_mdl.npu_sim.decoder import Decoder
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl520.nmem import PACKINGS
from kneron_mdl.npu_sim.kl520.records import (
    ADD,
    CONV1,
    CONV3,
    CONV_RGBA,
    DENSE,
    DEPTHWISE,
    PASS8,
    PASS16,
)
from kneron_mdl.npu_sim.steps import ENTRY

KERNEL_MODES = (CONV3, DEPTHWISE, CONV_RGBA)
CONVOLUTIONS = (*KERNEL_MODES, CONV1)
MAX_POOL, GLOBAL_POOL = 0, 3

# No real stream writes these.
_UNUSED = (
    "CODE", "CLEN", "RUN", "ELEN", "VER", "MODE", "DMA", "RDMA2_SRC3", "NMEM_LB", "RESHAPE",
    "FORMAT", "RESIZE", "CHAN", "PREP0", "PREP1", "PREP2", "ENCRYPT", "KEY", "INTEN", "INT",
    "DBG0", "DBG1", "DBG2", "REGM",
)  # fmt: skip
# No stage; batch norm; that and an activation; an activation; that and pooling; pooling.
_STAGES = (0x00, 0x10, 0x30, 0x22, 0x62, 0x44)


def check(notes: Decoder, command: Command) -> None:
    """Note with `decoder` what a command uses that is unknown or unconfirmed."""
    if command.name == "GETW":
        notes.expect_zero(("LWT.decomp", "LWT.w16b", "LWT.prefetch", *_UNUSED))
    elif command.name in ("RDMA", "WDMA"):
        _check_transfer(notes, command)
    elif command.name == "CONV":
        _check_conv(notes, command)


def _check_view(notes: Decoder, name: str) -> None:
    notes.expect(f"NMEM_{name}0.config", 1, 2)
    notes.expect_zero([f"NMEM_{name}0.offset_y"])


def transfer_fields(command: Command) -> tuple[int, int, int, int]:
    """The address, pitch, row length and row count of an RDMA or WDMA."""
    unit = f"{command.name}{command.arguments['bank']}"
    side = f"{unit}_SRC" if command.name == "RDMA" else f"{unit}_DST"
    pitch, length = command[f"{side}1.pitch"], command[f"{side}2.len"]
    return command[f"{side}0"], pitch, length, command[f"{unit}_BLK.line"] + 1


def _check_transfer(notes: Decoder, command: Command) -> None:
    name, bank = command.name, command.arguments["bank"]
    if (name, bank) not in (("RDMA", 0), ("RDMA", 2), ("WDMA", 0)):
        notes.unknown(f"{name} register set {bank}")
        return
    notes.expect_zero([f"RDMA{bank}_DST.dl" if name == "RDMA" else "WDMA0_SRC.sl", *_UNUSED])
    _check_view(notes, name)
    address, pitch, length, rows = transfer_fields(command)
    view_length = ENTRY * command[f"NMEM_{name}1.w"] * command[f"NMEM_{name}2.l"]
    notes.unknown(
        f"an {name} whose size differs from its view's",
        (length, rows) != (view_length, command[f"NMEM_{name}1.h"]),
    )
    notes.unknown(
        f"an {name} address or pitch that is no multiple of 16", (address | pitch) % ENTRY
    )
    notes.unknown(f"an {name} pitch below the row length", pitch < length)
    notes.unconfirmed("a transfer that skips bytes between rows", pitch > length)


def _check_conv(notes: Decoder, command: Command) -> None:
    notes.expect_zero(("CONV.hstride2", "CONV.step", "CONV.zero", "CONV.add_shift"))
    if not notes.expect("CONV.mode", *CONVOLUTIONS, DENSE, ADD, PASS8, PASS16):
        return
    mode = command["CONV.mode"]
    usual = {
        "CONV.en": mode not in (PASS8, PASS16),
        "CONV.pformat": 2 if mode in (ADD, PASS8) else 1,
    }
    if mode not in CONVOLUTIONS:
        usual |= {"CONV.full_ch": 1, "CONV.ch_resume": mode == ADD, "CONV.ps_och": 0}
    if mode not in KERNEL_MODES:
        usual["ZPAD"] = 0
    for name, value in usual.items():
        notes.unknown(f"{name} = {command[name]} in mode {mode}", command[name] != value)
    if mode not in (PASS8, PASS16):
        _check_view(notes, "FM")
    if mode in (ADD, PASS8, PASS16):
        _check_view(notes, "PS")
    _check_channels(notes, command, mode)
    if mode in CONVOLUTIONS and (command["CONV.ch_resume"] or not command["CONV.full_ch"]):
        notes.expect("CONV.ps_och", 1)
        notes.unconfirmed(f"a kernel in several passes in mode {mode}", mode != CONV_RGBA)
        notes.unconfirmed("a kernel above 5x5", command["CONV.full_ch"] and command["TRIM.ho"] > 3)
    if command["CONV.full_ch"]:
        _check_stages(notes, command, mode)
    else:
        notes.unknown("storing unfinished sums", command["PCONV.en"] or command["STORE.en"])


def _check_channels(notes: Decoder, command: Command, mode: int) -> None:
    inputs = command["FMAP1.ch"]
    outputs = command["NEXT0.ch_end"] - command["NEXT0.ch_start"] + 1
    fits = {
        CONV3: inputs % 8 == 0,
        CONV1: inputs % 64 == 0,
        CONV_RGBA: inputs == 4,
        DENSE: inputs == 1 and command["FMAP0.col"] % ENTRY == 0,
    }.get(mode, inputs == outputs)
    notes.unknown(f"{inputs} input channels for {outputs} outputs in mode {mode}", not fits)
    if mode == DENSE:
        lines, columns = command["FMAP0.row"], command["FMAP0.col"] // ENTRY
        notes.unknown(
            "a dense layer on several columns of over 16 lines", columns > 1 and lines > 16
        )
        notes.unconfirmed("a dense layer on a part of a block", lines * columns % 16)


def _check_stages(notes: Decoder, command: Command, mode: int) -> None:
    notes.expect("TRIM.w", 0, 1)
    notes.expect("TRIM.hm", 0, 1, 2)
    notes.expect_zero(["TRIM.wv"])
    strided = command["TRIM.w"] or command["TRIM.hm"]
    notes.unconfirmed(f"stride in mode {mode}", strided and mode not in (DEPTHWISE, CONV_RGBA))
    stages = command["PCONV"] & 0xFFFF if command["PCONV.en"] else 0
    notes.unknown(f"the stages PCONV = {command['PCONV']:#x}", stages not in _STAGES)
    pool = command["POOL.mode"] if stages & 0x40 else None
    if stages & 0x10:
        notes.expect("BN.mode", 1)
    if stages & 0x20:
        notes.expect("RELU.mode", 0, 1, 2, 3)
        notes.unconfirmed("an activation after an add", mode == ADD)
    if pool is not None:
        notes.expect("POOL.mode", MAX_POOL, GLOBAL_POOL)
    if pool == MAX_POOL:
        notes.expect("POOL.stride", 0, 1)
        notes.unconfirmed(
            "max pooling other than unpadded 2x2 with step 2", command["POOL"] != 0x100
        )
    if mode == DENSE:
        notes.unknown("a dense layer without global pooling", pool != GLOBAL_POOL)
        notes.unknown("trimming in a dense layer", command["TRIM"] or command["TRIM0"])
    if command["STORE.en"]:
        _check_view(notes, "ST")
        notes.expect("NEXT1.format", *PACKINGS)
