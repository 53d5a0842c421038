"""The fast engines against the reference engine, on the vendor's models."""

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import npu_sim
from kneron_mdl.npu_sim.simulator import Simulator
from tests.engines.helpers import every_engine
from tests.graphs import random_inputs

MODELS = [
    ("kl520_kungbill/models_520.nef", None),
    ("kl520_mobilenet/models_520.nef", None),
    ("kl520_ssd_fd_lm/models_520.nef", 32),
    ("kl520_ssd_fd_lm/models_520.nef", 5),
    ("kl720_regnetx/models_720.nef", None),
    ("kl720_fdfr/models_720.nef", 3),
    ("kl720_fdfr/models_720.nef", 5),
    ("kl720_fdfr/models_720.nef", 10),
]


@pytest.mark.parametrize(("path", "model_id"), MODELS)
def test_noise_and_extreme_inputs(corpus, path, model_id):
    model = km.load(corpus / path).model(model_id)
    graph, reference = npu_sim.lift(model), Simulator(model, "reference")
    samples = [random_inputs(graph, 7, style) for style in ("noise", "extreme")]
    expected = [reference.run(sample) for sample in samples]
    for name, engine in every_engine(graph):
        for sample, outputs in zip(samples, expected, strict=True):
            for got, wanted in zip(engine.run(sample), outputs, strict=True):
                np.testing.assert_array_equal(got, wanted, name, strict=True)
