"""The `Graph` type, its shape inference and its plain evaluation."""

from kneron_mdl.graph.graph import Graph, Value, split_at_operators, subgraph
from kneron_mdl.graph.layers import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    FloatFinish,
    GlobalSum,
    Layer,
    MaxPool,
    Multiplier,
    Operator,
    Pass,
    Slice,
)
from kneron_mdl.graph.plain import evaluate, evaluate_layer
from kneron_mdl.graph.shapes import build_graph, infer_value, multiply_accumulates

__all__ = [
    "Add",
    "Concat",
    "Conv",
    "Dense",
    "FixedFinish",
    "FloatFinish",
    "GlobalSum",
    "Graph",
    "Layer",
    "MaxPool",
    "Multiplier",
    "Operator",
    "Pass",
    "Slice",
    "Value",
    "build_graph",
    "evaluate",
    "evaluate_layer",
    "infer_value",
    "multiply_accumulates",
    "split_at_operators",
    "subgraph",
]
