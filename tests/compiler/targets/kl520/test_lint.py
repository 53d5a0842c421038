"""Sound streams pass the linter, and each kind of damage to one is found."""

import dataclasses
import re

import pytest

from kneron_mdl import npu_sim, parser
from kneron_mdl.npu_sim.lint import lint
from tests.compiler.targets.kl520 import checks, vendor_listing
from tests.compiler.targets.kl520.networks import Network


def test_every_vendor_model_passes(corpus):
    models = [
        model for path in corpus.glob("kl[57]20_*/*.nef") for model in parser.load(path).models
    ]
    assert len(models) == 8
    assert [lint(model) for model in models] == [[]] * 8


def test_the_vendors_resnet50_stream_passes(corpus):
    assert lint(vendor_listing.model(corpus)) == []


@pytest.fixture(scope="module")
def sound():
    net = Network((3, 12, 20))
    x = net.conv("x", 8)
    x = net.add(net.depthwise(net.depthwise(x)), x)
    return checks.compile_graph(net.graph(net.depthwise(net.upsample(x))))[0]


def _edited(model, pattern, replacement, occurrence=0):
    """The model with one match in its listing replaced."""
    listing = npu_sim.disassemble(model.target, model.commands)
    match = list(re.finditer(pattern, listing))[occurrence]
    listing = listing[: match.start()] + match.expand(replacement) + listing[match.end() :]
    return dataclasses.replace(model, commands=memoryview(npu_sim.assemble(listing)))


def _messages(model, severity="error"):
    return " | ".join(found.message for found in lint(model) if found.severity == severity)


def test_our_stream_passes(sound):
    assert lint(sound) == []


@pytest.mark.parametrize(
    ("pattern", "replacement", "occurrence", "message"),
    [
        (r"RDMA bank=2", "NOP", 0, "CONV at 0xdc: it reads on-chip memory that nothing wrote"),
        (r"WDMA bank=0", "NOP", 0, "it loads DRAM that nothing wrote"),
        (r"WDMA bank=0", "NOP", 1, "the knot that runs here reads bytes that nothing wrote"),
        (r"WDMA bank=0", "NOP", -1, "ends before an output is complete"),
        (r"RDMA bank=0", "NOP", -1, "it reads on-chip memory that nothing wrote"),
        (
            r"(WDMA0 config=2 offset_y=0) offset_x=0",
            r"\1 offset_x=99",
            0,
            "it stores on-chip memory",
        ),
        (r"SYNC\n", "NOP\n", 0, "restarts the weight queue"),
        (r"SYNC\n", "NOP\n", -1, "the NPU may still be writing"),
        (r"RDMA bank=2", "RDMA bank=2 queue=1", 0, r"on-chip memory with .* \(RDMA at 0x30\)"),
        (r"WDMA bank=0", "WDMA bank=0 queue=1", -1, "with a command on another queue"),
        (r"(GETW1 len=\d+) queue=3", r"\1", 0, "GETW1 on queue 0"),
        (r"offset_x=509", "offset_x=4", 0, "partial sums overwrite"),
        (r"offset_x=509", "offset_x=510", 0, "partial sums is not within"),
        (r"PS1 w=3 h=16", "PS1 w=3 h=8", 0, "partial sums is too small"),
        (r"ST0 config=2", "ST0 config=1", 0, "overwrites its input"),
        (r"(ST0 config=2 offset_y=0) offset_x=0", r"\1 offset_x=510", 0, "column 516 of 512"),
        (r"da=0x\w+", "da=0x60000000", 0, "leaves the work or output buffer"),
        (r"da=0x\w+", "da=0x70000000", 0, "outside the model's buffers"),
        (r"GETW1 len=512", "GETW1 len=496", 0, "496 are queued"),
    ],
)
def test_damage_is_found(sound, pattern, replacement, occurrence, message):
    assert re.search(message, _messages(_edited(sound, pattern, replacement, occurrence)))


def test_an_add_must_not_overwrite_its_second_operand(sound):
    pattern = r"(PS0 config=(\d)(?:.*\n){3}.*ST0 config=)\d((?:.*\n){10}.*mode=15)"
    assert "an add may overwrite only" in _messages(_edited(sound, pattern, r"\g<1>\2\3"))


def test_weights_that_no_command_takes_get_a_warning(sound):
    damaged = _edited(sound, "GETW1 len=512", "GETW1 len=528")
    assert (_messages(damaged), "not used up (16 bytes)" in _messages(damaged, "warning")) == (
        "",
        True,
    )


def test_a_stream_with_unknown_features_is_said_to_be_partly_checked(sound):
    (finding,) = lint(_edited(sound, "zero=0", "zero=1"))
    assert (finding.severity, "not checked" in finding.message) == ("note", True)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"SYNC reset=7 abcd=1", "NOP", "another queue"),
        (r" after_conv=1", "", "another queue"),
        (r"RDMA queue=2 bank=2", "NOP", "nothing wrote"),
    ],
)
def test_damage_to_a_kl720_stream_is_found(corpus, pattern, replacement, message):
    model = parser.load(corpus / "kl720_fdfr" / "models_720.nef").model(5)
    assert message in _messages(_edited(model, pattern, replacement))


def test_validate_runs_the_linter(sound, kneron, tmp_path):
    path = tmp_path / "damaged.nef"
    path.write_bytes(parser.build_nef([_edited(sound, r"SYNC\n", "NOP\n")]))
    assert "restarts the weight queue" in kneron("validate", path, status=1).output
