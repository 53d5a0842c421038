"""The two CPU routines of the KL520 firmware. They move bytes of 16W1C8B and ignore quantisation.

Shapes are (channels, rows, columns).
"""

from kneron_mdl.core.elements import float32
from kneron_mdl.core.errors import UnsupportedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Shape = tuple[int, ...]

NEAREST = 100
ZERO_FILL = 102
_WIDEST_INPUT = 256  # the firmware keeps a source column in one byte
_LONGEST_AXIS = 1 << 16  # far beyond what the NPU's fields hold


def row_bytes(columns: int) -> int:
    """The bytes that a row of one channel takes in 16W1C8B."""
    return (columns + 15) & ~15


def refusal(op_type: int, before: "Shape", after: "Shape") -> "str | None":
    """Why the firmware's result is wrong or unknown for these shapes, or None if it is sound."""
    if op_type not in (NEAREST, ZERO_FILL):
        return "the KL520 firmware has no routine for operation %d" % op_type
    channels, rows, columns = before
    if min(before + after) < 1 or max(before + after) > _LONGEST_AXIS or after[0] != channels:
        return "an upsample cannot turn %r into %r" % (before, after)
    if op_type == NEAREST and after[2] == 2 * columns:
        if after[1] != 2 * rows:
            return "the firmware doubles the rows whenever it doubles the columns"
        return None
    if columns > _WIDEST_INPUT:
        return "the firmware goes wrong on inputs wider than 256, and this one has %d" % columns
    if op_type == NEAREST:
        return "the firmware cannot shrink the width" if after[2] < columns else None
    for size, grown in ((rows, after[1]), (columns, after[2])):
        if size < 2 or (grown - 1) // (size - 1) != 2 or grown > 2 * size:
            return "the firmware zero-fills only by a ratio of 2, not %d to %d" % (size, grown)
    return None


def sources(op_type: int, before: "Shape", after: "Shape") -> "tuple[list[int], list[int]]":
    """The input row of each output row, and the input column of each output column; -1 is zero."""
    reason = refusal(op_type, before, after)
    if reason:
        raise UnsupportedError(reason)
    if op_type == ZERO_FILL:
        return _spread(after[1]), _spread(after[2])
    if after[2] == 2 * before[2]:  # this path fills the padding columns too
        return _nearest(before[1], after[1]), [w >> 1 for w in range(row_bytes(after[2]))]
    return _nearest(before[1], after[1]), _nearest(before[2], after[2])


def run(
    op_type: int, memory: "Any", source: int, before: "Shape", target: int, after: "Shape"
) -> None:
    """Run a knot between two addresses of a `program.Memory`, holding one line at a time."""
    rows, columns = sources(op_type, before, after)
    channels = before[0]
    source_step = row_bytes(before[2])
    line = bytearray(row_bytes(after[2]))
    blank = bytes(len(line))
    for row in rows:
        for channel in range(channels):
            if row >= 0:
                stored = memory.read(source + (row * channels + channel) * source_step, source_step)
                for offset, column in enumerate(columns):
                    if column >= 0:
                        line[offset] = stored[column]
            memory.write(target, line if row >= 0 else blank)
            target += len(line)


def _spread(count: int) -> "list[int]":
    return [-1 if index & 1 else index >> 1 for index in range(count)]


def _nearest(size: int, count: int) -> "list[int]":
    ratio = float32(count / size)
    return [int(float32(index / ratio)) for index in range(count)]
