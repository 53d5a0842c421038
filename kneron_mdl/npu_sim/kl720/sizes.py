"""The sizes that the KL720's commands must keep to, for the linter and the code generator."""

from kneron_mdl.npu_sim.kl720 import records
from kneron_mdl.npu_sim.kl720.features import POOLS
from kneron_mdl.npu_sim.kl720.nmem import ROWS
from kneron_mdl.npu_sim.steps import ceil_div

GROUP = 16  # channels in an entry
DENSE_ROWS = 8
STRIDES = (2, 3)  # real streams have only the first
# For each mode that real streams use: the output channels that the chip makes at a time.
BATCHES = dict.fromkeys((records.BYPASS, records.DEPTHWISE, records.SCALE, records.ADD), GROUP) | {
    records.CONV3: 1,
    records.CONV_RGBA: 4,
    records.CONV1: 8,
    records.DENSE: 8,
}
# The modes in which each output channel is made from the input channel of its own number.
CHANNELWISE = (records.BYPASS, records.DEPTHWISE, records.SCALE, records.ADD)
WINDOWED = (records.CONV3, records.DEPTHWISE, records.CONV_RGBA)  # their kernel is 3x3
SUM_SHIFTS, DENSE_SUM_SHIFTS = (-8, -4, 0, 4, 8, 12, 16), (-14, -10)
MAX_FINE_GAIN, MAX_RELU_GAIN = 5, 3
SATURATION = 127 << 8  # an upper limit from here on changes no stored byte
# A plain ReLU has no use for `slope_exp`, and the vendor writes 4. With this value our compiler
# notes that saturation is part of the function, as in a ReLU6. The slope itself stays 0.
LIMIT_MARK = 7
FETCH_ALIGNMENT = 32
CONV_FLAG, GAP_FLAG, RELU_FLAG, POOL_FLAGS = 0x04, 0x08, 0x10, 0x22  # of a record
# By a pool's size and stride: PFUNC.mode and POOL.mode, for 16 channels at a time.
POOL_MODES = {window: modes for modes, window in POOLS.items() if modes[0]}
BY_COLUMN = 2  # PFUNC.oformat


def view_columns(lines: int, entries: int, width: int) -> int:
    """The columns of on-chip memory that lines of so many entries take, folded to a width."""
    return ceil_div(lines * ceil_div(entries, width), ROWS) * width


def partial_sum_entries(mode: int, columns: int) -> int:
    """The entries that hold one row of partial sums, for one batch of channels."""
    return 2 if mode == records.DENSE else ceil_div(2 * BATCHES[mode] * columns, GROUP)


def has_partial_sums(mode: int, inputs: int, in_passes: bool) -> bool:
    """Whether a command with this many input channels adds up more than one block."""
    if mode == records.DENSE:
        return True
    return in_passes or (mode not in CHANNELWISE and inputs > GROUP)


def sums_stay_inside(mode: int, rows: int, columns: int) -> bool:
    """Whether partial sums are few enough for `sp`, and then need no on-chip memory."""
    return mode == records.CONV3 and rows <= 7 and columns <= 16
