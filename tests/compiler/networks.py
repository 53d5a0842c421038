"""Small ONNX models, and comparisons with what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.export import to_onnx


class Net:
    """Each call adds a node to the result of the one before, unless `x` names another."""

    def __init__(self, shape=(1, 3, 12, 10), opset=13, seed=0, dtype=np.float32):
        self.shape, self.opset, self.dtype = shape, opset, np.dtype(dtype)
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.last = "x"

    def constant(self, value):
        array = np.asarray(value)
        name = f"constant{len(self.constants)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def op(self, op_type, *operands, x=None, outputs=1, **attributes):
        name = f"{op_type.lower()}{len(self.nodes)}"
        inputs = [self.last if x is None else x, *operands]
        inputs = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        results = [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        self.last = results[0]
        return self.last if outputs == 1 else results

    def weights(self, *shape):
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def conv(self, inputs, outputs, kernel=3, x=None, gain=1.0, bias=0.2, **attributes):
        kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        weights = self.weights(outputs, inputs // attributes.get("group", 1), *kernel)
        biases = bias * self.random.normal(size=outputs)
        return self.op("Conv", (weights.T * gain).T, biases * gain, x=x, **attributes)

    def dense(self, inputs, outputs, x=None):
        return self.op(
            "Gemm", self.weights(outputs, inputs), self.weights(1, outputs)[0], x=x, transB=1
        )

    def batch_norm(self, channels, x=None):
        gamma, beta, mean = self.random.normal(size=(3, channels))
        return self.op(
            "BatchNormalization", gamma, beta, mean, self.random.uniform(0.5, 2, channels), x=x
        )

    def model(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("x", kind, self.shape)],
            [onnx.ValueInfoProto(name=name) for name in outputs or [self.last]],
            self.constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def samples(self, count):
        """Stacked inputs whose neighbouring pixels are alike, as in pictures."""
        noise = self.random.normal(size=(count, *self.shape[1:]))
        smooth = noise + np.roll(noise, 1, -1) + np.roll(noise, 1, -2 if noise.ndim > 2 else -1)
        return np.tanh(smooth / 2).astype(np.float32)


def classifier(channels=3):
    net = Net((1, channels, 16, 16))
    net.conv(channels, 8)
    net.op("Relu")
    net.conv(8, 12, strides=[2, 2])
    net.op("Relu")
    net.op("Flatten")
    net.dense(12 * 8 * 8, 10)
    return net


def run_onnx(model, inputs, batched=False):
    """Each output, stacked over the inputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    runs = [
        session.run(None, {session.get_inputs()[0].name: x if batched else x[None]}) for x in inputs
    ]
    return [np.stack(results) for results in zip(*runs, strict=True)]


def assert_same_function(model, graph, inputs):
    pairs = zip(run_onnx(to_onnx(graph), inputs), run_onnx(model, inputs), strict=True)
    for got, expected in pairs:
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, atol=2e-5 * np.abs(expected).max(), rtol=1e-4)


def snr(got, expected):
    error = np.ravel(got).astype(np.float64) - np.ravel(expected)
    return 10 * np.log10(
        (np.square(expected, dtype=np.float64).sum() + 1e-30) / (np.square(error).sum() + 1e-30)
    )


def compiled_snrs(net, *outputs, count=24, target="KL520", **quantization):
    """Each output's signal-to-noise ratio in the simulator, on inputs new to calibration."""
    model, options = (
        net.model(*outputs),
        compiler.CompileOptions(quantization=compiler.Quantization(**quantization)),
    )
    result = compiler.compile_model(model, net.samples(count), options, target=target)
    inputs = net.samples(6)
    with km.Session(result.nef, threads=1) as session:
        results = session.run(inputs.reshape(-1, *session.inputs[0].shape[1:]))
    return [snr(*pair) for pair in zip(results, run_onnx(model, inputs), strict=True)]
