import numpy as np
import pytest
from hypothesis import given

from kneron_mdl.graph import evaluate
from kneron_mdl.npu_sim.engines import open_engine
from tests.graphs import fixed_graphs, random_inputs


@pytest.mark.parametrize("name", ["numpy"])
@given(graph=fixed_graphs())
def test_engine_equals_the_plain_evaluation(name, graph):
    inputs = random_inputs(graph)
    expected = evaluate(graph, inputs)
    for output, got in zip(graph.outputs, open_engine(graph, name).run(inputs), strict=True):
        np.testing.assert_array_equal(got, expected[output], strict=True)
