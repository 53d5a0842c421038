"""What loading a model returns. Each class answers to its 1.x, 2.x and 3.x attributes."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kneron_mdl.core import kdp2, raw_output
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.parser import Model, Nef, Tensor
from kneron_mdl.parser.fw_info import parse_fw_info
from kneron_mdl.vendor_api.kp.enums import (
    DataType,
    ImageFormat,
    ModelTargetChip,
    ModelTensorDataLayout,
    ModelTensorShapeInformationVersion,
    QuantizationParametersVersion,
)
from kneron_mdl.vendor_api.kp.values import Value, ValueRepresentBase

_MAGIC = 0x5AA55AA5


@dataclass(repr=False)
class _Version(Value):
    major: int = 0
    minor: int = 0
    revision: int = 0

    def get_member_variable_dict(self) -> dict[Any, Any]:
        return {"version": f"{self.major}.{self.minor}.{self.revision}"}


class NefSchemaVersion(_Version):
    pass


class SetupSchemaVersion(_Version):
    pass


class SetupFileSchemaVersion(_Version):
    pass


class Scale(float, ValueRepresentBase):
    """A number to 2.x scripts, and an object with `value` and `dtype` to 3.x scripts."""

    dtype: DataType

    def __new__(cls, dtype: DataType = DataType.KP_DTYPE_FLOAT32, value: float = 1.0) -> "Scale":
        scale = super().__new__(cls, value)
        scale.dtype = dtype
        return scale

    def __reduce__(self) -> tuple[Any, ...]:
        return Scale, (self.dtype, self.value)

    @property
    def value(self) -> float:
        return float(self)

    def get_member_variable_dict(self) -> dict[Any, Any]:
        return {"dtype": str(self.dtype), "value": self.value}


@dataclass(repr=False)
class QuantizedFixedPointDescriptor(Value):
    scale: Scale = field(default_factory=Scale)
    radix: int = 0


@dataclass(repr=False)
class QuantizationParametersV1(Value):
    quantized_axis: int = 0
    quantized_fixed_point_descriptor_list: list[QuantizedFixedPointDescriptor] = field(
        default_factory=list
    )


@dataclass(repr=False)
class QuantizationParameters(Value):
    version: QuantizationParametersVersion = (
        QuantizationParametersVersion.KP_MODEL_QUANTIZATION_PARAMS_VERSION_1
    )
    data: QuantizationParametersV1 = field(default_factory=QuantizationParametersV1)

    @property
    def v1(self) -> QuantizationParametersV1:
        return self.data

    @property
    def quantized_fixed_point_descriptor_list(self) -> list[QuantizedFixedPointDescriptor]:
        return self.data.quantized_fixed_point_descriptor_list


@dataclass(repr=False)
class TensorShapeInfoV1(Value):
    shape_npu: list[int] = field(default_factory=list)
    shape_onnx: list[int] = field(default_factory=list)
    axis_permutation_onnx_to_npu: list[int] = field(default_factory=list)


@dataclass(repr=False)
class TensorShapeInfoV2(Value):
    shape: list[int] = field(default_factory=list)
    stride_onnx: list[int] = field(default_factory=list)
    stride_npu: list[int] = field(default_factory=list)


@dataclass(repr=False)
class TensorShapeInfo(Value):
    version: ModelTensorShapeInformationVersion = (
        ModelTensorShapeInformationVersion.KP_MODEL_TENSOR_SHAPE_INFO_VERSION_1
    )
    data: Any = field(default_factory=TensorShapeInfoV1)

    @property
    def v1(self) -> TensorShapeInfoV1:
        if not isinstance(self.data, TensorShapeInfoV1):
            raise AttributeError("this shape information is version 2; use v2")
        return self.data

    @property
    def v2(self) -> TensorShapeInfoV2:
        if not isinstance(self.data, TensorShapeInfoV2):
            raise AttributeError("this chip's shape information is version 1; use v1")
        return self.data


@dataclass(repr=False)
class TensorDescriptor(Value):
    index: int = 0
    name: str = ""
    data_layout: ModelTensorDataLayout = ModelTensorDataLayout.KP_MODEL_TENSOR_DATA_LAYOUT_UNKNOWN
    tensor_shape_info: TensorShapeInfo = field(default_factory=TensorShapeInfo)
    quantization_parameters: QuantizationParameters = field(default_factory=QuantizationParameters)

    @property
    def shape_npu(self) -> list[int]:
        shapes = self.tensor_shape_info.data
        return list(shapes.shape if isinstance(shapes, TensorShapeInfoV2) else shapes.shape_npu)

    @property
    def shape_onnx(self) -> list[int]:
        shapes = self.tensor_shape_info.data
        return list(shapes.shape if isinstance(shapes, TensorShapeInfoV2) else shapes.shape_onnx)


@dataclass(repr=False)
class SingleModelDescriptor(Value):
    _HEXADECIMAL = "version"

    target_chip: ModelTargetChip = ModelTargetChip.KP_MODEL_TARGET_CHIP_UNKNOWN
    version: int = 0
    id: int = 0
    input_nodes: list[TensorDescriptor] = field(default_factory=list)
    output_nodes: list[TensorDescriptor] = field(default_factory=list)
    setup_schema_version: SetupSchemaVersion = field(default_factory=SetupSchemaVersion)
    setup_file_schema_version: SetupFileSchemaVersion = field(
        default_factory=SetupFileSchemaVersion
    )
    max_raw_out_size: int = 0

    # 1.x knows one input, and describes it here.
    img_format = ImageFormat.KP_IMAGE_FORMAT_RGBA8888

    @property
    def channel(self) -> int:
        return self.input_nodes[0].shape_npu[1]

    @property
    def height(self) -> int:
        return self.input_nodes[0].shape_npu[2]

    @property
    def width(self) -> int:
        return self.input_nodes[0].shape_npu[3]


@dataclass(repr=False)
class ModelNefMetadata(Value):
    _HEXADECIMAL = "kn_number"

    kn_number: int = 0
    toolchain_version: str = ""
    compiler_version: str = ""
    nef_schema_version: NefSchemaVersion = field(default_factory=NefSchemaVersion)
    platform: str = ""


@dataclass(repr=False)
class ModelNefDescriptor(Value):
    _HEXADECIMAL = "magic crc"

    magic: int = 0
    metadata: ModelNefMetadata = field(default_factory=ModelNefMetadata)
    target_chip: ModelTargetChip = ModelTargetChip.KP_MODEL_TARGET_CHIP_UNKNOWN
    crc: int = 0
    models: list[SingleModelDescriptor] = field(default_factory=list)

    @property
    def num_models(self) -> int:
        return len(self.models)


def describe_file(nef: Nef | None) -> ModelNefDescriptor:
    """The descriptor of a loaded file; an empty one for None."""
    if nef is None:
        return ModelNefDescriptor()
    header = nef.header
    metadata = ModelNefMetadata(
        header.kn_number,
        header.toolchain_version,
        header.compiler_version,
        NefSchemaVersion(*header.schema_version[:3]),
        header.platform,
    )
    checksum = parse_fw_info(nef.fw_info).checksum if nef.fw_info else None
    models = [_describe_model(model) for model in nef.models]
    return ModelNefDescriptor(_MAGIC, metadata, _chip(nef.target), checksum or header.crc, models)


def result_bytes(model: Model) -> int:
    """The size of the message in which firmware returns this model's outputs."""
    size = kdp2.RESULT_HEADER_BYTES + model.segments["output"].size
    with suppress(UnsupportedError):  # the table of outputs is known only where we have a link
        size += raw_output.table_bytes(model.target, 2, len(model.outputs))
    return size


def describe_quantization(tensor: Tensor) -> QuantizationParameters:
    """A tensor's scale and radix, for each channel."""
    pairs = [
        QuantizedFixedPointDescriptor(Scale(value=scale), radix)
        for scale, radix in zip(tensor.scale, tensor.radix, strict=True)
    ]
    return QuantizationParameters(data=QuantizationParametersV1(tensor.quantized_axis, pairs))


def _describe_model(model: Model) -> SingleModelDescriptor:
    return SingleModelDescriptor(
        _chip(model.target),
        model.version,
        model.id,
        [_describe_tensor(tensor) for tensor in model.inputs],
        [_describe_tensor(tensor) for tensor in model.outputs],
        SetupSchemaVersion(*(model.schema_version or ())[:3]),
        SetupFileSchemaVersion(*model.file_schema_version[:3]),
        result_bytes(model),
    )


def _describe_shape(tensor: Tensor) -> TensorShapeInfo:
    shape = list(tensor.shape)
    if tensor.strides is None:
        axes = list(tensor.onnx_to_npu_axes or range(len(shape)))
        return TensorShapeInfo(
            data=TensorShapeInfoV1(shape, list(tensor.onnx_shape or shape), axes)
        )
    row_major = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return TensorShapeInfo(
        ModelTensorShapeInformationVersion.KP_MODEL_TENSOR_SHAPE_INFO_VERSION_2,
        TensorShapeInfoV2(shape, row_major, list(tensor.strides)),
    )


def _describe_tensor(tensor: Tensor) -> TensorDescriptor:
    layout = tensor.layout.replace("RAW8", "RAW_8").replace("RAW16", "RAW_16")
    return TensorDescriptor(
        tensor.index,
        tensor.name,
        ModelTensorDataLayout.__members__.get(
            f"KP_MODEL_TENSOR_DATA_LAYOUT_{layout}",
            ModelTensorDataLayout.KP_MODEL_TENSOR_DATA_LAYOUT_UNKNOWN,
        ),
        _describe_shape(tensor),
        describe_quantization(tensor),
    )


def _chip(target: str) -> ModelTargetChip:
    return ModelTargetChip[f"KP_MODEL_TARGET_CHIP_{target}"]
