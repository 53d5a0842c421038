"""What a KL720 board can settle: the generated forms, and then modes that no real stream has."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from kneron_mdl.compiler.targets.board_tests import BoardTest, Sketch
from kneron_mdl.compiler.targets.kl720.finishes import only_relu
from kneron_mdl.graph import Add, FixedFinish, Graph, Layer, Pass, Slice, Value, build_graph
from kneron_mdl.npu_sim.isa import instruction_set, words
from kneron_mdl.npu_sim.kl720 import features, records
from kneron_mdl.parser import Model

_SIGMOID, _PRODUCT = 4, 11  # RELU.mode and CONV.mode
_LIMIT = 50 << 8  # of the ReLU6


def board_tests() -> Iterator[BoardTest]:
    """In an order in which each relies only on those before it."""
    yield from _generated_forms()
    yield from _other_modes()


def _generated_forms() -> Iterator[BoardTest]:
    net = Sketch(3, 12, 20)
    yield BoardTest("one 3x3 convolution with ReLU", net.graph(net.conv("x", 8)))

    net = Sketch(3, 12, 20)
    x = net.pool(net.conv(net.conv("x", 32, activation="leaky"), 32), 2, 2)
    x = net.add(x, net.conv(x, 32, 1, activation=None))
    yield BoardTest("leaky ReLU, the 2x2 pool and an add", net.graph(net.conv(x, 16, 1, 2), x))

    net = Sketch(3, 100, 150)
    x = net.conv(net.conv(net.conv("x", 80), 16, 1), 2, activation=None)
    subject = "bands of rows through the work buffer, 150 columns wide"
    yield BoardTest(subject, net.graph(x), preference="compile-time")

    net = Sketch(3, 100, 150)
    x = net.conv("x", 48)
    x = net.conv(net.add(x, net.conv(x, 48, groups=48, activation=None)), 2, 1, activation=None)
    yield BoardTest("bands of rows that stay on the chip", net.graph(x))

    net = Sketch(3, 11, 13)
    x = net.conv("x", 32)
    outputs = [net.conv(x, 32, 3, 2, groups=32), net.conv(x, 8, 3, 2), net.conv(x, 8, 1, 2)]
    yield BoardTest("stride 2 in depthwise and other layers", net.graph(*outputs))

    net = Sketch(3, 12, 12)
    x = net.conv(net.conv("x", 32, 7, 2), 32, 5)
    yield BoardTest("5x5 and 7x7 kernels", net.graph(x, net.conv(x, 32, 7, groups=32, pad=4)))

    net = Sketch(3, 4, 4)
    x = net.dense(net.dense(net.conv("x", 32), 1040), 24)
    yield BoardTest("dense layers as convolutions, with 1040 channels", net.graph(x))

    net = Sketch(3, 8, 20)
    x = net.concat(net.conv("x", 32), net.conv("x", 32))
    outputs = [net.conv(x, 64, groups=4), net.conv(net.slice(x, 16, 48), 4)]
    yield BoardTest("concat, slice and groups", net.graph(*outputs))

    net = Sketch(3, 2, 300)
    yield BoardTest("300 columns", net.graph(net.conv(net.conv("x", 32), 4)))

    net = Sketch(3, 6, 10)
    yield BoardTest("upsampling by 2", net.graph(net.conv(net.doubled(net.conv("x", 24)), 4)))

    yield BoardTest("3x3 pools from the 2x2 pool, on negative data", _pools())

    net = Sketch(3, 11, 13)
    yield BoardTest("stride 3", net.graph(net.conv(net.conv("x", 32), 8, 3, 3)))

    net = Sketch(3, 100, 150)
    x = net.conv(net.conv(net.conv("x", 80), 16, 1), 2, activation=None)
    yield BoardTest("bands that share their weights", net.graph(x), preference="memory")

    for side in (7, 10):
        net = Sketch(3, side, side)
        x = net.average(net.conv("x", 64))
        yield BoardTest(f"a global average of {side}x{side}", net.graph(x))


def _other_modes() -> Iterator[BoardTest]:
    """A board may hang on these, so they come last."""
    yield BoardTest("the chip's own pools, on negative data", _pools(), needed=False)
    relu = _on_one_row(1, Pass("y", ("x",), ("y",), only_relu(FixedFinish.neutral(1))))
    for subject, mode in (("ReLU6", features.RELU6), ("sigmoid", _SIGMOID)):
        changed = partial(_with_activation, mode=mode)
        yield BoardTest(f"the chip's {subject}", relu, needed=False, changed=changed)
    halves = (Slice(name, ("x",), (name,), at, at + 1) for at, name in enumerate("ab"))
    total = _on_one_row(2, *halves, Add("y", ("a", "b"), ("y",), FixedFinish.neutral(1)))
    yield BoardTest("the chip's product", total, needed=False, changed=_with_product)


def _pools() -> Graph:
    net = Sketch(3, 9, 12)
    x = net.conv("x", 16, activation=None)
    outputs = [net.pool(x, 3, stride, (1, 1, 1, 1)) for stride in (1, 2, 3)]
    rectified = net.conv("x", 16)
    return net.graph(*outputs, net.pool(rectified, 2, 1, (0, 0, 1, 1)))


def _on_one_row(channels: int, *layers: Layer) -> Graph:
    """A fixed-point graph whose outputs follow from its inputs with no weights between."""
    return build_graph({"x": Value((1, channels, 1, 128), "int8", (1.0,), (7,))}, layers, ["y"])


def _with_activation(model: Model, mode: int) -> Model:
    limit = {"RELU6": _LIMIT} if mode == features.RELU6 else {}
    return _rewritten(model, "RELU", features.RELU, {"RELU": mode, **limit})


def _with_product(model: Model) -> Model:
    entries = np.frombuffer(model.weights, records.HEADER).copy()
    entries["mode"][(entries["marker"] == 0xFFFF) & (entries["mode"] == records.ADD)] = _PRODUCT
    model = replace(model, weights=memoryview(entries.tobytes()))
    return _rewritten(model, "CONV", records.ADD, {"CONV": _PRODUCT})


def _rewritten(model: Model, register: str, old: int, new: dict[str, int]) -> Model:
    """The model with other writes in place of one. All are to the low halves of registers."""
    isa, result = instruction_set(model.target), list[int]()
    for word in words(model.commands):
        write = isa.decode_write(word) if isa.is_write(word) else None
        if write and (write["half"], word & 0xFFFF) == (2 * isa.register(register)[0], old):
            queue = {"queue": write["queue"]}
            result += (isa.encode_write(2 * isa.register(x)[0], new[x], queue) for x in new)
        else:
            result.append(word)
    return replace(model, commands=memoryview(struct.pack(f"<{len(result)}I", *result)))
