import json

import numpy as np
import pytest

from firmware_bridge.certification import seeded_inputs
from kneron_mdl import dram_formats, parser
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.simulator import Simulator
from tests.npu_sim.kl730_streams import build


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a model, an input, and the output of a board with these rules, in both forms."""
    monkeypatch.chdir(tmp_path)

    def write(target, **rules):
        (tmp_path / "model.nef").write_bytes(parser.build_nef([build("pooled", target).model()]))
        model = parser.load("model.nef").model()
        x = seeded_inputs(model, 0, 0)[0]
        outputs = Simulator(model, rules=Rules(**rules)).run([x])
        np.save("input.npy", x)
        (tmp_path / "input.bin").write_bytes(dram_formats.pack(x, model.inputs[0], target))
        pairs = zip(outputs, model.outputs, strict=True)
        raw = b"".join(bytes(dram_formats.pack(y, tensor, target)) for y, tensor in pairs)
        (tmp_path / "output.bin").write_bytes(raw)
        (tmp_path / "outputs").mkdir()
        for index, y in enumerate(outputs):
            np.save(f"outputs/output_{index}.npy", y)

    return write


def test_a_saved_buffer_names_the_boards_rules(kneron, save):
    save("KL730", narrow_rounding="floor", low_bit="rounded")
    result = kneron(
        "certify", "model.nef", "--saved", "input.bin", "output.bin", "--json", status=1
    )
    report = json.loads(result.stdout)
    assert (report["verdict"], report["device"]) == ("other-rules", "saved")
    assert (report["rules"]["narrow_rounding"], report["rules"]["low_bit"]) == ("floor", "rounded")
    assert report["unused"] == ["block_rounding", "shift_rounding"]


def test_saved_integers_serve_too(kneron, save):
    save("KL630")
    pairs = ("--saved", "input.npy", "outputs", "--saved", "input.bin", "output.bin")
    assert kneron("certify", "model.nef", *pairs, "--tries", 0).stdout.count("values equal") == 2


def test_what_is_not_the_stored_integers_is_refused(kneron, save):
    save("KL630")
    np.save("floats.npy", np.load("input.npy").astype(np.float32))
    np.save("last.npy", np.load("input.npy").transpose(0, 2, 3, 1))
    for pair, message in [
        (("input.bin", "input.bin"), "has 192 bytes, but the model's buffer has"),
        (("input.npy", "outputs/output_0.npy"), "1 arrays for 3 tensors"),
        (("floats.npy", "outputs"), "save the fixed-point values"),
        (("last.npy", "outputs"), "where the model has (1, 3, 6, 8)"),
        (("input.bin", "output.bin", "-o", "output.bin"), "is also an input"),
    ]:
        assert message in kneron("certify", "model.nef", "--saved", *pair, status=1).stderr
    kneron("certify", "model.nef", "--saved", "input.bin", "output.bin", "--runs", 2, status=2)


def test_a_chip_without_a_link_is_told_of_saved_outputs(kneron, save):
    save("KL730")
    assert "`certify --saved`" in kneron("certify", "model.nef", status=1).stderr
