from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import npu_sim
from kneron_mdl.npu_sim.kl720.compression import CodeTable
from tests.npu_sim import kl520_streams, kl720_streams


def edited(model, old, new):
    listing = npu_sim.disassemble(model.target, model.commands)
    assert old in listing
    return replace(model, commands=memoryview(npu_sim.assemble(listing.replace(old, new, 1))))


@pytest.mark.parametrize(("old", "new", "message"), [
    ("CONV mode=6", "CONV mode=7", "CONV.mode = 7: layer 2"),
    ("hstride2=0", "hstride2=1", "CONV.hstride2 = 1"),
    ("zero=0 pformat=2", "zero=0 pformat=1", "CONV.pformat = 1 in mode 15"),
    ("TRIM hm=2", "TRIM hm=3", "TRIM.hm = 3"),
    ("POOL mode=3", "POOL mode=1", "POOL.mode = 1"),
    ("RELU.L mode=3", "RELU.L mode=4", "RELU.mode = 4"),
    ("BN.L mode=1", "BN.L mode=2", "BN.mode = 2"),
    ("order=2 bn=0", "order=1 bn=0", "the stages PCONV"),
    ("NEXT1 format=9", "NEXT1 format=3", "NEXT1.format = 3"),
    ("offset_y=0", "offset_y=1", "offset_y = 1"),
    ("RDMA bank=2", "RDMA bank=1", "RDMA register set 1"),
    ("RDMA2_BLK.L line=12", "RDMA2_BLK.L line=11", "size differs from its view's"),
    ("GETW queue=3", "CONF LWT.L decomp=1\nGETW queue=3", "LWT.decomp = 1"),
    ("RDMA bank=2", ".half 0x3000", "the command bits 0x3000"),
    ("RDMA bank=2", "SYNC wfc=1", "waiting for the CPU"),
])  # fmt: skip
def test_kl520_unknowns_are_refused_with_the_offset(old, new, message):
    model = edited(kl520_streams.every_mode()[0], old, new)
    with pytest.raises(km.UnsupportedError, match=r"command at 0x[0-9a-f]+") as refusal:
        npu_sim.reference_engine(model)
    assert message in str(refusal.value)


@pytest.mark.parametrize(("old", "new", "message"), [
    ("da=0x6000", "da=0x7000", "WDMA at 0x.* outside the model's buffers"),
    ("RDMA2_SRC0 sa=0x0", "RDMA2_SRC0 sa=0xfff0", "RDMA at 0x.* outside the model's buffers"),
    ("GETW1 len=640", "GETW1 len=99999999", "of the weights, which end at"),
    ("GETW1 len=640", "GETW1 len=64", "needs 640 bytes of weights, but 64 are queued"),
    ("offset_x=0", "offset_x=510", "ends at column 514 of 512"),
    ("row=13", "row=8000", "uses 8000 lines"),
    ("ch_start=0 ch_end=9", "ch_start=10 ch_end=9", "last channel comes before its first"),
    ("INTR code=0x81", "NOP", "without an end command"),
    ("INTR code=0x81", "INTR code=0x81\nSYNC wfc=1\nINTR code=0x81", "stops 1 times for 0"),
])  # fmt: skip
def test_kl520_damage_is_named(old, new, message):
    with pytest.raises(km.FormatError, match=message):
        npu_sim.reference_engine(edited(kl520_streams.every_mode()[0], old, new))


def test_every_missing_feature_is_listed_with_its_layers():
    def edit(listing):
        listing = listing.replace("CONV mode=15", "CONV mode=11").replace(
            "RELU mode=1", "RELU mode=4"
        )
        return listing.replace("PFUNC mode=5", "PFUNC mode=2")

    model, _ = kl720_streams.every_mode(edit)
    found = {
        what: [use.layer for use in uses] for what, uses in npu_sim.survey(model).missing.items()
    }
    assert found == {
        "RELU.mode = 4 (sigmoid)": [0],
        "PFUNC.mode = 2 (pattern)": [0],
        "CONV.mode = 11 (product)": [3, 4],
    }
    with pytest.raises(km.UnsupportedError, match=r"(?s)sigmoid.*pattern.*product\): layers 3, 4"):
        km.Session(model)
    assert "CONV ch_resume=0" in npu_sim.disassemble("KL720", model.commands)


@pytest.mark.parametrize(("old", "new", "message"), [
    ("DO\n", "DO\nDO\n", "nested loops"),
    ("DO\n", "", "LOOP has no DO"),
    ("LOOP repeats=6", "", "DO has no LOOP"),
    ("LOOP repeats=6", "CONV\n" * 3000 + "LOOP repeats=1023", "the limit is 2000000"),
    ("LOOP repeats=6", "LOOP repeats=7", "needs 4 more weight records of mode 6"),
    ("WDMA1_DST0 da=1152", "WDMA1_DST0 da=1168", "outside the model's buffers"),
    ("row=12 col=12", "row=60000 col=60000", "on-chip memory has 65536"),
], ids=range(7))  # fmt: skip
def test_kl720_damage_is_named(old, new, message):
    model, _ = kl720_streams.every_mode(lambda listing: listing.replace(old, new, 1))
    with pytest.raises(km.Error, match=message):
        npu_sim.lift(model)


def test_unconfirmed_behaviour_runs_and_is_reported():
    found = npu_sim.survey(kl520_streams.every_mode()[0])
    assert (found.evidence, found.missing) == ("board", {})
    assert list(found.unconfirmed) == ["a dense layer on a part of a block"]
    assert npu_sim.survey(kl720_streams.every_mode()[0]).evidence == "spec"


def as_array(data):
    return np.frombuffer(data, np.uint8)


@given(st.integers(0, 2**32), st.integers(1, 700), st.sampled_from([0.0, 0.3, 1.0]))
def test_compressed_weights_expand(seed, entries, density):
    rng = np.random.default_rng(seed)
    plain = (rng.integers(1, 255, 8 * entries) * (rng.random(8 * entries) < density)).astype("<u2")
    table, block = kl720_streams.compress(plain.tobytes())
    assert CodeTable(as_array(table)).expand(as_array(block)).tobytes() == plain.tobytes()


def test_the_compressors_filler_is_dropped():
    table, block = kl720_streams.compress(bytes(range(16)) + b"\x00\xff" * 8)
    assert CodeTable(as_array(table)).expand(as_array(block)).tobytes() == bytes(range(16))


@pytest.mark.parametrize(("damage", "message"), [
    (lambda block: block[:-1], "not whole 32-byte words"),
    (lambda block: block[:-32], "ends before the words"),
    (lambda block: block[:31] + b"\xff" + block[32:], "is not a header"),
    (lambda block: block[:-32] + bytes(32), "masks"),
])  # fmt: skip
def test_damaged_compressed_weights_are_refused(damage, message):
    table, block = kl720_streams.compress(bytes(range(256)))
    with pytest.raises(km.FormatError, match=message):
        CodeTable(as_array(table)).expand(as_array(damage(block)))
