"""What differs between the chips, as data."""

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.core.records import INPUT, KL520_HEADER, KL720_HEADER, read_number, record_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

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
    """One chip. It stores only the facts that differ from the defaults here, to save heap."""

    # Files
    legacy_only = False  # its firmware reads no FlatBuffers setup.bin
    uses_kne = False  # a KNE takes the place of fw_info.bin, setup.bin and all_models.bin
    legacy_header = ""  # the field table of its legacy setup.bin, if it has one
    input_nodes = False  # describe the inputs there; otherwise the header describes the only one
    absolute_addresses = False  # in commands and setup.bin; otherwise they count from a buffer

    # Tensors in DRAM
    rows_first = False  # the order is row, channel, column
    rgba_alignment = 4  # columns of 4W4C8B
    weight_alignment = 16  # bytes; what the address of weight.bin is a multiple of
    strided = False  # a tensor has any rank, and strides say where its elements lie
    even_layouts: "tuple[str, ...]" = ()  # they clear bit 0 of a value, as all HL layouts do

    # The stock firmware
    dram: "tuple[int, int] | None" = None  # what the vendor allows models: first address, end
    heap_start = 0  # until the host moves it; a model below it loads, even beyond `dram`
    legacy_knots = False  # it runs the CPU nodes of a legacy setup.bin
    knot_operators = ""  # those that it runs otherwise, with spaces between; "" if not known
    softmax_on_one_axis = False  # otherwise on all from that axis on, as before opset 13
    max_inputs = 0  # 0 if no limit is known
    max_tensors = 0  # inputs and outputs together
    plain_inputs = False  # an input needs four axes and a single scale
    resizes_in_tiles = False  # which also fills the bytes that a picture leaves unused
    known_preprocessing = False  # otherwise pictures are resized and converted as on the KL720
    takes_yuv420 = True
    enlarges_pictures = True  # otherwise it refuses one that is smaller than the model's input
    word_rows = False  # a picture's row is a multiple of 4 bytes; otherwise its width is even
    is_dongle = False  # it is sold as a USB stick
    super_speed = True  # of USB; otherwise high speed
    firmware_in_flash = True  # otherwise the host loads it after each reboot
    shuts_down = True

    # The NPU
    nmem_bytes = 0
    npu_cores = 1  # they share a command and its weights, and each take a part of the tensor
    weight_ring_bytes = 0  # of the buffer from which weights can be fetched again
    bias_bits = 16
    instruction_table: "str | None" = None  # a module of `core`, imported on demand
    simulator: "str | None" = None  # its folder in `npu_sim`
    simulation_claim = ""  # what may be said of the results, where no board has confirmed them

    def __init__(
        self, name: str, target_id: int, formats: "tuple[tuple[int, str], ...]", **facts: object
    ) -> None:
        self.name = name
        self.target_id = target_id  # its number in setup.bin; a NEF header stores one less
        self.formats = formats  # (the chip's own number, layout name)
        for fact, value in facts.items():
            if not hasattr(Chip, fact):
                raise TypeError("a chip has no fact " + fact)
            setattr(self, fact, value)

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

    def instructions(self) -> "Any":
        """The module with the tables of the chip's commands and registers."""
        return __import__("kneron_mdl.core.%s" % self.instruction_table, None, None, ("WRITE",))


KL520 = Chip(
    "KL520",
    1,
    ((16, "4W4C8B"), (8, "16W1C8B")),
    legacy_only=True,
    legacy_header=KL520_HEADER,
    absolute_addresses=True,
    rows_first=True,
    resizes_in_tiles=True,
    enlarges_pictures=False,
    word_rows=True,
    super_speed=False,
    firmware_in_flash=False,
    takes_yuv420=False,
    rgba_alignment=16,
    dram=(0x60000000, 0x60000000 + (35 << 20)),
    heap_start=0x61400000,
    legacy_knots=True,
    nmem_bytes=512 * 1024,
    instruction_table="kl520_instructions",
    simulator="kl520",
    is_dongle=True,
    known_preprocessing=True,
)
KL720 = Chip(
    "KL720",
    2,
    ((0, "1W16C8B"), (2, "1W16C8BHL"), (4, "4W4C8B"), (5, "16W1C8B"), (6, "8W1C16B")) + _RAW,
    legacy_header=KL720_HEADER,
    input_nodes=True,
    takes_yuv420=False,
    dram=(0x80220000, 0x80220000 + (75 << 20)),
    heap_start=0x85900000,
    weight_alignment=32,
    knot_operators="Add Sub Mul Div Exp Sqrt Cast Reshape Expand Softmax Gather Transpose "
    "InstanceNormalization LpNormalization",
    max_inputs=5,
    max_tensors=45,
    plain_inputs=True,
    shuts_down=False,
    nmem_bytes=1024 * 1024,
    instruction_table="kl720_instructions",
    simulator="kl720",
    is_dongle=True,
    known_preprocessing=True,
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
    uses_kne=True,
    strided=True,
    softmax_on_one_axis=True,
    even_layouts=("8W1C16B", "RAW16B"),
    nmem_bytes=1024 * 1024,
    npu_cores=4,
    weight_ring_bytes=64 * 1024,
    bias_bits=24,
    instruction_table="kl730_instructions",
    simulator="kl730",
    simulation_claim="functionally correct",
)
KL630 = Chip(
    "KL630",
    5,
    _KL530,
    nmem_bytes=256 * 1024,
    super_speed=False,
    npu_cores=2,
    weight_ring_bytes=32 * 1024,
    instruction_table="kl630_instructions",
    simulator="kl730",
    simulation_claim="plausible on one model",
)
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


def legacy_chip(setup: object) -> Chip:
    """The chip of a legacy setup.bin, for when no container names it."""
    has_input_node = read_number(setup, record_size(KL720_HEADER)) == INPUT
    return KL720 if has_input_node else KL520
