"""Element addressing against the vendor's decoder, and against the numpy layouts."""

import json

import numpy as np
import pytest

from kneron_mdl import dram_formats
from kneron_mdl.core import elements
from kneron_mdl.core.chips import CHIPS, find_chip
from kneron_mdl.core.description import StoredTensor
from kneron_mdl.parser import Tensor

LAYOUTS = [(chip, name) for chip in CHIPS for _, name in chip.formats if name != "PS_1W16C24B"]


def core_tensor(chip, layout, shape, scales, radixes, axis=1, strides=None):
    tensor = StoredTensor(chip, chip.format_number(layout), tuple(shape))
    tensor.axis, tensor.strides, tensor.cell_count = axis, strides, len(scales)
    tensor.cell = lambda index: (scales[index], radixes[index])
    return tensor


def test_the_vendors_decoder_gives_the_same_integers_and_floats(shared):
    folder = shared / "oracle" / "layouts"
    cases = json.loads((folder / "decode.json").read_text())
    assert len(cases) == 106
    with np.load(folder / "decode.npz") as arrays:
        for case in cases:
            keys = ("layout", "shape", "scale", "radix", "quantized_axis", "strides")
            tensor = core_tensor(find_chip(case["chip"]), *(case[key] for key in keys))
            raw, placement = arrays[case["name"] + ".raw"].tobytes(), tensor.placement()
            stored = [elements.read(raw, placement, i) for i in elements.indices(tensor.shape)]
            assert stored == arrays[case["name"] + ".fixed"].ravel().tolist(), case["name"]
            expected = arrays[case["name"] + ".float"].ravel().tolist()
            assert list(elements.values(raw, tensor)) == expected, case["name"]


@pytest.mark.parametrize(("chip", "layout"), LAYOUTS, ids=[f"{c.name}-{n}" for c, n in LAYOUTS])
def test_every_layout_equals_the_numpy_one(chip, layout):
    channels = 3 if "4C" in layout and chip.name == "KL730" else 18
    shape = (2, 1 if layout.startswith("HW1C") else channels, 2, 17)
    scales, radixes = tuple(1 + c / 8 for c in range(shape[1])), tuple(range(shape[1]))
    host = Tensor("", shape, layout, radixes, scales)
    tensor = core_tensor(chip, layout, shape, scales, radixes)
    assert tensor.size_bytes() == dram_formats.packed_size(host, chip.name)
    stored = dram_formats.quantize(np.random.default_rng(0).normal(size=shape), host)
    buffer, placement = bytearray(tensor.size_bytes()), tensor.placement()
    for index in elements.indices(shape):
        elements.write(buffer, placement, index, stored[tuple(index)].item())
    assert buffer == dram_formats.pack(stored, host, chip.name)
    expected = dram_formats.decode(buffer, host, chip.name).ravel().tolist()
    assert list(elements.values(buffer, tensor)) == expected
