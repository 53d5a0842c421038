import json
from dataclasses import replace

import pytest

import kneron_mdl as km
from firmware_bridge import certify
from firmware_bridge.virtual import BoardServer, models
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.npu_sim.program import candidates
from kneron_mdl.npu_sim.rules import Rules
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import chip_of, runnable


def certified(map_name, source=None, model_id=None, tries=500, **rules):
    board = bench.board(map_name, strap="flash", rules=Rules(**rules) if rules else None)
    options = {"backend": VirtualUsbBackend(board)}
    source = source or runnable(chip_of(map_name))
    return certify(source, "usb", model_id, runs=2, tries=tries, device_options=options)


@pytest.mark.parametrize(
    ("map_name", "secret"),
    [
        ("kl720-nand", {"slope_exp_6": "17", "block_rounding": "floor", "store_rounding": "floor"}),
        ("kl520", {"narrowing": "layer", "store_rounding": "away"}),
    ],
)
def test_the_secret_rules_of_a_virtual_board_are_identified(map_name, secret):
    result = certified(map_name, **secret)
    assert result.verdict == "other-rules"
    for rule, choices in candidates(result.chip).items():
        fitting = {getattr(result.rules, rule), *result.undecided.get(rule, ())}
        assert secret.get(rule, choices[0]) in fitting
        assert rule not in secret or choices[0] not in fitting


def test_secret_rules_are_identified_through_a_real_model(corpus):
    secret = {"slope_exp_6": "19", "store_rounding": "even"}
    result = certified("kl720-nand", corpus / "kl720_fdfr" / "models_720.nef", 5, **secret)
    assert result.rules == Rules(**secret)
    assert not secret.keys() & result.undecided.keys()


def test_an_equal_board_still_says_what_was_not_settled():
    result = certified("kl520")
    assert (result.verdict, result.rules) == ("equal", Rules())
    assert "pool_padding" in result.unused
    assert "store_rounding" not in result.undecided


def spoil_outputs(monkeypatch, change):
    run = models.Models.run

    def spoiled(self, model_id, buffers):
        nodes = run(self, model_id, buffers)
        nodes[0].data = bytes([nodes[0].data[0] ^ change()]) + nodes[0].data[1:]
        return nodes

    monkeypatch.setattr(models.Models, "run", spoiled)


def test_a_board_that_no_rules_explain_is_not_given_any(monkeypatch):
    spoil_outputs(monkeypatch, lambda: 64)
    result = certified("kl520", tries=25)
    assert (result.verdict, result.rules, result.simulations) == ("unexplained", None, 25)
    assert not result.exhausted


def test_a_board_that_does_not_repeat_itself_is_named_so(monkeypatch):
    spoil_outputs(monkeypatch, iter(range(9)).__next__)
    assert certified("kl520").verdict == "unstable"


def test_the_command_writes_a_small_report_without_weights(kneron, tmp_path):
    (tmp_path / "model.nef").write_bytes(runnable("KL720"))
    board = bench.board("kl720-nand", strap="flash", rules=replace(Rules(), slope_exp_6="19"))
    with BoardServer(board) as server:
        arguments = (
            "certify",
            tmp_path / "model.nef",
            "--device",
            f"usb:virtual={server.usb_port}",
        )
        result = kneron(*arguments, "-o", tmp_path / "report.json", "--runs", 2, status=1)
        assert (
            "is also an input" in kneron(*arguments, "-o", tmp_path / "model.nef", status=1).stderr
        )
    assert "slope_exp_6: 19 (the simulator has 18)" in result.stdout
    assert "Found rules that give every value" in result.stderr
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    assert (report["version"], report["rules"]["slope_exp_6"]) == (1, "19")
    assert len(text) < 2000
    assert km.load(tmp_path / "model.nef").target == report["chip"]
