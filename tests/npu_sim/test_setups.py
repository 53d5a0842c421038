"""Commands and tiles that share work come out as they would if each were taken by itself."""

import struct
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.graph import Conv, FixedFinish
from kneron_mdl.npu_sim.decoder import Decoder
from kneron_mdl.npu_sim.lifting.operands import NOWHERE, Scrambled
from kneron_mdl.npu_sim.lifting.tile_passes import Passes, Readings
from kneron_mdl.npu_sim.program import _walk
from kneron_mdl.npu_sim.steps import BY_CHANNEL, EVERYTHING, Compute, NmemTensor, computations
from tests.npu_sim import kl520_streams, kl720_streams
from tests.npu_sim.test_kl730 import build

MODELS = {
    "KL520": cache(lambda: kl520_streams.large_kernel_in_bands()[0]),
    "KL720": cache(lambda: kl720_streams.every_mode()[0]),
    "KL730": cache(lambda: build("strided").model()),
}


def place(tensor):
    return tensor and (tensor._replace(entries=None), tensor.entries().tobytes())


def outcome(model):
    try:
        decoded = _walk(model, None)
    except km.Error as error:
        return str(error)
    parts = [
        (part.offset, part.crop, part.keep, *map(place, (*part.operands, part.result)))
        for step in decoded.steps
        for part in computations(step)
    ]
    return decoded.missing, decoded.unconfirmed, parts


def in_a_setup_of_its_own(decoder, key, check, check_setup=Decoder.check_setup):
    check_setup(decoder, object(), check)


@given(st.randoms(use_true_random=True))
@pytest.mark.parametrize("chip", MODELS)
def test_sharing_a_setup_changes_no_step_and_no_refusal(chip, rng):
    model = MODELS[chip]()
    words = list(struct.unpack(f"<{len(model.commands) // 4}I", model.commands))
    for _ in range(rng.randrange(3)):
        words[rng.randrange(len(words))] ^= 1 << rng.randrange(16)
    model = replace(model, commands=memoryview(struct.pack(f"<{len(words)}I", *words)))
    shared = outcome(model)
    with mock.patch.object(Decoder, "check_setup", in_a_setup_of_its_own):
        assert outcome(model) == shared


@given(st.lists(st.integers(0, 3), min_size=2, max_size=4))
def test_a_moved_tile_is_read_as_it_would_be_by_itself(starts):
    """Next to position 0, the first result, which begins in the padding, has no position."""
    layer = Conv("", (), (), np.ones((16, 16, 1, 3), np.int8), FixedFinish.neutral(16))
    operand = NmemTensor(BY_CHANNEL, (16, 1, 5), None)
    passes, shared = Passes([Compute(0, "CONV", 0, (operand,), layer)]), Readings()

    def read(readings, start):
        places = np.array([NOWHERE, *range(start, start + 4)])
        try:
            taps, results, _, padding = readings.find(places, [(1, 5)], passes, EVERYTHING)
        except Scrambled:
            return None
        return taps, results.tolist(), padding.tolist()

    for start in (*starts, 1, 0):
        assert read(shared, start) == read(Readings(), start)
    assert read(shared, 0) is None
