"""The fast engines against the reference engine, on the vendor's models."""

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import npu_sim
from kneron_mdl.engines.checks import has_kernel
from kneron_mdl.engines.fusion import fuse
from kneron_mdl.engines.planner import Planner
from kneron_mdl.engines.stages import INT32_LIMIT, AffineStage
from kneron_mdl.native.library import instruction_set
from kneron_mdl.native.plan import StepKind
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


@pytest.mark.parametrize(
    "path", ["kl730_faces/blazeface.nef", "kl730_faces/pfld.nef", "kl630_emotion/emotion.nef"]
)
def test_the_newer_chips_models_need_no_slow_path(corpus, path):
    graph = km.lift(corpus / path)
    assert all(has_kernel(layer, graph) for layer in graph.layers)
    planner = Planner(graph, instruction_set(), threads=1)
    assert not {step.kind for step in planner.steps} & {StepKind.WIDE_CONV, StepKind.WIDE_DENSE}
    stages = [step for node in fuse(graph, False) for step in node.steps]
    assert max(step.peak for step in stages if isinstance(step, AffineStage)) < INT32_LIMIT
