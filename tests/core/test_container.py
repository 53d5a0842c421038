import io

import pytest

from kneron_mdl import parser
from kneron_mdl.core import mdl_parser as mp
from kneron_mdl.core.container import Container
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.core.storage import part, view
from tests.core import files
from tests.core.portable.helpers import BlockDevice


def on_flash(data):
    return part(view(BlockDevice(bytes(128) + data)), 128, len(data))


@pytest.mark.parametrize("source", [bytes, io.BytesIO, on_flash])
def test_models_segments_and_the_crc_from_any_source(own_files, source):
    data = own_files["kl520.nef"].read_bytes()
    nef = parser.load(data)
    loose = Container(source(bytes(nef.all_models) + b"\xff" * 99), source(bytes(nef.fw_info)))
    for container in (Container(source(data)), loose):
        assert container.verify()
        assert len(container) == 2
        for model in nef.models:
            position = container.find(model.id)
            stored = [container.segment(position, seg)[:] for seg in range(4, mp.TOTAL_SEGS)]
            assert stored == [model.commands, model.weights, model.setup]
            assert container.open(position).chip.name == "KL520"
    damaged = bytearray(data)
    damaged[nef.all_models_offset] ^= 1
    with pytest.raises(FormatError, match="CRC"):
        Container(source(damaged)).verify()


def test_listing_reads_no_weights():
    small = files.model("KL520", 1)
    big = parser.new_model("KL520", files.FILLER, bytes(1 << 20), small.inputs, small.outputs)
    device = BlockDevice(parser.build_nef([big]), block_bytes=512)
    session = Container(device).open()
    assert session.tensor(session.items(mp.MDL_OUT_NODE)[1]).shape == (1, 7, 1, 1)
    assert device.blocks_read < 60


def test_what_is_not_there_is_named(own_files):
    container = Container(own_files["kl520.nef"].read_bytes())
    for call in (lambda: container.find(99), lambda: container.open(2)):
        with pytest.raises(InputError, match="no model"):
            call()
    with pytest.raises(InputError, match="not stored"):
        container.segment(0, mp.MDL_SEG_WORK)
    assert not Container(own_files["kl730.kne"].read_bytes()).verify()


@pytest.mark.parametrize("data", [b"", b"<html>" * 20, b"\xff" * 4096, bytes(4096)])
def test_other_contents_are_refused(data):
    with pytest.raises(FormatError):
        Container(data)
    with pytest.raises(FormatError):
        Container(data, fw_info=data)


def test_the_crc_of_a_real_file_streams_in_a_small_heap(micropython, corpus):
    code = (
        "from kneron_mdl.core.container import Container; print(Container(open(%r, 'rb')).verify())"
    )
    path = corpus / "kl720_regnetx" / "models_720.nef"
    assert micropython("-c", code % str(path), heap="128k") == "True\n"
