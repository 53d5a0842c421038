"""The flows and the editor. ONNX Runtime says what each result computes."""

import numpy as np
import onnx
import onnxslim
import pytest

import kneron_mdl as km
from kneron_mdl.vendor_api import ktc
from kneron_mdl.vendor_api.ktc import kneronnxopt
from tests.compiler.test_tflite import DATA, INPUTS, expected
from tests.runtime.networks import Net, reference
from tests.vendor_api.ktc.models import UNSEEN, assert_close, classifier, finished

editor = ktc.onnx_optimizer
WANTED = reference(classifier(), UNSEEN)


def kinds(model):
    return [node.op_type for node in model.graph.node]


def names(values):
    return [each.name for each in values]


def run(model, *inputs):
    onnx.checker.check_model(model, full_check=True)
    return reference(model, *inputs or [UNSEEN])


def inner(name):
    model = classifier()
    model.graph.output.add(name=name)
    return reference(model, UNSEEN)[-1]


def with_batch_norm(shape=("n", 3, 8, 12)):
    net = Net(shape)
    operands = [net.constant(net.rng.uniform(0.5, 1, 4).astype(np.float32)) for _ in range(4)]
    normal = net.node("BatchNormalization", "bn", net.conv("conv", "x", 3, 4), *operands)
    return finished(net, net.node("Relu", "y", net.node("Identity", "same", normal)))


@pytest.mark.parametrize(
    "flow", [kneronnxopt.optimize, editor.onnx2onnx_flow, editor.torch_exported_onnx_flow]
)
def test_flows_fuse_and_fix_the_batch_size(flow):
    model = with_batch_norm()
    result = flow(model)
    assert model == with_batch_norm()
    assert kinds(result) == ["Conv", "Relu"]
    assert [x.dim_value for x in result.graph.output[0].type.tensor_type.shape.dim] == [1, 4, 8, 12]
    assert_close(run(result), run(model), 1e-5)
    assert "BatchNormalization" in kinds(flow(model, disable_fuse_bn=True))


@pytest.mark.parametrize("text", ["x:1,3,4,6", "1, 3, 4, 6"])
def test_overwrite_input_shapes(text):
    result = kneronnxopt.optimize(classifier(), overwrite_input_shapes=[text])
    assert run(result, UNSEEN[..., :4, :6])[0].shape == (1, 6, 4, 6)


def test_half_precision_becomes_single():
    half = classifier()
    for each in half.graph.initializer:
        weights = onnx.numpy_helper.to_array(each).astype(np.float16)
        each.CopyFrom(onnx.numpy_helper.from_array(weights, each.name))
    for each in (*half.graph.input, *half.graph.value_info, *half.graph.output):
        each.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    assert_close(run(kneronnxopt.optimize(half)), WANTED, 0.01)


def test_a_simplification_that_goes_wrong_is_dropped(monkeypatch):
    monkeypatch.setattr(onnxslim, "slim", lambda *_, **__: classifier(seed=1))
    with pytest.warns(UserWarning, match="changed its results"):
        assert kneronnxopt.optimize(classifier()) == classifier()


def test_bgr_norm_and_eliminate_tail():
    model = editor.onnx2onnx_flow(classifier(), bgr=True, norm=True)
    assert_close(run(model, UNSEEN[:, ::-1] - 0.5), WANTED, 1e-5)
    model = editor.onnx2onnx_flow(classifier(), eliminate_tail=True)
    assert_close(run(model), [WANTED[0], inner("mean")], 1e-5)


@pytest.mark.parametrize("name", ["float", "int8"])
@pytest.mark.parametrize("release_mode", [True, False])
def test_tflite(name, release_mode):
    def laid_out(x):
        return x.transpose(0, 3, 1, 2) if release_mode and x.ndim == 4 else x

    model = editor.tflite2onnx_flow(DATA / f"{name}.tflite", release_mode)
    wanted = [laid_out(x[:, 0]) for x in expected(name)]
    assert_close(run(model, laid_out(INPUTS[:3])), wanted, 1e-4 if name == "float" else 0.15)
    assert (kinds(model)[0] == "Transpose") != release_mode


def test_cutting_leaves_outputs_in_their_places_and_no_unused_weights():
    model = editor.cut_graph_from_nodes(classifier(), ["mean"])
    assert_close(run(model), [WANTED[0], inner("second")], 1e-6)
    model = editor.remove_nodes_with_types(classifier(), ["Softmax"])
    assert names(model.graph.output) == ["map", "flat"]
    model = editor.cut_graph_from_nodes(classifier(), ["second"])
    assert (names(model.graph.output), len(model.graph.initializer)) == (["map"], 4)


def test_deleting_nodes_makes_new_inputs():
    model = editor.delete_nodes(classifier(), ["first"])
    assert names(editor.delete_inputs(model, ["x"]).graph.input) == ["first"]
    assert_close(run(model, inner("first")), WANTED, 1e-6)
    assert_close(run(editor.delete_outputs(classifier(), ["map"])), WANTED[1:], 1e-6)


@pytest.mark.parametrize("add", [editor.add_conv_after, editor.add_bn_after])
def test_added_nodes_change_nothing(add):
    model = add(classifier(), ["x", "relu", "relu", "map"])
    assert len(model.graph.node) == len(classifier().graph.node) + 4
    assert names(model.graph.output) == ["map", "scores"]
    assert_close(run(model), WANTED, 1e-5)


def test_pixel_modify_works_in_place():
    editor.pixel_modify(model := classifier(), [2, 3, 4], [0.5, 0, -0.5])
    scale, bias = np.float32([[2, 3, 4], [0.5, 0, -0.5]])[:, :, None, None]
    assert_close(run(model, (UNSEEN - bias) / scale), WANTED, 1e-5)


def test_renaming_and_reshaping():
    model = editor.rename_output(classifier(), "map", "heat")
    assert names(model.graph.output) == ["heat", "scores"]
    editor.change_input_output_shapes(model, {"x": [1, 3, 4, 6]})
    assert [x.dim_value for x in model.graph.output[0].type.tensor_type.shape.dim] == [1, 6, 4, 6]
    assert run(model, UNSEEN[..., :4, :6])[0].shape == (1, 6, 4, 6)


def test_opsets_only_go_up():
    old = classifier()
    old.opset_import[0].version = 9
    for given, version in ((old, 11), (classifier(), 13)):
        model = editor.convert_opset_9_to_11(given)
        assert model.opset_import[0].version == version
        assert_close(run(model), WANTED, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: editor.delete_nodes(m, ["absent"]), "no node 'absent'"),
        (lambda m: editor.delete_nodes(m, "first"), "give a list"),
        (lambda m: editor.cut_graph_from_nodes(m, ["first"]), "nothing would be left"),
        (lambda m: editor.rename_output(m, "map", "relu"), "already has a value"),
        (lambda m: editor.pixel_modify(m, [1, 1], [0, 0]), "3 channels"),
        (lambda m: editor.add_bn_after(m, ["absent"]), "no value 'absent'"),
        (lambda m: editor.onnx2onnx_flow(m, rgba2yynn=True), "RAW8"),
        (lambda m: kneronnxopt.optimize(m, overwrite_input_shapes=["x:a"]), "reads like"),
        (lambda m: editor.tflite2onnx_flow(DATA / "keras.onnx"), "ONNX"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(call, message):
    model = classifier()
    with pytest.raises(km.Error, match=message):
        call(model)
    assert model == classifier()
