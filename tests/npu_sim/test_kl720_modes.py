import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import npu_sim
from kneron_mdl.npu_sim.simulator import Simulator
from tests.npu_sim.kl720_modes import CASES, Stream

pytestmark = pytest.mark.filterwarnings("ignore:.*unverified")


@cache
def built(name):
    function, arguments, *_ = CASES[name]
    stream = Stream()
    return stream, function(stream, *arguments), stream.model()


@pytest.mark.parametrize("name", CASES)
def test_every_engine_follows_the_formulas(name):
    (stream, expected, model), (*_, inferred, kinds) = built(name), CASES[name]
    assert len(np.unique(expected)) > 3
    for engine in ("reference", "numpy", "native"):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            simulator = Simulator(model, engine)
        np.testing.assert_array_equal(simulator.run([stream.x[None]])[0][0], expected, engine)
        assert len(said) == bool(inferred)
        assert all(mode in str(said[0].message) for mode in inferred)
    reported = " ".join(npu_sim.survey(model).unconfirmed)
    assert all(mode in reported for mode in inferred)
    assert kinds in (None, " ".join(layer.kind for layer in simulator.graph.layers))


def test_folded_layers_keep_their_traffic():
    (moved,) = npu_sim.dram_traffic(built("pool_3x3_from_2x2 0")[2]).values()
    assert moved.read >= 16 * (6 * 8 + 8 * 10 + 14 * 18)


@pytest.mark.parametrize(("name", "old", "new", "message"), [
    ("nearest 2", "near=1", "near=0", "bilinear upsampling"),
    ("nearest 2", "PCONV en=1", "PCONV en=1 relu=1", "a PCONV stage in mode 13"),
    ("zero_fill 0", "line_cg=6", "line_cg=9", "spaces 3 rows out to 9"),
    ("strides 2 2", "vstride2=1", "vstride2=0", "TRIM.hm = 2"),
    ("wide_add", "oformat=3", "oformat=2", "conversion from 1W16C8BHL to 16W1C8B"),
    ("wide_add", "mode=16", "mode=12", "square"),
    ("wide_convolution", "full_ch=1", "full_ch=1 16b=1", "CONV.16b in mode 1"),
    ("cropped_pool", "POOL mode=8", "POOL mode=0", "regions"),
    ("concatenation 20", "DST3 len=12", "DST3 len=11", "do not match"),
    ("concatenation 20", "dm=2", "dm=1", "dm = 1"),
])  # fmt: skip
def test_what_is_still_unknown_is_refused(name, old, new, message):
    stream = Stream()
    CASES[name][0](stream, *CASES[name][1])
    assert old in stream.listing
    stream.listing = stream.listing.replace(old, new)
    with pytest.raises(km.Error, match=message):
        Simulator(stream.model())


@settings(max_examples=settings().max_examples * 8)
@given(st.sampled_from([name for name in CASES if "pools" not in name]), st.integers(0, 2**32))
def test_a_damaged_stream_is_refused_or_lifts_to_what_it_computes(name, seed):
    (stream, _, model), rng = built(name), np.random.default_rng(seed)
    words = np.frombuffer(model.commands, "<u4").astype(np.int64)
    for at in rng.choice(np.flatnonzero(words >> 29 == 7), rng.integers(1, 4)):
        words[at] ^= 1 << rng.integers(6)
    model = replace(model, commands=memoryview(words.astype("<u4").tobytes()))
    try:
        wanted = Simulator(model, "reference").run([stream.x[None]])
    except km.Error:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KneronWarning)
        np.testing.assert_array_equal(Simulator(model).run([stream.x[None]])[0], wanted[0])
