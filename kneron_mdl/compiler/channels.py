"""Follows what is known of each channel through the layers that only move values."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.graph import Concat, Layer, MaxPool, Operator, Resample, Slice
from kneron_mdl.graph.dispatch import LayerTable

# Takes one array for each input, with the channels on its last axis, and gives that of the result.
propagate: LayerTable[np.ndarray] = LayerTable("the quantiser")


@propagate.register(MaxPool, Resample, Operator)
def _unchanged(layer: Layer, facts: Sequence[np.ndarray]) -> np.ndarray:
    return facts[0]


@propagate.register(Concat)
def _joined(layer: Concat, facts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(facts, axis=-1)


@propagate.register(Slice)
def _part(layer: Slice, facts: Sequence[np.ndarray]) -> np.ndarray:
    return facts[0][..., layer.start : layer.stop]
