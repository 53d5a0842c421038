"""The vendor's KL720 models compiled again, and our streams beside the vendor's."""

import numpy as np
import pytest

from kneron_mdl import npu_sim, parser
from kneron_mdl.npu_sim.isa import execution_order, instruction_set, words
from kneron_mdl.npu_sim.simulator import Simulator
from tests.compiler.targets.kl520.checks import assert_same_arrays
from tests.compiler.targets.kl720 import checks

MODELS = {3: "kl720_fdfr", 5: "kl720_fdfr", 10: "kl720_fdfr", 20010: "kl720_regnetx"}


@pytest.fixture(scope="module")
def pairs(corpus):
    models = (parser.load(corpus / MODELS[key] / "models_720.nef").model(key) for key in MODELS)
    return {model.id: (model, *checks.compile_graph(npu_sim.lift(model))) for model in models}


@pytest.mark.parametrize("key", MODELS)
def test_a_real_model_compiles_again_to_the_same_outputs_with_little_more_traffic(pairs, key):
    theirs, ours, report = pairs[key]
    picture = [np.random.default_rng(key).integers(-128, 128, theirs.inputs[0].shape, np.int8)]
    expected = Simulator(theirs, threads=1).run(picture)
    assert_same_arrays(Simulator(ours, "reference").run(picture), expected)
    for mine, other in zip(ours.inputs + ours.outputs, theirs.inputs + theirs.outputs, strict=True):
        assert (mine.shape, mine.radix, mine.scale) == (other.shape, other.radix, other.scale)
    assert sum(checks.traffic(ours.commands)) <= 1.1 * sum(checks.traffic(theirs.commands))
    assert report.work_bytes <= theirs.segments["work"].size


def _commands(model):
    isa = instruction_set(model.target)
    plain = [word for word in words(model.commands) if not isa.is_write(word)]
    return {half for word in plain for half in (word & 0xFFFF, word >> 16)}


def _modes(model):
    commands = execution_order(model.target, model.commands)
    return {(x["CONV"] & 0xFFFF, x["PCONV"]) for x in commands if x.name == "CONV"}


@pytest.mark.parametrize("kinds", [_commands, _modes])
def test_our_streams_have_only_the_vendors_commands_and_modes(pairs, kinds):
    theirs, ours = ({x for each in pairs.values() for x in kinds(each[side])} for side in (0, 1))
    assert ours <= theirs
