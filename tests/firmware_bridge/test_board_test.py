import json
from functools import cache

import pytest

from firmware_bridge import board_test, certify_compiler
from firmware_bridge.virtual import BoardServer, DirectLink, models
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.compiler.targets import find_target
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.npu_sim import survey
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.reports.agreement import describe_forms
from kneron_mdl.runtime.session import Session
from tests.firmware_bridge import bench


def on_usb(chip, model_id=None, rules=None, **options):
    backend = VirtualUsbBackend(bench.stock_board(chip, strap="flash", rules=rules))
    options = {"runs": 1, "device_options": {"backend": backend}, **options}
    return certify_compiler("usb", model_id=model_id, **options)


@cache
def whole(chip):
    return on_usb(chip)


@pytest.mark.parametrize(("chip", "forms"), [("KL520", 17), ("KL720", 16)])
def test_every_generated_form_holds_on_a_virtual_board(chip, forms):
    result = whole(chip)
    assert (result.chip, result.verdict) == (chip, "equal")
    assert f"{forms} of {forms} inferred forms hold" in describe_forms(result)


def test_modes_that_only_a_real_board_knows_do_not_decide():
    optional = [x.status for x in whole("KL720").results if not x.needed]
    assert optional == ["holds", "holds", "no-answer", "no-answer"]
    target = find_target("KL720")
    files = [board_test.build(x, target, 1)[0] for x in list(target.board_tests())[-3:]]
    relu6, sigmoid, product = (survey(nef.models[0]) for nef in files)
    assert "ReLU6" in relu6.unconfirmed
    assert [*sigmoid.missing, *product.missing] == [
        "RELU.mode = 4 (sigmoid)",
        "CONV.mode = 11 (product)",
    ]


def test_what_a_board_makes_of_an_unknown_mode_is_recorded(monkeypatch):
    class Echo(Session):
        def run_raw(self, x):
            return super().run_raw(x) if self.model.id == 1 else [x]

    monkeypatch.setattr(board_test, "Session", Echo)
    sigmoid = on_usb("KL720", 18).results[1]
    assert (sigmoid.status, len(sigmoid.outputs[0])) == ("recorded", 128)


def test_forms_hold_under_the_rounding_that_the_board_turns_out_to_have():
    result = on_usb("KL720", 10, Rules(store_rounding="floor"))
    assert (result.verdict, result.rules.store_rounding) == ("other-rules", "floor")
    assert [x.status for x in result.results] == ["holds", "holds"]


@pytest.mark.parametrize(("flip", "status"), [(1, "close"), (64, "fails")])
def test_a_form_that_the_board_runs_otherwise_is_named(monkeypatch, flip, status):
    run = models.Models.run

    def spoiled(self, model_id, buffers):
        nodes = run(self, model_id, buffers)
        if model_id == 10:
            nodes[0].data = bytes([nodes[0].data[0] ^ flip]) + nodes[0].data[1:]
        return nodes

    monkeypatch.setattr(models.Models, "run", spoiled)
    result = on_usb("KL720", 10, tries=5)
    assert (result.verdict, [x.status for x in result.results]) == (
        "unexplained",
        ["holds", status],
    )
    assert "not confirmed: a store that skips rows" in describe_forms(result)


def test_after_a_hang_the_other_models_are_not_blamed(monkeypatch):
    hung = []

    class Hanging(Session):
        def run_raw(self, *inputs):
            if hung or self.model.id == 2:
                hung.append(self.model.id)
                raise DeviceError("no reply")
            return super().run_raw(*inputs)

    monkeypatch.setattr(board_test, "Session", Hanging)
    first, second, *others = on_usb("KL520").results
    assert (first.status, second.status, hung) == ("holds", "no-answer", [2, 1])
    assert {x.status for x in others} == {"not-run"}


def test_a_board_on_a_uart_needs_its_chip_named():
    with pytest.raises(InputError, match="--target"):
        certify_compiler("uart:COM3")
    link = DirectLink(bench.stock_board("KL720"))
    link.close = lambda: None  # a real port is opened anew for each model
    result = certify_compiler("uart", "KL720", 12, runs=1, device_options={"link": link})
    assert result.verdict == "equal"


def test_the_command_needs_no_file(kneron, tmp_path):
    with BoardServer(bench.stock_board("KL720", strap="flash")) as server:
        arguments = ("certify", "--device", f"usb:virtual={server.usb_port}", "--model")
        shown = kneron(*arguments, 10, "-o", tmp_path / "report.json").stdout
        assert "models 1 to 19" in kneron(*arguments, 99, "-o", tmp_path / "x", status=1).stderr
    assert "upsampling by 2" in shown
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert (report["version"], report["results"][1]["status"]) == (1, "holds")
