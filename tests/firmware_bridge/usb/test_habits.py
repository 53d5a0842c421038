"""The unkind habits of the vendor's firmware, and what the client makes of them."""

import random
import warnings
from contextlib import suppress
from dataclasses import replace

import pytest

import kneron_mdl as km
from firmware_bridge import flash_usb, picture_codes
from firmware_bridge.families import DFU_DOWNLOAD, DFU_LAST_OUT, DFU_OUT, KL720
from firmware_bridge.model_image import ModelImage
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.kdp_channel import connect_kdp
from firmware_bridge.usb.selection import open_usb
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl import parser
from kneron_mdl.core import kdp, kdp2
from kneron_mdl.core.errors import DeadlineError, DeviceError, UnsupportedError
from kneron_mdl.dram_formats import Preprocessing
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import booted, check_against_simulator, held, on_usb, runnable
from tests.parser.samples import legacy_model


def link_to(board):
    return open_usb("", {"backend": VirtualUsbBackend(board)}, board.chip)


def test_after_ctrl_c_in_an_upload_the_next_session_does_not_run_stale_weights():
    old, new, board = runnable("KL520", seed=1), runnable("KL520"), booted("kl520")
    on_usb(board, old).close()
    client = Kdp2Client(link_to(board))
    bench.interrupting(client.link.device.handle.backend, 2000)
    with pytest.raises(KeyboardInterrupt):
        client.send_model(ModelImage.of(new))
    client.connect()
    assert ModelImage.of(new).is_listed(client.loaded_info())  # so it looks like a whole one
    with on_usb(board, new) as session:
        check_against_simulator(session, new)


@pytest.mark.parametrize("path", ["kdp2", "kdp"])
def test_a_mixture_in_flash_is_named_and_mended(path):
    old, new = runnable("KL520", seed=1), runnable("KL520")
    board = booted("kl520", path, old)
    board.flash.install(bytes(km.load(new).fw_info), bytes(km.load(old).all_models))
    with pytest.raises(DeviceError, match="this file's record but other weights"):
        on_usb(board, new, model="flash")
    assert flash_usb(new, backend=VirtualUsbBackend(board)).written_units
    with on_usb(board, new, model="flash") as session:
        check_against_simulator(session, new)


def test_200_cuts_of_loading_and_flashing_give_the_right_outputs_or_an_error():
    rng, outcomes = random.Random(0), set()
    for map_name, path, count in (
        ("kl520", "kdp2", 100),
        ("kl520", "kdp", 60),
        ("kl720-nand", "kdp2", 40),
    ):
        chip = bench.chip_of(map_name)
        new = bench.parsed(runnable(chip))
        old = runnable(chip, seed=1) if chip == "KL520" else bench.bulky(chip, 9000)
        with km.Session(new) as simulator:
            inputs = bench.noise(simulator)
            expected = simulator.run_raw(*inputs)
        for number in range(count):
            board, size = booted(map_name, path, old), len(new.all_models)
            with suppress(DeviceError):
                on_usb(board, old, model="flash", reboot="no").close()  # its weights stay in DDR
            flashing, kind = number % 2, rng.choice(["ctrl-c", "power_cut", "silence", "unplug"])
            backend = VirtualUsbBackend(board)
            if kind == "ctrl-c":
                bench.interrupting(backend, rng.randrange(size))
            else:  # flashing moves the model twice: over USB, and into the flash
                board.injector.__init__(bench.Faults(**{kind: rng.randrange(size << flashing)}))
            with pytest.raises((DeviceError, DeadlineError, KeyboardInterrupt)):
                flash_usb(new, backend=backend) if flashing else on_usb(board, new, backend=backend)
            board.injector.__init__(bench.Faults())
            if kind in ("power_cut", "silence"):
                board.reset()
            try:
                with on_usb(board, new, model="flash" if flashing else "auto") as session:
                    bench.assert_same(session.run_raw(*inputs), expected)
                outcomes.add("right")
            except DeviceError as error:
                assert flashing
                outcomes.add("mixture" if "other weights" in str(error) else "not flashed")
    assert outcomes == {"right", "mixture", "not flashed"}


def test_a_version_that_the_firmware_zeroes_is_no_difference():
    nef = parser.build_nef([replace(km.load(runnable("KL520")).models[0], version=7)])
    board = booted("kl520")
    flash_usb(nef, backend=VirtualUsbBackend(board))
    assert Kdp2Client(link_to(board)).loaded_info()[8:12] == bytes(4)
    assert held(board, new=nef) == "new"
    assert flash_usb(nef, backend=VirtualUsbBackend(board)).written_units == 0


@pytest.mark.parametrize("name", ["kl520_kungbill", "kl520_mobilenet", "kl520_ssd_fd_lm"])
def test_the_vendors_kl520_files_are_flashed_and_verified(corpus, name):
    nef, board = (corpus / name / "models_520.nef").read_bytes(), booted("kl520")
    flash_usb(nef, backend=VirtualUsbBackend(board))
    assert (held(board, new=nef), list(board.complaints)) == ("new", [])


@pytest.mark.parametrize("path", ["kdp2", "kdp"])
@pytest.mark.filterwarnings("ignore:.*slightly different pixels")
def test_a_picture_that_the_firmware_would_refuse_is_enlarged_on_the_host(path):
    nef, board = runnable("KL520"), booted("kl520", path)
    with on_usb(board, nef) as session, km.Session(nef) as simulator:
        for picture, how in (
            (bench.picture(8, 40), Preprocessing()),
            (bench.picture(40, 8), Preprocessing(resize="corner")),
            (bench.picture(), Preprocessing(crop=(2, 2, 8, 8))),
        ):
            bench.assert_same(
                *(s.run_pictures(picture, preprocessing=how) for s in (session, simulator))
            )
    assert not board.complaints


def test_a_kl720_gets_a_picture_for_a_very_wide_input_ready_made():
    assert picture_codes.size_refusal(KL720, (8, 8), (1023, 2047)) is None
    shape = (1, 3, 2, 1024)
    inputs = [parser.Tensor("", shape, "4W4C8B", (8,), (1.0,))]
    outputs = [parser.Tensor("", (1, 2, 1, 1), "16W1C8B", (4,), (1.0,))]
    nef = parser.build_nef([parser.new_model("KL720", bytes(16), bytes(16), inputs, outputs)])
    board, sent = booted("kl720-nand"), []
    with on_usb(board, nef) as session:
        board.usb._infer = lambda inputs: sent.append(kdp.word(inputs[0][0], kdp2.JOB_WORD))
        with pytest.raises(DeadlineError):
            session.run_pictures(bench.picture(4, 1024))
        del board.usb._infer
    assert sent == [kdp2.DATA_JOB]
    client = Kdp2Client(link_to(board))
    client.prepare_queues(1, 0, 0, 1)
    header = kdp2.image_job(1, km.load(nef).models[0].id, 2048, (1024, 2, 2, 1, 0x20, 1))
    with pytest.raises(DeviceError, match=r"up to 1023 x 2047 \(111\)"):
        client.infer([(header, bytes(2048))])


@pytest.mark.parametrize("code", [22, *range(100, 113), 201, 202])
def test_every_code_of_the_firmware_has_a_text(code):
    with pytest.raises(DeviceError, match=rf"^(?!.*unknown error).*\({code}\)"):
        kdp2.check(code, "the job")


def test_the_heap_is_moved_for_a_model_beyond_its_first_boundary():
    models = [km.load(runnable("KL520")).models[0], legacy_model(work_size=34 << 20)]
    nef = parser.build_nef(models)
    assert ModelImage.of(nef).info.dram_end > 0x62200000
    board = booted("kl520")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flash_usb(nef, backend=VirtualUsbBackend(board))
    with on_usb(board, nef, 7, model="flash") as session:
        check_against_simulator(session, runnable("KL520"))
    assert not board.complaints


def test_only_an_unknown_version_gets_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        on_usb(booted("kl520", version=(2, 2, 0)), runnable("KL520")).close()
    with pytest.warns(UserWarning, match=r"version 2\.3\.0"):
        on_usb(booted("kl520", version=(2, 3, 0)), runnable("KL520")).close()


def test_first_generation_firmware_keeps_its_model_rather_than_one_it_cannot_read():
    old = runnable("KL720")
    new = parser.build_nef(km.load(old).models, generation="flatbuffers")
    board = booted("kl720-nand", "kdp", old)
    for attempt in (
        lambda: flash_usb(new, backend=VirtualUsbBackend(board)),
        lambda: on_usb(board, new),
    ):
        with pytest.raises(UnsupportedError, match="cannot read this file's FlatBuffers"):
            attempt()
    assert held(board, old=old) == "old"


def test_dme_takes_model_id_0_for_the_configured_model():
    image, client = ModelImage.of(runnable("KL520")), connect_kdp(link_to(booted("kl520", "kdp")))
    client.dme_start(image.fw_info, image.all_models)
    client.dme_configure(
        kdp.dme_configuration(7, 2, 16, 16, 3, kdp.RAW_OUTPUT | kdp.SKIP_PREPROCESSING)
    )
    by_zero, by_id = (client.dme_infer(number, bench.stand_in("x", 1024)) for number in (0, 7))
    assert [bytes(node.data) for node in by_zero] == [bytes(node.data) for node in by_id]


def test_the_rom_takes_the_last_dfu_block_as_the_vendor_sends_it():
    board = booted("kl720-nand", strap="usb")
    link = link_to(board)
    link.control(DFU_DOWNLOAD, 0, 0, bytes(2048), DFU_OUT)
    link.control(DFU_DOWNLOAD, 1, 0, b"", 0x20)
    link.reset_port()
    link.reconnect()
    assert (link.device.firmware, DFU_LAST_OUT, list(board.complaints)) == ("ram-loader", 0x20, [])
