"""Which slot each element of a tensor takes. `elements` turns slots into values."""

from kneron_mdl.core.chips import Chip
from kneron_mdl.core.errors import FormatError, UnsupportedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


class SlotMap:
    """A tensor's place in its buffer, in slots of `slot_bytes`.

    Index `i` of an axis lies at `i * stride`, except that along `group_axis` a new group begins
    `group_stride` slots further after every `group` indices.
    """

    def __init__(
        self,
        layout: str,
        shape: "Sequence[int]",
        chip: Chip,
        strides: "Sequence[int] | None" = None,
    ) -> None:
        if chip.format_number(layout) is None or layout.startswith("PS_"):
            raise UnsupportedError("the bytes of %s on the %s are not known" % (layout, chip.name))
        if not shape or min(shape) < 1 or (strides and len(strides) != len(shape)):
            raise FormatError("the shape %r or the strides %r are not valid" % (shape, strides))
        self.layout = layout
        self.shape = shape
        self.chip = chip
        self.split = "HL" in layout
        self.slot_bytes = 4 if layout == "RAW_FLOAT" else 2 if self.split or "16B" in layout else 1
        self.group = 16 if "16C" in layout else 4 if "4C" in layout else 1
        self.group_axis = -1
        self.group_stride = 0
        self.strides: "Sequence[int]" = ()
        size = self.slot_bytes * (self._by_strides(strides) if strides else self._by_name())
        self.size_bytes = size + -size % 32 if self.split else size

    def slot(self, index: "Sequence[int]") -> int:
        if len(index) != len(self.shape):
            raise IndexError(index)
        slot = 0
        for axis, i in enumerate(index):
            if not 0 <= i < self.shape[axis]:
                raise IndexError(index)
            if axis == self.group_axis:
                slot += i // self.group * self.group_stride + i % self.group
            else:
                slot += i * self.strides[axis]
        return slot

    def _by_strides(self, strides: "Sequence[int]") -> int:
        self.strides = strides
        spans = [size * stride for size, stride in zip(self.shape, strides)]
        if self.group != 16 or "COMPACT" in self.layout:
            return max(spans)
        # These strides describe one group of 16 channels.
        self.group_stride = 16
        for axis, stride in enumerate(strides):
            if stride == 1:
                self.group_axis = axis
            else:
                self.group_stride = max(self.group_stride, spans[axis])
        if self.group_axis < 0:
            raise FormatError("%s needs a channel axis with the stride 1" % self.layout)
        return (self.shape[self.group_axis] + 15) // 16 * self.group_stride

    def _by_name(self) -> int:
        layout, group = self.layout, self.group
        columns = int(layout[: layout.find("W")]) if layout[0].isdigit() else 1
        if columns == group == 1:
            slots = 1
            for size in reversed(self.shape):
                self.strides = (slots,) + tuple(self.strides)
                slots *= size
            return slots
        if len(self.shape) != 4:
            raise FormatError("%s needs a shape (N, C, H, W), not %r" % (layout, self.shape))
        batch, channels, rows, width = self.shape
        if columns == 4:
            columns = self.chip.rgba_alignment
        if "COMPACT" in layout:
            group = channels + -channels % 16
        line = (width + -width % columns) * group
        groups = (channels + group - 1) // group
        image = groups * rows * line
        if self.chip.strided and group > 1:
            if groups > 1 and group == 4:
                raise UnsupportedError("%s with %d channels needs strides" % (layout, channels))
            return self._by_strides((rows * line, 1, line, group))
        rows_first = self.chip.rows_first
        self.group_axis = 1
        self.group_stride = line if rows_first else rows * line
        self.strides = (image, 1, groups * line if rows_first else line, group)
        return batch * image


Placement = SlotMap  # its released name


def tensor_bytes(
    layout: str, shape: "Sequence[int]", chip: Chip, strides: "Sequence[int] | None" = None
) -> "int | None":
    """The size of a tensor's buffer, or None if the layout or the shape does not tell."""
    try:
        return SlotMap(layout, shape, chip, strides).size_bytes
    except (FormatError, UnsupportedError):
        return None
