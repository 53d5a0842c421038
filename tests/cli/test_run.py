import io
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl.dram_formats import Frame, read_picture
from kneron_mdl.parser import build_nef, new_model
from kneron_mdl.postprocess import DETECTORS
from kneron_mdl.runtime import devices
from kneron_mdl.runtime.providers import DeviceResult, LoadedModel
from tests.cli.models import (
    COLOURS,
    colour_classifier,
    float_classifier,
    save_cells,
    save_colour,
)
from tests.runtime.networks import Net

SHAPE = (1, 3, 32, 32)


@pytest.fixture
def blue(tmp_path):
    return save_colour(tmp_path / "blue.png", "blue")


def saved(path, array):
    np.save(path, array)
    return path


def test_it_says_what_it_chose_and_prints_small_outputs_whole(kneron, classifier, blue):
    result = kneron("run", classifier, blue, "--raw")
    assert "40x30 to 32x32 (rgb565, resize stretch, normalize kneron)" in result.stdout
    # Blue is (-128, -128, 120) after RGB565, and each weight is a quarter.
    assert result.stdout.endswith("  -30, -30, 94, 30, 30, -94\n")
    assert not result.stderr


def test_labels_and_softmax(kneron, classifier, blue, tmp_path):
    names = tmp_path / "names.txt"
    names.write_text("\r\n".join(COLOURS).replace("blue", "bl\x1b[2Jue"), encoding="utf-16")
    lines = kneron("run", classifier, blue, "--labels", names, "--softmax", "--top", 2).stdout
    powers = np.exp(np.array([-30, -30, 94, 30, 30, -94]) / 16)
    assert lines.splitlines()[-2:] == [
        f"  class 2: {powers[2] / powers.sum():.6f}  bl\\x1b[2Jue",
        f"  class 3: {powers[3] / powers.sum():.6f}  cyan",
    ]
    names.write_text("one\ntwo")
    assert (
        "2 class names, but the model has 6"
        in kneron("run", classifier, blue, "--labels", names).stderr
    )


def test_large_outputs_are_summarised(kneron, detector, blue):
    assert "  min -3.9375, max 0.5, mean " in kneron("run", detector, blue).stdout


def test_a_vector_beside_other_outputs_is_called_classes_only_on_request(kneron, tmp_path):
    net = Net((1, 40))
    outputs = net.node("Relu", "marks", "x"), net.node("Neg", "scores", "x")
    x = saved(tmp_path / "x.npy", np.arange(40, dtype=np.float32))
    for count in (1, 2):
        (tmp_path / f"{count}.onnx").write_bytes(net.model(*outputs[:count]).SerializeToString())
    assert "  class 39: 39\n" in kneron("run", tmp_path / "1.onnx", x).stdout
    assert "  class 39: 39\n" in kneron("run", tmp_path / "2.onnx", x, "--top", 1).stdout
    shown = kneron("run", tmp_path / "2.onnx", x).stdout
    assert "  min 0, max 39 at 39, mean 19.5\n" in shown
    assert "class" not in shown


def test_arrays_skip_the_preprocessing(kneron, classifier, tmp_path):
    q = np.random.default_rng(0).integers(-128, 128, SHAPE)
    with km.Session(classifier) as session:
        raw, real = session.run_raw(q.astype(np.int8))[0], session.run(q / 256)[0]
    for array in (q, q / 256, q[0].astype(">i2"), np.asfortranarray(q / 256, np.float16)):
        source = saved(tmp_path / "x.npy", array)
        for options, expected in ((["--raw"], raw), ([], real)):
            kneron("run", classifier, source, "--out", tmp_path / "out", *options)
            np.testing.assert_array_equal(
                np.load(tmp_path / "out/output_0.npy"), expected, strict=True
            )


def test_a_batch_and_several_pictures(kneron, classifier, blue, tmp_path):
    batch = np.array([COLOURS["green"], COLOURS["cyan"]])[:, :, None, None] / 256 - 0.5
    source = saved(tmp_path / "x.npy", np.broadcast_to(batch, (2, *SHAPE[1:])))
    shown = kneron("run", classifier, source, blue, "--json", "--out", tmp_path / "out").stdout
    results = [json.loads(line) for line in shown.splitlines()]
    assert [result["outputs"][0]["top"][0]["class"] for result in results] == [1, 3, 2]
    assert np.load(tmp_path / "out/0000_x/output_0.npy").shape == (2, 6, 1, 1)
    assert np.load(tmp_path / "out/0001_blue/output_0.npy").argmax() == 2


@pytest.mark.parametrize("image_format", ["rgb565", "rgba8888", "raw8", "yuyv"])
def test_a_headerless_file_equals_its_picture(kneron, classifier, tmp_path, image_format):
    picture = save_colour(tmp_path / "p.png", (200, 90, 17))
    headerless = tmp_path / "p.bin"
    headerless.write_bytes(Frame.from_rgb(read_picture(picture), image_format).data)
    options = "--image-format", image_format, "--raw"
    expected = kneron("run", classifier, picture, *options).stdout.splitlines()[-1]
    assert kneron("run", classifier, headerless, "--size", "40x30", *options).stdout.endswith(
        f"{expected}\n"
    )


def test_boxes_are_in_picture_pixels_and_drawn(kneron, detector, tmp_path):
    picture = save_cells(tmp_path / "cells.png", {(1, 2): "red", (3, 0): "green"})
    shown = kneron(
        "run", detector, picture, "--post", "yolox", "--draw", tmp_path / "out.png"
    ).stdout
    assert "2 box(es)" in shown
    boxes = {line.split(":")[0].strip(): line.split("(")[1] for line in shown.splitlines()[-2:]}
    assert boxes == {"class 0": "16, 32, 32, 48)", "class 1": "48, 0, 64, 16)"}
    assert (read_picture(tmp_path / "out.png") != read_picture(picture)).any()


def test_every_detector_is_offered(kneron):
    assert "|".join(["softmax", *DETECTORS]) in kneron("run", "--help").stdout


def test_hints_from_the_radix(kneron, classifier, blue):
    assert (
        "radix 8 suits --normalize kneron"
        in kneron("run", classifier, blue, "--normalize", "yolo").stderr
    )
    classifier.write_bytes(colour_classifier(input_radix=7))
    assert "sub128-div2 for -0.5..0.5" in kneron("run", classifier, blue).stderr
    assert not kneron("run", classifier, blue, "--normalize", "tensorflow").stderr
    classifier.write_bytes(colour_classifier(input_radix=5))
    assert "give a .npy of floats" in kneron("run", classifier, blue).stderr


def test_a_source_model(kneron, blue, tmp_path):
    source = tmp_path / "colours.onnx"
    source.write_bytes(float_classifier())
    array = saved(tmp_path / "x.npy", np.full(SHAPE[1:], 0.25, np.float32))
    assert kneron("run", source, array, "--device", "cpu").stdout.endswith("-1, -1, -1, 1, 1, 1\n")
    assert "  class 2: " in kneron("run", source, blue, "--device", "cpu", "--top", 1).stdout
    options = "--calibration", tmp_path, "--top", 1
    assert re.search(r"on sim.*class 2: ", kneron("run", source, blue, *options).stdout, re.S)
    assert "compiled" in kneron("run", source, blue, "--device", "cpu", "--raw", status=1).stderr


def test_a_picture_and_an_array_for_two_inputs(kneron, blue, tmp_path, monkeypatch):
    class Echo(LoadedModel):
        def run_buffers(self, buffers, timeout=None):
            return DeviceResult(buffers)

        def close(self):
            pass

    shapes = (1, 3, 2, 2), (1, 2, 1, 1)
    tensors = [km.Tensor(f"t{i}", shape, "16W1C8B", (8,), (1.0,)) for i, shape in enumerate(shapes)]
    source = tmp_path / "two.nef"
    source.write_bytes(build_nef([new_model("KL720", bytes(16), bytes(16), tensors, tensors)]))
    provider = SimpleNamespace(list_devices=list, open=lambda *_: Echo())
    monkeypatch.setitem(devices._registered, "echo", provider)
    array = saved(tmp_path / "x.npy", [0.25, -0.125])
    shown = kneron("run", source, blue, array, "--raw", "--device", "echo").stdout.splitlines()
    assert shown[-3] == "  " + ", ".join(["-128"] * 8 + ["120"] * 4)
    assert shown[-1] == "  64, -32"
    assert "has 2 inputs" in kneron("run", source, blue, "--device", "echo", status=1).stderr


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        stream, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.zeros((1, 3, 32, 31)), "has the shape (1, 3, 32, 31), but (1, 3, 32, 32)"),
        (np.zeros((1, 32, 32, 3)), "seems to be NHWC"),
        (np.zeros((0, 3, 32, 32)), "has the shape (0, 3"),
        (np.float32(1), "has the shape ()"),
        (np.full(SHAPE, np.nan), "NaN"),
        (np.full(SHAPE, 200, np.uint8), "-128 to 127"),
        (np.zeros(SHAPE, complex), "holds complex128"),
        (np.zeros(SHAPE, bool), "holds bool"),
        (np.array([{}], object), "Python objects"),
        (npy_header((1 << 40, 3, 32, 32)), "cut short"),
        (npy_header((1 << 62, 1 << 62)), "cut short"),
        (npy_header(SHAPE)[:30], "damaged"),
        (b"PK\3\4", "numpy.save"),
        (b"", "not a .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays(kneron, classifier, tmp_path, content, message):
    path = tmp_path / "x.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    assert message in kneron("run", classifier, path, "--out", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.png", 1, "No such file"),
        (".", 1, "is a folder"),
        ("frame.bin", 1, "give --size WxH"),
        ("frame.bin --size 4x4", 1, "has 100 bytes, but a 4x4 rgb565 image has 32"),
        ("frame.bin --size 99999999x99999999", 1, "has 100 bytes"),
        ("frame.bin --size 5x10 --image-format yuyv", 1, "must be even"),
        ("frame.bin --size 0x10", 1, "size 0x10"),
        ("frame.bin --size wide", 2, "WxH"),
        ("blue.png --model 8", 1, "its ids are 7"),
        ("blue.png --resize none", 1, "40x30 but the model takes 32x32"),
        ("blue.png --crop 30,0,20,20", 1, "outside the 40x30 picture"),
        ("blue.png --image-format jpeg", 2, "unknown image format"),
        ("blue.png --image-format yuv420", 1, "KL520 does not take"),
        ("blue.png --post yolox", 1, "outputs are vectors"),
        ("blue.png --draw out.png", 2, "--post"),
        ("blue.png --post yolox --draw blue.png", 1, "also an input"),
        ("blue.png --out frame.bin", 1, "cannot write"),
        ("blue.png --device toaster", 1, "toaster"),
    ],
)
def test_bad_use(kneron, classifier, blue, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "frame.bin").write_bytes(bytes(100))
    assert message in kneron("run", classifier, *arguments.split(), status=status).stderr


def test_an_input_is_never_overwritten(kneron, classifier, tmp_path):
    source = saved(tmp_path / "output_0.npy", np.zeros(SHAPE))
    assert "also an input" in kneron("run", classifier, source, "--out", tmp_path, status=1).stderr
    assert np.load(source).shape == SHAPE


def test_a_plain_run_imports_nothing_heavy(classifier, blue):
    code = (
        "import sys; from kneron_mdl.cli import cli; cli(sys.argv[1:], standalone_mode=False); "
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, "run", classifier, blue]
    modules = set(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    )
    assert "PIL" in modules
    heavy = {"rich", "asyncio", "onnx", "cv2", "sqlite3", "serial", "kneron_mdl.compiler"}
    assert not modules & (heavy | {"importlib.metadata", "PIL.TiffImagePlugin", "PIL.ImageDraw"})


def test_floats_that_were_not_normalised_get_a_warning(kneron, classifier, tmp_path):
    pixels = np.linspace(0, 255, np.prod(SHAPE)).reshape(SHAPE)
    result = kneron("run", classifier, saved(tmp_path / "x.npy", pixels))
    assert "far outside the tensor's range of -0.5 to 0.5" in result.stderr
    assert not kneron("run", classifier, saved(tmp_path / "x.npy", pixels / 255 - 0.5)).stderr


def test_an_archive_of_arrays_is_not_taken_for_a_picture(kneron, classifier, tmp_path):
    np.savez(tmp_path / "x.npz", np.zeros(SHAPE))
    result = kneron("run", classifier, tmp_path / "x.npz", status=1)
    assert "save one array with numpy.save" in result.stderr


def test_long_names_and_escape_codes_do_not_stop_a_run(kneron, classifier, blue, tmp_path):
    names = ["\u732b" * 83 + ".png", "\U0001f408" * 62 + ".png", "x\x1b]0;T\x07.png"]
    paths = [tmp_path / name for name in names[: 2 if sys.platform == "win32" else 3]]
    for path in paths:
        path.write_bytes(blue.read_bytes())
    result = kneron("run", classifier, *paths, "--out", tmp_path / "out")
    assert "\x1b" not in result.output
    assert len(list(tmp_path.glob("out/*/output_0.npy"))) == len(paths)
