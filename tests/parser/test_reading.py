import struct
import tracemalloc
import zlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.core import nef_schema, operator_codes, operator_options
from kneron_mdl.parser import Header, build_nef, check, kne, load, load_parts, require_runnable
from kneron_mdl.parser.checksums import checksums
from kneron_mdl.parser.fields import decode, encode
from tests.parser import samples
from tests.parser.samples import files, kne_bytes, kne_model, kne_tensor, legacy_model


@pytest.mark.parametrize(
    ("name", "kind", "target"),
    [
        ("kl520.nef", "NEF", "KL520"),
        ("kl720.nef", "NEF", "KL720"),
        ("kl720_flat.nef", "NEF", "KL720"),
        ("kl630.nef", "NEF", "KL630"),
        ("kl730.nef", "NEF", "KL730"),
        ("kl730.kne", "KNE", "KL730"),
        ("legacy.setup.bin", "setup.bin", "KL520"),
        ("flat.setup.bin", "setup.bin", "KL720"),
        ("fw_info.bin", "fw_info.bin", "KL520"),
    ],
)
def test_files_are_recognised_by_content(tmp_path, name, kind, target):
    path = tmp_path / "misleading.jpg"
    path.write_bytes(files()[name])
    for source in (path, str(path), files()[name], bytearray(files()[name])):
        nef = km.load(source)
        assert (nef.kind, nef.target) == (kind, target)


@pytest.mark.parametrize("name", ["kl520.nef", "kl720.nef", "kl720_flat.nef"])
@pytest.mark.parametrize("given_as", ["", "fw_info.bin", "all_models.bin"])
def test_loose_files(tmp_path, name, given_as):
    nef = load(files()[name])
    (tmp_path / "fw_info.bin").write_bytes(nef.fw_info)
    (tmp_path / "all_models.bin").write_bytes(nef.all_models)
    loose = load(tmp_path / given_as)
    assert loose.target == nef.target
    assert [m.outputs for m in loose.models] == [m.outputs for m in nef.models]
    assert loose.models[0].weights == samples.WEIGHTS


def test_the_oldest_fw_info_has_no_checksums_and_an_odd_size_warns():
    nef = load(files()["kl520.nef"])
    old = load_parts(nef.fw_info[: 12 + 56 * 2], nef.all_models)
    assert checksums(old) == []
    assert [finding.severity for finding in check(old)] == ["warning"]
    with pytest.warns(km.KneronWarning, match="unusual size"):
        padded = load_parts(bytes(nef.fw_info) + bytes(8), nef.all_models)
    assert [crc.covers for crc in checksums(padded)] == ["all_models.bin"]


def test_choosing_a_model():
    nef = load(files()["kl520.nef"])
    assert nef.model(9).id == 9
    with pytest.raises(km.InputError, match=r"several models \(1, 9\)"):
        nef.model()
    with pytest.raises(km.InputError, match="no model with id 4; its ids are 1, 9"):
        nef.model(4)


def test_weights_are_not_copied():
    data = build_nef([legacy_model(weights=bytes(4 << 20))])
    tracemalloc.start()
    nef = load(data)
    check(nef)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert nef.models[0].weights.obj is data
    assert peak < 1 << 20


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=4))
def test_checksums_from_one_pass_equal_zlibs(weights):
    models = [legacy_model(model_id=i, weights=each) for i, each in enumerate(weights)]
    nef = load(build_nef(models), verify=False)
    found = checksums(nef)
    assert len(found) == 4 + len(models)
    assert all(crc.matches for crc in found)
    assert found[0].computed == zlib.crc32(nef.data[:-4])


@pytest.mark.parametrize(
    ("from_end", "covers"), [(4, "fw_info.bin"), (8, "model 9"), (16, "all_models.bin")]
)
def test_each_inner_checksum_is_tested(from_end, covers):
    nef = load(files()["kl520.nef"])
    fw_info = bytearray(nef.fw_info)
    fw_info[-from_end] ^= 1
    if from_end > 4:
        fw_info[-4:] = struct.pack("<I", zlib.crc32(fw_info[:-4]))
    with pytest.raises(km.FormatError, match=rf"checksum \(CRC\) of {covers}:"):
        load_parts(fw_info, nef.all_models)


def rewritten(data, **header):
    fields = decode(memoryview(data), nef_schema.TABLES)
    body = encode(fields | {"header": fields["header"] | header}, nef_schema.TABLES)
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


def test_the_header_crc_only_warns_as_the_vendor_ignores_it():
    with pytest.warns(km.KneronWarning, match="NEF header"):
        nef = load(rewritten(files()["kl720.nef"], crc=5))
    assert [finding.severity for finding in check(nef)] == ["error"]


@pytest.mark.parametrize(("version", "stored"), [((2, 2, 1), 2), ((3, 0, 1), 1), ((0, 9, 0), 1)])
def test_the_target_numbering_depends_on_the_schema(version, stored):
    data = build_nef([legacy_model("KL720")], Header(schema_version=version))
    assert decode(memoryview(data), nef_schema.TABLES)["header"]["target"] == stored
    assert load(data).target == "KL720"


def test_encrypted_models_are_listed_and_checked_but_not_run():
    plain = files()["kl520.nef"]
    by_header = rewritten(plain, encryption_mode=2, kn_number=0x1234)
    by_key_offset = samples.with_word(plain, samples.setup_offset(plain, 2), 160)
    by_mode = kne_bytes(kne_model(1, encrypt_info={"mode": 3}))
    for data, mode in ((by_header, "efuse"), (by_key_offset, "unknown"), (by_mode, "customer key")):
        nef = load(data)
        assert (nef.models[0].encrypted, nef.models[0].encryption) == (True, mode)
        assert {finding.severity for finding in check(nef)} == {"note"}
        with pytest.raises(km.UnsupportedError, match="encrypted"):
            require_runnable(nef.models[0])
    assert not load(rewritten(plain, kn_number=0x1234)).models[0].encrypted


def test_outputs_are_placed_by_their_index():
    data = files()["kl720.nef"]
    first = samples.setup_offset(data, 15 + 9 + 2 + 9)
    swapped = bytearray(data)
    swapped[first], swapped[first + 80] = 1, 0
    outputs = load(samples.with_checksums_repaired(swapped)).model().outputs
    assert [tensor.shape for tensor in outputs] == [(1, 7, 1, 1), (1, 2, 6, 10)]


def test_a_tensor_in_pieces_is_listed_but_not_run():
    setup = bytearray(load(files()["kl720.nef"]).model().setup)
    setup[-76] = 2
    model = load(bytes(setup + setup[-32:])).model()
    assert len(model.outputs) == 2
    assert any("several pieces" in obstacle for obstacle in model.obstacles)


def test_a_kne():
    model = load(files()["kl730.kne"]).model(402)
    assert [(core.kind, core.max_trip_count) for core in model.cores] == [("LOOP", 3), ("CPU", 0)]
    assert model.cores[0].cores[0].weights == model.weights == samples.WEIGHTS
    assert (model.inputs[0].radix, model.inputs[0].scale) == ((3, 3), (1.0, 2.0))
    assert model.constants[0].data == bytes(range(32))
    (knot,) = model.cpu_knots
    assert (knot.operator, knot.options) == ("LogSoftmax", {"axis": 1})
    assert knot.operand_order == ("input",)


@pytest.mark.parametrize(
    ("number", "raw", "name"),
    [(2, b"\3\0", "int16"), (10, b"\x40\x40", "bfloat16"), (11, struct.pack("<d", 3), "float64")],
)
def test_the_scale_types_of_a_kne(number, raw, name):
    quantization = {"radix": [1, 2], "scale": raw, "scale_count": 1, "scale_type": number}
    source = kne_tensor("in", 1, quantization=quantization)
    (tensor,) = load(kne_bytes(kne_model(1, inputs=[source]))).model().inputs
    assert (tensor.scale, tensor.scale_type) == ((3.0, 3.0), name)


def test_a_kne_that_is_too_old_or_for_another_chip_still_gives_its_ids():
    with pytest.raises(km.UnsupportedError, match=r"model ids 7\) has schema 2\.6\.26"):
        load(kne_bytes(kne_model(7), version=(2, 6, 26)))
    with pytest.raises(km.UnsupportedError, match=r"model ids 7\) is for the KL1140"):
        load(kne_bytes(kne_model(7), target=2))


def test_a_kne_that_states_no_version_is_read_as_the_newest():
    fields = decode(memoryview(files()["kl730.kne"]), kne.SCHEMA, kne.union_tables((3, 0, 17)))
    del fields["header"]["schema_version"]
    data = encode(fields, kne.SCHEMA, kne.union_tables((3, 0, 17)))
    assert load(data).model(401).cpu_knots[0].options == {"axis": 1}


def test_option_tables_differ_between_the_formats():
    table = operator_options.options_table
    assert table(61).startswith("EyeLikeOptions ")
    assert table(61, (3, 0, 17)).startswith("ReverseSequenceOptions ")
    assert table(29, (3, 0, 14)) == table(29) != table(29, (3, 0, 15))
    assert table(0) is table(66) is table(82, (3, 0, 17)) is None


def test_operator_codes_go_both_ways():
    names = operator_codes.operator_names()
    assert [operator_codes.operator_name(operator_codes.operator_code(n)) for n in names] == names
    assert operator_codes.operator_code("Softmax") == 1379713085
    assert operator_codes.operator_name(12345) is operator_codes.operator_code("max") is None


def test_unknown_operators_and_layouts_are_kept_as_numbers():
    model = samples.flat_model()
    odd = replace(model.cpu_knots[0], opcode=12345)
    loaded = load(build_nef([replace(model, cpu_knots=(odd,))])).model()
    assert loaded.cpu_knots[0].operator == "unknown(12345)"
    data = files()["kl720.nef"]
    nef = load(samples.with_word(data, samples.setup_offset(data, 17), 3))
    assert nef.model().inputs[0].layout == "unknown(3)"


def test_a_large_file_outlives_its_path(tmp_path):
    path = tmp_path / "large.nef"
    path.write_bytes(build_nef([legacy_model("KL720", weights=bytes(17 << 20) + b"end")]))
    weights = load(path).model().weights
    path.write_bytes(b"")
    assert weights[-3:] == b"end"
