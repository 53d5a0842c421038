"""The KL720's command words and registers. A field is (name, high bit, low bit)."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    Register = tuple[int, str, tuple[tuple[str, int, int], ...]]

# A word that matches (mask, pattern) writes half a register; any other holds two commands.
WRITE = (0xE0000000, 0xE0000000)
WRITE_FIELDS = (("inc", 28, 28), ("queue", 27, 25), ("half", 24, 16), ("value", 15, 0))

# The queues are those of the units RDMA, WDMA, CONV, PFUNC and GETW. They never change a result.
_QUEUE = ("queue", 11, 9)
_FLAG = ("flag", 0, 0)
# (name, the bits outside its fields, fields)
# fmt: off
COMMANDS = (
    ("NOP", 0x0000, (_QUEUE, ("count", 8, 0))),
    ("SYNC", 0x1008, (("reset", 6, 4), ("abcd", 2, 2), ("ab", 1, 1), ("wfc", 0, 0))),
    ("DO", 0x1800, ()),
    ("LOOP", 0x1C00, (("repeats", 9, 0),)),
    ("INTR", 0x2000, (_QUEUE, ("code", 7, 0))),
    ("RDMA", 0x4000, (_QUEUE, ("bank", 8, 6), _FLAG)),
    ("WDMA", 0x5000, (
        _QUEUE, ("bank", 8, 6), ("back", 5, 5), ("after_pfunc", 2, 2), ("after_conv", 1, 1), _FLAG,
    )),
    ("CONV", 0x6000, (_QUEUE, ("last", 1, 1), ("inc", 0, 0))),
    ("GETW", 0x7000, (_QUEUE, ("refetch", 1, 1), _FLAG)),
    ("PFUNC", 0x8000, (_QUEUE, ("last", 2, 2), ("after_wdma", 1, 1), ("after_conv", 0, 0))),
)
# fmt: on

WEIGHT_QUEUE = 4
ON_WEIGHT_QUEUE = ("GETW", "GETW0", "GETW1", "GETW2", "GETW3")

_SHAPE = (("row", 31, 16), ("col", 15, 0))
_CH = (("ch", 15, 0),)
_LINE = (("line", 15, 0),)
_LINE_CG = (("line_cg", 15, 0),)
_CHANNELS = (("ch_end", 31, 16), ("ch_start", 15, 0))
_ZPAD = (("b", 28, 24), ("r", 20, 16), ("l", 12, 8), ("t", 4, 0))
_CROP = (("row_st", 31, 16), ("col_st", 15, 0))
_OUT = (("row_out", 31, 16), ("col_out", 15, 0))
_IROW = (("max", 3, 0),)
_IMAGE = (
    "CC0 CC1 CC2 CC3 CC4 CC5 FORMAT RESIZE RESIZE_SRC RESIZE_DST RESIZE_INIT0 RESIZE_INIT1 "
    "RESIZE_RATIO0 RESIZE_RATIO1 CHAN PREP0 PREP1 PREP2 PREP3"
)


def _dram_side(name: str, address: str, first: int) -> "tuple[Register, ...]":
    return (
        (first, name + "0", ((address, 23, 0),)),
        (first + 1, name + "1", (("pitch_l", 23, 0),)),
        (first + 2, name + "2", (("pitch_c", 23, 0),)),
        (first + 3, name + "3", (("len", 23, 0),)),
        (first + 4, name + "4", (("base", 31, 0),)),
    )


def _bank(bank: int) -> "tuple[Register, ...]":
    rdma, wdma = "RDMA" + str(bank), "WDMA" + str(bank)
    read, write = 0x08 + 8 * bank, 0x20 + 8 * bank
    planes = (("ch", 31, 16), ("line_c", 15, 0))
    return (
        _dram_side(rdma + "_SRC", "sa", read)
        + _dram_side(wdma + "_DST", "da", write + 1)
        + (
            (read + 5, rdma + "_DST", (("dm", 31, 28), ("dl", 19, 0))),
            (read + 6, rdma + "_BLK0", planes),
            (read + 7, rdma + "_BLK1", _LINE),
            (write, wdma + "_SRC", (("sm", 31, 28), ("sl", 19, 0))),
            (write + 6, wdma + "_BLK0", planes),
            (write + 7, wdma + "_BLK1", _LINE),
        )
    )


def _view(name: str, first: int) -> "tuple[Register, ...]":
    steps = (("offset_s", 7, 4), ("s", 3, 0))
    return (
        (first, name + "0", (("offset_x", 31, 16), ("offset_y", 5, 0))),
        (first + 1, name + "1", (("h", 31, 16), ("w", 15, 0))),
        (first + 2, name + "2", (("l", 16, 16),) + steps if name == "NMEM_FM" else steps),
    )


# (number, name, fields). The halves of register n are numbered 2n (low) and 2n + 1.
# fmt: off
REGISTERS: "tuple[Register, ...]" = (
    (0x05, "MACRO", (("sd", 0, 0),)),
    (0x07, "DMAFT", (("en", 0, 0),)),
    (0x4E, "GETW0", (("sa", 27, 0),)),
    (0x4F, "GETW1", (("len", 27, 0),)),
    (0x50, "GETW2", (("rptr", 19, 0),)),
    (0x51, "GETW3", (("wptr", 19, 0),)),
    (0x52, "GETW4", (("base", 31, 0),)),
    (0x53, "GETW", (("flush", 31, 31), ("fack", 1, 1), ("decompress", 0, 0))),
    (0x54, "CONV", (
        ("ch_resume", 30, 30), ("full_ch", 29, 29), ("sp", 28, 28), ("pformat", 16, 16),
        ("oformat", 12, 12), ("16b", 11, 11), ("acc", 10, 10), ("vstride2", 9, 9),
        ("hstride2", 8, 8), ("mode", 7, 0),
    )),
    (0x55, "FMAP0", _SHAPE),
    (0x56, "FMAP1", _CH),
    (0x57, "FMAP2", _LINE),
    (0x58, "ZPAD", _ZPAD),
    (0x59, "NZPAD", (("v", 15, 0),)),
    (0x5A, "IROW", _IROW),
    (0x5B, "NEXT0", _CHANNELS),
    (0x5C, "NEXT1", _LINE),
    (0x5D, "NEXT2", _LINE_CG),
    (0x5E, "FMCROP", _CROP),
    (0x5F, "FMOUT", _OUT),
    (0x60, "US", (("near", 3, 3), ("extrapo", 2, 2), ("near_left", 1, 1))),
    (0x61, "HUS", (("out", 31, 16),)),
    (0x62, "HUS_PHASE", (("delta", 31, 16), ("init", 15, 0))),
    (0x63, "VUS", (("line", 3, 0),)),
    (0x64, "PCONV", (
        ("en", 31, 31), ("bshift", 5, 5), ("bias", 4, 4), ("16b", 3, 3), ("trim", 2, 2),
        ("gap", 1, 1), ("relu", 0, 0),
    )),
    (0x65, "TRIM", (("wo", 27, 24), ("wv", 23, 20), ("w", 19, 16), ("ho", 7, 4), ("hm", 3, 0))),
    (0x66, "GAP", (("col_acc", 16, 16), ("mul", 15, 0))),
    (0x67, "RELU", (("mode", 2, 0),)),
    (0x68, "RELU6", (("clamp", 15, 0),)),
    (0x69, "PFUNC", (("iformat", 15, 12), ("oformat", 11, 8), ("mode", 7, 0))),
    (0x6A, "PFMAP0", _SHAPE),
    (0x6B, "PFMAP1", _CH),
    (0x6C, "PFMAP2", (("ch_st", 31, 16), ("line", 15, 0))),
    (0x6D, "PZPAD", _ZPAD),
    (0x6E, "PIROW", _IROW),
    (0x6F, "PNEXT0", _CHANNELS),
    (0x70, "PNEXT1", _LINE),
    (0x71, "PNEXT2", _LINE_CG),
    (0x72, "PFMCROP", _CROP),
    (0x73, "PFMOUT", _OUT),
    (0x74, "POOL", (("op", 5, 4), ("mode", 3, 0))),
    (0x75, "ROIP", (("row_cnt", 31, 24), ("row", 23, 16), ("col_cnt", 15, 8), ("col", 7, 0))),
    (0x76, "PAT", (("c", 31, 0),)),
) + (
    _bank(0) + _bank(1) + _bank(2)
    + _view("NMEM_FM", 0x39) + _view("NMEM_PS", 0x3C) + _view("NMEM_ST", 0x3F)
    + _view("NMEM_PI", 0x42) + _view("NMEM_PO", 0x45)
    + _view("NMEM_RDMA", 0x48) + _view("NMEM_WDMA", 0x4B)
    + tuple((0x77 + i, name, (("bits", 31, 0),)) for i, name in enumerate(_IMAGE.split()))
)
# fmt: on
