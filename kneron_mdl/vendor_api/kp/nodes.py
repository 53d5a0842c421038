"""One output of a result, as floats or as integers, in a chosen order of axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.parser import Tensor
from kneron_mdl.vendor_api.kp.descriptors import (
    QuantizationParameters,
    QuantizationParametersV1,
    QuantizedFixedPointDescriptor,
    Scale,
    describe_quantization,
)
from kneron_mdl.vendor_api.kp.enums import ChannelOrdering, FixedPointDType
from kneron_mdl.vendor_api.kp.errors import invalid
from kneron_mdl.vendor_api.kp.values import Value

_CHW = ChannelOrdering.KP_CHANNEL_ORDERING_CHW
_AXES = {
    ChannelOrdering.KP_CHANNEL_ORDERING_HCW: (0, 2, 1, 3),
    ChannelOrdering.KP_CHANNEL_ORDERING_HWC: (0, 2, 3, 1),
}
_DTYPES = {
    np.dtype(np.int8): FixedPointDType.KP_FIXED_POINT_DTYPE_INT8,
    np.dtype(np.int16): FixedPointDType.KP_FIXED_POINT_DTYPE_INT16,
}


class Factor(np.float64):
    """A number to 2.x scripts, and an array of one to 3.x scripts."""

    def __getitem__(self, key: Any) -> Any:
        return np.array([float(self)])[key]

    def __repr__(self) -> str:
        return repr(float(self))


class _Node(Value):
    """Is made from a 3.x `shape`, or from the 2.x `channel`, `height` and `width`."""

    _DTYPE: Any = None

    def __init__(
        self,
        name: str = "",
        shape: Sequence[int] = (),
        num_data: int = 0,
        data: Any = (),
        channels_ordering: ChannelOrdering = _CHW,
        *,
        width: int = 0,
        height: int = 0,
        channel: int = 0,
    ) -> None:
        self.name = name
        self.shape = list(shape) or [1, channel, height, width]
        self.channels_ordering = channels_ordering
        axes = _AXES.get(channels_ordering, range(len(self.shape)))
        self._data = np.array(data, self._DTYPE, order="C")
        self._data = self._data.reshape([self.shape[axis] for axis in axes])
        self.num_data = num_data or self._data.size

    @property
    def ndarray(self) -> np.ndarray:
        """A new array each time, as scripts change it in place."""
        return self._data.copy()

    @property
    def channel(self) -> int:
        return self.shape[1]

    @property
    def height(self) -> int:
        return self.shape[2]

    @property
    def width(self) -> int:
        return self.shape[3]


class InferenceFloatNodeOutput(_Node):
    _SHOWN = "name shape channels_ordering num_data ndarray"
    _DTYPE = np.float32


class InferenceFixedNodeOutput(_Node):
    _SHOWN = "name shape quantization_parameters channels_ordering dtype num_data ndarray"

    def __init__(
        self,
        name: str = "",
        shape: Sequence[int] = (),
        quantization_parameters: QuantizationParameters | None = None,
        dtype: FixedPointDType = FixedPointDType.KP_FIXED_POINT_DTYPE_UNKNOWN,
        num_data: int = 0,
        data: Any = (),
        channels_ordering: ChannelOrdering = _CHW,
        *,
        radix: int = 0,
        scale: float = 1.0,
        factor: float = 0.0,  # 2.x passes it; it follows from the two before
        **sizes: int,
    ) -> None:
        super().__init__(name, shape, num_data, data, channels_ordering, **sizes)
        pair = QuantizedFixedPointDescriptor(Scale(value=scale), radix)
        self.quantization_parameters = quantization_parameters or QuantizationParameters(
            data=QuantizationParametersV1(1, [pair])
        )
        self.dtype = dtype

    @property
    def radix(self) -> int:
        return self.quantization_parameters.quantized_fixed_point_descriptor_list[0].radix

    @property
    def scale(self) -> float:
        return float(self.quantization_parameters.quantized_fixed_point_descriptor_list[0].scale)

    @property
    def factor(self) -> Any:
        """What to divide `ndarray` by: a number, or an array if each channel has its own."""
        factors = self._factors()
        return Factor(factors.item()) if factors.size == 1 else factors

    def to_float_node_output(self) -> InferenceFloatNodeOutput:
        """The real values that the integers stand for."""
        data = self._data.astype(np.float32) / self._factors()
        return InferenceFloatNodeOutput(self.name, self.shape, 0, data, self.channels_ordering)

    def _factors(self) -> np.ndarray:
        parameters = self.quantization_parameters.v1
        pairs = parameters.quantized_fixed_point_descriptor_list
        tensor = Tensor(
            self.name,
            tuple(self.shape),
            "",
            tuple(pair.radix for pair in pairs),
            tuple(float(pair.scale) for pair in pairs),
            quantized_axis=parameters.quantized_axis,
        )
        factors = dram_formats.factor(tensor)
        return factors if factors.size == 1 else _ordered(factors, self.channels_ordering).copy()


def float_node(
    tensor: Tensor, stored: np.ndarray, ordering: ChannelOrdering
) -> InferenceFloatNodeOutput:
    """An output as real values."""
    _check_ordering(tensor, ordering)
    data = _ordered(dram_formats.dequantize(stored, tensor), ordering)
    return InferenceFloatNodeOutput(tensor.name, tensor.shape, 0, data, ordering)


def fixed_node(
    tensor: Tensor, stored: np.ndarray, ordering: ChannelOrdering
) -> InferenceFixedNodeOutput:
    """An output as the chip's integers."""
    _check_ordering(tensor, ordering)
    return InferenceFixedNodeOutput(
        tensor.name,
        tensor.shape,
        describe_quantization(tensor),
        _DTYPES.get(stored.dtype, FixedPointDType.KP_FIXED_POINT_DTYPE_UNKNOWN),
        data=_ordered(stored, ordering),
        channels_ordering=ordering,
    )


def _check_ordering(tensor: Tensor, ordering: ChannelOrdering) -> None:
    if tensor.strides is not None and ordering in _AXES:
        raise invalid(
            f"this chip's outputs come only in the order of their shape, not as {ordering!s}; "
            "use KP_CHANNEL_ORDERING_DEFAULT"
        )


def _ordered(nchw: np.ndarray, ordering: ChannelOrdering) -> np.ndarray:
    if ordering not in _AXES:
        return nchw
    return nchw.reshape((1,) * (4 - nchw.ndim) + nchw.shape).transpose(_AXES[ordering])
