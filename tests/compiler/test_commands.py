import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.cli import demo
from kneron_mdl.dram_formats import Preprocessing
from tests.compiler.networks import Net, classifier, run_onnx, snr
from tests.compiler.test_tflite import DATA


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A folder with m.onnx, which ends in a softmax, inputs.npy and pictures/."""
    monkeypatch.chdir(tmp_path)
    net = classifier()
    net.logits = net.model()
    net.op("Softmax")
    onnx.save(net.model(), "m.onnx")
    net.inputs = net.samples(12)
    np.save("inputs.npy", net.inputs)
    (tmp_path / "pictures" / "more").mkdir(parents=True)
    net.pixels = np.rint(127.5 + 127.5 * net.inputs).astype(np.uint8)
    for index, pixels in enumerate(net.pixels):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(
            f"pictures/{'more/' * (index % 2)}{index}.PNG"
        )
    return net


def each(*channels):
    return np.reshape(channels, (3, 1, 1))


def compile_(kneron, *more, model="m.onnx", data="inputs.npy", status=0):
    return kneron("compile", model, "--calibration", data, "-o", "out.nef", *more, status=status)


def test_compile_cuts_the_softmax_and_is_repeatable(files, kneron, tmp_path):
    result = compile_(kneron, "--target", "kl520")
    assert "softmax6" in result.stdout
    assert "Calibrating: 12/12" in result.stderr
    first = (tmp_path / "out.nef").read_bytes()
    kneron("validate", "out.nef")
    with km.Session("out.nef") as session:
        assert snr(session.run(files.inputs), run_onnx(files.logits, files.inputs)) > 28
    (model,) = json.loads(compile_(kneron, "--json").stdout)["models"]
    assert (tmp_path / "out.nef").read_bytes() == first
    assert [layer["name"] for layer in model["layers"]] == ["conv0", "conv2", "gemm5"]
    assert model["outputs"][0]["feeds"] == ["softmax6_0"]


@pytest.mark.parametrize(
    ("normalize", "flags", "to_input"),
    [
        ("kneron", [], lambda p: p / 256 - 0.5),
        ("tensorflow", [], lambda p: p / 128 - 1),
        ("yolo", [], lambda p: p / 256),
        (
            "kneron",
            ["--mean", "0.5,0.49,0.51", "--std", "0.2,0.3,0.4"],
            lambda p: (p / 255 - each(0.5, 0.49, 0.51)) / each(0.2, 0.3, 0.4),
        ),
        ("kneron", ["--mean", "127.5", "--std", "127.5"], lambda p: p / 127.5 - 1),
        ("kneron", ["--std", "255"], lambda p: p / 255),
        ("yolo", ["--mean", "0", "--std", "1"], lambda p: 1.0 * p),
    ],
)
def test_pictures_go_through_the_devices_preprocessing(files, kneron, normalize, flags, to_input):
    compile_(
        kneron, "--normalize", normalize, "--image-format", "rgba8888", *flags, data="pictures"
    )
    options = Preprocessing(image_format="rgba8888", normalize=normalize)
    with km.Session("out.nef") as session:
        got = [
            session.run_pictures(x.transpose(1, 2, 0), preprocessing=options) for x in files.pixels
        ]
    assert snr(got, run_onnx(files.logits, to_input(files.pixels).astype(np.float32))) > 24


def test_a_file_that_states_its_scaling_needs_no_options(files):
    (quantized,) = compiler.compile_model(DATA / "int8.tflite", "pictures").models.values()
    assert quantized.normalization == "(pixel - 0) / 255"
    net = Net((1, 3, 16, 16), dtype=np.uint8)
    net.op("DequantizeLinear", 0.02, np.uint8(100))
    net.conv(3, 4)
    (of_bytes,) = compiler.compile_model(net.model(), "pictures").models.values()
    assert of_bytes.normalization == "(pixel - 100) / 50"
    onnx.helper.set_model_props(files.logits, {"kneron_mdl.input_radix": "7"})
    (exported,) = compiler.compile_model(files.logits, "pictures").models.values()
    assert (exported.preprocessing.normalize, exported.normalization) == ("tensorflow", None)


def test_mean_and_std_add_no_layer_and_apply_to_arrays_too(files):
    options = compiler.CompileOptions(mean=(0.485, 0.456, 0.406), std=0.5)
    result = compiler.compile_model("m.onnx", files.inputs, options)
    assert next(layer.name for layer in result.models[32768].graph.layers) == "conv0"
    device_values = (files.inputs * 0.5 + each(*options.mean)) * 255 / 256 - 0.5
    with km.Session(result.nef) as session:
        assert snr(session.run(device_values), run_onnx(files.logits, files.inputs)) > 18


def test_several_models_and_an_earlier_end(files, kneron):
    compile_(
        kneron,
        "m.onnx",
        "--model-id",
        "7",
        "--model-id",
        "0x10",
        "--end-at",
        "relu3_0",
        "--input-shape",
        "x=1x3x16x16",
    )
    assert [(m.id, m.outputs[0].shape) for m in km.load("out.nef").models] == [
        (7, (1, 12, 8, 8)),
        (16, (1, 12, 8, 8)),
    ]
    compile_(kneron, "m.onnx", "--model-id", "7", status=2)


def test_outputs_keep_their_order_through_a_shared_tail():
    net = Net()
    first, second, third = (net.conv(3, channels, x="x") for channels in (2, 5, 4))
    flat = [net.op("Flatten", x=x) for x in (third, first)]
    boxes = net.op("Sigmoid", x=net.op("Concat", flat[1], x=flat[0], axis=1))
    result = compiler.compile_model(
        net.model(second, boxes, net.op("Softmax", x=second)), net.samples(4)
    )
    assert [tensor.shape[1] for tensor in km.load(result.nef).models[0].outputs] == [5, 4, 2]
    assert [verdict.op_type for verdict in result.models[32768].cut] == [
        "Concat",
        "Sigmoid",
        "Softmax",
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: [n.conv(3, 4), n.op("Floor"), n.op("Relu"), n.conv(4, 4)], "floor1 (Floor)"),
        (lambda n: [n.conv(3, 4), n.conv(4, 5000, 1)], "conv1 (Conv)"),
        (lambda n: [n.conv(3, 4), n.op("Warp", domain="x.y"), n.conv(4, 4)], "warp1 (Warp)"),
        (lambda n: [n.op("Softmax")], "softmax0"),
        (lambda n: [n.op("Identity")], "computes nothing"),
    ],
)
def test_an_unsupported_model_names_the_node_and_writes_nothing(
    files, kneron, tmp_path, build, message
):
    net = Net((1, 3, 16, 16))
    build(net)
    onnx.save(net.model(), "bad.onnx")
    assert message in compile_(kneron, model="bad.onnx", status=1).stderr
    assert not (tmp_path / "out.nef").exists()
    report = json.loads(kneron("check", "bad.onnx", "--json").stdout)
    assert not report["compiles"]
    assert message in report["problem"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[..., :5], "(N, 3, 16, 16)"),
        (lambda x: x[:0], "no inputs"),
        (lambda x: x.astype(np.uint8), "holds uint8"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x * 1e30, "overflows"),
    ],
)
def test_wrong_calibration_arrays(files, kneron, change, message):
    np.save("wrong.npy", change(files.inputs))
    assert message in compile_(kneron, data="wrong.npy", status=1).stderr


def test_wrong_folders_and_options(files, kneron, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no pictures" in compile_(kneron, data="empty", status=1).stderr
    assert "missing" in compile_(kneron, data="missing", status=1).stderr
    assert "KL720 only" in compile_(kneron, "--target", "KL730", status=1).stderr
    assert "1 or 3" in compile_(kneron, "--mean", "1,2", status=1).stderr
    assert "positive" in compile_(kneron, "--std", "0", status=1).stderr
    assert "also an input" in compile_(kneron, "-o", "m.onnx", status=1).stderr
    assert (
        "also an input"
        in compile_(kneron, "-o", "pictures/0.PNG", data="pictures", status=1).stderr
    )
    (tmp_path / "pictures" / "broken.jpg").write_bytes(b"no picture")
    (tmp_path / "pictures" / "._hidden.jpg").write_bytes(b"no picture")
    result = compile_(kneron, data="pictures")
    assert "1 of the calibration pictures" in result.stderr
    assert "12 input(s)" in result.stdout


def test_check_lists_each_node_and_shows_names_safely(files, kneron):
    files.nodes[0].name = "first\x1b[2J"
    onnx.save(files.model(), "m.onnx")
    text = kneron("check", "m.onnx").stdout
    assert "\x1b" not in text
    assert "6 on the NPU, 0 in the firmware, 1 on the host" in text
    assert "\x1b" not in compile_(kneron, "--layers").stdout


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize(
    ("mode", "stored", "least"),
    [
        ("u8-asym", np.uint8, 30),
        ("i16-sym", np.int16, 70),
        ("wo-i8-sym", np.int8, 38),
        ("wo-i16-sym", np.int16, 80),
    ],
)
def test_quantize_writes_standard_onnx(files, kneron, batch, mode, stored, least):
    files.logits.graph.input[0].CopyFrom(
        onnx.helper.make_tensor_value_info("x", 1, (batch, 3, 16, 16))
    )
    files.logits.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, (batch, 10)))
    onnx.save(files.logits, "m.onnx")
    kneron("quantize", "m.onnx", "--mode", mode, "--calibration", "inputs.npy", "-o", "q.onnx")
    model = onnx.load("q.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert ("QuantizeLinear" in {node.op_type for node in model.graph.node}) != mode.startswith(
        "wo"
    )
    if stored == np.uint8 and onnxruntime.__version__.startswith("1.20."):
        stored = np.int8  # it runs no others with a scale for each channel
    assert {
        onnx.numpy_helper.to_array(x).dtype for x in model.graph.initializer if len(x.dims) > 1
    } == {np.dtype(stored)}
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == (
        "" if batch == 1 else batch
    )
    assert snr(run_onnx(model, files.inputs), run_onnx(files.logits, files.inputs)) > least


def test_quantize_takes_pictures_and_needs_data_for_activations(files, kneron):
    assert "needs calibration" in kneron("quantize", "m.onnx", "-o", "q.onnx", status=1).stderr
    kneron(
        "quantize",
        "m.onnx",
        "-o",
        "q.onnx",
        "--calibration",
        "pictures",
        "--mean",
        "0.5",
        "--std",
        "0.5",
    )
    assert snr(run_onnx("q.onnx", files.inputs), run_onnx("m.onnx", files.inputs)) > 25


def test_the_demo_recognises_its_picture_and_saves_working_files(kneron, tmp_path):
    lines = kneron("demo", "--save", tmp_path).stdout.splitlines()
    assert "Ankle boot" in next(line for line in lines if "%  #" in line)
    kneron("validate", tmp_path / demo.MODEL)
    kneron("demo", "--save", tmp_path)
    (tmp_path / demo.LABELS).write_text("mine")
    assert "exists already" in kneron("demo", "--save", tmp_path, status=1).stderr


def test_without_the_extras_the_demo_runs_and_compile_says_what_to_install():
    script = """
import sys
sys.modules.update(onnx=None, onnxruntime=None, torch=None)
import kneron_mdl.compiler
from kneron_mdl.cli import cli
cli(["demo"], standalone_mode=False)
cli(["compile", "m.onnx", "--calibration", "data", "-o", "out.nef"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Ankle boot" in result.stdout
    assert result.returncode == 1
    assert 'pip install ".[compile]"' in result.stderr
