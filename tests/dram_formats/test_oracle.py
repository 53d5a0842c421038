"""Exact agreement with the vendor's host code."""

import json

import numpy as np
import pytest

from kneron_mdl import dram_formats
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.parser.model import Tensor

pytestmark = pytest.mark.usefixtures("each_implementation")


def cases(shared, name, count):
    folder = shared / "oracle" / "layouts"
    listed = json.loads((folder / f"{name}.json").read_text())
    assert len(listed) >= count
    with np.load(folder / f"{name}.npz") as arrays:
        for case in listed:
            prefix = case["name"] + "."
            yield case, {key[len(prefix) :]: arrays[key] for key in arrays if prefix in key}


def tensor_of(case):
    return Tensor(
        case["name"],
        tuple(case["shape"]),
        case["layout"],
        tuple(case["radix"]),
        tuple(case["scale"]),
        quantized_axis=case["quantized_axis"],
        strides=case["strides"] and tuple(case["strides"]),
    )


def test_decoding(shared):
    for case, arrays in cases(shared, "decode", 106):
        arguments = arrays["raw"], tensor_of(case), case["chip"]
        for key, function in (("fixed", dram_formats.unpack), ("float", dram_formats.decode)):
            np.testing.assert_array_equal(
                function(*arguments), arrays[key], case["name"], strict=True
            )


def test_encoding(shared):
    for case, arrays in cases(shared, "encode", 101):
        raw = dram_formats.encode(arrays["float"], tensor_of(case), case["chip"], case["ties"])
        assert raw == arrays["raw"].tobytes(), case["name"]


@pytest.mark.filterwarnings("error")
def test_preprocessing_with_every_unused_byte(shared):
    modes = {"none": "stretch", "corner": "corner", "symmetric": "center"}
    for case, arrays in cases(shared, "preprocess", 28):
        frame = Frame(arrays["image"], case["width"], case["height"], case["format_code"])
        shape = (1, 3, case["model_height"], case["model_width"])
        options = Preprocessing(
            resize=modes[case["padding"]], normalize=case["normalize"], crop=case["crop"]
        )
        tensor = Tensor("", shape, "4W4C8B", (8,), (1.0,))
        raw = dram_formats.preprocess_to_dram(frame, tensor, "KL520", options)
        assert raw == arrays["raw"].tobytes(), case["name"]
