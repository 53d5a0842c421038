"""The layers of a fixed-point graph in words and numbers."""

from typing import Any

import numpy as np

from kneron_mdl.graph import (
    Conv,
    FixedFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    Slice,
    multiply_accumulates,
)

HISTOGRAM_BINS = 64
_CHUNK = 1 << 20


def describe_layers(graph: Graph) -> list[dict[str, Any]]:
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


def layer_type(layer: Layer) -> str:
    if isinstance(layer, Operator):
        return f"{layer.op_type} (CPU)"
    if isinstance(layer, Conv) and 1 < layer.groups == len(layer.weights):
        return "DepthwiseConv"
    return type(layer).__name__


def layer_details(layer: Layer) -> str:
    """The layer's geometry and the steps of its finish."""
    words = []
    if isinstance(layer, Conv | MaxPool):
        kernel = layer.weights.shape[2:] if isinstance(layer, Conv) else layer.kernel
        words.append(f"{kernel[0]}x{kernel[1]}")
        if layer.strides != (1, 1):
            words.append(f"stride {_per_side(layer.strides)}")
        if any(layer.pads):
            words.append(f"pad {_per_side(layer.pads)}")
    if isinstance(layer, Conv) and 1 < layer.groups < len(layer.weights):
        words.append(f"{layer.groups} groups")
    if isinstance(layer, Slice):
        words.append(f"channels {layer.start} to {layer.stop - 1}")
    finish = getattr(layer, "finish", None)
    if isinstance(finish, FixedFinish):
        words += _finish_steps(finish, layer_type(layer))
    return ", ".join(words)


def _per_side(values: tuple[int, ...]) -> str:
    return str(values[0]) if len(set(values)) == 1 else "/".join(map(str, values))


def _finish_steps(finish: FixedFinish, kind: str) -> list[str]:
    gain = 0 if finish.gain is None else finish.gain
    # A limit that the gain would saturate at anyway is no clamp of the network's.
    is_clamped = finish.high is not None and bool(np.any(finish.high < 32767 >> gain))
    has_floor = finish.low is not None and bool(np.any(finish.low >= 0))
    steps = {
        "scale": finish.scale is not None,
        "leaky ReLU": finish.slope is not None,
        "clipped ReLU" if is_clamped else "ReLU": has_floor,
        "clip": is_clamped and not has_floor,
        "global average": finish.global_sum is not None and kind != "Dense",
        "16-bit": finish.bits == 16,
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
