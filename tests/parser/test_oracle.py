"""The parser against what the vendor's own readers report."""

import json
import math
import struct
from dataclasses import replace

import pytest

from kneron_mdl import parser
from kneron_mdl.core.operator_codes import operator_name
from kneron_mdl.parser.flat_setup import setup_fields
from kneron_mdl.parser.kne import kne_fields
from tests.parser.samples import unplaced

REAL = ["kl520_kungbill", "kl520_mobilenet", "kl520_ssd_fd_lm", "kl720_fdfr", "kl720_regnetx"]
MADE_UP = [
    "kl520_legacy_cpu",
    "kl720_legacy_cpu",
    "kl720_flatbuffers",
    "kl630_flatbuffers",
    "kl730",
]
DESCRIPTIONS = [f"descriptors/{n}.json" for n in REAL] + [f"synthetic/{n}.json" for n in MADE_UP]
FILE_KEYS = ["target", "kn_number", "encryption_mode", "platform", "toolchain_version"]
FILE_KEYS += ["compiler_version", "schema_version", "fw_info_size", "all_models_offset"]
FILE_KEYS += ["all_models_size", "crc"]


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_inspect_agrees_with_the_vendors_description(shared, kneron, name):
    expected = json.loads((shared / "oracle" / name).read_text())
    found = json.loads(kneron("inspect", shared / expected["file"], "--json").stdout)
    assert {key: found[key] for key in FILE_KEYS} == {key: expected[key] for key in FILE_KEYS}
    assert found["crc"] == expected["header_crc"]
    for model, wanted in zip(found["models"], expected["models"], strict=True):
        for key in ("id", "version", "target"):
            assert model[key] == wanted[key]
        assert (model["schema_version"] or [0, 0, 0]) == wanted["setup_schema_version"]
        assert model["file_schema_version"] == wanted["file_schema_version"]
        for role in ("inputs", "outputs"):
            for tensor, known in zip(model[role], wanted[role], strict=True):
                shape = tensor["shape"]
                tensor["npu_strides"] = tensor["strides"]
                tensor["onnx_strides"] = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
                del known["host_layout"]
                assert {key: tensor[key] for key in known} == known


def as_dumped(value, key="", in_setup=False):
    """Stored fields in the form of the vendor's dump."""
    if isinstance(value, dict):
        fields = {name: as_dumped(each, name, in_setup) for name, each in value.items()}
        if "opcode_index" in value:
            fields["opcode_name"] = operator_name(value["opcode_index"])
        return fields
    if isinstance(value, memoryview) and key == "values" and in_setup:
        return [number for (number,) in struct.iter_unpack("<f", value)]
    if isinstance(value, memoryview | tuple | list):
        return [as_dumped(each, key, in_setup) for each in value]
    return value


def dump(shared, name):
    def float32(text):
        return struct.unpack("<f", struct.pack("<f", float(text)))[0]

    path = shared / "oracle" / "synthetic" / name
    fields = json.loads(path.with_suffix(".fields.json").read_text(), parse_float=float32)
    return parser.load(path.with_suffix(".nef")), fields


@pytest.mark.parametrize("name", ["kl720_flatbuffers", "kl630_flatbuffers"])
def test_every_stored_field_of_a_setup_bin(shared, name):
    nef, expected = dump(shared, name)
    found = {str(m.id): as_dumped(setup_fields(m.setup), in_setup=True) for m in nef.models}
    assert found == expected["setup_by_model_id"]


def test_every_stored_field_of_a_kne(shared):
    nef, expected = dump(shared, "kl730")
    assert as_dumped(kne_fields(nef.all_models)) == expected["kne"]


def test_knots_and_constants_of_a_setup_bin(shared):
    model = parser.load(shared / "oracle/synthetic/kl720_flatbuffers.nef").model(102)
    assert [(knot.operator, knot.options) for knot in model.cpu_knots] == [
        ("LeakyRelu", {"alpha": 0.125}),
        ("Mul", {}),
        ("Upsample", {"mode": "nearest", "vscale": 2, "hscale": 2}),
        ("Softmax", {"axis": 1}),
    ]
    assert struct.unpack("<3f", model.cpu_knots[1].weights[0].data) == (0.5, -1, 2)
    assert model.constants[0].address == model.segments["work"].address + 288
    assert model.outputs[1].address == model.segments["output"].address + 192


@pytest.mark.parametrize("name", ["kl520_legacy_cpu", "kl720_legacy_cpu"])
def test_a_legacy_cpu_node(shared, name):
    model = parser.load(shared / f"oracle/synthetic/{name}.nef").model()
    (knot,) = model.cpu_knots
    work = model.segments["work"].address
    assert (knot.op_type, knot.operator) == (100, "Upsample")
    assert (knot.inputs[0].shape, knot.inputs[0].address) == ((1, 2, 3, 5), work)
    assert (knot.outputs[0].shape, knot.outputs[0].address) == ((1, 2, 6, 10), work + 96)


@pytest.mark.parametrize(
    ("loose", "whole", "model_id"),
    [
        ("kl520_legacy_cpu.setup.bin", "kl520_legacy_cpu.nef", 301),
        ("kl720_legacy_cpu.setup.bin", "kl720_legacy_cpu.nef", 301),
        ("kl720_flatbuffers_102.setup.bin", "kl720_flatbuffers.nef", 102),
        ("kl730.kne", "kl730.nef", 402),
    ],
)
def test_a_loose_file_says_the_same_as_its_nef(shared, loose, whole, model_id):
    folder = shared / "oracle" / "synthetic"
    alone = parser.load((folder / loose).read_bytes()).models[-1]
    inside = parser.load(folder / whole).model(model_id)
    assert alone.target == inside.target
    assert unplaced(alone)[:4] == unplaced(inside)[:4]


@pytest.mark.parametrize("name", REAL)
def test_the_writer_makes_the_vendors_bytes_from_tensors_alone(corpus, name):
    nef = parser.load(next((corpus / name).glob("*.nef")))
    bare = [replace(model, setup=memoryview(b"")) for model in nef.models]
    rebuilt = parser.load(parser.build_nef(bare, nef.header))
    assert bytes(rebuilt.fw_info) == bytes(nef.fw_info)
    assert bytes(rebuilt.all_models) == bytes(nef.all_models)


@pytest.mark.parametrize(
    ("name", "ids"), [("dme_yolo_224", [19]), ("dme_ssd_fd", [3, 5, 10, 24, 25, 20])]
)
def test_old_loose_fw_info_files_are_listed(corpus, kneron, name, ids):
    path = corpus / "loose_fw_info" / name / "fw_info.bin"
    assert [model.id for model in parser.load(path).models] == ids
    assert "all_models.bin" in kneron("validate", path, status=1).stderr


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_vendor_files_are_sound_and_pack_to_the_same_bytes(shared, kneron, tmp_path, name):
    path = shared / json.loads((shared / "oracle" / name).read_text())["file"]
    kneron("validate", path, *["--strict"] * name.startswith("descriptors"))
    parser.extract(path, tmp_path)
    assert parser.pack(tmp_path) == path.read_bytes()
