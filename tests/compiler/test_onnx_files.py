"""ONNX as exporters really write it, and files that are wrong."""

import contextlib
import io
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.graph import Conv, Dense, Operator, evaluate
from tests.compiler.networks import Net, assert_same_function, classifier, run_onnx, snr
from tests.compiler.test_tflite import DATA, INPUTS


def branches(x):
    return {
        f"{name}_branch": helper.make_graph(
            [helper.make_node(op, [x], [name])],
            name,
            [],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)],
        )
        for name, op in (("then", "Relu"), ("else", "Sigmoid"))
    }


def host_types(graph):
    return [layer.op_type for layer in graph.layers if isinstance(layer, Operator)]


@pytest.mark.parametrize("opset", [11, 13, 18, 20])
def test_pytorch_exports_fold_to_layers(opset):
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU6()
            )
            self.head = nn.Sequential(nn.Dropout(), nn.Linear(8 * 3 * 2, 5))

        def forward(self, x):
            x = self.stem(x)
            first, second = x.chunk(2, dim=1)
            x = x + torch.cat([second, first], 1)
            x = nn.functional.avg_pool2d(nn.functional.interpolate(x, scale_factor=2.0), 4)
            return self.head(x.view(x.size(0), -1))

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Network().eval(),
            (torch.zeros(2, 3, 12, 10),),
            file,
            opset_version=opset,
            dynamo=False,
            do_constant_folding=False,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
        )
    graph = compiler.import_model(file.getvalue())
    assert host_types(graph) == ["Reshape"]
    assert sum(isinstance(layer, Conv) for layer in graph.layers) == 2
    assert_same_function(onnx.load_from_string(file.getvalue()), graph, Net().samples(2))


def test_a_keras_export_loses_its_transposes():
    graph = compiler.import_model(DATA / "keras.onnx")
    assert host_types(graph).count("Transpose") == 2  # the input and the output grid
    assert_same_function(DATA / "keras.onnx", graph, INPUTS[:2])


@pytest.mark.parametrize("opset", [9, onnx.defs.onnx_opset_version()])
def test_the_oldest_and_newest_opsets(opset):
    net = classifier()
    reference = net.model()
    net.opset = opset
    assert_same_function(reference, compiler.import_model(net.model()), net.samples(1))


def test_external_data_is_read_from_beside_the_model(tmp_path):
    net = classifier()
    onnx.save(net.model(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert_same_function(net.model(), compiler.import_model(tmp_path / "m.onnx"), net.samples(1))
    with pytest.raises(km.InputError, match="also an input"):
        compiler.compile_model(tmp_path / "m.onnx", net.samples(2)).save(tmp_path / "m.data")
    with pytest.raises(km.FormatError, match="as a path"):
        compiler.import_model((tmp_path / "m.onnx").read_bytes())
    (tmp_path / "m.data").unlink()
    with pytest.raises(km.FormatError, match=r"m\.data"):
        compiler.import_model(tmp_path / "m.onnx")


def test_external_data_outside_the_folder_is_refused(tmp_path):
    (tmp_path / "inner").mkdir()
    onnx.save(classifier().model(), tmp_path / "m.onnx", save_as_external_data=True, location="d")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    for entry in (e for tensor in model.graph.initializer for e in tensor.external_data):
        entry.value = "../d" if entry.key == "location" else entry.value
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(km.FormatError, match="beside the model"):
        compiler.import_model(tmp_path / "inner" / "m.onnx")


@pytest.mark.parametrize("mode", ["u8-asym", "i16-sym", "wo-i8-sym"])
def test_qdq_models_compile_and_keep_their_relus(mode):
    net = classifier()
    samples = net.samples(16)
    model = compiler.quantize_onnx(net.model(), mode, samples)
    assert {verdict.place for verdict in compiler.check(model)} == {"npu"}
    graph = compiler.import_model(model)
    layers = [layer for layer in graph.layers if not isinstance(layer, Operator)]
    assert [type(layer) for layer in layers] == [Conv, Conv, Dense]
    with km.Session(compiler.compile_model(model, samples).nef) as session:
        assert snr(session.run(samples), run_onnx(model, samples)) > 26


def test_an_input_of_bytes_is_taken_as_its_values():
    net = Net((1, 8, 9, 3), dtype=np.uint8)
    net.op("Transpose", perm=[0, 3, 1, 2])
    net.op("Cast", to=TensorProto.FLOAT)
    net.op("Div", 255.0)
    net.conv(3, 4)
    samples = net.random.integers(0, 256, (8, 8, 9, 3), np.uint8)
    with km.Session(compiler.compile_model(net.model(), samples).nef) as session:
        got = session.run(samples.transpose(0, 3, 1, 2).astype(np.float32))
    assert snr(got, run_onnx(net.model(), samples)) > 30


def test_half_precision_becomes_float32():
    net = classifier()
    model = net.model()
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    for tensor in model.graph.initializer:
        halved = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(halved, tensor.name))
    samples = net.samples(8)
    with km.Session(compiler.compile_model(model, samples).nef) as session:
        assert snr(session.run(samples), run_onnx(net.model(), samples)) > 26


def test_unsorted_nodes_functions_and_decided_branches():
    net = Net()
    x = net.conv(3, 4)
    net.op("If", x=net.op("Greater", 5, x=net.op("Size")), **branches(x))
    net.op("Twice", domain="local")
    model = net.model()
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Twice", ["a"], ["b"], body, [helper.make_opsetid("", 13)])
    )
    graph = compiler.import_model(model)
    assert host_types(graph) in ([], ["Identity"])
    assert_same_function(model, graph, net.samples(1))

    net = classifier()
    model = net.model()
    net.nodes.reverse()
    assert_same_function(model, compiler.import_model(net.model()), net.samples(1))


def test_a_branch_that_depends_on_data_stays_on_the_host():
    net = Net()
    x = net.conv(3, 4)
    net.op("If", x=net.op("Greater", 0.0, x=net.op("ReduceMean", x="x", keepdims=0)), **branches(x))
    assert_same_function(net.model(), compiler.import_model(net.model()), net.samples(4))


def test_resizing_infers_every_shape_again():
    net = Net(("batch", 3, "height", "width"))
    net.conv(3, 4, strides=[2, 2])
    with pytest.raises(km.InputError, match=r"\?x3x\?x\?.*--input-shape"):
        compiler.import_model(net.model())
    for shapes in ((1, 3, 20, 14), (3, 20, 14), {"x": (1, 3, 20, 14)}):
        graph = compiler.import_model(net.model(), shapes)
        assert graph.values[graph.outputs[0]].shape == (1, 4, 10, 7)
    smaller = compiler.import_model(graph, (1, 3, 8, 8))
    assert smaller.values[smaller.outputs[0]].shape == (1, 4, 4, 4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": (1, 3, 8, 8)}, "no input 'y'"),
        ((8, 8), "like the model's own"),
        ((1, 3, 0, 8), "positive"),
        ((1, 3, 10**6, 10**6), "elements allowed"),
        ((1, 4, 16, 16), "conv0"),
        ((1, 3, 20, 20), "gemm5"),
    ],
)
def test_a_shape_that_does_not_fit_is_named(shapes, message):
    with pytest.raises(km.Error, match=message):
        compiler.import_model(classifier().model(), shapes)


def test_a_fixed_batch_size_becomes_one():
    net = Net((4, 3, 6, 5), opset=18)
    x = net.conv(3, 2)
    net.op("Max", x, x=net.op("CastLike", x, x=net.constant(0)))
    net.op("Resize", "", "", [4, 2, 12, 10])
    net.op("Reshape", [4, -1])
    net.dense(240, 7)
    samples = net.samples(4)
    with km.Session(compiler.compile_model(net.model(), samples).nef) as session:
        assert snr(session.run(samples), run_onnx(net.model(), [samples], batched=True)) > 28


def test_nodes_can_be_kept_on_the_host():
    net = classifier()
    graph = compiler.import_model(net.model(), keep_on_host=lambda name, _: name == "relu1")
    assert [v.name for v in compiler.check(graph) if v.op_type == "Relu"] == ["relu1"]
    assert_same_function(net.model(), graph, net.samples(1))


def _rename_input(net):
    net.nodes[2].input[0] = "nowhere"


def _loop(net):
    net.nodes[1].input[0] = net.nodes[3].output[0]


def _unknown(net):
    net.nodes[1].op_type = "Frobnicate"


def _nan(net):
    net.constants[2].raw_data = np.full((12, 8, 3, 3), np.nan, np.float32).tobytes()


def _short(net):
    net.constants[2].raw_data = b"1234"


def _stride(net):
    net.nodes[0].attribute.append(helper.make_attribute("strides", [0, 0]))


def _no_weights(net):
    del net.nodes[0].input[1:]


def _wrong_bias(net):
    net.nodes[0].input[2] = net.constant(np.ones(5))


def _twice(net):
    net.nodes[5].output[0] = "x"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_rename_input, "conv2.*nowhere"),
        (_loop, "depends on itself"),
        (_unknown, "relu1.*Frobnicate"),
        (_nan, "conv2.*NaN"),
        (_short, "constant2"),
        (_stride, "conv0.*strides"),
        (_no_weights, "conv0"),
        (_wrong_bias, "conv0.*bias"),
        (_twice, "conv0|gemm5"),
    ],
)
def test_a_malformed_model_names_the_node(damage, message):
    net = classifier()
    damage(net)
    with pytest.raises(km.Error, match=message):
        compiler.import_model(net.model())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04....", "checkpoint"),
        (b"hello", "neither"),
        (classifier().model().SerializeToString()[:999], "cut short"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_other_files_are_named(data, message):
    with pytest.raises(km.FormatError, match=message):
        compiler.import_model(data)


@pytest.mark.parametrize("name", ["keras.onnx", "int8.tflite", "miscellany.tflite"])
@settings(max_examples=settings().max_examples // 2)
@given(
    changes=st.lists(st.tuples(st.integers(0, 30000), st.integers(0, 255)), min_size=1, max_size=9)
)
def test_damaged_files_raise_only_our_errors(name, changes):
    data = bytearray((DATA / name).read_bytes())
    for position, byte in changes:
        data[position * 7919 % len(data)] = byte
    with contextlib.suppress(km.Error):
        assert compiler.import_model(data).outputs


def test_external_data_may_lie_behind_links(tmp_path):
    net, blobs = classifier(), tmp_path / "blobs"
    blobs.mkdir()
    onnx.save(net.model(), blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to((blobs / name).rename(blobs / name[2:]))
    assert_same_function(net.model(), compiler.import_model(tmp_path / "m.onnx"), net.samples(1))


@pytest.mark.parametrize(
    ("opset", "op_type", "mode", "scale"),
    [
        (7, "Upsample", "nearest", 2.0),
        (9, "Upsample", "nearest", 3.0),
        (9, "Upsample", "linear", 2.0),
        (10, "Resize", "linear", 2.0),
        (10, "Resize", "nearest", 1.5),
        (10, "Resize", "nearest", 0.75),
    ],
)
def test_old_resizing_keeps_its_meaning(opset, op_type, mode, scale):
    net, scales = Net((1, 3, 12, 8), opset), [1.0, 1.0, scale, scale]
    net.conv(3, 4)
    net.op(
        op_type, *([scales] * (opset > 7)), mode=mode, **({"scales": scales} if opset == 7 else {})
    )
    net.conv(4, 4)
    assert_same_function(net.model(), compiler.import_model(net.model()), net.samples(1))


def test_an_image_scaler_is_a_scale_and_a_bias():
    old, new = Net(opset=8), Net()
    old.op("ImageScaler", scale=2.0, bias=[0.0, 0.5, -1.0])
    new.op("Add", np.array([0, 0.5, -1]).reshape(3, 1, 1), x=new.op("Mul", 2.0))
    for net in (old, new):
        net.conv(3, 4)
    assert_same_function(new.model(), compiler.import_model(old.model()), new.samples(1))


@pytest.mark.parametrize("flat", [True, False])
def test_sparse_weights_are_read(flat):
    net = Net()
    net.op("Conv", np.maximum(net.weights(4, 3, 3, 3), 0))
    model = net.model()
    dense = onnx.numpy_helper.to_array(model.graph.initializer.pop())
    places = np.flatnonzero(dense) if flat else np.argwhere(dense)
    parts = map(onnx.numpy_helper.from_array, (dense[dense != 0], places), ("constant0", "places"))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dense.shape))
    assert_same_function(net.model(), compiler.import_model(model), net.samples(1))


def test_onnx_runtimes_own_16_bit_quantisation_is_read():
    net, own = Net(), {"domain": "com.microsoft"}
    stored = net.constant(net.random.integers(-999, 999, (4, 3, 3, 3), np.int16))
    net.op("Conv", net.op("DequantizeLinear", 1e-3, np.int16(0), x=stored, **own), x="x")
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        net.op(op_type, 1e-3, np.uint16(0), **own)
    net.conv(4, 2)
    graph, x = compiler.import_model(net.model()), net.samples(1)
    assert [type(layer) for layer in graph.layers] == [Conv, Conv]
    assert snr(evaluate(graph, [x])[graph.outputs[0]], run_onnx(net.model(), x)) > 60


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_rounding_up_adds_no_window_beyond_the_input(device):
    net = Net((1, 1, 5, 6))
    net.op("MaxPool", kernel_shape=[2, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    x = np.linspace(0.1, 0.9, 30, dtype=np.float32).reshape(1, 1, 5, 6)
    with km.Session(net.model(), device=device, calibration=x) as session:
        assert session.outputs[0].shape == (1, 1, 3, 4)
        np.testing.assert_allclose(session.run(x)[0], x[..., ::2, [1, 3, 5, 5]], atol=0.02)


@pytest.mark.parametrize(("side", "product"), [(8000, False), (2800, True)])
def test_constant_folding_has_a_limit(side, product):
    net = Net()
    square = net.op("Expand", [side, side], x=net.constant(1.0))
    for _ in range(2 * product):
        net.op("MatMul", square)
    net.op("Add", net.op("ReduceMean"), x="x")
    with pytest.raises(km.UnsupportedError, match="too many constants"):
        compiler.import_model(net.model())
