"""The `Graph` type, and its kinds of layer with their shape rules and plain meanings."""

from kneron_mdl.graph.finishes import FixedFinish, FloatFinish, GlobalSum, Multiplier
from kneron_mdl.graph.graph import (
    Graph,
    build_graph,
    evaluate,
    evaluate_layer,
    infer_value,
    multiply_accumulates,
    split_at_operators,
    subgraph,
)
from kneron_mdl.graph.layers import (
    Add,
    Concat,
    Conv,
    Dense,
    Layer,
    MaxPool,
    Operator,
    PadChannels,
    Pass,
    Rearrange,
    Resample,
    Slice,
    SummingLayer,
)
from kneron_mdl.graph.shapes import Value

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
    "PadChannels",
    "Pass",
    "Rearrange",
    "Resample",
    "Slice",
    "SummingLayer",
    "Value",
    "build_graph",
    "evaluate",
    "evaluate_layer",
    "infer_value",
    "multiply_accumulates",
    "split_at_operators",
    "subgraph",
]
