from dataclasses import replace

import pytest

import kneron_mdl as km
from firmware_bridge import flash_usb
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.core.errors import DeviceError, InputError
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    STOCK_MAPS,
    booted,
    chip_of,
    held,
    runnable,
)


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
        assert held(board, **files) == "mixture"  # the firmware writes the record first
    # Firmware that only claims to have written
    monkeypatch.setattr("firmware_bridge.virtual.models.write_flashed", lambda *_: None)
    with pytest.raises(DeviceError, match="verify failed"):
        flash_usb(files["new"], backend=VirtualUsbBackend(booted("kl520", path, files["old"])))


def test_a_file_for_another_serial_number_is_refused():
    nef = km.load(runnable("KL520"))
    bound = replace(nef, header=replace(nef.header, encryption_mode=2, kn_number=5))
    with pytest.raises(InputError, match="KN number 0x00000005, but this one is 0x12345678"):
        flash_usb(bound, backend=VirtualUsbBackend(booted("kl520")))
