import numpy as np
import pytest

from kneron_mdl.postprocess import probabilities, softmax, top_classes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shift", [0, 99, 5000, -5000])
def test_softmax_at_any_level(shift):
    for float32 in (False, True):
        found = softmax(np.log([1, 3]) + shift, float32=float32)
        assert found == pytest.approx([0.25, 0.75], abs=1e-3 if float32 else 1e-9)


def test_a_model_s_own_softmax_is_not_repeated():
    assert probabilities(np.array([0.1, 0.89])).tolist() == [0.1, 0.89]
    assert probabilities(np.array([1.0, 1.0])).tolist() == [0.5, 0.5]


def test_the_lower_index_wins_a_tie():
    assert top_classes(np.array([[-128, 5, 7, 5]], np.int8), 3) == [(2, 7), (1, 5), (3, 5)]


def test_only_what_sums_to_one_is_spared_the_softmax():
    assert probabilities([0.1, 0.5]) == pytest.approx([0.4013, 0.5987], abs=1e-4)
    assert probabilities(np.ones((1, 2, 1, 1))).ravel().tolist() == [0.5, 0.5]
    rounded = np.array([0.7] + [0] * 999)  # the other 0.3 was spread too thin for eight bits
    assert probabilities(rounded, step=1 / 256)[0] == 0.7
    assert probabilities(rounded)[0] < 0.01
