import errno
import itertools
from dataclasses import replace

import pytest
import usb.core

import kneron_mdl as km
from firmware_bridge import flash_usb, rom
from firmware_bridge.addresses import open_usb
from firmware_bridge.kdp2_client import Kdp2Client
from firmware_bridge.kdp_client import KdpClient, UartChannel
from firmware_bridge.model_image import ModelImage
from firmware_bridge.virtual import DirectLink
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl import parser
from kneron_mdl.core import kdp, kdp2
from kneron_mdl.core.errors import DeadlineError, DeviceError, InputError, UnsupportedError
from kneron_mdl.core.kdp import word, words
from kneron_mdl.dram_formats import NORMALIZATIONS, Preprocessing
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    assert_same,
    chip_of,
    held,
    noise,
    on_serial,
    on_usb,
    runnable,
)
from tests.npu_sim import kl720_streams

STOCK_MAPS = ("kl520", "kl720-nand")
PATHS = {"kdp2": on_usb, "kdp": on_usb, "uart": on_serial}


def booted(map_name, path="kdp2", holding=None, **options):
    firmware = "kdp" if path == "kdp" else "kdp2"
    return bench.board(map_name, holding, **{"strap": "flash", "firmware": firmware, **options})


def check_against_simulator(session, source):
    with km.Session(source, session.model.id) as simulator:
        inputs = noise(simulator)
        assert_same(session.run_raw(*inputs), simulator.run_raw(*inputs))
        assert_same(
            session.run(*(x / 128 for x in inputs)), simulator.run(*(x / 128 for x in inputs))
        )


@pytest.mark.parametrize("map_name", STOCK_MAPS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("source", ["send", "flash"])
def test_every_path_gives_the_simulators_arrays(map_name, path, source):
    nef = runnable(chip_of(map_name))
    board = booted(map_name, path, nef if source == "flash" else None)
    for _ in range(2):  # a session leaves the board fit for the next
        with PATHS[path](board, nef, model=source) as session:
            check_against_simulator(session, nef)
    assert not board.complaints


@pytest.mark.parametrize("map_name", STOCK_MAPS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.filterwarnings("ignore:.*slightly different pixels")
def test_the_boards_pre_processing_is_the_simulators(map_name, path):
    nef, board = runnable(chip_of(map_name)), booted(map_name, path)
    formats = itertools.cycle(["rgb565", "rgba8888", "raw8", "yuyv", "uyvy", "ycbcr444"])
    resizes = itertools.cycle(["stretch", "corner", "center", "stretch", "center"])
    ways = list(map(Preprocessing, formats, resizes, NORMALIZATIONS))
    with PATHS[path](board, nef) as session, km.Session(nef) as simulator:
        for how, picture in [
            *((how, bench.picture()) for how in ways),
            (Preprocessing(crop=(4, 2, 24, 20)), bench.picture()),
            (Preprocessing(), bench.picture(21, 33)),
            (Preprocessing(resize="none"), bench.picture(*simulator.inputs[0].shape[2:])),
        ]:
            assert_same(
                *(
                    s.run_pictures(picture, preprocessing=how, raw=True)
                    for s in (session, simulator)
                )
            )
    assert not board.complaints


def test_a_kl720_model_with_two_inputs_constants_and_knots_runs_on_kdp2_only():
    nef = parser.build_nef([kl720_streams.with_knots()[0]])
    with on_usb(booted("kl720-nand"), nef) as session:
        check_against_simulator(session, nef)
    with pytest.raises(UnsupportedError, match="KDP carries one input"):
        on_serial(booted("kl720-nand"), nef)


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


@pytest.mark.parametrize("path", PATHS)
def test_another_model_in_flash_is_never_taken_for_ours(path):
    ours, other = runnable("KL520"), runnable("KL520", seed=1)
    board = booted("kl520", path, other)
    with pytest.raises(DeviceError, match="flash does not hold this file"):
        PATHS[path](board, ours, model="flash")
    with PATHS[path](board, ours) as session:
        check_against_simulator(session, ours)


def test_a_serial_board_at_its_menu_is_booted_and_runs_its_own_copy():
    nef = runnable("KL520")
    board = bench.board(holding=nef)
    with on_serial(board, nef) as session:
        assert board.injector.traffic_bytes < len(nef) / 4
        check_against_simulator(session, nef)


def test_a_serial_board_that_cannot_infer_is_diagnosed():
    nef = runnable("KL520")
    with pytest.raises(DeviceError, match="over USB only"):
        on_serial(booted("kl520", firmware="uart-out"), nef)
    with pytest.raises(DeviceError, match="is a KL720"):
        on_serial(bench.board("kl720-nand"), nef)
    board = bench.board()
    rom.start_program(DirectLink(board), "KL520", bench.stub("KL520"))
    with pytest.raises(DeviceError, match="still runs the flash programmer"):
        on_serial(board, nef)


def test_a_model_that_is_damaged_on_the_uart_does_not_run():
    board = booted("kl520")
    board.injector.spoil = lambda data: data[:-1] + b"!" if len(data) == 4096 else data
    with pytest.raises(DeviceError, match="damaged on its way"):
        on_serial(board, runnable("KL520"))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("fault", ["silence", "unplug", "power_cut"])
def test_a_board_that_dies_in_a_run_raises_and_serves_again_after_a_reset(path, fault):
    nef = runnable("KL520")
    board = booted("kl520", path)
    with PATHS[path](board, nef) as session:
        board.injector.__init__(bench.Faults(**{fault: 500}))
        with pytest.raises((DeviceError, DeadlineError)):
            session.run_raw(*noise(session))
    bench.mend(board)
    with PATHS[path](board, nef) as session:
        check_against_simulator(session, nef)


@pytest.mark.parametrize("map_name", STOCK_MAPS)
@pytest.mark.parametrize("path", ["kdp2", "kdp"])
def test_a_dongle_is_flashed_over_usb(map_name, path, tmp_path):
    files = {name: bench.bulky(chip_of(map_name), 140_000, name) for name in ("old", "new")}
    board = booted(map_name, path, files["old"])
    backup = tmp_path / "old.nef" if path == "kdp2" else None
    flash_usb(files["new"], backup=backup, backend=VirtualUsbBackend(board))
    assert held(board, **files) == "new"
    assert not backup or km.load(backup).all_models == km.load(files["old"]).all_models
    assert not board.complaints


@pytest.mark.parametrize("path", ["kdp2", "kdp"])
def test_a_failed_write_over_usb_is_an_error(path, monkeypatch):
    files = {name: bench.bulky("KL520", 9000, name) for name in ("old", "new")}
    for fault in ({"bad_block": 0x302000}, {"power_cut": 14_000}):
        board = booted("kl520", path, files["old"], **fault)
        with pytest.raises(DeviceError):
            flash_usb(files["new"], backend=VirtualUsbBackend(board))
        assert held(board, **files) == "none"
    # Firmware that only claims to have written
    monkeypatch.setattr("firmware_bridge.virtual.models.write_flashed", lambda *_: None)
    with pytest.raises(DeviceError, match="verify failed"):
        flash_usb(files["new"], backend=VirtualUsbBackend(booted("kl520", path, files["old"])))


def test_a_file_for_another_serial_number_is_refused():
    nef = km.load(runnable("KL520"))
    bound = replace(nef, header=replace(nef.header, encryption_mode=2, kn_number=5))
    with pytest.raises(InputError, match="KN number 0x00000005, but this one is 0x12345678"):
        flash_usb(bound, backend=VirtualUsbBackend(booted("kl520")))


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("usb:0xCAFE", DeviceError, "not found; there is usb:0x12345678"),
        ("usb:port=9-9", DeviceError, "not found"),
        ("usb:dongle", InputError, "KN number must be"),
        ("usb:,speed=1", InputError, "unknown device option 'speed'"),
        ("usb:model=ram", InputError, "one of auto, flash, send"),
    ],
)
def test_a_wrong_device_name_is_explained(device, error, message):
    options = {"backend": VirtualUsbBackend(booted("kl520"))}
    with pytest.raises(error, match=message):
        km.Session(runnable("KL520"), device=device, device_options=options)
    km.Session(runnable("KL520"), device="usb:12345678", device_options=options).close()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (usb.core.USBError("Access denied", errno=errno.EACCES), "udev|another program"),
        (usb.core.USBError("Resource busy", errno=errno.EBUSY), "another program"),
        (NotImplementedError("Operation not supported"), "WinUSB"),
    ],
)
def test_permission_and_driver_are_told_from_absence(failure, message):
    def refuse(device):
        raise failure

    backend = VirtualUsbBackend(booted("kl520"))
    backend.open_device = refuse
    with pytest.raises(DeviceError, match=message):
        km.Session(runnable("KL520"), device="usb", device_options={"backend": backend})
    with pytest.raises(DeviceError, match="no Kneron USB device"):
        on_usb(bench.board(), runnable("KL520"))
    with pytest.raises(DeviceError, match="file is for the KL720"):
        on_usb(booted("kl520"), runnable("KL720"))


@pytest.fixture
def client():
    board = booted("kl520")
    made = Kdp2Client(open_usb("", {"backend": VirtualUsbBackend(board)}, "KL520"))
    made.send_model(ModelImage.of(runnable("KL520")))
    made.prepare_queues(1, 1024, 4000, 2)
    return made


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
        (kdp2.data_job(1, 8, 256), "not loaded"),
        (kdp2.data_job(1, 7, 256), "size does not match"),
        (kdp2.image_job(1, 7, 256, (8, 8, 1, 1, 0x0D, 1)), "size does not match"),
        (kdp2.image_job(1, 7, 256, (8, 8, 1, 2, 0x0D, 1)), "not supported"),
        (kdp2.image_job(1, 7, 256, (8, 9, 2, 1, 0x0D, 1)), "bad image"),
        (kdp2.image_job(1, 7, 256, (8, 8, 2, 1, 0x0D, 1), ((4, 4, 8, 8),)), "bad crop"),
    ],
)
def test_the_virtual_firmware_refuses_with_the_real_codes(client, header, message):
    with pytest.raises(DeviceError, match=message):
        client.infer([(header, bytes(256))])


def test_each_crop_has_a_result_that_says_where_the_picture_went(client):
    crops = ((0, 0, 16, 8), (8, 0, 8, 8))
    client.link.write(kdp2.image_job(5, 7, 512, (16, 8, 2, 3, 0x0D, 1), crops))
    client.link.write(bytes(512))
    first, second = client.link.drain()
    assert [word(first, n) for n in range(6, 17)] == [1, 16, 8, 16, 8, 4, 4, 0, 0, 16, 16]
    assert [word(result, n) for result in (first, second) for n in (84, 85)] == [0, 0, 1, 1]


def test_the_virtual_firmware_has_the_memory_and_polling_commands():
    link = DirectLink(booted("kl520"))
    link.set_baud(kdp.BAUD)
    client, data = KdpClient(UartChannel(link), "KL520"), bench.stand_in("ram", 5000)
    assert client.exchange(kdp.MEMORY_WRITE_BULK, words(0x60000FF0, 5000), data) == words(0, 5000)
    client.exchange(kdp.MEMORY_CLEAR, words(0x60000FF4, 16))
    assert (
        client.exchange(kdp.MEMORY_READ, words(0x60000FF0, 24))[8:]
        == data[:4] + bytes(16) + data[20:24]
    )
    assert client.exchange(kdp.ECHO, words(0, 4) + b"ping")[8:] == b"ping"
    assert client.exchange(0x7777) == words(kdp.UNKNOWN_COMMAND, 0)
    assert client.exchange(kdp.RESET, words(1, 1)) == words(2, 0)
    with pytest.raises(DeviceError, match="no start command yet"):
        client.dme_infer(7, bytes(1024))
    image = ModelImage.of(runnable("KL520"))
    client.dme_start(image.fw_info, image.all_models)
    client.dme_configure(kdp.dme_configuration(7, 2, 16, 16, 4, kdp.RAW_OUTPUT))
    ticket = word(client.exchange(kdp.DME_IMAGE, kdp.dme_image(1024, 7, mode=1), bytes(1024)), 2)
    assert client.exchange(kdp.DME_POLL, words(ticket, 0)) == words(0, 1 << 16 | ticket, 44 + 2720)
    link.write(kdp.request(kdp.STATUS)[:-1] + b"\1")
    assert link.poll(1).hex() == "358a0c00218008000700000000000000"
