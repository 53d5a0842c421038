import json

import pytest

from kneron_mdl import npu_sim
from kneron_mdl.analysis.benchmarking import measure
from kneron_mdl.core.errors import UnsupportedError
from tests.cli.models import colour_classifier
from tests.npu_sim import kl720_streams


@pytest.fixture
def nef(tmp_path):
    path = tmp_path / "model.nef"
    path.write_bytes(colour_classifier())
    return path


def test_every_engine_and_layer_is_shown(kneron, nef):
    text = kneron("bench", nef, "--seconds", 0).stdout
    for word in ("Latency", "Throughput", "Memory", "MACs", "DRAM", "Total", "reference"):
        assert word in text


def test_json_figures(kneron, nef):
    report = json.loads(kneron("bench", nef, "--seconds", 0, "--threads", 2, "--json").stdout)
    assert [row["engine"] for row in report["engines"]] == ["native", "numpy", "reference"]
    for row in report["engines"]:
        assert 0 < row["best_seconds"] <= row["median_seconds"]
        assert row["peak_bytes"] > 0
    first = report["layers"][0]
    assert first["seconds"].keys() == {"native", "numpy"}
    assert min(first["read_bytes"], first["weight_bytes"], *first["seconds"].values()) > 0


def test_cpu_knots_are_layers_too():
    model = kl720_streams.with_knots()[0]
    layers = measure(model, ["numpy"], seconds=0).layers
    knots = [layer for layer in layers if layer.kind in {k.operator for k in model.cpu_knots}]
    assert len(knots) == len(model.cpu_knots) > 0
    assert all(knot.seconds["numpy"] > 0 for knot in knots)


def test_mobilenet_has_its_published_300_million_products(kneron, corpus):
    path = corpus / "kl520_mobilenet" / "models_520.nef"
    result = kneron("bench", path, "--engine", "native", "--seconds", 0, "--json")
    layers = json.loads(result.stdout)["layers"]
    assert layers[0]["multiply_accumulates"] == 32 * 27 * 112 * 112
    assert round(sum(layer["multiply_accumulates"] for layer in layers), -7) == 300e6


def test_a_model_that_does_not_lift_is_timed_on_the_reference_engine(kneron, nef, monkeypatch):
    def refuse(model):
        raise UnsupportedError("cannot be lifted")

    monkeypatch.setattr(npu_sim, "lift", refuse)
    result = kneron("bench", nef, "--seconds", 0, "--json")
    assert "only the reference engine" in result.stderr
    assert [row["engine"] for row in json.loads(result.stdout)["engines"]] == ["reference"]
    assert "cannot be lifted" in kneron("bench", nef, "--engine", "numpy", status=1).stderr


@pytest.mark.parametrize("option", [("--seconds", "nan"), ("--seconds", -1), ("--threads", 0)])
def test_wrong_usage(kneron, nef, option):
    kneron("bench", nef, *option, status=2)
