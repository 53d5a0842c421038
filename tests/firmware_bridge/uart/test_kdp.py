import pytest

from firmware_bridge.uart import rom
from firmware_bridge.virtual import DirectLink
from kneron_mdl.core import kdp
from kneron_mdl.core.errors import DeviceError
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    booted,
    check_against_simulator,
    on_serial,
    runnable,
)


def test_a_serial_board_at_its_menu_is_booted_and_runs_its_own_copy():
    nef = runnable("KL520")
    board = bench.board(holding=nef)
    with on_serial(board, nef, verify="no") as session:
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


def is_bulk(data):
    return len(data) == 4096 and not data.startswith(kdp.REPLY_MARK)


def test_a_model_that_is_damaged_on_the_uart_does_not_run():
    board = booted("kl520")
    board.injector.spoil = lambda data: data[:-1] + b"!" if is_bulk(data) else data
    with pytest.raises(DeviceError, match="damaged on its way"):
        on_serial(board, runnable("KL520"))
