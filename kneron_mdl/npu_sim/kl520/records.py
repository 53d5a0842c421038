"""The KL520's weight records: one for each output channel, a 16-byte header and then blocks."""

import numpy as np

CONV3, CONV1, DEPTHWISE, DENSE, CONV_RGBA, ADD, PASS8, PASS16 = 0, 2, 6, 8, 10, 15, 19, 20

HEADER = np.dtype(
    [
        ("marker", "<u2"),  # always 0xFFFF
        ("bn_offset", "<i2"),  # always 0
        ("bn_scale", "<i2"),
        ("slope", "<i2"),  # 8192 is 1.0
        ("bias", "<i2"),
        ("sum", "u1"),  # sum_gain << 4 | sum_code
        ("bn_code", "u1"),
        ("relu", "<u2"),  # relu_gain << 4
        ("kind", "<u2"),  # blocks << 5 | mode
    ]
)
SUM_SHIFTS = {1: -4, 2: 0, 3: 1, 4: 2, 5: 4, 6: 8, 7: 16}  # by sum_code
BN_SHIFTS = {0: 15, 1: 14, 2: 13, 6: 16, 7: 17}  # by bn_code
SLOPE_SHIFT = 13

# For each mode with weights: the bytes of a block, and the inputs whose weights it holds.
BLOCKS = {
    CONV3: (80, 8),
    CONV1: (64, 64),
    DEPTHWISE: (16, 1),
    DENSE: (256, 256),
    CONV_RGBA: (48, 4),
}

# Where each tap of a 3x3 kernel is among its nine bytes: right column first, from the top.
_TAP_BYTES = np.array([[6, 3, 0], [7, 4, 1], [8, 5, 2]])
_BYTE_TAPS = np.argsort(_TAP_BYTES, axis=None)


def block_count(mode: int, inputs: int) -> int:
    """The blocks of a record for `inputs` channels (bytes, in a dense layer)."""
    return -(-inputs // BLOCKS[mode][1]) if mode in BLOCKS else 0


def record_size(mode: int, inputs: int) -> int:
    """The bytes of one output channel's record."""
    return HEADER.itemsize + (block_count(mode, inputs) * BLOCKS[mode][0] if mode in BLOCKS else 0)


def unpack_weights(mode: int, bodies: np.ndarray) -> np.ndarray:
    """The bytes after each header as int8 (out, in, rows, columns), padding channels included."""
    count = len(bodies)
    bodies = bodies.view(np.int8)
    if mode in (CONV1, DENSE):
        return bodies.reshape(count, -1, 1, 1)
    size, channels = BLOCKS[mode]
    kernels = bodies.reshape(count, -1, size)[:, :, : 9 * channels].reshape(count, -1, 9)
    return kernels[:, :, _TAP_BYTES]


def pack_records(
    mode: int,
    count: int,
    weights: np.ndarray | None = None,
    *,
    sum_code: np.ndarray | int = 2,
    sum_gain: np.ndarray | int = 0,
    bias: np.ndarray | int = 0,
    bn_scale: np.ndarray | int = 0,
    bn_code: np.ndarray | int = 0,
    slope: np.ndarray | int = 0,
    relu_gain: np.ndarray | int = 0,
) -> bytes:
    """`count` records. `weights` is as `unpack_weights` gives it, but needs no padding channels.

    The caller makes sure that every number fits its field.
    """
    inputs = 0 if weights is None else weights.shape[1]
    headers = np.zeros(count, HEADER)
    headers["marker"] = 0xFFFF
    headers["bn_scale"], headers["slope"], headers["bias"] = bn_scale, slope, bias
    headers["sum"] = np.asarray(sum_gain) << 4 | sum_code
    headers["bn_code"] = bn_code
    headers["relu"] = np.asarray(relu_gain) << 4
    headers["kind"] = block_count(mode, inputs) << 5 | mode
    if weights is None:
        return headers.tobytes()
    size, channels = BLOCKS[mode]
    taps = weights.reshape(count, inputs, -1).astype(np.int8)
    if taps.shape[2] == 9:
        taps = taps[:, :, _BYTE_TAPS]
    taps = np.pad(taps, ((0, 0), (0, -inputs % channels), (0, 0)))
    blocks = taps.reshape(count, block_count(mode, inputs), -1)
    bodies = np.pad(blocks, ((0, 0), (0, 0), (0, size - blocks.shape[2]))).reshape(count, -1)
    return np.hstack([headers.view(np.int8).reshape(count, -1), bodies]).tobytes()
