"""The vendor's models compiled again, and our streams beside the vendor's."""

import struct

import numpy as np
import pytest

from kneron_mdl import npu_sim, parser
from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.simulator import Simulator
from tests.compiler.targets.kl520 import checks, networks, vendor_listing

MODELS = [
    ("kl520_kungbill", 57),
    ("kl520_mobilenet", 18),
    ("kl520_ssd_fd_lm", 32),
    ("kl520_ssd_fd_lm", 5),
]


@pytest.fixture(scope="module")
def vendor_models(corpus):
    return {key: parser.load(corpus / name / "models_520.nef").model(key) for name, key in MODELS}


@pytest.fixture(scope="module")
def vendor_streams(vendor_models, corpus):
    return [bytes(m.commands) for m in vendor_models.values()] + [vendor_listing.stream(corpus)]


@pytest.fixture(scope="module")
def resnet50():
    return checks.compile_graph(networks.resnet((3, 4, 6, 3), bottleneck=True, classes=2))


@pytest.fixture(scope="module")
def resnet18():
    return checks.compile_graph(networks.resnet((2, 2, 2, 2), bottleneck=False))


@pytest.mark.parametrize("key", [key for _, key in MODELS])
def test_a_real_model_compiles_again_to_the_same_outputs_with_no_more_traffic(vendor_models, key):
    theirs = vendor_models[key]
    ours, report = checks.compile_graph(npu_sim.lift(theirs))
    picture = [np.random.default_rng(key).integers(-128, 128, theirs.inputs[0].shape, np.int8)]
    expected = Simulator(theirs, threads=1).run(picture)
    checks.assert_same_arrays(Simulator(ours, "reference").run(picture), expected)
    for mine, other in zip(ours.inputs + ours.outputs, theirs.inputs + theirs.outputs, strict=True):
        assert (mine.shape, mine.radix, mine.scale) == (other.shape, other.radix, other.scale)
    checks.assert_sound(ours, report)
    assert report.traffic_bytes < sum(vendor_listing.traffic(theirs.commands))
    assert report.work_bytes <= theirs.segments["work"].size


def test_resnet50_needs_less_than_the_vendors_listing(resnet50, corpus):
    _, report = resnet50
    assert report.traffic_bytes < 0.8 * sum(vendor_listing.traffic(vendor_listing.stream(corpus)))
    assert report.work_bytes < 0.5 * vendor_listing.WORK_BYTES


def _command_words(commands):
    words = struct.unpack(f"<{len(commands) // 4}I", commands)
    return {word >> 16 if word >> 31 else word for word in words}


def _kinds(commands):
    return {(conv & 0xFF, stored, stages) for conv, stored, stages in checks.forms(commands)}


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_stream_without_inferred_forms_has_only_the_vendors_forms(name, request, vendor_streams):
    model, report = request.getfixturevalue(name)
    assert report.inferred == ()
    assert _command_words(model.commands) <= set().union(*map(_command_words, vendor_streams))
    assert _kinds(model.commands) <= set().union(*map(_kinds, vendor_streams))
    real = {conv for stream in vendor_streams for conv, _, _ in checks.forms(stream)}
    assert {conv for conv, _, _ in checks.forms(model.commands)} <= real


def test_barriers_stand_exactly_where_the_vendor_puts_them(resnet18, vendor_streams):
    for stream in [resnet18[0].commands, *vendor_streams]:
        commands = list(execution_order("KL520", stream))
        names = [c.name for c in commands if not c.arguments.get("wfc")]
        waiting = [index for index, name in enumerate(names) if name in ("GETW", "INTR")][1:]
        assert [index + 1 for index, name in enumerate(names) if name == "SYNC"] == waiting


def test_registers_are_written_in_the_vendors_order(vendor_models):
    def first_writes(model):
        words = struct.unpack(f"<{len(model.commands) // 4}I", model.commands)
        first_conv = next(i for i, word in enumerate(words) if word & 0x8000FFFF == 0x6000)
        halves = [word >> 16 for word in words[:first_conv] if word >> 31]
        return halves[: halves.index(0x8086) + 1]  # up to the activation's mode

    theirs = vendor_models[57]
    assert first_writes(checks.compile_graph(npu_sim.lift(theirs))[0]) == first_writes(theirs)
