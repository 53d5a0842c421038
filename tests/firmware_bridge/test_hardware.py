"""For an owner of a board; docs/boards.md has the checklist. Run with `pytest -s -m hardware`.

KNERON_MDL_USB    a device name, such as `usb`
KNERON_MDL_PORT   the serial port of UART0
KNERON_MDL_STUB   the programmer stub, or `ours`; it allows the tests to REPLACE the flashed model
KNERON_MDL_MODEL  a NEF for the board's chip
"""

import os
import sys

import pytest

import kneron_mdl as km
from firmware_bridge import certify, flash, plan_flash, probe
from tests.firmware_bridge import bench

pytestmark = pytest.mark.hardware


def setting(name):
    return os.environ.get(f"KNERON_MDL_{name}") or pytest.skip(f"KNERON_MDL_{name} is not set")


def ask_for_reset():
    print("\nSet the strap to UART boot and press reset.", file=sys.stderr)


def test_the_rom_names_the_chip():
    port, chip = setting("PORT"), km.load(setting("MODEL")).target
    ask_for_reset()
    report = probe(port, wait_s=60)
    print(report.text)
    assert report.can_flash
    assert report.chip in (chip, None)


def test_the_npu_runs_without_firmware():
    device = f"uart:{setting('PORT')},wait=60"
    ask_for_reset()
    assert certify(setting("MODEL"), device, tries=0).verdict == "equal"


def test_a_flashed_model_is_still_there_after_a_reset(tmp_path):
    port, stub = setting("PORT"), setting("STUB")
    plan = plan_flash(setting("MODEL"), None if stub == "ours" else stub)
    ask_for_reset()
    print(flash(plan, port, backup=tmp_path / "old.nef", rewrite=True, wait_s=60))
    ask_for_reset()
    probe(port, wait_s=60)  # or our stub, which is still running, would answer at once
    ask_for_reset()
    assert flash(plan, port, wait_s=60).written_units == 0


def test_the_boards_pre_processing_is_the_simulators():
    nef = km.load(setting("MODEL"))
    model_id, picture = nef.models[0].id, bench.picture(480, 640)
    with km.Session(nef, model_id, setting("USB")) as board, km.Session(nef, model_id) as simulator:
        bench.assert_same(*(s.run_pictures(picture, raw=True) for s in (board, simulator)))


def test_the_boards_arithmetic_is_the_simulators():
    assert certify(setting("MODEL"), setting("USB"), tries=0).verdict == "equal"
