import copy
import json

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl.parser import Tensor
from kneron_mdl.vendor_api import kp
from kneron_mdl.vendor_api.kp.nodes import fixed_node, float_node
from kneron_mdl.vendor_api.kp.values import Value, ValueRepresentBase
from tests.vendor_api.kp.models import CHW, expected, fails, nef, picture, receive, send

ORDERS = {"HCW": "nhcw", "CHW": "nchw", "HWC": "nhwc", "DEFAULT": "nchw"}


@pytest.fixture
def result(group):
    send(group)
    return receive(group)


@pytest.mark.parametrize("name", ORDERS)
def test_nodes_in_each_order(result, name):
    ordering = kp.ChannelOrdering[f"KP_CHANNEL_ORDERING_{name}"]
    tensor = km.load(nef("KL520")).models[0].outputs[0]
    wanted = np.einsum(f"nchw->{ORDERS[name]}", expected(nef("KL520"), picture())[0])
    fixed = kp.inference.generic_inference_retrieve_fixed_node(0, result, ordering)
    real = kp.inference.generic_inference_retrieve_float_node(0, result, ordering)
    np.testing.assert_array_equal(fixed.ndarray, wanted, strict=True)
    factor = np.float32(tensor.scale[0] * 2.0 ** tensor.radix[0])
    for node in (real, fixed.to_float_node_output()):
        np.testing.assert_array_equal(node.ndarray, wanted / factor, strict=True)
        assert (node.channel, node.height, node.width, node.num_data) == (3, 8, 12, 288)
        assert (node.shape, node.channels_ordering) == ([1, 3, 8, 12], ordering)
        assert node.ndarray.flags.c_contiguous
    assert (fixed.radix, fixed.scale) == (tensor.radix[0], tensor.scale[0])
    assert fixed.factor == fixed.factor[0] == factor
    assert fixed.dtype == kp.FixedPointDType.KP_FIXED_POINT_DTYPE_INT8
    real.ndarray[:] = 0
    assert real.ndarray.any()


@pytest.mark.parametrize("name", ORDERS)
def test_sixteen_bits_with_a_factor_for_each_channel(name):
    ordering = kp.ChannelOrdering[f"KP_CHANNEL_ORDERING_{name}"]
    tensor = Tensor("y", (1, 2, 3, 4), "8W1C16B", (1, 3), (1.0, 0.5))
    q = np.arange(24, dtype=np.int16).reshape(tensor.shape) * 1000
    wanted = np.einsum(f"nchw->{ORDERS[name]}", q / np.reshape([2, 4], (2, 1, 1)))
    fixed = fixed_node(tensor, q, ordering)
    assert fixed.dtype == kp.FixedPointDType.KP_FIXED_POINT_DTYPE_INT16
    np.testing.assert_array_equal(fixed.ndarray / fixed.factor, wanted)
    np.testing.assert_array_equal(fixed.to_float_node_output().ndarray, wanted)
    np.testing.assert_array_equal(float_node(tensor, q, ordering).ndarray, wanted)


@pytest.mark.parametrize("index", [-1, 2, "0"])
def test_a_node_that_is_not_there(result, index):
    with fails(12):
        kp.inference.generic_inference_retrieve_float_node(index, result, CHW)


def test_scripts_make_nodes_of_their_own():
    data = np.arange(6)
    old = kp.InferenceFloatNodeOutput(width=3, height=1, channel=2, num_data=6, data=data)
    new = kp.InferenceFloatNodeOutput(shape=[1, 2, 1, 3], data=data)
    assert old.ndarray.tolist() == new.ndarray.tolist() == [[[[0, 1, 2]], [[3, 4, 5]]]]


def test_a_scale_serves_both_versions(group):
    node = copy.deepcopy(kp.core.get_model_info(group, 5)).models[0].output_nodes[0]
    (pair,) = node.quantization_parameters.quantized_fixed_point_descriptor_list
    scale = km.load(nef("KL520")).models[0].outputs[0].scale[0]
    assert np.power(2, 3) * pair.scale == 8 * pair.scale.value == 8 * scale
    assert (np.ones(2) * pair.scale).tolist() == np.array([pair.scale] * 2).tolist() == [scale] * 2
    assert f"{pair.scale}" == str(scale)
    assert json.loads(str(pair))["scale"] == {"dtype": "DataType.KP_DTYPE_FLOAT32", "value": scale}
    assert node.tensor_shape_info.data.shape_npu == node.shape_npu == [1, 3, 8, 12]
    assert not hasattr(node.tensor_shape_info, "v2")


def test_values_print_as_json(group, result):
    descriptor = json.loads(str(group))["content"]["loaded_model_nef_descriptor"]
    assert descriptor["magic"] == "0x5AA55AA5"
    layout = descriptor["models"]["0"]["input_nodes"]["0"]["data_layout"]
    assert layout == "ModelTensorDataLayout.KP_MODEL_TENSOR_DATA_LAYOUT_4W4C8B"
    assert json.loads(str(result))["header"]["hw_pre_proc_info_list"]["0"]["img_width"] == 32
    node = kp.inference.generic_inference_retrieve_fixed_node(1, result, CHW)
    assert json.loads(repr([node]))[0]["ndarray"] == str(node.ndarray).split("\n")


@pytest.mark.parametrize("name", [name for name in kp.__all__ if name[0].isupper()])
def test_every_class_can_be_made_with_its_defaults_and_printed(name):
    kind = getattr(kp, name)
    if issubclass(kind, Value):
        needs_a_number = name.endswith(("Result", "NDArray", "DeviceGroup"))
        assert isinstance(json.loads(str(kind(0) if needs_a_number else kind())), dict)
    elif issubclass(kind, int):
        assert all(f"{each}" == repr(each) == f"{name}.{each.name}" for each in kind)
    else:
        assert name in ("ApiKPException", "Const", "Scale")


def test_a_scripts_own_value_class():
    class Box(ValueRepresentBase):
        def get_member_variable_dict(self):
            return {"x": np.int64(3), "score": np.float32(0.5)}

    assert str(Box()) == '{\n    "x": 3,\n    "score": 0.5\n}'
