import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl.dram_formats import Preprocessing
from tests.runtime.networks import Net, samples, split

pytestmark = pytest.mark.filterwarnings("error::kneron_mdl.KneronWarning")
PICTURE = np.zeros((8, 12, 3), np.uint8)


def test_clipping_is_reported_once_with_its_share(session, x):
    x[0, 0] = 0.75
    with pytest.warns(km.KneronWarning, match="33% of the values in input 0 .* -0.5 to 0.5"):
        session.run(x)
    session.run(x)


@pytest.mark.parametrize("value", [-0.5, 0.5, 0, 1 / 256])
def test_the_ends_of_the_range_and_exact_small_values_are_fine(session, x, value):
    session.run(np.full_like(x, value))


def test_one_clipped_sample_does_not_hide_in_a_batch(session, x):
    batch = np.concatenate([x] * 50)
    batch[7, 0] = 0.75
    with pytest.warns(km.KneronWarning, match="33% of the values in sample 7 of input 0"):
        session.run(batch)


def test_one_outlier_is_fine(session, x):
    x.flat[5] = 100
    session.run(x)


def test_values_that_rounding_wipes_out(session, x):
    with pytest.warns(km.KneronWarning, match="leaves next to nothing"):
        session.run(x / 255)


def test_a_source_model_names_the_input_that_exceeds_its_calibration(x):
    with km.Session(split(), calibration=samples()) as session:
        session.run(x)
        with pytest.warns(km.KneronWarning) as caught:
            session.run(x * 4)
    assert "of the values in 'x' lie" in str(caught[0].message)


def test_an_inner_tensor_may_be_small_but_an_input_may_not(x):
    net = Net()
    gate = net.node("Exp", "gate", net.conv("first", "x", 3, 8))
    model = net.model(net.conv("y", gate, 8, 4))
    calibration = samples()
    calibration[0] *= 12  # opens the gate a thousand times wider than `x` does
    with km.Session(model, calibration=calibration) as session:
        assert [each.device for each in session.plan][1] == "cpu"
        session.run(x)
        with pytest.warns(km.KneronWarning, match="in 'x' .* leaves next to nothing"):
            session.run(x / 255)


def test_preprocessing_that_contradicts_the_radix(session):
    session.run_pictures(PICTURE)
    with pytest.warns(km.KneronWarning, match="radix 8 suits --normalize kneron, not yolo"):
        session.run_pictures(PICTURE, preprocessing=Preprocessing(normalize="yolo"))
    session.run_pictures(PICTURE, preprocessing=Preprocessing(normalize="yolo"))
