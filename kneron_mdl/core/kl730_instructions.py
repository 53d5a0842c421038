"""The KL730's command words and registers. A field is (name, high bit, low bit).

The KL630 has the same registers in the same order, less those of the cores and banks it lacks.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    Fields = tuple[tuple[str, int, int], ...]
    Named = list[tuple[str, Fields]]

# A word that matches (mask, pattern) writes half a register; `page` is the top bit of `half`.
WRITE = (0xE0000000, 0xE0000000)
WRITE_FIELDS = (("page", 28, 28), ("queue", 27, 25), ("half", 24, 16), ("value", 15, 0))

# Any other word that matches this is one command. LOAD, ADD and STORE come only together, and add
# R1 to a register. (name, the bits outside its fields, fields)
WORD = (0xC0000000, 0xC0000000)
_REGISTER = (("queue", 27, 25), ("register", 24, 16))
WORD_COMMANDS = (
    ("DO", 0xD0000000, ()),
    ("LOOP", 0xD8000000, (("repeats", 15, 0),)),
    ("LOAD", 0xC0000220, _REGISTER),
    ("ADD", 0xC0000012, _REGISTER),
    ("STORE", 0xC0000221, _REGISTER),
)

# The remaining words hold two of these. A queue never changes a result.
_QUEUE = ("queue", 11, 9)
COMMANDS = (
    ("NOP", 0x0000, (_QUEUE, ("count", 8, 0))),
    ("SYNC", 0x1008, (("abcd", 2, 2), ("wfc", 0, 0))),
    ("INTR", 0x2000, (_QUEUE, ("code", 7, 0))),
    ("RDMA", 0x4000, (_QUEUE, ("bank", 8, 6))),
    ("WDMA", 0x5000, (_QUEUE, ("bank", 8, 6), ("back", 5, 5))),
    ("CONV", 0x6000, (_QUEUE, ("inc", 0, 0))),
    ("GETW", 0x7000, (_QUEUE, ("queues", 2, 2), ("refetch", 1, 1))),
    ("PFUNC", 0x8000, (_QUEUE,)),
)

WEIGHT_QUEUE = 4
ON_WEIGHT_QUEUE = ("GETW", "GETW0", "GETW1", "GETW2", "GETW3")

# The parts of a view of on-chip memory.
_START = (("se", 15, 0),)
_COUNT = (("col_num", 31, 16), ("row_num", 15, 0))
_DEPTH = (("size", 31, 30), ("chg_num", 15, 0))
_STEP = (("col_offset", 31, 16), ("row_offset", 15, 0))
_GSTEP = (("chg_offset", 15, 0),)
_TOTAL = (("row_s", 17, 16), ("total_row", 15, 0))
_ENABLE = (("ch_wen", 15, 0),)

_SHAPE = (("row", 31, 16), ("col", 15, 0))
_CH = (("ch", 15, 0),)
_CH_SHIFT = (("ch_shift", 3, 0),)
_BASE = (("base", 31, 0),)
_PAD = (("b", 28, 24), ("r", 20, 16), ("l", 12, 8), ("t", 4, 0))
_FREE_TRANSFER = (
    "ie_len ie_offset ig_len ig_offset i_len j_len j_offset ti_len ti_offset tj_len tj_offset "
    "ke_len ke_offset kg_len kg_offset k_len sa"
)


def _series(stem: str, *layouts: "Fields") -> "Named":
    return [(stem + str(index), fields) for index, fields in enumerate(layouts)]


def _transfers(banks: int) -> "Named":
    named = []
    for unit, side, address in (("RDMA", "_SRC", "sa"), ("WDMA", "_DST", "da")):
        place = (((address, 31, 0),), (("pitch_l", 23, 0),), (("pitch_c", 31, 0),))
        for bank in range(banks):
            named += _series(unit + str(bank) + side, *(place + ((("len", 23, 0),), _BASE)))
            named += _series(unit + str(bank) + "_BLK", _CH, (("line", 23, 0),))
    return named


def _views(cores: int) -> "Named":
    named: "Named" = [("NMEM", (("wrap_mode", 3, 3), ("arb_mode", 2, 1), ("sd", 0, 0)))]
    for core in range(cores):
        stem = "NMEM_FM%d_" % core
        named += _series(stem, _COUNT, _DEPTH, _TOTAL)
        named += _series(stem + "A", _START, _STEP, _GSTEP)
        named += _series(stem + "B", _START, _STEP, _GSTEP) + _series(stem + "C", _START)
    for core in range(cores):
        named += _series("NMEM_ST%d_" % core, _START, _COUNT, _DEPTH, _STEP, _GSTEP, _ENABLE)
    for stem, last in (("NMEM_PI", (_TOTAL,)), ("NMEM_PO", (_TOTAL[1:], _ENABLE))):
        named += _series(stem, _COUNT, _DEPTH, _STEP, _GSTEP, *last)
        named += [(stem + letter, _START) for letter in "ABCD"]
    for stem in ("NMEM_RDMA", "NMEM_WDMA"):
        named += _series(stem, _START, _COUNT, _DEPTH, _STEP, _GSTEP)
    return named


def _units(cores: int) -> "Named":
    def each_core(stem: str, *fields: "tuple[str, int, int]") -> "Named":
        return _series(stem, *[fields] * cores)

    # fmt: off
    return (
        _series(
            "GETW", (("sa", 31, 0),), (("len", 31, 0),), (("rptr", 19, 0),), (("wptr", 19, 0),),
            _BASE,
        ) + [
            ("GETW", (("decompress", 0, 0),)),
            ("CONV", (
                ("core_en", 15 + cores, 16), ("ch_resume", 12, 12), ("full_ch", 11, 11),
                ("oformat", 10, 10), ("16b", 9, 9), ("acc", 8, 8), ("mode", 7, 0),
            )),
        ]
        + each_core("FMAP", *_SHAPE) + [("FMAP", _CH)]
        + each_core("CPAD", *_PAD) + [("NEXT", _CH)]
        + each_core("NEXT", *_CH_SHIFT)
        + each_core("FMCROP", ("out", 31, 16), ("st", 3, 0))
        + [
            ("HS", (("out", 31, 16), ("near", 3, 3), ("pad_mode", 2, 2), ("near_mode", 1, 0))),
            ("HS_PHASE0", (("delta", 22, 0),)),
            ("HS_PHASE1", (("init", 15, 0),)),
            ("PCONV", (
                ("bshift", 5, 5), ("bias", 4, 4), ("trim", 3, 3), ("hpool", 2, 2),
                ("post_relu", 1, 1), ("pre_relu", 0, 0),
            )),
            ("TRIM", (("mode", 0, 0),)),
            ("HPOOL", (("op", 25, 24), ("include_pad", 22, 22), ("kernel", 21, 20))),
        ]
        + each_core("PCPAD", ("r", 5, 4), ("l", 1, 0))
        + [
            ("RELU", (("post_relu_mode", 6, 4), ("pre_relu_mode", 2, 0))),
            ("RELU6", (("clamp", 15, 0),)),
            ("ACT0", (("thd_n", 31, 16), ("thd_p", 15, 0))),
            ("ACT1", (("lt_th_v", 31, 16), ("gt_th_v", 15, 0))),
            ("ACT2", (
                ("half_table", 13, 12), ("lt_th_out", 9, 9), ("gt_th_out", 8, 8),
                ("input_shift", 7, 4), ("output_shift", 3, 0),
            )),
            ("PFUNC", (("iformat", 15, 12), ("oformat", 11, 8), ("mode", 7, 0))),
            ("PFMAP0", _SHAPE),
            ("PFMAP1", _CH),
            ("PFMAP2", (("ch_st", 3, 0),)),
            ("PNEXT0", (("ch_start", 3, 0),)),
            ("PNEXT1", _CH_SHIFT),
            ("PTRIM", (("en", 24, 24), ("ho", 21, 20), ("wo", 19, 16), ("wc", 15, 0))),
            ("PFPAD", _PAD),
            ("POOL", (
                ("gap_mul", 30, 16), ("include_pad", 7, 7), ("ceil_mode", 6, 6), ("op", 5, 4),
                ("mode", 3, 0),
            )),
            ("ROIP", (("row", 15, 8), ("col", 7, 0))),
            ("PAT", (("c", 15, 0),)),
            ("FCON", (("ch_sel", 5, 4), ("mode", 3, 0))),
        ]
    )
    # fmt: on


def _free_transfer(stem: str) -> "Named":
    names = _FREE_TRANSFER.split()
    return _series(stem, *[((name, 20 if name.endswith("len") else 19, 0),) for name in names])


def numbered(first: int, named: "Named") -> "tuple[tuple[int, str, Fields], ...]":
    """(number, name, fields) of registers in a row. Register n has halves 2n and 2n + 1."""
    return tuple((first + index, name, fields) for index, (name, fields) in enumerate(named))


def datapath(cores: int, banks: int) -> "Named":
    """The registers from the first DMA bank to FCON."""
    return _transfers(banks) + _views(cores) + _units(cores)


MACRO: "Named" = [("MACRO", (("db", 1, 1), ("sd", 0, 0)))]
SCRATCH = _series("R", *[(("reg", 31, 0),)] * 8)
REGISTERS = (
    numbered(0x06, MACRO)
    + numbered(0x09, [("DMAT", (("nmem_en", 1, 1), ("ft_en", 0, 0)))])
    + numbered(0x0A, datapath(4, 6) + _free_transfer("NMEM_FTR") + _free_transfer("NMEM_FTW"))
    + numbered(0x11E, SCRATCH)
)
