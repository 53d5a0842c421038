"""Which KL720 field values are known."""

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
)
from kneron_mdl.npu_sim.steps import ENTRY

CONVERT, POOL_2X2 = 1, 5

# What the vendor's compiler calls the modes that are known by name only.
_CONV_MODES = {
    2: "3x3 on 8 channels",
    3: "3x3 on 4 channels",
    4: "3x3 on 2 channels",
    8: "deconvolution",
    10: "matrix product",
    11: "product",
    12: "square",
    13: "horizontal upsampling",
    14: "vertical upsampling",
    17: "channel accumulation",
}
_RELU_MODES = {2: "PReLU", 3: "ReLU6", 4: "sigmoid", 5: "tanh"}
_PFUNC_MODES = {
    0: "pooling",
    2: "pattern",
    3: "weights to feature map",
    4: "2x2 pooling, stride 1",
    6: "3x3 pooling, stride 1",
    7: "3x3 pooling, stride 2",
    8: "3x3 pooling, stride 3",
}
_FORMATS = {0: "1W16C8B", 1: "1W16C8BHL", 2: "16W1C8B", 3: "8W1C16B"}


def check(notes: Decoder, command: Command) -> None:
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


def _check_view(notes: Decoder, name: str) -> None:
    notes.expect_zero([f"NMEM_{name}0.offset_y"])
    for field in (f"NMEM_{name}1.w", f"NMEM_{name}2.s"):
        notes.unknown(f"{field} = 0", not notes.command[field])


def _check_transfer(notes: Decoder, command: Command) -> None:
    name, bank = command.name, command.arguments["bank"]
    if bank > (2 if name == "RDMA" else 1):
        notes.unknown(f"{name} bank {bank}")
        return
    outside, inside, _ = transfer_registers(command)
    notes.expect_zero(
        ("DMAFT.en", f"{outside}4.base", f"{inside}.{'dm' if name == 'RDMA' else 'sm'}")
    )
    _check_view(notes, name)
    uneven = any(command[f"{outside}{number}"] % ENTRY for number in range(4))
    notes.unknown(f"an {name} address, pitch or length that is no multiple of 16", uneven)
    notes.unconfirmed("an RDMA from the output buffer", (name, bank) == ("RDMA", 1))
    notes.unconfirmed(f"an {name} that starts at a later line", command[inside])


def _check_conv(notes: Decoder, command: Command) -> None:
    notes.expect_zero(("CONV.oformat", "CONV.16b", "NZPAD.v", "IROW.max"))
    mode, finishes = command["CONV.mode"], command["CONV.full_ch"]
    _check_view(notes, "FM")
    if finishes:
        _check_view(notes, "ST")
        _check_stages(notes, command, mode)
    if not notes.expect("CONV.mode", *BODY_ENTRIES, names=_CONV_MODES):
        return
    for field in ("CONV.pformat", "CONV.acc"):
        notes.unknown(
            f"{field} = {command[field]} in mode {mode}", command[field] != (mode == DENSE)
        )
    inputs, outputs = command["FMAP1.ch"], command["NEXT0.ch_end"] - command["NEXT0.ch_start"] + 1
    batch = {CONV1: BATCH, DENSE: BATCH, CONV_RGBA: 4}.get(mode, 1)
    notes.unknown(f"{outputs} output channels in mode {mode}", outputs % batch)
    if mode not in (CONV1, CONV3, CONV_RGBA, DENSE):
        notes.unknown(
            f"{inputs} input channels for {outputs} outputs in mode {mode}", inputs != outputs
        )
    notes.unknown(f"{inputs} input channels in mode {mode}", mode == CONV_RGBA and inputs > 4)
    notes.unknown("an add on a view that skips entries", mode == ADD and command["NMEM_FM2"] != 1)
    if mode in (DENSE, ADD, BYPASS):
        notes.unknown(f"partial sums in mode {mode}", command["CONV.ch_resume"] or not finishes)
    if mode in (DENSE, ADD):
        notes.unknown(f"padding in mode {mode}", command["ZPAD"])
    if mode == DENSE:
        plain = (command["FMAP0.row"], command["FMAP0.col"], inputs % 16, command["FMCROP"])
        notes.unknown(
            "a dense layer on a tensor that is not 1x1",
            plain != (8, 1, 0, 0) or command["NMEM_FM2"] != 1,
        )
        notes.unknown(
            "a dense layer without a global sum", command["PCONV"] & 0x80000006 != 0x80000002
        )


def _check_stages(notes: Decoder, command: Command, mode: int) -> None:
    if not command["PCONV.en"]:
        notes.unknown(f"storing sums without PCONV in mode {mode}", mode != BYPASS)
        return
    notes.expect_zero(("PCONV.bshift", "PCONV.bias", "PCONV.16b"))
    if command["PCONV.trim"]:
        notes.unknown(f"TRIM = {command['TRIM']:#x}", command["TRIM"] != 0x10001)
    elif command["NMEM_FM2"] == 1:
        notes.expect_zero(("CONV.hstride2", "CONV.vstride2"))
    if command["PCONV.relu"]:
        notes.expect("RELU.mode", 0, 1, names=_RELU_MODES)
        notes.unconfirmed("the rounding of leaky ReLU", command["RELU.mode"] == 1)
    notes.unconfirmed("the shifts of a global sum", command["PCONV.gap"])


def _check_pfunc(notes: Decoder, command: Command) -> None:
    notes.expect_zero(("PZPAD", "PFMCROP", "PIROW.max", "PFMAP2.ch_st"))
    notes.unknown("PFMOUT other than PFMAP0", command["PFMOUT"] not in (0, command["PFMAP0"]))
    _check_view(notes, "PI")
    _check_view(notes, "PO")
    notes.expect("PFUNC.iformat", 0, names=_FORMATS)
    if not notes.expect("PFUNC.mode", CONVERT, POOL_2X2, names=_PFUNC_MODES):
        return
    converts = command["PFUNC.mode"] == CONVERT
    notes.expect("PFUNC.oformat", 2 if converts else 0, names=_FORMATS)
    if converts:
        notes.expect_zero(["PNEXT0.ch_start"])
    else:
        notes.expect("POOL.op", 0, names={1: "minimum", 2: "average"})
        notes.expect("POOL.mode", 2)
