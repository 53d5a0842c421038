"""A kind of layer from outside the package: the engines run it, and the rest refuse it by name."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import graph as g
from kneron_mdl.analysis.layer_table import describe_layers
from kneron_mdl.compiler import quantize_graph
from kneron_mdl.compiler.export.dequantize import dequantize
from kneron_mdl.compiler.export.exact import EXACT_NODES
from kneron_mdl.compiler.export.float_graph import Writer, to_onnx
from kneron_mdl.compiler.targets import TARGETS, find_target
from kneron_mdl.engines import open_engine
from tests.graphs import random_inputs


@dataclass(frozen=True, eq=False)
class Transposed(g.Layer):
    def result_shape(self, shapes):
        _, channels, rows, columns = shapes[0]
        return channels, columns, rows

    def evaluate(self, operands):
        return operands[0].swapaxes(2, 3)


@dataclass(frozen=True, eq=False)
class NegatedPool(g.MaxPool):
    """It must not be taken for its base class."""

    def evaluate(self, operands):
        return -super().evaluate(operands)


KINDS = [Transposed("new", ("a",), ("b",)), NegatedPool("new", ("a",), ("b",), (2, 2), (2, 2))]
each_kind = pytest.mark.parametrize("layer", KINDS, ids=lambda layer: layer.kind)


def around(layer, dtype="int8"):
    """The layer between two convolutions."""
    weights = np.random.default_rng(0).integers(-30, 30, (3, 3, 3, 3)).astype(dtype)
    fixed = g.FixedFinish.neutral(3)
    finish = fixed if dtype == "int8" else g.FloatFinish()
    first, last = (g.Conv(y, (x,), (y,), weights, finish, pads=(1,) * 4) for x, y in ("xa", "by"))
    coding = ((1.0,), (7,)) if dtype == "int8" else ()
    graph = g.build_graph({"x": g.Value((1, 3, 6, 8), dtype, *coding)}, [first, layer, last], ["y"])
    result = g.Value(graph.values["y"].shape, dtype, *coding)
    return replace(graph, values={**graph.values, "y": result})


@each_kind
@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_it_evaluates_and_runs_on_the_fast_engines(layer, engine):
    graph = around(layer)
    inputs = random_inputs(graph)
    values = g.evaluate(graph, inputs)
    a = values["a"]
    wanted = a.swapaxes(2, 3) if layer is KINDS[0] else -a.reshape(1, 3, 3, 2, 4, 2).max((3, 5))
    np.testing.assert_array_equal(values["b"], wanted)
    with open_engine(graph, engine) as runner:
        assert runner.name == engine
        np.testing.assert_array_equal(runner.run(inputs)[0], values["y"], strict=True)
        np.testing.assert_array_equal(runner.run_all(inputs)["b"], wanted)
        assert all(seconds > 0 for seconds in runner.profile(inputs))


def test_a_result_that_breaks_its_own_shape_rule_is_caught():
    class Careless(Transposed):
        def evaluate(self, operands):
            return operands[0]

    graph = around(Careless("new", ("a",), ("b",)))
    with pytest.raises(km.InputError, match=r"layer new: expected to make int8 \(1, 3, 8, 6\)"):
        open_engine(graph).run(random_inputs(graph))


def train(layer):
    pytest.importorskip("torch")
    from kneron_mdl.compiler.training.layers import as_tensor, differentiable

    differentiable(layer, [as_tensor(np.zeros((1, 3, 6, 8)))])


BACK_ENDS = {
    "float exporter": lambda layer: to_onnx(around(layer, "float32")),
    "exact exporter": lambda layer: Writer(around(layer), EXACT_NODES).write(layer),
    "dequantiser": lambda layer: dequantize(around(layer), True),
    "trainer": train,
    "quantiser": lambda layer: quantize_graph(
        around(layer, "float32"), [[np.ones((1, 3, 6, 8), np.float32)]]
    ),
    "layer view": lambda layer: describe_layers(around(layer)),
    **{
        f"{name} generator": lambda layer, name=name: find_target(name).generate({1: around(layer)})
        for name in TARGETS
    },
}


@each_kind
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_every_other_back_end_refuses_it_by_name(layer, back_end):
    with pytest.raises(km.UnsupportedError, match=f"new.*{layer.kind}"):
        BACK_ENDS[back_end](layer)
