"""What the chip lacks between two trained layers: rewritten exactly, and compiled."""

import numpy as np
import pytest

from kneron_mdl import compiler
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.importing import read_network
from kneron_mdl.compiler.rewrites import REWRITES
from kneron_mdl.compiler.targets import TARGETS
from kneron_mdl.graph import Conv, Operator, evaluate
from tests.compiler.networks import Net, assert_same_function, compiled_snrs, run_onnx, snr
from tests.compiler.test_operators import TO_FIRST, TO_LAST, conv, dense, pool, resize, steps

C, H, W = 8, 12, 10
ASYMMETRIC = {"coordinate_transformation_mode": "asymmetric"}
CORNERS = {"coordinate_transformation_mode": "align_corners"}


def transposed(kernel, stride, group=1, **attributes):
    def build(net):
        weights = net.weights(C, 4, *np.broadcast_to(kernel, 2))
        strides = np.broadcast_to(stride, 2).tolist()
        bias = net.weights(1, 4 * group)[0]
        net.op("ConvTranspose", weights, bias, strides=strides, group=group, **attributes)

    return build


def bilinear(rows, columns, **attributes):
    return steps(("Resize", "", "", [1, C, rows, columns], {"mode": "linear", **attributes}))


def max_pool(kernel, strides, **attributes):
    return steps(("MaxPool", {"kernel_shape": kernel, "strides": strides, **attributes}))


def focus(net):
    x, corners = net.last, ((0, 0), (1, 0), (0, 1), (1, 1))
    parts = [
        net.op("Slice", [j], [99], [3], [2], x=net.op("Slice", [i], [99], [2], [2], x=x))
        for i, j in corners
    ]
    net.op("Concat", *parts[1:], x=parts[0], axis=1)


def odd_channels(net):
    net.op("Transpose", x=net.op("Reshape", [C // 2, 2, H * W]), perm=[1, 0, 2])
    net.op("Gather", 1, x=net.op("Reshape", [2, 1, C // 2, H, W]))


def interleave(net):
    x = net.last
    first, second = (net.op("Unsqueeze", [2], x=y) for y in (net.conv(C, C), x))
    net.op("Reshape", [1, 2 * C, H, W], x=net.op("Concat", second, x=first, axis=2))


EXACT = {
    "10x4 stride 2": conv(C, 4, (10, 4), strides=[2, 2]),
    "11x11 stride 4": conv(C, 4, 11, strides=[4, 4]),
    "depthwise 13x13": conv(C, C, 13, group=C),
    "stride 3": conv(C, 4, 3, strides=[3, 3]),
    "stride 5 by 6": conv(C, 4, 3, strides=[5, 6]),
    "dilation 6": conv(C, 4, 3, dilations=[6, 6], pads=[6] * 4),
    "dilation 11": conv(C, 4, 3, dilations=[11, 11], pads=[11] * 4),
    "depthwise dilation 5": conv(C, C, 3, dilations=[5, 5], pads=[5] * 4, group=C),
    "wide border": conv(C, 4, 3, pads=[10, 0, 3, 20]),
    "transposed 2x2": transposed(2, 2),
    "transposed 4x4": transposed(4, 2, pads=[1] * 4),
    "transposed 3x3": transposed(3, 2, pads=[1] * 4, output_padding=[1, 1]),
    "transposed same": transposed(3, 2, auto_pad="SAME_UPPER"),
    "transposed to a size": transposed(4, 2, output_shape=[2 * H + 1, 2 * W]),
    "transposed, cropped": transposed(2, 2, pads=[3, 2, 0, 2]),
    "transposed stride 1": transposed(3, 1),
    "transposed stride 3": transposed(3, 3),
    "transposed stride 4": transposed(8, 4, pads=[2] * 4, group=2),
    "transposed strides 3 and 4": transposed(4, (3, 4)),
    "transposed columns": transposed((1, 4), (1, 2)),
    "transposed, dilated": transposed(3, 2, dilations=[2, 2]),
    "bilinear": resize(2, mode="linear"),
    "bilinear by 4": resize(4, mode="linear"),
    "bilinear by 1.5": resize(1.5, mode="linear"),
    "bilinear by half": resize(0.5, mode="linear"),
    "bilinear, asymmetric": resize(2, mode="linear", **ASYMMETRIC),
    "bilinear, corners": bilinear(4 * H - 3, 2 * W - 1, **CORNERS),
    "bilinear of one pixel": steps(("GlobalAveragePool",), bilinear(5, 2, **CORNERS)),
    "nearest by 1.5": resize(1.5),
    "nearest by half": resize(0.5),
    "nearest columns": steps(("Resize", "", [1.0, 1, 1, 2])),
    "depth to space": steps(("DepthToSpace", {"blocksize": 2})),
    "pixel shuffle": steps(("DepthToSpace", {"blocksize": 2, "mode": "CRD"})),
    "pixel shuffle by reshaping": steps(
        ("Reshape", [1, 2, 2, 2, H, W]),
        ("Transpose", {"perm": [0, 1, 4, 2, 5, 3]}),
        ("Reshape", [1, 2, 2 * H, 2 * W]),
    ),
    "space to depth": steps(("SpaceToDepth", {"blocksize": 2})),
    "space to depth, channels last": steps(
        ("Transpose", TO_LAST),
        ("Reshape", [1, H // 2, 2, W // 2, 2, C]),
        ("Transpose", {"perm": [0, 1, 3, 2, 4, 5]}),
        ("Reshape", [1, H // 2, W // 2, 4 * C]),
        ("Transpose", TO_FIRST),
    ),
    "focus": focus,
    "odd channels": odd_channels,
    "interleave": interleave,
    "tile one pixel, channels last": steps(
        ("GlobalMaxPool",),
        ("Transpose", TO_LAST),
        ("Tile", [1, 33, 33, 1]),
        ("Transpose", TO_FIRST),
    ),
    "tile channels": steps(("Tile", [1, 2, 1, 1])),
    "crop": steps(("Slice", [1, 2], [-2, 9], [2, 3])),
    "deep crop": steps(("Slice", [10], [11], [2])),
    "crop by padding": steps(("Pad", [0, 0, -2, 1, 0, 0, 3, -1])),
    "every third pixel": steps(("Slice", [1, 2], [99, 99], [2, 3], [3, 3])),
    "half of the rows": lambda n: n.op("Split", [5, 7], axis=2, outputs=2),
    "max stride 3": pool("MaxPool", 3, 3),
    "max 2x1": max_pool([2, 1], [2, 1]),
    "max 1x3 padded": max_pool([1, 3], [1, 2], pads=[0, 1, 0, 1]),
    "max 5x2": max_pool([5, 2], [2, 2], pads=[2, 0, 2, 1]),
    "max with unequal strides": max_pool([2, 2], [2, 1], pads=[0, 1, 0, 1]),
    "average stride 3": pool("AveragePool", 3, 3),
    "average 11x2": steps(("AveragePool", {"kernel_shape": [11, 2]})),
    "average border": pool("AveragePool", 3, 1, pads=[1] * 4),
    "average rounded up": pool("AveragePool", 3, 2, ceil_mode=1),
    "mean of channels": steps(("ReduceMean", {"axes": [1]})),
    "mean of rows": steps(("Relu",), ("ReduceMean", {"axes": [2]})),
    "maximum of columns": steps(("ReduceMax", {"axes": [3]})),
    "large global average": steps(("Relu",), resize(3), ("GlobalAveragePool",)),
    "add a vector": lambda n: n.op("Add", n.last, x=n.op("GlobalAveragePool")),
    "subtract a plane": lambda n: n.op("Sub", n.last, x=n.conv(C, 1)),
    "maximum of two": lambda n: n.op("Max", n.last, x=n.conv(C, C)),
    "minimum of two": lambda n: n.op("Min", n.last, x=n.conv(C, C)),
    "maximum of channels": steps(("Slice", [1], [C], [1]), ("ReduceMax", {"axes": [1]})),
    "mirrored border": steps(("Pad", [0, 0, 2, 1, 0, 0, 0, 1], {"mode": "reflect"})),
    "repeated border": steps(("Pad", [0, 0, 0, 2, 0, 0, 1, 0], {"mode": "edge"})),
    "repeated border, padded pool": steps(
        ("Pad", [0, 0, 2, 0, 0, 0, 0, 0], {"mode": "edge"}), pool("MaxPool", 3, 1, pads=[1] * 4)
    ),
    "wrapped border": lambda n: n.op("Concat", n.last, x=n.op("Slice", [-1], [W], [3]), axis=3),
    "concat rows": lambda n: n.op("Concat", n.last, x=n.conv(C, C, strides=[2, 1]), axis=2),
    "constant for each column": steps(("Add", np.arange(W) / W)),
    "rows for columns": steps(("Transpose", {"perm": [0, 1, 3, 2]})),
    "rows into channels": steps(("Reshape", [1, 3 * C, H // 3, W])),
    "vector into a picture": steps(
        ("Flatten",), dense(C * H * W, 4 * 35), ("Relu",), ("Reshape", [1, 4, 5, 7])
    ),
    "dense on each column": steps(
        ("Transpose", {"perm": [0, 3, 1, 2]}),
        ("Reshape", [1, W, C * H]),
        lambda n: n.op("MatMul", n.weights(6, C * H).T),
        ("Unsqueeze", [1]),
    ),
    "convolution along the channels": steps(
        ("GlobalMaxPool",), ("Reshape", [1, 1, C]), conv(1, 1, (3,)), ("Reshape", [1, C, 1, 1])
    ),
    "one axis": steps(
        ("ReduceMax", {"axes": [2], "keepdims": 0}),
        ("Resize", "", [1.0, 1, 2], {"mode": "linear"}),
        ("Slice", [0], [-3], [2]),
        ("Unsqueeze", [2]),
    ),
    "steep slope": steps(("LeakyRelu", {"alpha": 5.0})),
}


def between_convolutions(build, opset=13):
    net = Net((1, 3, H, W), opset)
    net.conv(3, C)
    build(net)
    channels = run_onnx(net.model(), net.samples(1))[0].shape[2]
    net.conv(channels, 4, 1)
    return net


@pytest.mark.parametrize("name", EXACT)
def test_is_rewritten_exactly(name):
    net = between_convolutions(EXACT[name])
    graph = compiler.import_model(net.model())
    assert not any(isinstance(layer, Operator) for layer in graph.layers)
    assert_same_function(net.model(), graph, net.samples(1))
    assert compiled_snrs(net, count=12)[0] > 22


@pytest.mark.parametrize("size", [(2 * H, 2 * W), (31, 23), (7, 6)])
def test_any_other_bilinear_resize_is_close_and_says_how_close(size):
    net = between_convolutions(bilinear(*size, **CORNERS))
    network, inputs = read_network(net.model(), rewrites=REWRITES), net.samples(2)
    (note,) = network.approximations
    assert (note.op_type, note.reason[-10:]) == ("Resize", "of a pixel")
    assert snr(run_onnx(to_onnx(network.graph), inputs), run_onnx(net.model(), inputs)) > 28
    assert not read_network(net.model()).approximations  # a Session leaves it to the host


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("size", "new_size"), [(8, 16), (6, 60), (28, 56), (32, 20)])
def test_every_target_comes_near_aligned_corners(size, new_size, target):
    net = Net((1, 3, size, size))
    steps(conv(3, C), bilinear(new_size, new_size, **CORNERS), conv(C, 4, 1))(net)
    graph = compiler.import_model(net.model(), target=target)
    assert not any(isinstance(layer, Operator) for layer in graph.layers)
    slope = np.broadcast_to(np.add.outer(*[np.linspace(0, 1, size, dtype="f4")] * 2), net.shape)
    assert snr(run_onnx(to_onnx(graph), slope), run_onnx(net.model(), slope)) > 28


def times(gate):
    return lambda n: n.op("Mul", n.last, x=(gate(n), n.last)[1])


def gelu_by_tanh(net):
    x = net.last
    net.op("Add", x, x=net.op("Mul", 0.044715, x=net.op("Pow", 3.0)))
    gate = net.op("Add", 1.0, x=net.op("Tanh", x=net.op("Mul", 0.7978846)))
    net.op("Mul", gate, x=net.op("Mul", 0.5, x=x))


def elu_by_where(net):
    x = net.last
    below = net.op("Sub", 1.0, x=net.op("Exp"))
    net.op("Where", x, below, x=net.op("Greater", 0.0, x=x))


@pytest.mark.parametrize(
    ("label", "build"),
    [
        ("SiLU", times(steps(("Sigmoid",)))),
        ("hard swish", steps(("HardSwish",))),
        ("hard swish", times(steps(("HardSigmoid", {"alpha": 1 / 6})))),
        ("hard swish", steps(times(steps(("Add", 3.0), ("Clip", 0.0, 6.0))), ("Div", 6.0))),
        ("GELU", steps(times(steps(("Div", 2**0.5), ("Erf",), ("Add", 1.0))), ("Mul", 0.5))),
        ("GELU", gelu_by_tanh),
        ("Mish", times(steps(("Softplus",), ("Tanh",)))),
        ("Exp, Where", elu_by_where),
        ("Tanh", steps(("Tanh",), ("Mul", np.arange(C).reshape(C, 1, 1) / C))),
        ("Clip", steps(("Clip", -100.0, 0.5))),
    ],
)
def test_a_spelled_out_activation_is_one_curve(label, build):
    net = between_convolutions(build, opset=14)
    graph, inputs = read_network(net.model(), rewrites=REWRITES).graph, net.samples(1)
    assert [getattr(layer, "label", layer.kind) for layer in graph.layers] == [
        "Conv",
        label,
        "Conv",
    ]
    assert_same_function(net.model(), graph, inputs)
    assert snr(evaluate(graph, [inputs])[graph.outputs[0]], run_onnx(net.model(), inputs)) > 100


@pytest.mark.parametrize(
    "gate",
    [steps(("GlobalAveragePool",), ("Sigmoid",)), conv(C, 1), conv(C, C, (H, 1), pads=[0] * 4)],
)
def test_two_tensors_make_a_product(gate):
    net = between_convolutions(times(gate))
    graph = read_network(net.model(), rewrites=REWRITES).graph
    assert [layer.kind for layer in graph.layers[-2:]] == ["Product", "Conv"]
    assert_same_function(net.model(), graph, net.samples(1))


SCALES, BIASES = np.linspace(0.5, 2, C), np.linspace(-1, 1, C)
NORMS = {
    "instance": steps(("InstanceNormalization", SCALES, BIASES)),
    "group": steps(
        ("Reshape", [1, 2, -1]),
        ("InstanceNormalization", SCALES[:2], BIASES[:2]),
        ("Reshape", [1, C, H, W]),
    ),
    "layer": steps(
        ("Transpose", TO_LAST),
        ("LayerNormalization", SCALES, BIASES),
        ("Transpose", TO_FIRST),
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_made_of_means_curves_and_a_product(name):
    net = between_convolutions(NORMS[name], opset=17)
    assert_same_function(net.model(), compiler.import_model(net.model()), net.samples(1))
    assert compiled_snrs(net, count=12)[0] > 18
    in_a_session = [layer.kind for layer in read_network(net.model()).graph.layers]
    assert sum(kind.endswith("Normalization") for kind in in_a_session) == 1


@pytest.mark.parametrize("name", ["bilinear", "transposed 2x2"])
def test_check_names_the_knot_among_the_pieces(name):
    assert compiler.check(between_convolutions(EXACT[name]).model())[1].place == "knot"


def test_an_expanded_gate_stays_a_vector():
    net = between_convolutions(times(steps(("GlobalAveragePool",), ("Expand", [1, C, H, W]))))
    graph = compiler.import_model(net.model())
    assert [layer.kind for layer in graph.layers] == ["Conv", "Pass", "Product", "Conv"]
    assert_same_function(net.model(), graph, net.samples(1))


def test_focus_and_its_convolution_are_one_layer():
    net = Net((1, 3, H, W))
    focus(net)
    net.conv(12, 4)
    (layer,) = compiler.import_model(net.model()).layers
    assert isinstance(layer, Conv)
    assert (layer.kernel, layer.strides) == ((6, 6), (2, 2))


@pytest.mark.parametrize("name", ["bilinear", "crop", "max 2x1", "depth to space", "add a vector"])
def test_after_the_last_trained_layer_it_is_left_to_the_host(name):
    net = Net((1, 3, H, W))
    net.conv(3, C)
    EXACT[name](net)
    assert compiler.check(net.model())[-1].place == "host"
