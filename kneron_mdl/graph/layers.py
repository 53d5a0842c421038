"""Layers on whole (1, C, H, W) tensors, in float or in fixed point.

A layer that computes makes sums and hands them to its `finish`, whose type says whether the layer
is float or fixed point. `plain.py` is the definition of the arithmetic. Every per-channel array
has one entry for each output channel, and is int32 in a fixed-point layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Pads = tuple[int, int, int, int]  # top, left, bottom, right; a negative one crops


@dataclass(frozen=True, eq=False)
class FloatFinish:
    """From sums to a float32 result. The steps run in the order of the fields; None skips one."""

    scale: np.ndarray | None = None  # v * scale
    bias: np.ndarray | None = None  # v + bias
    slope: np.ndarray | None = None  # v * slope where v < 0
    low: np.ndarray | None = None  # max(v, low)
    high: np.ndarray | None = None  # min(v, high)
    global_average: bool = False


@dataclass(frozen=True, eq=False)
class Multiplier:
    """`sat16(rnd(v * factor, shift))`, for each channel."""

    factor: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class GlobalSum:
    """One value a channel: the exact total, then `rnd(total, shift)`, then `multiplier`."""

    shift: np.ndarray
    multiplier: Multiplier


@dataclass(frozen=True, eq=False)
class FixedFinish:
    """From exact block sums `s` to a stored integer, by the steps that the chips have between them.

    The steps run in the order of the fields; None skips one. `rnd(v, n)` shifts right with ties
    up, or left for a negative `n`. Values are int16 throughout, and 256 is one step of an int8.
    """

    sum_shift: np.ndarray  # for each block in turn: v = sat16(v + rnd(s, sum_shift)), from 0
    sum_gain: np.ndarray  # sat16(v << sum_gain)
    bias: np.ndarray
    bias_shift: np.ndarray  # sat16(rnd(v + bias, bias_shift))
    scale: Multiplier | None = None
    slope: Multiplier | None = None  # where v < 0
    low: np.ndarray | None = None  # max(v, low)
    high: np.ndarray | None = None  # min(v, high)
    gain: np.ndarray | None = None  # sat16(v << gain)
    global_sum: GlobalSum | None = None
    bits: int = 8  # 8 stores sat8(rnd(v, 8)); 16 stores v

    @classmethod
    def neutral(cls, channels: int) -> "FixedFinish":
        """A finish that only stores; `dataclasses.replace` adds steps to it."""
        zeros = np.zeros(channels, np.int32)
        return cls(zeros, zeros, zeros, zeros)


Finish = FloatFinish | FixedFinish


@dataclass(frozen=True, eq=False)
class Layer:
    """Reads and writes the graph's values by name."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Conv(Layer):
    """A convolution over zero padding: plain, grouped or depthwise.

    Fixed point narrows the sum after each block. The blocks are, for each pass in turn, the runs
    of `block_channels` input channels of the group.
    """

    weights: np.ndarray  # (out, in / groups, rows, columns), float32 or int8
    finish: Finish
    strides: tuple[int, int] = (1, 1)
    pads: Pads = (0, 0, 0, 0)
    groups: int = 1
    block_channels: int | None = None  # None: all channels are one block
    passes: np.ndarray | None = None  # (rows, columns): each tap's pass, from 0. None: one pass


@dataclass(frozen=True, eq=False)
class Dense(Layer):
    """A matrix product with the input flattened in (C, H, W) order; the result is (1, out, 1, 1).

    Fixed point deals the inputs into `part_count` parts, some of which may be empty. Each part is
    one block and is finished by itself, bias included; `finish.global_sum` then adds them up.
    """

    weights: np.ndarray  # (out, C * H * W), float32 or int8
    finish: Finish
    parts: np.ndarray | None = None  # (C * H * W,): each input's part. None: one part
    part_count: int = 1


@dataclass(frozen=True, eq=False)
class Add(Layer):
    """The sum of two tensors of one shape. Fixed point has the one block `256 * (a + b)`."""

    finish: Finish
    saturate: bool = False  # fixed point: limit a + b to int8 first


@dataclass(frozen=True, eq=False)
class Pass(Layer):
    """Only a finish: a rescale, an activation or a global average.

    Fixed point has the one block `256 * x` for an int8 input, or `x` for an int16 one.
    """

    finish: Finish


@dataclass(frozen=True, eq=False)
class MaxPool(Layer):
    """The maximum of each window that fits into the padded input."""

    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: Pads = (0, 0, 0, 0)
    zero_padding: bool = False  # the padding counts as 0, as on the chips; otherwise it never wins


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """The inputs joined along the channels, values unchanged."""


@dataclass(frozen=True, eq=False)
class Slice(Layer):
    """Channels `start` to `stop - 1` of the input."""

    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Operator(Layer):
    """Anything that the NPU does not do, under its ONNX name: a CPU knot or a host operator.

    Its operands may have any rank, and may be constants of the graph; "" is an omitted one.
    """

    op_type: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = 13
