"""`kp.inference`: sending images and data, receiving results, and reading their outputs."""

import numpy as np

from kneron_mdl.parser import Tensor
from kneron_mdl.vendor_api.kp import exchange
from kneron_mdl.vendor_api.kp.enums import ChannelOrdering, ImageFormat
from kneron_mdl.vendor_api.kp.errors import api_call, instance, invalid, member, whole
from kneron_mdl.vendor_api.kp.group import DeviceGroup, connection_of
from kneron_mdl.vendor_api.kp.nodes import (
    InferenceFixedNodeOutput,
    InferenceFloatNodeOutput,
    fixed_node,
    float_node,
)
from kneron_mdl.vendor_api.kp.requests import (
    GenericDataInferenceDescriptor,
    GenericImageInferenceDescriptor,
    GenericInputNodeData,
    GenericInputNodeImage,
    GenericRawBypassPreProcImageHeader,
    GenericRawImageHeader,
    copy_bytes,
)
from kneron_mdl.vendor_api.kp.results import (
    GenericDataInferenceResult,
    GenericImageInferenceResult,
    GenericRawBypassPreProcResult,
    GenericRawResult,
    Result,
)
from kneron_mdl.vendor_api.kp.values import (
    InferenceConfiguration,
    ProfileData,
    ProfileModelStatistics,
)


@api_call
def set_inference_configuration(
    device_group: DeviceGroup, inference_configuration: InferenceConfiguration
) -> None:
    """Choose whether a full queue drops its oldest waiting frame."""
    drops = instance(inference_configuration, InferenceConfiguration).enable_frame_drop
    connection_of(device_group).fifo.drops = bool(drops)


@api_call
def generic_image_inference_send(
    device_group: DeviceGroup, generic_inference_input_descriptor: GenericImageInferenceDescriptor
) -> None:
    """Queue images, which get the device's pre-processing."""
    request = instance(generic_inference_input_descriptor, GenericImageInferenceDescriptor)
    nodes = list(request.input_node_image_list)
    exchange.send_images(device_group, request.model_id, request.inference_number, nodes)


@api_call
def generic_image_inference_receive(device_group: DeviceGroup) -> GenericImageInferenceResult:
    """The oldest result, which must be of images."""
    return exchange.receive(device_group, GenericImageInferenceResult)


@api_call
def generic_data_inference_send(
    device_group: DeviceGroup, generic_inference_input_descriptor: GenericDataInferenceDescriptor
) -> None:
    """Queue buffers that are in the inputs' DRAM layouts already."""
    request = instance(generic_inference_input_descriptor, GenericDataInferenceDescriptor)
    buffers = [instance(node, GenericInputNodeData).buffer for node in request.input_node_data_list]
    exchange.send_buffers(device_group, request.model_id, request.inference_number, buffers)


@api_call
def generic_data_inference_receive(device_group: DeviceGroup) -> GenericDataInferenceResult:
    """The oldest result, which must be of buffers."""
    return exchange.receive(device_group, GenericDataInferenceResult)


@api_call
def generic_inference_retrieve_float_node(
    node_idx: int, generic_raw_result: Result, channels_ordering: ChannelOrdering
) -> InferenceFloatNodeOutput:
    """One output of a result, as real values."""
    ordering = member(ChannelOrdering, channels_ordering)
    return float_node(*_node(node_idx, generic_raw_result), ordering)


@api_call
def generic_inference_retrieve_fixed_node(
    node_idx: int, generic_raw_result: Result, channels_ordering: ChannelOrdering
) -> InferenceFixedNodeOutput:
    """One output of a result, as the chip's integers."""
    ordering = member(ChannelOrdering, channels_ordering)
    return fixed_node(*_node(node_idx, generic_raw_result), ordering)


def _node(index: int, result: Result) -> tuple[Tensor, np.ndarray]:
    nodes = instance(result, Result).raw_result.nodes
    if not 0 <= whole(index, "node_idx") < len(nodes):
        raise invalid(f"the result has {len(nodes)} nodes, so node_idx cannot be {index}")
    return nodes[index]


@api_call
def profile_set_enable(device_group: DeviceGroup, enable: bool) -> None:
    """Start a fresh profile, or stop profiling."""
    connection_of(device_group).profile = {} if enable else None


@api_call
def profile_get_statistics(device_group: DeviceGroup) -> ProfileData:
    """The results received since profiling began. The times are this computer's."""
    models = [
        ProfileModelStatistics(
            model_id,
            totals.count,
            totals.knots,
            avg_pre_process_ms=1000 * totals.preprocess_seconds / totals.count,
            avg_inference_ms=1000 * totals.device_seconds / totals.count,
        )
        for model_id, totals in connection_of(device_group).totals()
    ]
    return ProfileData(models)


# The calls of 1.x, which later versions keep in `kp.v1.inference`.


@api_call
def generic_raw_inference_send(
    device_group: DeviceGroup,
    generic_raw_image_header: GenericRawImageHeader,
    image: bytes | np.ndarray,
    image_format: ImageFormat,
) -> None:
    """Queue one image."""
    header = instance(generic_raw_image_header, GenericRawImageHeader)
    if isinstance(image, np.ndarray) and image.ndim > 1:
        header.height, header.width = image.shape[:2]
    header.image_format = image_format
    node = GenericInputNodeImage(
        copy_bytes(image, "an image"),
        header.width,
        header.height,
        image_format,
        header.resize_mode,
        header.padding_mode,
        header.normalize_mode,
        header.inference_crop_box_list,
    )
    exchange.send_images(device_group, header.model_id, header.inference_number, [node])


@api_call
def generic_raw_inference_receive(
    device_group: DeviceGroup,
    generic_raw_image_header: object = None,
    model_nef_descriptor: object = None,
) -> GenericRawResult:
    """The oldest result, which must be of an image."""
    return exchange.receive(device_group, GenericRawResult)


@api_call
def generic_raw_inference_bypass_pre_proc_send(
    device_group: DeviceGroup,
    generic_raw_image_header: GenericRawBypassPreProcImageHeader,
    image_buffer: bytes,
) -> None:
    """Queue one buffer in the input's DRAM layout."""
    header = instance(generic_raw_image_header, GenericRawBypassPreProcImageHeader)
    buffers = [copy_bytes(image_buffer, "image_buffer")]
    exchange.send_buffers(device_group, header.model_id, header.inference_number, buffers)


@api_call
def generic_raw_inference_bypass_pre_proc_receive(
    device_group: DeviceGroup,
    generic_raw_image_header: object = None,
    model_nef_descriptor: object = None,
) -> GenericRawBypassPreProcResult:
    """The oldest result, which must be of a buffer."""
    return exchange.receive(device_group, GenericRawBypassPreProcResult)
