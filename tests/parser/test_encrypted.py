"""Files that the vendor's tool has bound to one device."""

import json
import struct
import zlib

import pytest

import firmware_bridge as bridge
import kneron_mdl as km
from firmware_bridge.virtual import DirectLink, VirtualBoard
from kneron_mdl.core.container import Container
from kneron_mdl.parser import Header, check, extract, load, load_parts, pack
from kneron_mdl.parser.writer import wrap
from tests.parser.samples import files


def bound_as_the_vendor_does(plain):
    """Other commands and weights, a mark in each setup.bin, and the same fw_info.bin."""
    image = bytearray(plain.all_models)
    origin = plain.models[0].segments["commands"].address
    for model in plain.models:
        start, setup = (model.segments[name].address - origin for name in ("commands", "setup"))
        image[start:setup] = bytes(byte ^ 0x5A for byte in image[start:setup])
        struct.pack_into("<I", image, setup + 8, 0xFFFF0000)
    header = Header(kn_number=0x12345678, encryption_mode=2, schema_version=(0, 9, 1))
    return wrap(plain.models, plain.fw_info, image, header)


@pytest.fixture(params=["own", "vendor"])
def path(request, tmp_path):
    if request.param == "vendor":
        return request.getfixturevalue("shared") / "oracle/encrypted/fashion_kn12345678.nef"
    (tmp_path / "bound.nef").write_bytes(bound_as_the_vendor_does(load(files()["kl520.nef"])))
    return tmp_path / "bound.nef"


def test_it_is_sound_and_listed_but_not_run(kneron, path, tmp_path):
    assert "sound" in kneron("validate", path).stdout
    model = json.loads(kneron("inspect", path, "--json").stdout)["models"][0]
    assert (model["encryption"], model["runnable"]) == ("efuse", False)
    assert model["inputs"][0]["layout"] == "4W4C8B"
    assert "encrypted" in kneron("disasm", path, "--model", model["id"], status=1).stderr
    extract(path, tmp_path / "parts")
    assert pack(tmp_path / "parts") == path.read_bytes()


def test_it_is_flashed_as_it_is(path):
    virtual = VirtualBoard("KL520")
    with pytest.warns(km.KneronWarning, match="KN number 0x12345678; that cannot be checked"):
        bridge.flash(bridge.plan_flash(path), DirectLink(virtual))
    with bridge.open_board(DirectLink(virtual)) as board:
        assert load(board.read_model()).all_models == load(path).all_models


def test_a_changed_byte_is_damage_even_under_a_right_file_crc(path):
    data = bytearray(path.read_bytes())
    data[load(path).all_models_offset + 2] ^= 1
    with pytest.raises(km.FormatError, match="checksum"):
        load(bytes(data))
    data[-4:] = struct.pack("<I", zlib.crc32(data[:-4]))
    assert "error" in {finding.severity for finding in check(load(bytes(data), verify=False))}


def test_its_loose_files_open_and_say_what_cannot_be_checked(path):
    nef = load(path)
    loose = load_parts(nef.fw_info, nef.all_models)
    assert loose.models[0].encryption == "efuse"
    assert any("damage cannot be seen" in finding.message for finding in check(loose))
    assert Container(nef.all_models, nef.fw_info).verify() is False
    assert Container(path.read_bytes()).verify() is True
