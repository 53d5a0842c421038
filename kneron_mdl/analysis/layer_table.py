"""The layers of a fixed-point graph in words and numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl import graph as g
from kneron_mdl._support.text import shape_text
from kneron_mdl.graph import FixedFinish, Graph, Layer, multiply_accumulates
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.npu_sim.decoder import LayerOutline

HISTOGRAM_BINS = 64
_CHUNK = 1 << 20

_details: LayerTable[list[str]] = LayerTable("the layer view")


def describe_layers(graph: Graph) -> list[dict[str, Any]]:
    """A row for each layer, as `inspect --layers --json` has them."""
    rows = []
    for layer in graph.layers:
        weights = getattr(layer, "weights", None)
        result = graph.values[layer.outputs[0]] if layer.outputs else None
        rows.append(
            {
                "name": layer.name,
                "type": layer_type(layer),
                "details": layer_details(layer),
                "inputs": list(layer.inputs),
                "outputs": list(layer.outputs),
                "shape": [int(length) for length in result.shape] if result else [],
                "dtype": result.dtype if result else None,
                "weights": 0 if weights is None else weights.size,
                "macs": int(multiply_accumulates(graph, layer)),
                "weight_histogram": None if weights is None else histogram(weights),
                "model_outputs": [i for i, n in enumerate(graph.outputs) if n in layer.outputs],
            }
        )
    return rows


def describe_outline(outline: Sequence[LayerOutline]) -> list[dict[str, Any]]:
    """The same rows for layers that cannot be lifted: in order, but without shapes or weights."""
    rows: list[dict[str, Any]] = []
    for number, (kind, inputs, outputs, offset, stages) in enumerate(outline):
        channels = [f"{inputs} to {outputs} channels"] if outputs else []
        details = ", ".join([*channels, *stages, f"command at {offset:#x}"])
        rows.append(blank_row(f"layer_{number}", kind) | {"details": details})
    return rows


def blank_row(name: str, kind: str) -> dict[str, Any]:
    """The row of a layer of which nothing more is known."""
    return {
        "name": name,
        "type": kind,
        "details": "",
        "inputs": [],
        "outputs": [],
        "shape": [],
        "dtype": None,
        "weights": 0,
        "macs": 0,
        "weight_histogram": None,
        "model_outputs": [],
    }


def layer_type(layer: Layer) -> str:
    """The layer's kind, with CPU knots and depthwise convolutions marked."""
    if isinstance(layer, g.Operator):
        return f"{layer.kind} (CPU)"
    is_depthwise = isinstance(layer, g.Conv) and 1 < layer.groups == len(layer.weights)
    return "DepthwiseConv" if is_depthwise else layer.kind


def layer_details(layer: Layer) -> str:
    """The layer's geometry, and the steps from its sums to its result."""
    return ", ".join(_details(layer))


@_details.register(g.Conv, g.BytewiseConv)
def _convolution(layer: g.Conv) -> list[str]:
    groups = [f"{layer.groups} groups"] if 1 < layer.groups < len(layer.weights) else []
    return [*_window(layer), *groups, *_sums(layer)]


@_details.register(g.MaxPool, g.MinPool)
def _window(layer: g.Conv | g.MaxPool) -> list[str]:
    words = [shape_text(layer.kernel)]
    if layer.strides != (1, 1):
        words.append(f"stride {_per_side(layer.strides)}")
    if any(layer.pads):
        words.append(f"pad {_per_side(layer.pads)}")
    return words


@_details.register(g.Add, g.Pass)
def _sums(layer: g.SummingLayer) -> list[str]:
    return _finish_steps(layer.finish) if isinstance(layer.finish, FixedFinish) else []


@_details.register(g.Dense)
def _dense(layer: g.Dense) -> list[str]:
    # Its global sum only adds up its own parts.
    return [step for step in _sums(layer) if step != "global average"]


@_details.register(g.Slice)
def _slice(layer: g.Slice) -> list[str]:
    return [f"channels {layer.start} to {layer.stop - 1}"]


@_details.register(g.Concat, g.PadChannels, g.Rearrange, g.Resample, g.Operator)
def _shapes_say_it_all(layer: Layer) -> list[str]:
    return []


def _per_side(values: tuple[int, ...]) -> str:
    return str(values[0]) if len(set(values)) == 1 else "/".join(map(str, values))


def _finish_steps(finish: FixedFinish) -> list[str]:
    gain = 0 if finish.gain is None else finish.gain
    # A limit that the gain would saturate at anyway is no clamp of the network's.
    largest = (2 ** (finish.width - 1) - 1) // 2.0**gain
    is_clamped = finish.high is not None and bool(np.any(finish.high < largest))
    has_floor = finish.low is not None and bool(np.any(finish.low >= 0))
    steps = {
        "scale": finish.scale is not None,
        "leaky ReLU": finish.slope is not None,
        "clipped ReLU" if is_clamped else "ReLU": has_floor,
        "clip": is_clamped and not has_floor,
        "global average": finish.global_sum is not None,
        "16-bit": finish.bits > 8,
    }
    return [name for name, is_used in steps.items() if is_used]


def histogram(values: np.ndarray) -> list[int]:
    """How many of the int8 values fall into each of equal bins from -128 to 127."""
    flat = values.reshape(-1).astype(np.int8, copy=False).view(np.uint8)
    counts = np.zeros(256, np.int64)
    for start in range(0, flat.size, _CHUNK):  # bincount widens its input eight times
        counts += np.bincount(flat[start : start + _CHUNK], minlength=256)
    bins: list[int] = np.roll(counts, 128).reshape(HISTOGRAM_BINS, -1).sum(axis=1).tolist()
    return bins
