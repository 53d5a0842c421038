import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import kneron_mdl as km
from kneron_mdl.compiler import Trainer, TrainingOptions, compile_model
from kneron_mdl.compiler.training import epochs, features
from tests.compiler.networks import Net, run_onnx, snr
from tests.compiler.training import data
from tests.conftest import ROOT

X, LABELS = data.inputs(60)
UNSEEN, TRUTH = data.inputs(30, seed=1)
QUICK = TrainingOptions(learning_rate=0.02, batch_size=16)


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize("layers", [1, 2, 3, "all"])
def test_it_learns_and_reports_what_the_compiled_model_gives(layers):
    trainer = Trainer(data.compiled(), replace(QUICK, layers=layers), classes=3)
    history = trainer.fit(X, LABELS, 5)
    assert history[-1].loss < history[0].loss / 2
    assert len(trainer.trained_layers) >= (4 if layers == "all" else layers)
    with km.Session(trainer.to_nef(), engine="reference") as session:
        (compiled,) = session.run(UNSEEN)
        assert session.model.id == 7
    np.testing.assert_array_equal(trainer.step(UNSEEN, TRUTH, update=False).outputs[0], compiled)
    assert np.mean(compiled.argmax(axis=1).ravel() == TRUTH) > 0.9


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_built_graph_learns_values_beyond_its_first_range(optimizer):
    options = replace(QUICK, layers="all", loss="mse", optimizer=optimizer)
    trainer = Trainer(data.network(), options, calibration=X)
    wanted = 10 * np.eye(5)[LABELS]
    history = trainer.fit(X, wanted, 8)
    assert history[-1].loss < history[0].loss / 4


@pytest.mark.parametrize(
    ("activation", "form"),
    [(("Clip", 0.0, 6.0), "KL520"), (("Tanh",), "KL720"), (("Tanh",), "source")],
)
def test_training_all_layers_keeps_what_saturation_does(activation, form):
    net = Net()
    net.conv(3, 8, gain=20)
    net.op(*activation)
    net.conv(8, 4)
    inputs, options = net.samples(16), TrainingOptions(layers="all", loss="mse")
    wanted = run_onnx(net.model(), inputs)[0][:, 0]
    if form == "source":
        trainer = Trainer(net.model(), options, calibration=inputs)
    else:
        trainer = Trainer(compile_model(net.model(), inputs, target=form).nef, options)
    trainer.step(inputs, wanted, update=False)
    with km.Session(trainer.to_nef()) as session:
        assert snr(session.run(inputs), wanted) > 22


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_losses_follow_their_formulas_for_each_output(reduction):
    nef, combine = data.compiled(outputs=("y", "c")), getattr(np, reduction)
    logits, maps = km.Session(nef).run(X[:6])
    trainer = Trainer(nef, TrainingOptions(layers=0, loss="mse", reduction=reduction))
    result = trainer.step(X[:6], [logits + 2, maps * 0])
    assert result.losses == pytest.approx(
        (combine([4] * 6), combine((maps**2).mean(axis=(1, 2, 3))))
    )
    trainer.options = replace(trainer.options, loss="cross-entropy")
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    wanted = combine(-np.log(shares[np.arange(6), LABELS[:6]]))
    assert trainer.step(X[:6], [LABELS[:6], maps * 0]).losses == pytest.approx((wanted, 0), 1e-5)
    np.testing.assert_array_equal(km.Session(trainer.to_nef()).run(X[:6])[0], logits)


def test_only_an_update_changes_the_model_and_frozen_layers_run_once():
    trainer = Trainer(data.compiled(), QUICK)
    first = trainer.step(X[:9], LABELS[:9], update=False).losses
    before = trainer.to_nef()
    assert trainer.step(X[:9], LABELS[:9], update=False).losses == first
    assert trainer.to_nef() == before
    assert trainer.step(X[:9], LABELS[:9]).losses == first
    assert trainer.step(X[:9], LABELS[:9]).losses < first
    assert trainer._frozen.runs == 9
    trainer.fit(X, LABELS, 3)
    assert trainer._frozen.runs == 9 + len(X)
    with pytest.raises(km.StateError, match="fixed when"):
        trainer.options = replace(QUICK, layers=2)


def trained(checkpoint=None, progress=None):
    trainer = Trainer(data.compiled(), replace(QUICK, layers=2), classes=3)
    history = trainer.fit(X, LABELS, 3, validation=0.2, checkpoint=checkpoint, progress=progress)
    return trainer.to_nef(), history, trainer._learner.state()


def assert_same_end(ours, theirs):
    assert ours[:2] == theirs[:2]
    np.testing.assert_equal(ours[2], theirs[2])


def test_a_killed_run_ends_like_an_unbroken_one(tmp_path):
    script = f"""
import os, torch
from tests.compiler.training.test_trainer import trained
torch.set_num_threads(1)
trained({str(tmp_path / "state")!r}, lambda stage, done, _: done == 80 and os._exit(9))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 9
    steps = []
    resumed = trained(tmp_path / "state", lambda stage, done, _: steps.append((stage, done)))
    assert next(done for stage, done in steps if stage == "Training") == 48 + 16
    assert_same_end(resumed, trained())


def test_a_run_goes_on_from_the_middle_of_an_epoch_with_features_on_disk(tmp_path, monkeypatch):
    unbroken = trained()
    monkeypatch.setattr(epochs, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(features, "IN_MEMORY_BYTES", 0)

    def interrupt(stage, done, total):
        if done == 80:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "state", interrupt)
    assert_same_end(trained(tmp_path / "state"), unbroken)


def test_wrong_checkpoints_are_named(tmp_path):
    path = tmp_path / "state"
    trainer = Trainer(data.compiled(), QUICK, classes=3)
    trainer.fit(X, LABELS, 1, checkpoint=path)
    with pytest.raises(km.InputError, match="checkpoint of another model"):
        Trainer(data.compiled(seed=1), QUICK, classes=3).load_checkpoint(path)
    with pytest.raises(km.InputError, match="made with other data"):
        trainer.fit(UNSEEN, TRUTH, 2, checkpoint=path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(km.FormatError, match="damaged"):
        trainer.load_checkpoint(path)
    record = {"kneron_mdl.checkpoint": json.dumps({"version": 2})}
    path.write_bytes(safetensors.numpy.save({"x": X}, record))
    with pytest.raises(km.UnsupportedError, match="version 2"):
        trainer.load_checkpoint(path)
    path.write_text("notes")
    with pytest.raises(km.FormatError, match="not a kneron_mdl checkpoint"):
        trainer.save_checkpoint(path)
    assert path.read_text() == "notes"


@pytest.mark.parametrize(("call", "message"), [
    (lambda t: t.step(X[:, :, :8], LABELS), r"shape \(N, 3, 12, 12\)"),
    (lambda t: t.step(X * np.nan, LABELS), "NaN"),
    (lambda t: t.step(X, LABELS + 4), "classes 0 to 4"),
    (lambda t: t.step(X, LABELS[:7]), "needs 60 class numbers"),
    (lambda t: Trainer(data.compiled(), TrainingOptions(layers=9)), "9 layers cannot learn"),
    (lambda t: Trainer(data.compiled(outputs=("y", "c")), classes=2), "only a classifier"),
    (lambda t: Trainer(data.network()), "needs calibration"),
    (lambda t: Trainer(data.compiled(), target="KL720"), "move it to the KL720 first"),
    (lambda t: TrainingOptions(learning_rate=0), "above 0"),
    (lambda t: t.close() or t.step(X, LABELS), "closed"),
])  # fmt: skip
def test_mistakes_are_named(call, message):
    with pytest.raises(km.Error, match=message):
        call(Trainer(data.compiled()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.nef").write_bytes(data.compiled())
    yield data.write_folder(tmp_path / "pictures")
    assert (tmp_path / "old.nef").read_bytes() == data.compiled()


def test_the_command_writes_a_model_that_knows_the_classes(kneron, folder):
    (folder / "down" / "broken.jpg").write_bytes(b"not a picture")
    (folder / "down" / ".DS_Store").write_bytes(b"")
    flags = ["--learning-rate", 0.02, "--onnx", "new.onnx"]
    result = kneron("finetune", "old.nef", folder, "-o", "new.nef", *flags)
    assert "unreadable picture" in result.stderr
    assert "broken.jpg" in result.stderr
    assert "100.0%" in result.stdout
    assert "3 classes from 60 pictures" in result.stdout
    assert (folder.parent / "new.labels.txt").read_text().split() == list(data.CLASSES)
    shown = kneron("run", "new.nef", folder / "down" / "2.png", "--labels", "new.labels.txt").stdout
    assert shown.rindex("down") < shown.index("across")
    onnx.checker.check_model("new.onnx", full_check=True)


def test_the_command_names_what_is_wrong(kneron, folder):
    def refusal(*more, output="new.nef"):
        message = kneron("finetune", "old.nef", folder, "-o", output, *more, status=1).stderr
        assert not (folder.parent / "new.nef").exists()
        return message

    assert "also an input" in refusal(output="old.nef")
    assert "also an input" in refusal("--checkpoint", "old.nef")
    assert "diverged" in refusal("--learning-rate", 1e4, "--layers", "all")
    assert "diverged" in refusal("--learning-rate", 1e30)
    assert "diverged" in refusal("--learning-rate", 10, "--loss", "mse", "--optimizer", "sgd")
    (folder / "empty").mkdir()
    assert "no pictures in the class 'empty'" in refusal()
    (folder / "empty" / "a.png").write_bytes(b"")
    assert "'empty' has no readable picture" in refusal()
