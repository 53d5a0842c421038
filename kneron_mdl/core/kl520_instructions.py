"""The KL520's command words and registers. A field is (name, high bit, low bit)."""

# A word that matches (mask, pattern) writes half a register; any other holds two commands.
WRITE = (0x80000000, 0x80000000)
WRITE_FIELDS = (("queue", 27, 26), ("half", 25, 16), ("value", 15, 0))

_QUEUE = ("queue", 11, 10)
# (name, the bits outside its fields, fields)
COMMANDS = (
    ("NOP", 0x0000, (_QUEUE,)),
    ("SYNC", 0x1008, (_QUEUE, ("wfc", 0, 0))),
    ("INTR", 0x2000, (_QUEUE, ("code", 7, 0))),
    ("RDMA", 0x4000, (_QUEUE, ("bank", 7, 6))),
    ("WDMA", 0x5000, (_QUEUE, ("bank", 6, 6))),
    ("CONV", 0x6000, (_QUEUE,)),
    ("GETW", 0x7000, (_QUEUE, ("refetch", 1, 1))),
)

# Commands and register writes go to queue 0, but for these.
WEIGHT_QUEUE = 3
ON_WEIGHT_QUEUE = ("GETW", "LWT", "GETW0", "GETW1", "GETW2", "NMEM_WT")
# The register that a command and its bank take an absolute address from, which moving a model
# changes. Bank 2 of RDMA reads the input, at an offset.
ADDRESS_REGISTERS = (
    ("GETW", 0, "GETW0"),
    ("RDMA", 0, "RDMA0_SRC0"),
    ("RDMA", 1, "RDMA1_SRC0"),
    ("WDMA", 0, "WDMA0_DST0"),
    ("WDMA", 1, "WDMA1_DST0"),
)

_PITCH = (("pitch", 23, 0),)
_LEN = (("len", 15, 0),)
_LINE = (("line", 15, 0),)
_RING = (("ea", 11, 0), ("sa", 27, 16), ("restart", 31, 31))
_EN = ("en", 31, 31)
_INTERRUPTS = (
    ("int", 7, 0), ("err_ahb", 8, 8), ("err_config", 9, 9), ("err_wt", 10, 10),
    ("err_inst", 11, 11),
)  # fmt: skip


def _rdma(name: str, first: int, destination: int) -> "tuple[Register, ...]":
    return (
        (first, name + "_SRC0", (("sa", 31, 0),)),
        (first + 1, name + "_SRC1", _PITCH),
        (first + 2, name + "_SRC2", _LEN),
        (destination, name + "_DST", (("dl", 15, 0),)),
        (destination + 1, name + "_BLK", _LINE),
    )


def _wdma(name: str, first: int) -> "tuple[Register, ...]":
    return (
        (first, name + "_SRC", (("sl", 15, 0),)),
        (first + 1, name + "_DST0", (("da", 31, 0),)),
        (first + 2, name + "_DST1", _PITCH),
        (first + 3, name + "_DST2", _LEN),
        (first + 4, name + "_BLK", _LINE),
    )


def _view(name: str, first: int) -> "tuple[Register, ...]":
    return (
        (first, name + "0", (("config", 3, 0), ("offset_y", 13, 8), ("offset_x", 27, 16))),
        (first + 1, name + "1", (("w", 11, 0), ("h", 31, 16))),
        (first + 2, name + "2", (("l", 11, 0),)),
    )


TYPE_CHECKING = False
if TYPE_CHECKING:
    Register = tuple[int, str, tuple[tuple[str, int, int], ...]]

# (number, name, fields). The halves of register n are numbered 2n (low) and 2n + 1.
# fmt: off
REGISTERS: "tuple[Register, ...]" = (
    (0x00, "CODE", (("a", 31, 0),)),
    (0x01, "CLEN", (("l", 19, 0),)),
    (0x02, "RUN", (
        ("go", 0, 0), ("conti", 1, 1), ("ret", 8, 8), ("slp", 9, 9), ("busy", 16, 16),
        ("wfc", 17, 17), ("rdma", 20, 20), ("wdma", 21, 21), ("getw", 22, 22), ("conv", 23, 23),
    )),
    (0x03, "ELEN", (("l", 19, 0),)),
    (0x04, "VER", (("num", 15, 0),)),
    (0x05, "MODE", (("8b_3x3_conv", 0, 0),)),
    (0x06, "DMA", (("bl", 12, 0),)),
    (0x14, "RDMA2_SRC3", (("base", 31, 0),)),
    (0x17, "GETW0", (("sa", 31, 0),)),
    (0x18, "GETW1", (("len", 27, 0),)),
    (0x19, "GETW2", (("back", 14, 0),)),
    (0x33, "NMEM_WT", _RING),
    (0x34, "NMEM_LB", _RING),
    (0x35, "CONV", (
        ("mode", 7, 0), ("hstride2", 8, 8), ("step", 9, 9), ("zero", 10, 10), ("pformat", 17, 16),
        ("add_shift", 20, 20), ("ps_och", 28, 28), ("full_ch", 29, 29), ("ch_resume", 30, 30), _EN,
    )),
    (0x36, "FMAP0", (("col", 12, 0), ("row", 28, 16))),
    (0x37, "FMAP1", (("ch", 12, 0),)),
    (0x38, "ZPAD", (("t", 3, 0), ("l", 7, 4), ("r", 11, 8), ("b", 15, 12))),
    (0x39, "NEXT0", (("ch_start", 12, 0), ("ch_end", 28, 16))),
    (0x3A, "NEXT1", (("format", 3, 0), ("ch_total", 28, 16))),
    (0x3B, "NEXT2", (("line", 11, 0),)),
    (0x3C, "LWT", (("decomp", 0, 0), ("w16b", 1, 1), ("prefetch", 2, 2))),
    (0x3D, "STORE", (_EN,)),
    (0x3E, "TRIM", (("hm", 3, 0), ("ho", 7, 4), ("w", 19, 16), ("wv", 23, 20), ("wo", 27, 24))),
    (0x3F, "TRIM0", (("wc", 15, 0), ("hc", 31, 16))),
    (0x40, "RESHAPE", (("ch_max", 15, 0), ("ch", 31, 16))),
    (0x41, "PCONV", (
        ("order", 2, 0), ("bn", 4, 4), ("relu", 5, 5), ("pool", 6, 6), ("shift", 12, 8), _EN,
    )),
    (0x42, "BN", (("mode", 7, 0),)),
    (0x43, "RELU", (("mode", 2, 0),)),
    (0x44, "RELU6", (("clamp", 31, 0),)),
    (0x45, "POOL", (
        ("mode", 1, 0), ("size", 3, 3), ("stride", 9, 8),
        ("zpad_t", 17, 16), ("zpad_b", 19, 18), ("zpad_l", 21, 20), ("zpad_r", 23, 22),
    )),
    (0x46, "GAP", (("mul", 15, 0), ("shift", 20, 16))),
    (0x47, "FORMAT", (("mode", 7, 0), ("y_sub_128", 8, 8), ("uv_sub_128", 9, 9), _EN)),
    (0x48, "RESIZE", (("restart", 30, 30), _EN)),
    (0x49, "RESIZE_SRC", (("offset", 1, 0),)),
    (0x4A, "RESIZE_DST", (("w", 8, 0), ("h", 24, 16))),
    (0x4B, "RESIZE_RATIO0", (("w", 19, 0),)),
    (0x4C, "RESIZE_RATIO1", (("h", 19, 0),)),
    (0x4D, "CHAN", (("16b", 0, 0), _EN)),
    (0x4E, "PREP0", (("pad", 15, 0), ("sub", 31, 16))),
    (0x4F, "PREP1", (("pad_t", 7, 0), ("pad_b", 15, 8), ("pad_l", 23, 16), ("pad_r", 31, 24))),
    (0x50, "PREP2", (("shift", 3, 0),)),
    (0x51, "ENCRYPT", (("inst", 0, 0), ("wt", 1, 1))),
    (0x52, "KEY", (("k", 31, 0),)),
    (0x53, "INTEN", _INTERRUPTS),
    (0x54, "INT", _INTERRUPTS),
    (0x55, "DBG0", (("m", 7, 0),)),
    (0x56, "DBG1", (("v", 31, 0),)),
    (0x57, "DBG2", (("step", 0, 0),)),
    (0x58, "REGM", (("c", 31, 0),)),
    (0x59, "DUMMY_0", (("b", 31, 0),)),
    (0x5A, "DUMMY_1", (("b", 31, 0),)),
    (0x5B, "DUMMY_2", (("b", 31, 0),)),
) + (
    _rdma("RDMA0", 0x07, 0x0A) + _rdma("RDMA1", 0x0C, 0x0F) + _rdma("RDMA2", 0x11, 0x15)
    + _wdma("WDMA0", 0x1A) + _wdma("WDMA1", 0x1F)
    + _view("NMEM_FM", 0x24) + _view("NMEM_PS", 0x27) + _view("NMEM_ST", 0x2A)
    + _view("NMEM_RDMA", 0x2D) + _view("NMEM_WDMA", 0x30)
)
# fmt: on
