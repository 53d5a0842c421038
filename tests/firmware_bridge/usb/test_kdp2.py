from dataclasses import replace

import pytest

import kneron_mdl as km
from firmware_bridge.model_image import ModelImage
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.selection import open_usb
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl import parser
from kneron_mdl.core import kdp2
from kneron_mdl.core.errors import DeadlineError, DeviceError, InputError
from kneron_mdl.core.kdp import word, words
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    STOCK_MAPS,
    booted,
    check_against_simulator,
    chip_of,
    on_usb,
    runnable,
)


@pytest.fixture
def client():
    board = booted("kl520")
    made = Kdp2Client(open_usb("", {"backend": VirtualUsbBackend(board)}, "KL520"))
    made.send_model(ModelImage.of(runnable("KL520")))
    made.prepare_queues(1, 1024, 4000, 2)
    return made


@pytest.mark.parametrize("map_name", STOCK_MAPS)
def test_firmware_is_loaded_over_usb_and_again_for_another_model(map_name, tmp_path, monkeypatch):
    chip, board = chip_of(map_name), booted(map_name, strap="usb")
    first = runnable(chip)
    second = parser.build_nef([replace(km.load(first).models[0], id=99)])
    with pytest.raises(InputError, match="runs no firmware yet"):
        on_usb(board, first)
    folder = bench.firmware_folder(tmp_path, chip)
    with on_usb(board, first, firmware=folder) as session:
        check_against_simulator(session, first)
    starts = board.starts
    on_usb(board, first).close()
    assert board.starts == starts  # the model was there already
    with pytest.raises(InputError, match="would lose its firmware"):
        on_usb(board, second)
    monkeypatch.setenv("KNERON_MDL_FIRMWARE", str(folder))
    with on_usb(board, second) as session:
        check_against_simulator(session, second)
    assert not board.complaints


def test_the_client_never_sends_what_would_hang_the_firmware(client):
    for data in (bytes(client.input_bytes), words(kdp2.COMMAND_MAGIC) + bytes(1020)):
        with pytest.raises(InputError):
            client.infer([(kdp2.data_job(1, 7, len(data)), data)])
    client.link.write(kdp2.data_job(1, 7, client.input_bytes))
    with pytest.raises(DeadlineError):
        client.system_info()


def test_the_result_of_an_abandoned_request_is_passed_over(client):
    fresh = (kdp2.data_job(2, 7, 1024), bytes(1024))
    expected = client.infer([fresh])[1].data
    client.link.write(kdp2.data_job(1, 7, 1024))
    client.link.write(bench.stand_in("old", 1024))
    assert client.infer([fresh])[1].data == expected


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (kdp2.data_job(1, 8, 512), "not loaded"),
        (kdp2.data_job(1, 7, 512), "size does not match"),
        (kdp2.image_job(1, 7, 512, (64, 8, 2, 1, 0x20, 1)), r"narrower or shorter.*\(22\)"),
        (kdp2.image_job(1, 7, 512, (32, 16, 1, 1, 0x20, 1)), "size does not match"),
        (kdp2.image_job(1, 7, 512, (32, 16, 1, 2, 0x20, 1)), "not supported"),
        (kdp2.image_job(1, 7, 512, (32, 17, 2, 1, 0x20, 1)), "bad image"),
        (kdp2.image_job(1, 7, 512, (32, 16, 2, 1, 0x20, 1), ((24, 4, 16, 8),)), "bad crop"),
    ],
)
def test_the_virtual_firmware_refuses_with_the_real_codes(client, header, message):
    with pytest.raises(DeviceError, match=message):
        client.infer([(header, bytes(512))])


def test_each_crop_has_a_result_that_says_where_the_picture_went(client):
    crops = ((0, 0, 32, 16), (16, 0, 16, 16))
    client.link.write(kdp2.image_job(5, 7, 512, (32, 16, 2, 3, 0x20, 1), crops))
    client.link.write(bytes(512))
    first, second = client.link.drain()
    assert [word(first, n) for n in range(6, 17)] == [1, 32, 16, 16, 8, 4, 4, 0, 0, 16, 16]
    assert [word(result, n) for result in (first, second) for n in (84, 85)] == [0, 0, 1, 1]
