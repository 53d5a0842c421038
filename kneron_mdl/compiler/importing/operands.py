"""A channels-last model of operands and operations, as both TFLite and NNAPI describe one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kneron_mdl.graph import Value

_WINDOW = ("padding", "strides", "activation")
_CORNERS = ("align_corners", "half_pixel_centers")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
# The options of each operation, under the names that the builder takes.
OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "L2_NORMALIZATION"), ("activation",)),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), ("keep_dims",)),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), ("block_size",)),
    **dict.fromkeys(("PACK", "UNPACK", "GATHER"), ("axis",)),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), (*_WINDOW, "kernel")),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _CORNERS),
    "CONV_2D": (*_WINDOW, "dilations"),
    "DEPTHWISE_CONV_2D": (*_WINDOW, "dilations", "depth_multiplier"),
    "TRANSPOSE_CONV": _WINDOW,
    "FULLY_CONNECTED": ("activation", "weights_format", "keep_dims"),
    "BATCH_MATMUL": ("adjoint_x", "adjoint_y"),
    "CONCATENATION": ("axis", "activation"),
    "GELU": ("approximate",),
    "SOFTMAX": ("beta",),
    "LEAKY_RELU": ("alpha",),
    "RESHAPE": ("shape",),
    "SQUEEZE": ("axes",),
    "MIRROR_PAD": ("symmetric",),
    "STRIDED_SLICE": (*_MASKS, "offset"),
}


def hidden_limit(scale: Any, zero_point: Any, dtype: str) -> float | None:
    """The upper end of a quantised range that starts at 0, and so may stand for a ReLU."""
    if np.size(scale) != 1 or np.dtype(dtype).kind not in "iu":
        return None
    limits, zero = np.iinfo(dtype), int(np.ravel(zero_point)[0])
    return float((limits.max - zero) * np.ravel(scale)[0].item()) if zero == limits.min else None


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor. If it has a scale, real = (q - zero_point) * scale, along `axis` for several."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: tuple[float, ...] = ()
    zero_point: tuple[int, ...] = ()
    axis: int = 0
    data: np.ndarray | None = None
    signature: tuple[int, ...] = ()  # -1 for an open size, for which `shape` has 1

    @property
    def is_quantized(self) -> bool:
        """Whether its integers stand for real numbers."""
        return any(self.scale) and np.dtype(self.dtype).kind in "iu"

    @property
    def value(self) -> Value:
        """The operand as the float graph has it."""
        real = self.is_quantized or self.dtype == "float16"
        return Value(self.shape, "float32" if real else self.dtype)

    @property
    def pixel_scaling(self) -> tuple[float, float] | None:
        """The mean and std for which an 8-bit input's stored values are the pixels themselves."""
        if self.dtype not in ("uint8", "int8"):
            return None
        zero = (*self.zero_point, 0)[0] + 128 * (self.dtype == "int8")
        return (zero, 1 / self.scale[0]) if self.is_quantized and self.scale[0] > 0 else None

    def real_data(self) -> np.ndarray:
        """A constant's data, dequantised if it is quantised."""
        assert self.data is not None
        if not self.is_quantized:
            return self.data
        shape = [1] * self.data.ndim
        if len(self.scale) > 1:
            # Some converters give a bias the axis of its layer's weights.
            shape[self.axis if len(shape) > 1 else 0] = -1
        zero_point = np.reshape(self.zero_point or 0, shape)
        return ((self.data - zero_point) * np.reshape(self.scale, shape)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Operation:
    """Operands are given by index, with -1 for an omitted one. A custom one has a `domain`."""

    name: str
    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""


@dataclass(frozen=True, eq=False)
class OperandModel:
    """Operations in an order in which they can run; inputs and outputs are operands by index."""

    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
