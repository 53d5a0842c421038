"""What differs between the chips, as data."""

from kneron_mdl.core.errors import UnsupportedError

_RAW = ((100, "RAW8B"), (101, "RAW16B"), (102, "RAW_FLOAT"))
_NEWER = (
    (2, "4W4C8B"),
    (3, "4W4C8BHL"),
    (4, "16W1C8B"),
    (5, "16W1C8BHL"),
    (6, "8W1C16B"),
    (7, "PS_1W16C24B"),
) + _RAW
_KL530 = ((0, "1W16C8B"), (1, "1W16C8BHL")) + _NEWER


class Chip:
    """One chip. `target_id` is its number in setup.bin; a NEF header stores one less."""

    def __init__(
        self,
        name: str,
        target_id: int,
        formats: "tuple[tuple[int, str], ...]",
        rows_first: bool = False,
        rgba_alignment: int = 4,
        dram: "tuple[int, int] | None" = None,
        nmem_bytes: int = 0,
        instruction_table: "str | None" = None,
    ) -> None:
        self.name = name
        self.target_id = target_id
        self.formats = formats  # (the chip's own number, layout name)
        self.rows_first = rows_first  # DRAM order is row, channel, column
        self.rgba_alignment = rgba_alignment  # columns of 4W4C8B
        self.dram = dram  # the firmware's default model space: first address, end
        self.nmem_bytes = nmem_bytes
        self.instruction_table = instruction_table  # a module of `core`, imported on demand

    def layout_name(self, number: int) -> "str | None":
        """The layout that the chip calls `number`, or None if that is not known."""
        for known, name in self.formats:
            if known == number:
                return name
        return None

    def format_number(self, layout: str) -> "int | None":
        """The chip's number for a layout, or None if it lacks that layout."""
        for number, name in self.formats:
            if name == layout:
                return number
        return None


KL520 = Chip(
    "KL520",
    1,
    ((16, "4W4C8B"), (8, "16W1C8B")),
    rows_first=True,
    rgba_alignment=16,
    dram=(0x60000000, 0x61400000),
    nmem_bytes=512 * 1024,
    instruction_table="kl520_instructions",
)
KL720 = Chip(
    "KL720",
    2,
    ((0, "1W16C8B"), (2, "1W16C8BHL"), (4, "4W4C8B"), (5, "16W1C8B"), (6, "8W1C16B")) + _RAW,
    dram=(0x80220000, 0x85900000),
    nmem_bytes=1024 * 1024,
    instruction_table="kl720_instructions",
)
KL530 = Chip("KL530", 3, _KL530)
KL730 = Chip(
    "KL730",
    4,
    (
        (0, "1W16C8B_CH_COMPACT"),
        (1, "1W16C8BHL_CH_COMPACT"),
        (8, "1W16C8B"),
        (9, "1W16C8BHL"),
        (10, "HW4C8B_KEEP_A"),
        (11, "HW4C8B_DROP_A"),
        (12, "HW1C8B"),
        (13, "HW1C16B_LE"),
        (14, "HW1C16B_BE"),
    )
    + _NEWER,
)
KL630 = Chip("KL630", 5, _KL530)
KL540 = Chip("KL540", 6, ())

CHIPS = (KL520, KL720, KL530, KL730, KL630, KL540)


def find_chip(key: "str | int") -> Chip:
    """The chip with this name (in any case, "KL" optional) or this `target_id`."""
    wanted = key.upper() if isinstance(key, str) else key
    for chip in CHIPS:
        if wanted in (chip.name, chip.name[2:], chip.target_id):
            return chip
    known = ", ".join(chip.name for chip in CHIPS)
    raise UnsupportedError("unknown chip " + repr(key) + "; the known ones are " + known)
