"""The KL720's weight records, and the queue that GETW fills with them."""

import numpy as np

from kneron_mdl.core.errors import FormatError
from kneron_mdl.npu_sim.steps import ENTRY, ceil_div

BYPASS, CONV3, DEPTHWISE, CONV_RGBA, CONV1, DENSE, SCALE, ADD = 0, 1, 5, 6, 7, 9, 15, 16
GROUPED = {2: 8, 3: 4, 4: 2}  # the 3x3 modes with few inputs for each channel, and how many
ZERO_FILL, UPSAMPLE_COLUMNS, UPSAMPLE_ROWS = 8, 13, 14
RESIZING = (ZERO_FILL, UPSAMPLE_COLUMNS, UPSAMPLE_ROWS)  # their records are not understood

HEADER = np.dtype(
    [
        ("marker", "<u2"),  # always 0xFFFF
        ("mode", "u1"),
        ("flags", "u1"),
        ("countdown", "u1"),
        ("entries", "u1"),  # in the body
        ("slope", "<i2"),
        ("relu", "u1"),  # relu_gain << 4 | slope_exp
        ("gap", "u1"),  # total_shift << 4 | product_shift
        ("reserved", "<u2"),
        ("bias", "<i2"),
        ("fine_shift", "i1"),
        ("sum_shift", "i1"),
    ]
)
HEADER_OFFSETS = {name: field[1] for name, field in (HEADER.fields or {}).items()}
POOL_FLAG = 0x20
_KIND_BITS = 0xFF_00_00_FF_FFFF | POOL_FLAG << 24  # of a header: length, mode, marker, pool flag
BODY_ENTRIES = {
    BYPASS: 0,
    ADD: 0,
    SCALE: 1,
    DEPTHWISE: 1,
    CONV_RGBA: 3,
    CONV3: 9,
    CONV1: 1,
    DENSE: 8,
    **{mode: ceil_div(9 * inputs, ENTRY) for mode, inputs in GROUPED.items()},
}
BATCH = 8  # the output channels whose records take turns, in 1x1 and dense layers

# Where each tap of a 3x3 kernel is among its nine bytes.
TAP_BYTES = np.array([[0, 1, 4], [3, 2, 5], [8, 7, 6]])


def records_per_channel(mode: int, inputs: int) -> int:
    return ceil_div(inputs, 16) if mode in (CONV3, CONV1, DENSE) else 1


def by_channel(mode: int, rows: np.ndarray, channels: int) -> np.ndarray:
    """Records in queue order as (batches, channels of a batch, records of a channel, bytes)."""
    if mode in (CONV1, DENSE):
        return rows.reshape(channels // BATCH, -1, BATCH, rows.shape[1]).swapaxes(1, 2)
    return rows.reshape(1, channels, -1, rows.shape[1])


def unpack_weights(mode: int, records: np.ndarray) -> np.ndarray:
    """The bodies of `by_channel` records as int8 (out, in, rows, columns), padding included."""
    bodies = records[..., ENTRY:].view(np.int8)
    channels = bodies.shape[0] * bodies.shape[1]
    if mode == SCALE:
        return bodies[0, :, :, :1, None]
    if mode in (CONV1, DENSE):
        whole = bodies.view(f"V{bodies.shape[-1]}")  # moving whole bodies is far quicker
        return np.ascontiguousarray(whole).view(np.int8).reshape(channels, -1, 1, 1)
    taps = 9 * {DEPTHWISE: 1, CONV_RGBA: 4, CONV3: 16, **GROUPED}[mode]
    return bodies[..., :taps].reshape(channels, -1, 9).take(TAP_BYTES, axis=2)


class RecordQueue:
    """Records in order of use. Those for pooling hold no numbers, so they are only counted."""

    def __init__(self) -> None:
        self._data = np.zeros(0, np.uint8)
        self._pool_records = 0  # passed over, less those used

    def append(self, data: np.ndarray) -> int:
        """Queue more bytes, and return how many had to be moved for it."""
        self._skip_pool_records()
        self._data = np.concatenate([self._data, data]) if len(self._data) else data
        return len(self._data)

    def take_pool_records(self, count: int) -> None:
        self._pool_records -= count

    def take(self, mode: int, count: int) -> np.ndarray:
        """The next `count` records, which must be of this mode, as rows of bytes."""
        size = ENTRY * (1 + BODY_ENTRIES[mode])
        wanted = BODY_ENTRIES[mode] << 40 | mode << 16 | 0xFFFF
        runs = []
        while count:
            self._skip_pool_records()
            rows = self._data[: min(count, len(self._data) // size) * size].reshape(-1, size)
            run = _leading(rows, _KIND_BITS, wanted)
            if not run:
                found = f"one of mode {self._data[2]}" if len(self._data) >= ENTRY else "none"
                raise FormatError(
                    f"it needs {count} more weight records of mode {mode}, found {found}"
                )
            runs.append(rows[:run])
            self._data, count = self._data[run * size :], count - run
        return np.concatenate(runs) if runs[1:] else runs[0]

    def drop(self, mode: int) -> int:
        """Pass over the next records while they are of this mode, and return their bytes."""
        self._skip_pool_records()
        before = len(self._data)
        while len(self._data) >= ENTRY:
            entries = int(self._data[5])
            size = ENTRY * (1 + entries)
            rows = self._data[: len(self._data) // size * size].reshape(-1, size)
            run = _leading(rows, _KIND_BITS, entries << 40 | mode << 16 | 0xFFFF)
            if not run:
                break
            self._data = self._data[run * size :]
            self._skip_pool_records()
        return before - len(self._data)

    def check_used_up(self) -> None:
        """Raise if records are left."""
        self._skip_pool_records()
        if len(self._data) or self._pool_records:
            raise FormatError(
                f"the weights do not match the commands: {len(self._data)} bytes and "
                f"{self._pool_records} pooling records are left over"
            )

    def _skip_pool_records(self) -> None:
        if len(self._data) < ENTRY or not self._data.item(HEADER_OFFSETS["flags"]) & POOL_FLAG:
            return
        rows = self._data[: len(self._data) // ENTRY * ENTRY].reshape(-1, ENTRY)
        run = _leading(rows, 0xFF_00_00_00_FFFF | POOL_FLAG << 24, POOL_FLAG << 24 | 0xFFFF)
        self._data = self._data[run * ENTRY :]
        self._pool_records += run


def _leading(rows: np.ndarray, mask: int, wanted: int) -> int:
    """How many rows in a row, from the first, have these bits in their first eight bytes."""
    heads = rows.view("<u8")[:, 0]
    done, step = 0, 1024  # in growing steps, so that the time follows the answer
    while done < len(heads):
        wrong = (heads[done : done + step] & np.uint64(mask) != np.uint64(wanted)).nonzero()[0]
        if len(wrong):
            return done + int(wrong[0])
        done, step = done + step, 4 * step
    return len(heads)
