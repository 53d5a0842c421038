"""Sending and receiving, the same for every version of the interface."""

import time
from collections.abc import Sequence
from typing import TypeVar

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import CancelledError, Error
from kneron_mdl.parser import Model
from kneron_mdl.vendor_api.kp.descriptors import result_bytes
from kneron_mdl.vendor_api.kp.dongles import product_id
from kneron_mdl.vendor_api.kp.errors import Refusal, invalid, whole
from kneron_mdl.vendor_api.kp.fifo import Inference
from kneron_mdl.vendor_api.kp.group import DeviceGroup, Start, connection_of
from kneron_mdl.vendor_api.kp.images import Image
from kneron_mdl.vendor_api.kp.requests import GenericInputNodeImage
from kneron_mdl.vendor_api.kp.results import GenericImageInferenceResult, GenericRawResult, Result
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode

R = TypeVar("R", bound=Result)


def send_images(
    group: DeviceGroup, model_id: int, number: int, nodes: Sequence[GenericInputNodeImage]
) -> None:
    """Queue one run for each crop, or one if there are none."""
    connection, number = connection_of(group), _inference_number(number)
    model = connection.model(whole(model_id, "model_id"), len(nodes))
    images = [Image(node) for node in nodes]
    connection.check_buffers([image.size for image in images])
    crop_counts = {len(image.crops) for image in images} - {0}
    if len(crop_counts) > 1:
        raise invalid("the images that have crops must have the same number of them")
    crops = range(max(crop_counts, default=1))
    connection.send(model, lambda start: [_run(model, number, images, k, start) for k in crops])


def _run(model: Model, number: int, images: list[Image], position: int, start: Start) -> Inference:
    began = time.perf_counter()
    crops = [image.crops[position] if image.crops else None for image in images]
    try:
        prepared = [
            image.prepare(tensor, model.target, crop)
            for image, tensor, crop in zip(images, model.inputs, crops, strict=True)
        ]
    except Error as error:  # the firmware's complaints come in place of the result
        return Inference(model, number, True, error)
    seconds = time.perf_counter() - began
    crop_number = next((crop.crop_box_index for crop in crops if crop), 0)
    outputs = start([stored for stored, _ in prepared])
    reports = [report for _, report in prepared]
    return Inference(model, number, True, outputs, crop_number, reports, seconds)


def send_buffers(group: DeviceGroup, model_id: int, number: int, buffers: Sequence[bytes]) -> None:
    """Queue one run on buffers in the inputs' DRAM layouts."""
    connection, number = connection_of(group), _inference_number(number)
    model = connection.model(whole(model_id, "model_id"), len(buffers))
    connection.check_buffers([len(buffer) for buffer in buffers])
    pairs = zip(buffers, model.inputs, strict=True)
    inputs = [dram_formats.unpack(buffer, tensor, model.target) for buffer, tensor in pairs]
    connection.send(model, lambda start: [Inference(model, number, False, start(inputs))])


def receive(group: DeviceGroup, kind: type[R]) -> R:
    """The oldest result, once it has been computed."""
    connection = connection_of(group)
    inference = connection.fifo.take()
    if isinstance(inference.outputs, Error):
        raise inference.outputs
    if inference.is_image != issubclass(kind, GenericImageInferenceResult | GenericRawResult):
        sent = "an image" if inference.is_image else "data"
        raise Refusal(
            ApiReturnCode.KP_ERROR_RECEIVE_JOB_ID_MISMATCH_32,
            f"the next result was sent as {sent}; receive it with the matching call",
        )
    try:
        outputs = inference.outputs.result()
    except CancelledError:
        raise Refusal(
            ApiReturnCode.KP_ERROR_USB_NO_DEVICE_N4, "the device was reset during the inference"
        ) from None
    connection.count(inference, inference.outputs.timing.device)  # type: ignore[attr-defined]

    model = inference.model
    result = kind(result_bytes(model))
    result.raw_result.nodes = list(zip(model.outputs, outputs, strict=True))
    result.header.inference_number = inference.number
    result.header.crop_number = inference.crop_number
    result.header.num_output_node = len(outputs)
    result.header.product_id = product_id(model.target)
    if isinstance(result, GenericImageInferenceResult):
        result.header.hw_pre_proc_info_list = inference.reports
    elif isinstance(result, GenericRawResult):
        result.header.hw_pre_proc_info = inference.reports[0]
    return result


def _inference_number(number: int) -> int:
    return whole(number, "inference_number") & 0xFFFFFFFF
