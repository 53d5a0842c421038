"""Each form of each operator: imported exactly, and compiled within quantisation error."""

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from tests.compiler.networks import Net, assert_same_function, compiled_snrs, run_onnx, snr

C, H, W = 6, 12, 10
PER_CHANNEL = np.linspace(-1.5, 2, C).reshape(C, 1, 1)
TO_LAST, TO_FIRST = {"perm": [0, 2, 3, 1]}, {"perm": [0, 3, 1, 2]}


def pool(op_type, size, stride, **attributes):
    return lambda n: n.op(op_type, kernel_shape=[size] * 2, strides=[stride] * 2, **attributes)


def resize(scale, **attributes):
    return lambda n: n.op("Resize", "", [1.0, 1, scale, scale], **attributes)


def steps(*calls):
    """Nodes given as (op_type, operands..., attributes), or as functions of the network."""

    def build(net):
        for call in calls:
            if callable(call):
                call(net)
            else:
                attributes = call[-1] if isinstance(call[-1], dict) else {}
                net.op(*call[: len(call) - bool(attributes)], **attributes)

    return build


def residual(*after):
    return steps(lambda n: n.op("Add", n.last, x=n.conv(C, C)), *after)


def split_and_join(net):
    first, second = net.op("Split", [2, 4], axis=1, outputs=2)
    net.op("Concat", first, x=net.conv(4, 5, x=second), axis=1)


def flatten_by_shape(net):
    x = net.last
    batch = net.op("Unsqueeze", [0], x=net.op("Gather", 0, x=net.op("Shape")))
    net.op("Reshape", net.op("Concat", [-1], x=batch, axis=0), x=x)
    net.dense(C * H * W, 7)


def dense(inputs, outputs):
    return lambda n: n.dense(inputs, outputs)


def conv(*arguments, **attributes):
    return lambda n: n.conv(*arguments, **attributes)


ON_CHIP = {
    "1x1": conv(C, 70, 1),
    "5x5 stride 2": conv(C, 9, 5, strides=[2, 2]),
    "7x7": conv(C, 4, 7),
    "1x7": conv(C, 4, (1, 7)),
    "even kernel, same upper": conv(C, 4, 4, auto_pad="SAME_UPPER", strides=[2, 2]),
    "same lower": conv(C, 4, 2, auto_pad="SAME_LOWER"),
    "valid": conv(C, 4, 3, auto_pad="VALID"),
    "uneven pads": conv(C, 4, 3, pads=[0, 1, 2, 0]),
    "stride 4": conv(C, 4, 5, strides=[4, 4]),
    "one window, any stride": conv(C, 40, 9, strides=[9, 9], pads=[0] * 4),
    "dilated": conv(C, 4, 3, dilations=[2, 2], pads=[2] * 4),
    "depthwise": conv(C, C, 3, group=C),
    "depthwise 5x5": conv(C, C, 5, group=C),
    "depth multiplier": conv(C, 2 * C, 3, group=C),
    "grouped": conv(C, 9, 3, group=3),
    "relu6": steps(conv(C, C, gain=8.0), ("Clip", 0.0, 6.0)),
    "relu6 as two": steps(conv(C, C, gain=8.0), ("Relu",), ("Min", 6.0)),
    "hard tanh": steps(("Clip", -1.0, 1.0), conv(C, 4)),
    "hard sigmoid": steps(("Mul", 4.0), ("HardSigmoid",)),
    "leaky": steps(("LeakyRelu", {"alpha": 0.1})),
    "leaky as maximum": lambda n: n.op("Max", n.last, x=n.op("Mul", 0.2)),
    "prelu": steps(("PRelu", PER_CHANNEL)),
    "abs": steps(("Abs",)),
    "batch norm": lambda n: n.batch_norm(C),
    "batch norm after relu": steps(("Relu",), lambda n: n.batch_norm(C), conv(C, 4)),
    "batch norm before 1x1": steps(("Relu",), lambda n: n.batch_norm(C), conv(C, 4, 1)),
    "arithmetic": steps(("Mul", PER_CHANNEL), ("Sub", 0.5), ("Div", 3.0), ("Neg",)),
    "constant minus": lambda n: n.op("Sub", n.last, x=n.constant(PER_CHANNEL)),
    "add": residual(),
    "add relu": residual(("Relu",)),
    "add relu6": residual(("Mul", 5.0), ("Clip", 0.0, 6.0)),
    "add clip": residual(("Clip", 0.0, 0.3)),
    "add leaky": residual(("LeakyRelu",)),
    "add of a clipped tensor": steps(("Clip", 0.0, 0.5), residual()),
    "add to itself": lambda n: n.op("Add", n.last),
    "add the input": lambda n: n.op("Add", "x", x=n.conv(C, 3)),
    "subtract": lambda n: n.op("Sub", n.last, x=n.conv(C, C)),
    "sum of three": lambda n: n.op("Sum", n.last, n.conv(C, C), x=n.conv(C, C, 1)),
    "concat the input": lambda n: n.op("Concat", "x", axis=1),
    "split": split_and_join,
    "slice channels": steps(("Slice", [1], [4], [1])),
    "reverse channels": steps(("Slice", [-1], [-99], [1], [-1])),
    "every second pixel": steps(("Slice", [1, 0], [99, 99], [2, 3], [2, 2])),
    "gather channels": steps(("Gather", [3, 0, 0], {"axis": 1})),
    "shuffle": steps(
        ("Reshape", [1, 2, 3, H, W]),
        ("Transpose", {"perm": [0, 2, 1, 3, 4]}),
        ("Reshape", [1, C, H, W]),
    ),
    "pad": steps(("Pad", [0, 0, 1, 0, 0, 2, 2, 1])),
    "pad, convolve": steps(("Pad", [0, 0, 0, 0, 0, 0, 1, 1]), conv(C, 4, pads=[0] * 4)),
    "pad zeros, pool": steps(("Pad", [0, 0, 0, 0, 0, 0, 1, 1]), pool("MaxPool", 2, 1)),
    "pad edge, pool": steps(
        ("Pad", [0, 0, 0, 0, 0, 0, 1, 1], {"mode": "edge"}), pool("MaxPool", 2, 1)
    ),
    "max 2x2": pool("MaxPool", 2, 2),
    "max 3x3 padded": pool("MaxPool", 3, 2, pads=[1] * 4),
    "max rounded up": pool("MaxPool", 3, 2, ceil_mode=1),
    "max same": pool("MaxPool", 2, 1, auto_pad="SAME_UPPER"),
    "max 5x5": pool("MaxPool", 5, 1, pads=[2] * 4),
    "max 1x1": pool("MaxPool", 1, 2),
    "global max": steps(("GlobalMaxPool",)),
    "average": pool("AveragePool", 2, 2),
    "average padded": pool("AveragePool", 3, 1, pads=[1] * 4, count_include_pad=1),
    "average of all": steps(("Relu",), ("AveragePool", {"kernel_shape": [H, W]})),
    "global average": steps(("Relu",), ("GlobalAveragePool",)),
    "mean, dense": steps(("Relu",), ("ReduceMean", {"axes": [-1, -2], "keepdims": 0}), dense(C, 9)),
    "sum": steps(("Relu",), ("ReduceSum", [2, 3])),
    "dense": steps(("Flatten",), dense(C * H * W, 9)),
    "two dense": steps(("Flatten",), dense(C * H * W, 256), ("Relu",), ("Dropout",), dense(256, 5)),
    "dense, norm, leaky": steps(
        ("Flatten",),
        dense(C * H * W, 20),
        lambda n: n.batch_norm(20),
        ("LeakyRelu", {"alpha": 0.2}),
    ),
    "dense by computed shape": flatten_by_shape,
    "dense channels last": steps(
        ("Transpose", TO_LAST),
        ("Reshape", [1, -1]),
        lambda n: n.op("MatMul", n.weights(9, C * H * W).T),
        ("Add", np.ones(9)),
    ),
    "dense on each pixel": steps(
        ("Transpose", TO_LAST), lambda n: n.op("MatMul", n.weights(4, C).T), ("Transpose", TO_FIRST)
    ),
    "channels last": steps(
        ("Transpose", TO_LAST),
        ("Mul", PER_CHANNEL.ravel()),
        ("Pad", [0, 1, 0, 0, 0, 0, 2, 0]),
        lambda n: n.op("Concat", n.last, x=n.op("Relu"), axis=3),
        ("Transpose", TO_FIRST),
        conv(2 * C, 4),
    ),
    "upsample": resize(2),
    "upsample by repeating": steps(
        ("Reshape", [1, C, H, 1, W, 1]),
        ("Expand", [1, C, H, 2, W, 2]),
        ("Reshape", [1, C, 2 * H, 2 * W]),
    ),
    "upsample by 3": resize(3, coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    "upsample to a size": steps(("Resize", "", "", [1, C, 2 * H, 2 * W]), conv(C, 4)),
}

ON_HOST = {
    "softmax": (steps(("Softmax", {"axis": 1})), "Softmax"),
    "quotient": (lambda n: n.op("Div", n.last, x=n.conv(C, C)), "constants only"),
    "varying constant": (steps(("Add", np.arange(H * W).reshape(H, W) / W)), "position"),
    "pad with ones": (steps(("Pad", [0, 0, 1, 1] * 2, 1.0)), "than zero"),
    "mirror": (steps(("Slice", [-1], [-99], [3], [-1])), "picks these pixels"),
    "dilated pool": (pool("MaxPool", 2, 1, dilations=[2, 2]), "dilated"),
    "bicubic": (resize(2, mode="cubic"), "nearest or bilinear"),
    "rows for columns": (steps(resize(2), ("Transpose", {"perm": [0, 1, 3, 2]})), "exchange"),
    "other shape": (steps(resize(2), ("Reshape", [1, C, 2 * W, 2 * H])), "rearrange"),
}


def after_a_convolution(build):
    net = Net((1, 3, H, W))
    net.conv(3, C)
    build(net)
    return net


@pytest.mark.parametrize("name", ON_CHIP)
def test_runs_on_the_chip(name):
    net = after_a_convolution(ON_CHIP[name])
    assert_same_function(net.model(), compiler.import_model(net.model()), net.samples(2))
    assert {verdict.place for verdict in compiler.check(net.model())} <= {"npu", "knot"}
    assert compiled_snrs(net)[0] > 24


@pytest.mark.parametrize("name", ON_HOST)
def test_stays_on_the_host_with_a_reason(name):
    build, reason = ON_HOST[name]
    net = after_a_convolution(build)
    culprit = net.nodes[-1].name
    net.conv(C, 4)
    assert_same_function(net.model(), compiler.import_model(net.model()), net.samples(2))
    hosted = [verdict for verdict in compiler.check(net.model()) if verdict.place == "host"]
    assert [verdict.name for verdict in hosted] == [culprit]
    assert reason in hosted[0].reason


@pytest.mark.parametrize(
    "build",
    [
        steps(("Mul", PER_CHANNEL.ravel()), ("Transpose", {"perm": [0, 2, 1]}), conv(C, 4, (3,))),
        steps(lambda n: n.op("MatMul", n.weights(4, C).T), ("Transpose", {"perm": [0, 2, 1]})),
    ],
)
def test_a_sequence_with_its_channels_last_becomes_a_picture_of_a_row_each(build):
    net = Net((1, 20, C))
    build(net)
    x, nef = net.samples(1), compiler.compile_model(net.model(), net.samples(16)).nef
    with km.Session(nef) as session:
        assert snr(session.run(x.swapaxes(1, 2)[None]), run_onnx(net.model(), x)) > 28


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((1, 60), steps(dense(60, 32), ("Relu",), dense(32, 4))),
        ((1, 3), steps(dense(3, 32), ("Relu",), dense(32, 4))),
        ((1, 9, 8), steps(("Flatten",), dense(72, 4))),
        ((1, 9, 8, 1), steps(("Reshape", [1, 1, 9, 8]), conv(1, 4))),
        ((1, 1, 9, 8), steps(pool("MaxPool", 2, 2))),
        ((1, 4, 9, 8), steps(("Relu",))),
        ((1, 6, 9, 8), conv(6, 4)),
        ((1, 7, 3, 8), conv(7, 4)),
        ((1, 13, 20), conv(13, 4, (3,))),
        ((1, 10), steps(dense(10, 6), ("Concat", "x", {"axis": 1}), dense(16, 4))),
        (
            (1, 2, 30),
            steps(
                conv(2, 5, (5,)),
                ("Relu",),
                ("MaxPool", {"kernel_shape": [2], "strides": [2]}),
                conv(5, 3, (3,)),
            ),
        ),
    ],
)
def test_inputs_that_are_not_colour_pictures(shape, build):
    net = Net(shape)
    build(net)
    assert_same_function(net.model(), compiler.import_model(net.model()), net.samples(2))
    assert compiled_snrs(net)[0] > 28
