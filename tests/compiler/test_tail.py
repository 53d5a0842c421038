"""Where a network is cut, and the tail that gives its own outputs back."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from tests.compiler.networks import Net, classifier, run_onnx, snr
from tests.compiler.test_operators import steps

BINS, CLASSES = 8, 5


def detector(decodes=True):
    """With the head of YOLOv8, whose decoder has a convolution and the grid's size built in."""
    net = Net((1, 3, 16, 16))
    levels = []
    for channels in (3, 8):
        x = net.op("Relu", x=net.conv(channels, 8, strides=[2, 2]))
        net.op("Concat", net.conv(8, CLASSES, 1, x=x), x=net.conv(8, 4 * BINS, 1, x=x), axis=1)
        levels.append(net.op("Reshape", [1, 4 * BINS + CLASSES, -1]))
        net.last = x
    net.op("Concat", levels[1], x=levels[0], axis=2)
    boxes, classes = net.op("Split", [4 * BINS, CLASSES], axis=1, outputs=2)
    if not decodes:
        net.op("Concat", net.op("Sigmoid", x=classes), x=boxes, axis=1)
        return net
    net.op("Transpose", x=net.op("Reshape", [1, 4, BINS, 80], x=boxes), perm=[0, 2, 1, 3])
    weights = np.arange(BINS, dtype=float).reshape(1, BINS, 1, 1)
    net.op("Conv", weights, x=net.op("Softmax", axis=1))
    boxes = net.op("Add", np.arange(80.0), x=net.op("Reshape", [1, 4, 80]))
    net.op("Concat", net.op("Sigmoid", x=classes), x=boxes, axis=1)
    return net


def through_the_tail(net, *outputs):
    """The shapes of the NEF's outputs, after checking the tail's against the source's."""
    model, x = net.model(*outputs), net.samples(1)
    result = compiler.compile_model(model, net.samples(8))
    (quantized,) = result.models.values()
    with km.Session(result.nef) as session:
        own = x if x.shape == session.inputs[0].shape else x.transpose(0, 3, 1, 2)
        arrays = session.run(own)
    tail = onnxruntime.InferenceSession(quantized.tail())
    got = tail.run(None, dict(zip([each.name for each in tail.get_inputs()], arrays, strict=True)))
    assert [each.name for each in tail.get_outputs()] == [x.name for x in model.graph.output]
    for array, expected in zip(got, run_onnx(model, x), strict=True):
        assert array.shape == expected.shape[1:]
        assert snr(array, expected) > 25
    return [array.shape[1:] for array in arrays]


def test_box_decoding_is_in_the_tail_and_boxes_and_classes_are_apart():
    assert through_the_tail(detector()) == [(32, 8, 8), (5, 8, 8), (32, 4, 4), (5, 4, 4)]


def test_without_such_decoding_they_stay_together():
    assert through_the_tail(detector(decodes=False)) == [(37, 8, 8), (37, 4, 4)]


def test_a_tail_gives_the_sources_shapes_even_if_nothing_is_cut():
    assert through_the_tail(classifier()) == [(10, 1, 1)]
    net = Net()
    net.conv(3, 4)
    assert through_the_tail(net) == [(4, 12, 10)]


def test_every_output_keeps_its_index():
    net = Net()
    first, same = net.conv(3, 4), net.op("Identity")
    outputs = net.op("Identity", x="x"), first, same, net.conv(4, 2, x=first)
    assert [shape[0] for shape in through_the_tail(net, *outputs)] == [3, 4, 4, 2]


def test_a_tail_that_reads_the_input_gets_it_as_the_last_output():
    net = Net((1, 12, 10, 3))
    net.conv(3, 1, x=net.op("Transpose", perm=[0, 3, 1, 2]))
    net.op("Mul", net.op("Transpose", x=net.op("Sigmoid"), perm=[0, 2, 3, 1]), x="x")
    assert through_the_tail(net) == [(1, 12, 10), (3, 12, 10)]


@pytest.mark.parametrize(
    "last", [("Pad", [0, 0, 1, 1] * 2), ("AveragePool", {"kernel_shape": [2, 2]})]
)
def test_a_window_after_a_host_operator_is_no_trained_layer(last):
    net = Net()
    net.conv(3, 4)
    steps(("Softmax", {"axis": 1}), last)(net)
    assert through_the_tail(net) == [(4, 12, 10)]


TILE_ROWS, SHUFFLE = ("Tile", [1, 1, 2, 1]), ("Gather", [0, 2, 3, 1], {"axis": 1})


@pytest.mark.parametrize(("last", "shape"), [
    ([("Tile", [1, 2, 1, 1]), ("Transpose", {"perm": [0, 2, 1, 3]})], (4, 1, 1)),
    ([TILE_ROWS, SHUFFLE], (4, 2, 1)),
    ([TILE_ROWS, SHUFFLE, TILE_ROWS, ("Slice", [2], [4], [2], [2])], (4, 2, 1)),
    ([("Gather", [0], {"axis": 2}), TILE_ROWS], (4, 1, 1)),
])  # fmt: skip
def test_moves_at_the_end_leave_the_output_that_programs_expect(last, shape):
    """The shapes are those of the released compiler."""
    net = Net((1, 3, 4, 6))
    net.conv(3, 4, (4, 6), pads=[0] * 4)
    steps(*last)(net)
    assert through_the_tail(net) == [shape]


@pytest.mark.parametrize("last", [("Slice", [0], [11], [2]), ("Resize", "", [1, 1, 0.5, 0.5])])
def test_cropping_and_shrinking_at_the_end_are_left_to_the_tail(last):
    net = Net()
    net.conv(3, 4)
    steps(last)(net)
    assert through_the_tail(net) == [(4, 12, 10)]


def test_nothing_returns_to_the_chip_in_the_tail():
    """There, a large mean or a pool is made of convolutions, which a NEF could not leave out."""
    net = Net((1, 3, 24, 24))
    x = net.conv(3, 4)
    chances = net.op("Softmax", axis=1)
    mean = net.op("ReduceMean", axes=[2, 3])
    pooled = net.op("AveragePool", x=net.op("Add", chances, x=x), kernel_shape=[2, 2])
    assert through_the_tail(net, mean, pooled) == [(4, 24, 24)]


def test_an_expanded_mean_is_added_on_the_chip():
    net = Net()
    x = net.conv(3, 4)
    net.op("Add", x, x=net.op("Expand", [1, 4, 12, 10], x=net.op("GlobalAveragePool")))
    assert through_the_tail(net) == [(4, 12, 10)]


def test_a_trained_convolution_after_a_softmax_is_no_tail():
    net = Net()
    net.conv(3, BINS)
    net.conv(BINS, 1, 1, x=net.op("Softmax", axis=1))
    with pytest.raises(km.UnsupportedError, match="softmax1"):
        compiler.compile_model(net.model(), net.samples(2))


def test_another_input_shape_leaves_out_a_tail_that_objects(tmp_path):
    model, options = detector().model(), compiler.CompileOptions(input_shapes=(1, 3, 24, 16))
    assert compiler.check_model(model, options).problem is None
    with pytest.warns(UserWarning, match="tail does not fit"):
        result = compiler.compile_model(model, Net((1, 3, 24, 16)).samples(2), options)
    shapes = [tensor.shape[1:] for tensor in km.load(result.nef).models[0].outputs]
    assert shapes == [(32, 12, 8), (5, 12, 8), (32, 6, 4), (5, 6, 4)]
    with pytest.raises(km.InputError, match=r"reshape\d+.*--end-at"):
        result.models[32768].tail()
    result.save(tmp_path / "m.nef")
    with pytest.raises(km.InputError, match="description has no tail"):
        km.Session(tmp_path / "m.nef", source_outputs=True)


def test_the_commands_write_the_tail_and_end_at_nodes(kneron, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = detector()
    onnx.save(net.model(), "m.onnx")
    np.save("x.npy", net.samples(2))
    kneron("compile", "m.onnx", "--calibration", "x.npy", "-o", "m.nef", "--tail", "t.onnx")
    onnx.checker.check_model("t.onnx", full_check=True)
    report = json.loads(kneron("check", "m.onnx", "--end-at", "relu1", "--json").stdout)
    assert [node["name"] for node in report["nodes"]] == ["conv0", "relu1"]
    assert "did you mean 'relu1'" in kneron("check", "m.onnx", "--end-at", "rulu1", status=1).stderr
    clash = ("compile", "m.onnx", "--calibration", "x.npy", "-o", "m.nef", "--tail")
    for name in ("m.onnx", "m.nef"):
        kneron(*clash, name, status=1)
