"""What the readers of the four generations of model description have in common."""

from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import FW_RECORD, read_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from kneron_mdl.core.chips import Chip
    from kneron_mdl.core.layouts import SlotMap

INPUTS, OUTPUTS, KNOTS, CONSTANTS = range(4)


class StoredTensor:
    """One tensor. A stored `q` stands for `q / (scale * 2**radix)`, with `cell` giving the two."""

    name = ""
    address = 0
    strides: "tuple[int, ...] | None" = None
    axis = 1  # of the cells, if there are several
    cell_count = 1
    scale = 1.0
    radix = 0
    data: "Any" = b""  # a constant's bytes, in place
    data_address = 0
    in_memory = True  # at `address`; a constant of a KNE has only its `data`

    def __init__(self, chip: "Chip", number: int, shape: "tuple[int, ...]", size: int = 0) -> None:
        if size < 0 or (shape and min(shape) < 0):
            raise FormatError("a tensor has a negative shape or size")
        self.chip = chip
        self.format = number  # the chip's own
        self.layout = chip.layout_name(number) or "unknown(%d)" % number
        self.shape = shape
        self._size = size

    def cell(self, index: int) -> "tuple[float, int]":
        """The (scale, radix) of the tensor, or of one index of `axis`."""
        return self.scale, self.radix

    def size_bytes(self) -> int:
        """The length of its buffer; 0 if neither the file nor the layout tells."""
        from kneron_mdl.core.layouts import tensor_bytes

        return self._size or tensor_bytes(self.layout, self.shape, self.chip, self.strides) or 0

    def placement(self) -> "SlotMap":
        from kneron_mdl.core.layouts import SlotMap

        return SlotMap(self.layout, self.shape, self.chip, self.strides)


class Description:
    """One model, read in place. An item is whatever a reader needs to find a tensor or a knot."""

    chip: "Chip"
    target_id = 0
    addressing = 2
    encryption = 0  # as the parser header numbers it; -1 if encrypted in an unknown way
    key: "Any" = None
    record: "Any" = None
    closed = False

    def segment(self, number: int) -> "tuple[int, int]":
        """The address and length of a segment; (0, 0) if it is not known."""
        if not 0 < number < FW_RECORD.count("_addr") + 1:
            return 0, 0
        if self.record is None:
            return self.own_segment(number)
        # The record lists the segments in the order of their numbers, after two other words.
        return read_number(self.record, 8 * number), read_number(self.record, 8 * number + 4)

    if TYPE_CHECKING:  # the readers supply these; stubs would cost heap

        def own_segment(self, number: int) -> "tuple[int, int]":
            """A segment as the description itself states it."""

        def items(self, kind: int) -> "Sequence[Any]":
            """The model's INPUTS, OUTPUTS, KNOTS or CONSTANTS."""

        def tensor(self, item: "Any") -> StoredTensor: ...

        def operands(self, knot: "Any", kind: int) -> "Sequence[Any]":
            """A knot's INPUTS or OUTPUTS."""

        def operator(self, knot: "Any") -> "tuple[int, str, int, str]":
            """A knot's code and name, and the tag and table name of its options."""

        def options(self, knot: "Any") -> "dict[str, Any] | None": ...

        def weights(self, knot: "Any") -> "list[tuple[str, tuple[int, ...], int, Any]]":
            """The name, shape, element type and bytes of each constant operand."""
