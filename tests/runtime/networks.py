"""Small ONNX networks, and a board made of the simulator."""

import functools
import threading

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.runtime import DeviceInfo, DeviceResult, LoadedModel

SHAPE = (1, 3, 8, 12)


class Net:
    def __init__(self, shape=SHAPE, seed=0):
        self.inputs = {"x": shape}
        self.nodes, self.weights = [], []
        self.rng = np.random.default_rng(seed)

    def constant(self, array):
        self.weights.append(onnx.numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op_type, name, *inputs, **attributes):
        self.nodes.append(make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv(self, name, x, inputs, outputs):
        kernel = self.rng.normal(0, (9 * inputs) ** -0.5, (outputs, inputs, 3, 3))
        bias = self.rng.normal(0, 0.05, outputs)
        operands = [self.constant(each.astype(np.float32)) for each in (kernel, bias)]
        return self.node("Conv", name, x, *operands, pads=[1] * 4)

    def model(self, *outputs):
        def described(name, shape=None):
            return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        inputs = [described(*pair) for pair in self.inputs.items()]
        graph = onnx.helper.make_graph(
            self.nodes, "net", inputs, list(map(described, outputs)), self.weights
        )
        opsets = [onnx.helper.make_opsetid("", 13), onnx.helper.make_opsetid("example", 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def plain(seed=0):
    """Wholly for the NPU, with two outputs."""
    net = Net(seed=seed)
    hidden = net.node("Relu", "relu", net.conv("first", "x", 3, 8))
    net.node("GlobalAveragePool", "mean", net.conv("second", hidden, 8, 5))
    return net.model(net.conv("map", hidden, 8, 3), "mean")


def split(middle="Tanh", channels=8, domain=None, seed=0):
    """Two convolutions with an operator between them that the NPU lacks."""
    net = Net(seed=seed)
    hidden = net.node("Relu", "relu", net.conv("first", "x", 3, channels))
    hidden = net.node(middle, "middle", hidden, domain=domain)
    return net.model(net.conv("y", hidden, channels, 4))


def samples(count=8, shape=SHAPE, seed=1):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, (count, *shape[1:])).astype(np.float32)


@functools.cache
def compiled(seed=0):
    fixed = compiler.quantize_graph(compiler.import_model(plain(seed)), list(samples()))
    return codegen.generate({5: fixed}).nef


def reference(model, *inputs):
    """What ONNX Runtime makes of the model, one sample at a time."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    runs = [
        session.run(None, {name: x[None] for name, x in zip(names, sample, strict=True)})
        for sample in zip(*inputs, strict=True)
    ]
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def decibels(got, wanted):
    return 10 * np.log10(np.square(wanted).sum() / max(np.square(got - wanted).sum(), 1e-30))


def assert_same(got, wanted):
    assert len(got) == len(wanted)
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


class Board:
    """A provider. Its runs wait for `gate`, and raise `failure` while there is one."""

    def __init__(self):
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()
        self.failure = None
        self.seen, self.opened, self.open_count = [], [], 0

    def list_devices(self):
        return [DeviceInfo("bench:1", "board", "KL520", "1.2", 2, ("pictures",))]

    def open(self, address, nef, model, options):
        if address == "absent":
            raise km.DeviceError("nothing is plugged in")
        self.opened.append((address, model.id, dict(options)))
        self.open_count += 1
        return _Loaded(self, Simulator(model))

    def hold(self, session, x):
        """Start a run that keeps the board busy until the gate opens."""
        self.gate.clear()
        self.entered.clear()
        future = session.run_async(x)
        assert self.entered.wait(30)
        return future


class _Loaded(LoadedModel):
    def __init__(self, board, simulator):
        self.board, self.simulator = board, simulator

    def run_buffers(self, buffers, timeout=None):
        self.board.seen.append(bytes(buffers[0]))
        self.board.entered.set()
        assert self.board.gate.wait(30)
        if self.board.failure:
            raise self.board.failure
        return DeviceResult(self.simulator.run_buffers(buffers), 0.0185)

    def close(self):
        self.board.open_count -= 1
