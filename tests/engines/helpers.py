import os
from dataclasses import replace
from unittest import mock

import numpy as np

from kneron_mdl.engines import open_engine
from kneron_mdl.graph import Conv, FixedFinish, Value, build_graph, evaluate
from kneron_mdl.native import library
from tests.graphs import random_inputs


def finish(channels, bits=8, **fields):
    """A finish in which every channel has the same numbers."""
    arrays = {name: np.full(channels, number, np.int32) for name, number in fields.items()}
    return replace(FixedFinish.neutral(channels), bits=bits, **arrays)


def conv(weights, steps, **fields):
    return Conv("y", ("x",), ("y",), weights, steps, **fields)


def one_layer(layer, shape, dtype="int8"):
    return build_graph({"x": Value(shape, dtype)}, [layer], layer.outputs)


def every_engine(graph, threads=1):
    """The numpy engine, and the native one on each instruction set, with a name for each."""
    yield "numpy", open_engine(graph, "numpy")
    for name in library.instruction_sets():
        with mock.patch.dict(os.environ, {library.CHOICE_VARIABLE: name}):
            engine = open_engine(graph, "native", threads)
        yield name, engine


def assert_engines_equal_plain(graph, seed=0, styles=("noise", "extreme"), inputs=None):
    samples = [inputs] if inputs else [random_inputs(graph, seed, style) for style in styles]
    expected = [evaluate(graph, sample) for sample in samples]
    for name, engine in every_engine(graph, threads=1 + seed % 3):
        for sample, values in zip(samples, expected, strict=True):
            for output, got in zip(graph.outputs, engine.run(sample), strict=True):
                np.testing.assert_array_equal(got, values[output], f"{name}: {output}", strict=True)
