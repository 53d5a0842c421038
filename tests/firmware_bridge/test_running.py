import itertools

import pytest

import kneron_mdl as km
from kneron_mdl import parser
from kneron_mdl.core.errors import DeadlineError, DeviceError, UnsupportedError
from kneron_mdl.dram_formats import NORMALIZATIONS, Preprocessing
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    STOCK_MAPS,
    assert_same,
    booted,
    check_against_simulator,
    chip_of,
    noise,
    on_serial,
    on_usb,
    runnable,
)
from tests.npu_sim import kl720_streams

PATHS = {"kdp2": on_usb, "kdp": on_usb, "uart": on_serial}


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


@pytest.mark.parametrize("path", PATHS)
def test_another_model_in_flash_is_never_taken_for_ours(path):
    ours, other = runnable("KL520"), runnable("KL520", seed=1)
    board = booted("kl520", path, other)
    with pytest.raises(DeviceError, match="flash does not hold this file"):
        PATHS[path](board, ours, model="flash")
    with PATHS[path](board, ours) as session:
        check_against_simulator(session, ours)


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
