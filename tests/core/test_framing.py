import pytest
from hypothesis import given
from hypothesis import strategies as st

from kneron_mdl.core import kdp, kdp2, programmer, raw_output
from kneron_mdl.core.errors import DeviceError, Error, InputError
from kneron_mdl.core.flash_maps import find_flash_map

BEEF = b"\xde\xad\xbe\xef"


@pytest.mark.parametrize(
    ("frame", "wire"),
    [
        (programmer.request(programmer.NO_OP), "83a50c0c050000000000000000000000"),
        (programmer.request(programmer.READ, 0x560000, 4), "83a55dc2031000000000560004000000"),
        (programmer.reply(programmer.DATA, BEEF), "53a55b86010000000000000004000000deadbeef"),
        (programmer.loader_request(programmer.RUN, 0x1FFC0000), "83a5d932051000000000fc1f00000000"),
        (kdp.request(kdp.STATUS), "83a508c021000000b61a0000"),
        (kdp.reply(0x7777, kdp.words(0xFFFF, 0), True), "358a104077f70800ffff0000000000005e120000"),
        (kdp2.update_model(140, 1076064, True), "83a500002300080000008c00606b100001000000"),
    ],
)
def test_known_frames(frame, wire):
    assert frame.hex() == wire


def test_the_usb_loaders_crc_covers_its_length_modulo_64_kib():
    data = bytes(65536 + 8)
    frame = programmer.loader_request(2, 0, data)
    assert programmer.loader_request(2, 0, data[:8] + b"x" + data[9:])[2:4] == frame[2:4]
    assert programmer.loader_request(2, 0, data[:7] + b"x" + data[8:])[2:4] != frame[2:4]


@given(st.text(st.characters(codec="ascii")), st.binary(max_size=80), st.integers(1, 40))
def test_replies_are_found_behind_text_and_damage_however_they_are_cut(text, data, step):
    for frames, sound in (
        (programmer, programmer.reply(programmer.DATA, data)),
        (kdp, kdp.reply(programmer.DATA, data, True)),
    ):
        damaged = sound[:-1] + bytes([sound[-1] ^ 1])
        line, kept, found = text.encode() + damaged + sound, b"", []
        for start in range(0, len(line), step):
            reply, kept = frames.find_reply(kept + line[start : start + step])
            found += [reply] if reply else []
        assert found == [(1, data)]


@pytest.mark.parametrize(
    ("chip", "generation"), [("KL520", 1), ("KL520", 2), ("KL720", 1), ("KL720", 2)]
)
@given(position=st.integers(0, 70), byte=st.integers(0, 255), cut=st.integers(0, 40))
def test_a_damaged_result_raises_only_our_errors(chip, generation, position, byte, cut):
    node = raw_output.Node(0, (2, 1, 3), 5, 4, 1.0, bytes(range(32)))
    data = bytearray(raw_output.build([node, node], chip, generation))
    data[position] = byte
    try:
        nodes = raw_output.parse(bytes(data[: len(data) - cut]), chip, generation)
    except Error:
        return
    assert all(len(each.data) <= len(data) for each in nodes)


def test_fields_are_range_checked():
    for build in (
        lambda: kdp.words(2**32),
        lambda: kdp.request(kdp.ECHO, bytes(4090)),
        lambda: kdp.dme_image(4, 70000),
        lambda: programmer.request(programmer.READ, 0, 4097),
        lambda: kdp2.queue_code(9, 100),
    ):
        with pytest.raises(InputError):
            build()
    with pytest.raises(DeviceError, match="model is not loaded"):
        kdp2.parse_result(kdp2.failed_result(10, 104), 10)


def test_a_map_keeps_clear_of_the_firmware_and_of_the_top_of_nand():
    nand = find_flash_map("KL720")
    assert (nand.info_address, nand.end_address) == (0x540000, 0x07F40000)
    assert nand.moved(0x600000).models_address == 0x620000
    for move, message in (
        ({"info_address": 0x040000}, "overwrite the firmware"),
        ({"info_address": 0x541000}, "multiple of the erase unit"),
        ({"models_address": 0x540000}, "above fw_info"),
        ({"models_address": 0x07F40000}, "below the end"),
    ):
        with pytest.raises(InputError, match=message):
            nand.moved(**move)
