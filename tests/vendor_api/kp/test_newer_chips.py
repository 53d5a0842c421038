"""Scripts on a simulated KL630 or KL730."""

import subprocess
import sys

import numpy as np
import pytest

from kneron_mdl.vendor_api import kp
from tests.npu_sim.kl730_files import nef
from tests.npu_sim.kl730_streams import build
from tests.vendor_api.kp import models

pytestmark = pytest.mark.filterwarnings("ignore:how the KL.30 resizes")


def load(chip):
    net = build("pooled", chip)
    data = nef(net)
    group = kp.core.connect_devices([0])
    return net, data, group, kp.core.load_model(group, data).models[0]


@pytest.mark.parametrize("chip", ["KL630", "KL730"])
def test_a_picture_gives_what_a_session_gives(chip):
    _, data, group, _ = load(chip)
    models.send(group)
    result = models.receive(group)
    assert result.header.product_id == kp.ProductId[f"KP_DEVICE_{chip}"].value
    pairs = zip(models.stored(result), models.expected(data, models.picture()), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs)


def test_a_kl730_script_lays_out_its_data_by_the_strides():
    net, _, group, model = load("KL730")
    shapes = model.input_nodes[0].tensor_shape_info.v2
    x = np.random.default_rng(0).integers(-128, 128, shapes.shape).astype(np.int8)
    places = np.indices(shapes.shape).reshape(4, -1).T
    buffer = np.zeros(max(np.multiply(shapes.shape, shapes.stride_npu)), np.int8)
    buffer[places @ shapes.stride_npu] = x.ravel()[places @ shapes.stride_onnx]
    nodes = [kp.GenericInputNodeData(buffer=buffer.tobytes())]
    request = kp.GenericDataInferenceDescriptor(model_id=model.id, input_node_data_list=nodes)
    kp.inference.generic_data_inference_send(group, request)
    result = kp.inference.generic_data_inference_receive(group)
    assert all(map(np.array_equal, models.stored(result), net.results(x)))
    with models.fails(kp.ApiReturnCode.KP_ERROR_INVALID_PARAM_12, "ORDERING_DEFAULT"):
        channels_last = kp.ChannelOrdering.KP_CHANNEL_ORDERING_HWC
        kp.inference.generic_inference_retrieve_float_node(0, result, channels_last)


@pytest.mark.parametrize("chip", ["KL630", "KL730"])
def test_a_script_finds_the_chip_that_it_looks_for(tmp_path, chip):
    (script := tmp_path / "find.py").write_text(
        "import kp\n"
        "found = kp.core.scan_devices().device_descriptor_list\n"
        f"print(sum(d.product_id == kp.ProductId.KP_DEVICE_{chip}.value for d in found))\n"
    )
    command = [sys.executable, "-m", "kneron_mdl", "plus", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "2\n"
