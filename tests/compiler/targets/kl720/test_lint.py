"""Each of the KL720's numbered rules is found in a stream that breaks it."""

import dataclasses
import re

import numpy as np
import pytest

from kneron_mdl import npu_sim, parser
from kneron_mdl.npu_sim.kl720 import records
from kneron_mdl.npu_sim.lint import lint
from tests.compiler.targets.kl720.checks import compile_graph
from tests.compiler.targets.kl720.networks import Network

_REFETCH = "CONF GETW2 rptr=32 queue=4\nGETW queue=4 refetch=1\nNOP\n"
_LONG_LOOP = "DO\nNOP\n" + "CONF FMAP2.L line=0 queue=2\n" * 513 + "LOOP repeats=1\nNOP\n"
# The rule, a pattern in the listing, what takes its place, and which match that is.
EDITS = [
    ("S1", "sd=1", "sd=0", 0),
    ("S2", " back=1", "", -1),
    ("S3", "CONF IROW", r"CONF RDMA0_SRC4 base=64 queue=2\n\g<0>", 0),
    ("S4", "CONF NEXT1.*\n", "", 0),
    ("S5", "CONF IROW", _LONG_LOOP + r"\g<0>", 0),
    ("Q1", "(CONF FMAP0.*)queue=2", r"\1queue=3", 0),
    ("Q1", "WDMA queue=1", "WDMA queue=2", 0),
    ("Q2", "SYNC abcd=1", "SYNC ab=1", 0),
    ("Q3", " reset=7", "", 1),
    ("Q4", " after_conv=1", "", 0),
    ("Q4", r"(WDMA0_BLK1.L line)=\d+", r"\1=4", 0),
    ("Q5", " inc=1", "", 0),
    ("Q6", r"(PFUNC queue=3.*\n)", r"\1RDMA queue=0 bank=2\nNOP\n", 0),
    ("M1", r"(NMEM_ST1 h)=\d+", r"\1=20", 0),
    ("M2", r"(NMEM_FM1 h=\d+ w)=\d+", r"\1=6", 0),
    ("M3", r"(NMEM_PO0 offset_x)=\d+", r"\1=1", 0),
    ("M4", r"(NMEM_PS1 h=\d+ w)=\d+", r"\1=3", 0),
    ("D1", r"(RDMA2_SRC0 sa)=0x0", r"\1=0x10", 0),
    ("C1", "NZPAD.L v=0", "NZPAD.L v=1", 0),
    ("C2", "ch_end=31", "ch_end=30", 0),
    ("C3", "(PCONV en=0.*)relu=0", r"\1relu=1", 0),
    ("C4", "vstride2=1", "vstride2=0", 0),
    ("C5", r"(CONV ch_resume=0 full_ch=0 sp)=1", r"\1=0", 0),
    ("C6", "NEXT1.L line=0", "NEXT1.L line=1", 0),
    ("C7", "line_cg=20", "line_cg=19", 0),
    ("C8", "col_acc=1", "col_acc=0", 0),
    ("C9", "FMOUT row_out=0", "FMOUT row_out=21", 0),
    ("P1", "POOL.L op=0", "POOL.L op=1", 0),
    ("W1", "flush=1", "flush=0", 0),
    ("W2", "CONF RDMA2_SRC0", _REFETCH + r"\g<0>", 0),
    ("W5", r"(GETW1 len)=\d+", r"\1=64", 0),
    ("W7", "SYNC abcd=1", "SYNC", 0),
]


@pytest.fixture(scope="module")
def sound():
    net = Network((3, 20, 20))
    x = net.conv(net.pool(net.conv("x", 32)), 32, 3, 2)
    x = net.conv(x, 16, 5, activation=None)
    return compile_graph(net.graph(net.average(net.conv(net.concat(x, x), 16, 1))))[0]


def broken_rules(model):
    return {rule for found in lint(model) for rule in re.findall(r"rule (\w+):", found.message)}


def test_our_stream_passes(sound):
    assert lint(sound) == []


@pytest.mark.parametrize(
    ("rule", "pattern", "replacement", "occurrence"), EDITS, ids=lambda x: str(x)[:8]
)
def test_a_changed_command_breaks_its_rule(sound, rule, pattern, replacement, occurrence):
    listing = npu_sim.disassemble(sound.target, sound.commands)
    listing = re.sub(r"(?m)^\s*\w+: *| +(?= )", "", listing)
    match = list(re.finditer(pattern, listing))[occurrence]
    listing = listing[: match.start()] + match.expand(replacement) + listing[match.end() :]
    changed = dataclasses.replace(sound, commands=memoryview(npu_sim.assemble(listing)))
    assert rule in broken_rules(changed)


@pytest.mark.parametrize(
    ("rule", "entry", "field", "value"),
    [
        ("W3", 0, "countdown", 9),
        ("W3", 0, "flags", 0x04),
        ("W4", 0, "sum_shift", 2),
        ("W4", 0, "fine_shift", 1),
        ("W6", 16 * 4, "flags", 0x04),  # the first pool record
    ],
)
def test_a_changed_record_breaks_its_rule(sound, rule, entry, field, value):
    entries = np.frombuffer(sound.weights, records.HEADER).copy()
    entries[field][entry] = value
    assert rule in broken_rules(dataclasses.replace(sound, weights=memoryview(entries.tobytes())))


def test_validate_reports_a_broken_rule(kneron, sound, tmp_path):
    listing = npu_sim.disassemble(sound.target, sound.commands).replace("after_conv=1", "")
    changed = dataclasses.replace(sound, commands=memoryview(npu_sim.assemble(listing)))
    (tmp_path / "broken.nef").write_bytes(parser.build_nef([changed]))
    assert "rule Q4" in kneron("validate", tmp_path / "broken.nef", status=1).output
