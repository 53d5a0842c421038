"""The Python interface of Kneron PLUS 1.x to 3.x, served from our devices.

`kneron-mdl plus` gives this package to a script under the name `kp`.
"""

# ruff: noqa: F401

from kneron_mdl.vendor_api.kp import core, inference, v1
from kneron_mdl.vendor_api.kp.descriptors import (
    ModelNefDescriptor,
    ModelNefMetadata,
    NefSchemaVersion,
    QuantizationParameters,
    QuantizationParametersV1,
    QuantizedFixedPointDescriptor,
    Scale,
    SetupFileSchemaVersion,
    SetupSchemaVersion,
    SingleModelDescriptor,
    TensorDescriptor,
    TensorShapeInfo,
    TensorShapeInfoV1,
    TensorShapeInfoV2,
)
from kneron_mdl.vendor_api.kp.enums import (
    ChannelOrdering,
    Const,
    DataType,
    FixedPointDType,
    ImageFormat,
    ModelTargetChip,
    ModelTensorDataLayout,
    ModelTensorShapeInformationVersion,
    NormalizeMode,
    PaddingMode,
    ProductId,
    QuantizationParametersVersion,
    ResetMode,
    ResizeMode,
    UsbSpeed,
)
from kneron_mdl.vendor_api.kp.errors import ApiKPException
from kneron_mdl.vendor_api.kp.group import DeviceGroup
from kneron_mdl.vendor_api.kp.nodes import InferenceFixedNodeOutput, InferenceFloatNodeOutput
from kneron_mdl.vendor_api.kp.requests import (
    GenericDataInferenceDescriptor,
    GenericImageInferenceDescriptor,
    GenericInputNodeData,
    GenericInputNodeImage,
    GenericRawBypassPreProcImageHeader,
    GenericRawImageHeader,
    InferenceCropBox,
)
from kneron_mdl.vendor_api.kp.results import (
    GenericDataInferenceResult,
    GenericDataInferenceResultHeader,
    GenericImageInferenceResult,
    GenericImageInferenceResultHeader,
    GenericRawBypassPreProcResult,
    GenericRawBypassPreProcResultHeader,
    GenericRawResult,
    GenericRawResultHeader,
    GenericRawResultNDArray,
    HwPreProcInfo,
)
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode
from kneron_mdl.vendor_api.kp.values import (
    BoundingBox,
    Classification,
    DdrManageAttributes,
    DeviceDescriptor,
    DeviceDescriptorList,
    FaceRecognize,
    FirmwareVersion,
    InferenceConfiguration,
    LandMark,
    Point,
    ProfileData,
    ProfileModelStatistics,
    SystemInfo,
)

__all__ = ["core", "inference", "v1"]
__all__ += [name for name in dir() if name[0].isupper()]  # every class above
