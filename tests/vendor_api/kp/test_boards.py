"""The interface against published board results and the vendor library's descriptions."""

import json

import numpy as np
import pytest

from kneron_mdl.dram_formats import read_picture
from kneron_mdl.vendor_api import kp
from tests.vendor_api.kp.models import CHW, receive, rgb565, send, stored


def board_result(corpus, name):
    results = json.loads((corpus / "board_results.json").read_text())
    result = next(each for each in results if each["name"] == name)
    group = kp.core.connect_devices([0])
    kp.core.load_model_from_file(group, str(corpus / result["model"]))
    return group, corpus / result["input"], result["expected"]


def floats(result):
    return kp.inference.generic_inference_retrieve_float_node(0, result, CHW).ndarray.ravel()


def test_kungbill_gives_the_boards_numbers(corpus):
    group, path, wanted = board_result(corpus, "kungbill_man")
    send(group, rgb565(read_picture(path)))
    result = receive(group)
    assert stored(result)[0].ravel().tolist() == wanted["int8"]
    assert [float(f"{value:.6g}") for value in floats(result)] == wanted["values"]


@pytest.mark.parametrize("name", ["mobilenet_cat", "mobilenet_a_cat"])
def test_mobilenet_gives_the_boards_probabilities(corpus, name):
    group, path, wanted = board_result(corpus, name)
    stretch = kp.PaddingMode.KP_PADDING_DISABLE
    send(group, path.read_bytes(), width=640, height=480, padding_mode=stretch)
    powers = np.exp(floats(receive(group)).astype(np.float64))
    probabilities = powers / powers.sum()
    assert probabilities.argmax() == wanted["classes"][0]
    np.testing.assert_allclose(probabilities[wanted["classes"]], wanted["probabilities"], atol=1e-6)


def version(value):
    return [value.major, value.minor, value.revision]


def as_oracle(node):
    quantization = node.quantization_parameters.v1
    pairs = quantization.quantized_fixed_point_descriptor_list
    return {
        "index": node.index,
        "name": node.name,
        "host_layout": node.data_layout.value,
        "shape": node.shape_npu,
        "onnx_shape": node.shape_onnx,
        "onnx_to_npu_axes": node.tensor_shape_info.v1.axis_permutation_onnx_to_npu,
        "quantized_axis": quantization.quantized_axis,
        "radix": [pair.radix for pair in pairs],
        "scale": [pair.scale.value for pair in pairs],
    }


@pytest.mark.parametrize(
    "name", ["kl520_kungbill", "kl520_mobilenet", "kl520_ssd_fd_lm", "kl720_fdfr", "kl720_regnetx"]
)
def test_descriptors_equal_the_vendor_librarys(shared, name):
    wanted = json.loads((shared / "oracle" / "descriptors" / f"{name}.json").read_text())
    got = kp.core.load_model_from_file(kp.core.connect_devices([0]), shared / wanted["file"])
    assert (got.target_chip, got.crc) == (wanted["host_target"], wanted["crc"])
    for key in ("kn_number", "toolchain_version", "compiler_version", "platform"):
        assert getattr(got.metadata, key) == wanted[key]
    assert version(got.metadata.nef_schema_version) == wanted["schema_version"]
    for model, entry in zip(got.models, wanted["models"], strict=True):
        assert (model.id, model.version) == (entry["id"], entry["version"])
        assert version(model.setup_schema_version) == entry["setup_schema_version"]
        assert version(model.setup_file_schema_version) == entry["file_schema_version"]
        nodes = model.input_nodes + model.output_nodes
        for node, tensor in zip(nodes, entry["inputs"] + entry["outputs"], strict=True):
            assert as_oracle(node).items() <= tensor.items()
