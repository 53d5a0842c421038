"""Which field values of the KL730 and the KL630 are known, and what their commands are called."""

from kneron_mdl.npu_sim.decoder import Decoder
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl730.records import ADD, CONV1, CONV_RGBA, DENSE, DEPTHWISE, GROUP, SCALE
from kneron_mdl.npu_sim.steps import ALL_LANES, ENTRY

POOL, CONVERT, FILL, GATHER = range(4)
MAX, AVERAGE = 0, 2  # POOL.op
BYTES, WORDS, COLUMNS = range(3)  # the formats 1W16C8B, 1W16C8BHL and 16W1C8B
BANKS = {"RDMA": ("work", "output", "input"), "WDMA": ("work", "output")}

_CONV_KINDS = {
    DEPTHWISE: "DepthwiseConv",
    CONV_RGBA: "Conv",
    CONV1: "Conv",
    DENSE: "Dense",
    SCALE: "Scale",
    ADD: "Add",
}
_PFUNC_KINDS = {POOL: "Pool", CONVERT: "Copy", FILL: "Fill", GATHER: "Rearrange"}
_POOL_WINDOWS = {MAX: 2, AVERAGE: 12}  # POOL.mode: 2x2 with stride 2, and the whole plane
# By PFUNC.mode, and POOL.op or else FCON: the pairs of input and output format.
_PFUNC_FORMATS = {
    (POOL, MAX): ((WORDS, WORDS), (BYTES, BYTES)),
    (POOL, AVERAGE): ((WORDS, BYTES),),
    (CONVERT, 0x20): ((BYTES, BYTES), (WORDS, BYTES)),
    (CONVERT, 0): ((BYTES, COLUMNS),),
}
# What the vendor's names for the stages suggest. None of them is in a file that we know.
_STAGES = {
    "PCONV.pre_relu": "an activation before the bias",
    "PCONV.hpool": "pooling along the rows",
    "PCONV.bias": "a switch of the bias",
    "PCONV.bshift": "a shift of the bias",
    "HS": "horizontal resizing",
}


def cores_of(command: Command) -> list[int]:
    """The cores that a CONV command runs on."""
    mask = command["CONV.core_en"]
    return [core for core in range(mask.bit_length()) if mask >> core & 1]


def transfer_registers(command: Command) -> tuple[str, str]:
    """How the names of a transfer's DRAM and block registers begin."""
    unit = f"{command.name}{command.arguments['bank']}"
    return f"{unit}_{'SRC' if command.name == 'RDMA' else 'DST'}", f"{unit}_BLK"


def summary(command: Command) -> tuple[str, int, int]:
    """The kind of layer that a CONV or PFUNC command belongs to, and its channels in and out."""
    mode = command[f"{command.name}.mode"]
    if command.name == "CONV":
        return _CONV_KINDS.get(mode, f"CONV mode {mode}"), command["FMAP.ch"], command["NEXT.ch"]
    channels = 0 if mode == GATHER else command["PFMAP1.ch"]
    return _PFUNC_KINDS.get(mode, f"PFUNC mode {mode}"), channels, channels


def stage_names(command: Command) -> list[str]:
    """What a command that stores does besides its sums, in words."""
    if command.name == "PFUNC":
        op, window = command["POOL.op"], command["POOL.mode"]
        known = {MAX: "2x2 maximum", AVERAGE: "global average"}.get(op)
        pool = known if known and window == _POOL_WINDOWS[op] else f"op {op}, mode {window}"
        return [pool] if command["PFUNC.mode"] == POOL else []
    words = [meaning for field, meaning in _STAGES.items() if command[field]]
    if command["PCONV.trim"]:
        words.append("stride 2")
    if command["PCONV.post_relu"]:
        mode = command["RELU.post_relu_mode"]
        words.append({0: "ReLU", 1: "clipped ReLU"}.get(mode, f"activation {mode}"))
    return words + ["16-bit"] * command["CONV.oformat"]


def check(notes: Decoder, command: Command) -> None:
    """Note what a command uses that is unknown or unconfirmed."""
    notes.unknown("NMEM (another mode of on-chip memory)", command["NMEM"])
    if command.name == "CONV":
        _check_conv(notes, command)
    elif command.name == "PFUNC":
        _check_pfunc(notes, command)
    elif command.name == "GETW":
        notes.expect("GETW.decompress", 0, names={1: "compressed weights"})
        notes.expect_zero(["GETW4.base"])
    elif command.name in BANKS:
        _check_transfer(notes, command)
    else:
        notes.unknown(f"{command.name} outside the series LOAD, ADD, STORE of one register")


def _check_transfer(notes: Decoder, command: Command) -> None:
    bank, banks = command.arguments["bank"], BANKS[command.name]
    if "DMAT" in command.isa.numbers:
        notes.expect_zero(["DMAT.nmem_en", "DMAT.ft_en"])
    notes.expect(size := f"NMEM_{command.name}2.size", 1, 2)
    notes.unconfirmed("the order of the bytes of 16-bit values in DRAM", command[size] == 2)
    if bank >= len(banks):
        notes.unknown(f"{command.name} with bank {bank}")
        return
    stated = notes.model.dma_banks.get((command.name, bank), banks[bank])
    notes.unknown(f"{command.name} bank {bank} on the {stated} buffer", stated != banks[bank])
    outside, block = transfer_registers(command)
    notes.expect_zero([f"{outside}4.base"])
    lines, planes = command[f"{block}1.line"], command[f"{block}0.ch"]
    in_use = [number for number, used in enumerate((1, lines > 1, planes > 1, 1)) if used]
    unaligned = any(command[f"{outside}{number}"] % ENTRY for number in in_use)
    notes.unknown("a transfer that is no multiple of 16 bytes", unaligned)


def _check_conv(notes: Decoder, command: Command) -> None:
    mode, stores, cores = command["CONV.mode"], command["CONV.full_ch"], cores_of(command)
    is_known = notes.expect("CONV.mode", *_CONV_KINDS)
    for field, meaning in _STAGES.items():
        if (stores or field == "HS") and command[field]:
            notes.unknown(f"{field} ({meaning})")
    if stores and command["PCONV.pre_relu"]:
        notes.expect_zero(["RELU.pre_relu_mode"])
    if stores and command["PCONV.trim"]:
        notes.expect("TRIM.mode", 1)
    if stores and command["PCONV.post_relu"]:
        notes.expect("RELU.post_relu_mode", 0, 1)
    notes.expect_zero([f"NEXT{core}.ch_shift" for core in cores])
    for core in cores if stores else ():
        _check_lanes(notes, f"NMEM_ST{core}_5", f"NMEM_ST{core}_2")
    if not is_known:
        return
    for flag, own_mode in (("CONV.16b", ADD), ("CONV.acc", DENSE)):
        if (value := command[flag]) != (mode == own_mode):
            notes.unknown(f"{flag} = {value} in CONV mode {mode}")
    in_series, outputs = command["CONV.ch_resume"] or not stores, command["NEXT.ch"]
    notes.unknown("partial sums of several output groups", in_series and outputs > GROUP)
    notes.unknown("output channels that are no whole groups", outputs % GROUP)
    for core in cores:
        _check_core(notes, command, mode, core)


def _check_core(notes: Decoder, command: Command, mode: int, core: int) -> None:
    view = f"NMEM_FM{core}_"
    if (size := command[view + "1.size"]) != 1 + (mode == ADD):
        notes.unknown(f"inputs of size {size} in CONV mode {mode}")
    if mode == DEPTHWISE:
        rows = max(command[f"CPAD{core}.t"], command[f"CPAD{core}.b"])
        notes.unknown("several rows of padding in a depthwise layer", rows > 1)
        unequal = any(command[f"{view}A{n}"] != command[f"{view}B{n}"] for n in (1, 2))
        notes.unknown("a depthwise layer whose rows lie at unequal steps", unequal)
    elif mode == ADD:
        changed = command[f"CPAD{core}.l"] or command[f"CPAD{core}.r"] or command[f"FMCROP{core}"]
        notes.unknown("an add that pads or crops columns", changed)
    elif mode == DENSE:
        pixels = command[view + "0.row_num"] * command[view + "0.col_num"]
        notes.unknown("a dense layer on more than one pixel", pixels > 1)


def _check_lanes(notes: Decoder, lanes: str, depth: str) -> None:
    if notes.command[lanes] != ALL_LANES:
        notes.unknown("ch_wen with several groups", notes.command[depth + ".chg_num"] > 1)


def _check_pfunc(notes: Decoder, command: Command) -> None:
    mode = command["PFUNC.mode"]
    formats = command["PFUNC.iformat"], command["PFUNC.oformat"]
    named = f"the formats {formats[0]} to {formats[1]} in PFUNC mode {mode}"
    if mode == GATHER and "NMEM_FTR0" in command.isa.numbers:
        notes.unknown(named, any(formats))
        for stem in ("NMEM_FTR", "NMEM_FTW"):
            outer = any(command[f"{stem}{number}"] != 1 for number in (7, 9, 11, 13, 15))
            notes.unknown("a free transfer with more than two levels", outer)
        return
    notes.expect("PFUNC.mode", POOL, CONVERT, FILL)
    notes.expect_zero(["PFMAP2.ch_st", "PNEXT0.ch_start", "PNEXT1.ch_shift"])
    notes.unknown("PTRIM (subsampling in PFUNC)", command["PTRIM"])
    notes.unknown("PFPAD (padding in PFUNC)", command["PFPAD"])
    _check_lanes(notes, "NMEM_PO5", "NMEM_PO1")
    if mode == FILL:
        notes.expect_zero(["PAT.c"])
        notes.unknown(named, formats[1] != BYTES)
    elif mode == POOL and _check_pool(notes, command):
        notes.unknown(named, formats not in _PFUNC_FORMATS[POOL, command["POOL.op"]])
        notes.inferred("a max pool on 8-bit values", formats == (BYTES, BYTES))
    elif mode == CONVERT and notes.expect("FCON", 0, 0x20):
        notes.unknown(named, formats not in _PFUNC_FORMATS[CONVERT, command["FCON"]])
        masked = formats[1] == COLUMNS and command["NMEM_PO5"] != ALL_LANES
        notes.unknown("ch_wen in a conversion to 16W1C8B", masked)


def _check_pool(notes: Decoder, command: Command) -> bool:
    op, window = command["POOL.op"], command["POOL.mode"]
    if _POOL_WINDOWS.get(op) != window:
        notes.unknown(f"POOL.op = {op} with POOL.mode = {window}")
        return False
    if op == MAX:
        notes.expect_zero(["POOL.ceil_mode"])
        odd = command["PFMAP0.row"] % 2 or command["PFMAP0.col"] % 2
        notes.unknown("a max pool on an odd size", odd)
    return True
