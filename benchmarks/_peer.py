"""A lifted network rebuilt for ONNX Runtime, as its users would bring it.

The peer has the layer shapes and the weights, but none of the chip's extra work: no narrowing after
blocks, and no rescales, which an ordinary export folds into the weights. The int8 build takes uint8
activations and symmetric int8 weights, which select ONNX Runtime's fastest x86 kernels.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_static

from kneron_mdl import cpu_ops
from kneron_mdl.engines.sums import scale_factors
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Graph,
    Layer,
    MaxPool,
    PadChannels,
    Rearrange,
    Resample,
    Slice,
)

ACTIVATION_SCALE = 1 / 32


class _Builder:
    def __init__(self, graph: Graph, quantized: bool) -> None:
        self.graph, self.quantized = graph, quantized
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.names = {name: name for name in graph.inputs}
        self.coding = [self.constant(np.float32(ACTIVATION_SCALE)), self.constant(np.uint8(128))]
        for layer in graph.layers:
            own = cpu_ops.as_resample(layer, graph) or layer
            self.names[layer.outputs[0]] = self.layer(own, [self.names[n] for n in layer.inputs])

    def constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def layer(self, layer: Layer, inputs: list[str]) -> str:
        x = inputs[0]
        if isinstance(layer, MaxPool):
            window = {"kernel_shape": layer.kernel, "strides": layer.strides}
            return self.node("MaxPool", x, pads=[max(pad, 0) for pad in layer.pads], **window)
        if isinstance(layer, Resample):
            sizes = self.constant(self.graph.values[layer.outputs[0]].shape)
            modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return self.node("Resize", x, "", "", sizes, **modes)
        if isinstance(layer, PadChannels):
            return self.node("Pad", x, self.constant([0, 0, 0, 0, 0, layer.count, 0, 0]))
        if isinstance(layer, Rearrange):  # in practice: channels last, joined and reshaped
            moved = [self.node("Transpose", each, perm=(0, 2, 3, 1)) for each in inputs]
            return self.node("Concat", *(self.node("Flatten", each) for each in moved), axis=1)
        if isinstance(layer, Concat):
            return self.node("Concat", *inputs, axis=1)
        if isinstance(layer, Slice):
            return self.node(
                "Slice", x, *(self.constant([n]) for n in (layer.start, layer.stop, 1))
            )
        if isinstance(layer, Add) and self.quantized:
            operands = x, *self.coding, inputs[1], *self.coding, *self.coding
            x = self.node("QLinearAdd", *operands, domain="com.microsoft")
        elif isinstance(layer, Add):
            x = self.node("Add", *inputs)
        elif isinstance(layer, Dense):
            shape = self.graph.values[layer.inputs[0]].shape[1:]
            return self.activate(self.conv(x, layer.weights.reshape(-1, *shape)), layer.finish)
        elif isinstance(layer, Conv) and not self.only_scales(layer):
            pads = [max(pad, 0) for pad in layer.pads]
            x = self.conv(x, layer.weights, strides=layer.strides, pads=pads, group=layer.groups)
        x = self.activate(x, layer.finish)
        return self.average(x) if layer.finish.global_sum else x

    def only_scales(self, layer: Conv) -> bool:
        return scale_factors(layer, self.graph.values[layer.inputs[0]].shape) is not None

    def conv(self, x: str, weights: np.ndarray, **attributes: Any) -> str:
        # Keeps the activations near 1, away from denormal floats.
        scale = np.float32(1 / np.sqrt(np.square(weights, dtype=float).sum() / len(weights) + 1))
        if not self.quantized:
            bias = self.constant(np.full(len(weights), 0.1, np.float32))
            return self.node("Conv", x, self.constant(weights * scale), bias, **attributes)
        filters = self.constant(weights), self.constant(scale), self.constant(np.int8(0))
        bias = self.constant(np.ones(len(weights), np.int32))
        return self.node("QLinearConv", x, *self.coding, *filters, *self.coding, bias, **attributes)

    def activate(self, x: str, finish: FixedFinish) -> str:
        if self.quantized:  # a ReLU is part of the quantised range
            leaky = x, *self.coding, *self.coding
            return (
                self.node("QLinearLeakyRelu", *leaky, domain="com.microsoft") if finish.slope else x
            )
        if finish.slope:
            return self.node("LeakyRelu", x)
        return self.node("Relu", x) if finish.low is not None and not finish.low.any() else x

    def average(self, x: str) -> str:
        if not self.quantized:
            return self.node("GlobalAveragePool", x)
        operands = x, *self.coding, *self.coding
        return self.node("QLinearGlobalAveragePool", *operands, domain="com.microsoft")


def open_peer(graph: Graph, quantized: bool, threads: int = 1) -> Callable[[], object]:
    """One inference of the float or the int8 build, on noise."""
    builder = _Builder(graph, quantized)
    element = TensorProto.UINT8 if quantized else TensorProto.FLOAT
    inputs = [
        helper.make_tensor_value_info(n, element, graph.values[n].shape) for n in graph.inputs
    ]
    outputs = [
        helper.make_tensor_value_info(builder.names[n], element, None) for n in graph.outputs
    ]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "peer", inputs, outputs, builder.constants),
        opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)],
        ir_version=8,
    )
    rng = np.random.default_rng(0)
    noise = {n: rng.integers(0, 256, graph.values[n].shape, np.uint8) for n in graph.inputs}
    feeds = noise if quantized else {n: x / np.float32(128) - 1 for n, x in noise.items()}
    session = _session(model.SerializeToString(), threads)
    return lambda: session.run(None, feeds)


def open_source(
    path: Path, shape: tuple[int, ...] | None, quantized: bool = False
) -> Callable[[], object]:
    """One inference of a float ONNX file on noise, or of what ONNX Runtime's quantiser makes of it.

    `shape` is for a file that leaves it open.
    """
    session, rng = _session(path.read_bytes(), 1), np.random.default_rng(0)
    feeds = {
        each.name: rng.random(shape or each.shape, np.float32) for each in session.get_inputs()
    }
    if quantized:
        samples = SimpleNamespace(get_next=partial(next, iter([feeds]), None))
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "int8.onnx")
            quantize_static(path, result, samples, activation_type=QuantType.QUInt8)
            session = _session(result.read_bytes(), 1)
    return lambda: session.run(None, feeds)


def _session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
