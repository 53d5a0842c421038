"""Between a tensor as the NPU stores it and as the source network saw it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kneron_mdl.core.errors import FormatError
from kneron_mdl.parser.model import Tensor


@dataclass(frozen=True)
class AxisMap:
    """The source network's tensor is the NPU's, transposed by `axes` and reshaped to `shape`."""

    npu_shape: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def from_npu(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes).reshape(self.shape)

    def to_npu(self, x: np.ndarray) -> np.ndarray:
        transposed = [self.npu_shape[axis] for axis in self.axes]
        return x.reshape(transposed).transpose(np.argsort(self.axes))


def onnx_view(tensor: Tensor) -> AxisMap:
    unmoved = tuple(range(len(tensor.shape)))
    shape = tensor.onnx_shape
    # A KNE's strides already address the tensor in the order of its shape.
    if not shape or tensor.strides is not None:
        return AxisMap(tensor.shape, unmoved, tensor.shape)
    stored = tuple(tensor.onnx_to_npu_axes or unmoved)
    if sorted(stored) == list(range(len(stored))):
        # The stored permutation is said to be the inverse of the one wanted, but no real file
        # confirms that, so the shapes decide.
        for order in (tuple(np.argsort(stored).tolist()), stored):
            axes = (*order, *unmoved[len(order) :])
            if len(axes) == len(unmoved) and _gives(tensor.shape, axes, shape):
                return AxisMap(tensor.shape, axes, shape)
    raise FormatError(
        f"tensor {tensor.name!r} has the shape {tensor.shape}, which its axis map {stored} "
        f"does not turn into its ONNX shape {shape}"
    )


def long_axes(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _gives(npu_shape: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if list(axes) == sorted(axes):
        return min(shape) > 0 and math.prod(shape) == math.prod(npu_shape)
    return long_axes(npu_shape[axis] for axis in axes) == long_axes(shape)
