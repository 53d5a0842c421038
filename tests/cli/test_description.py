"""The description that compile writes beside a NEF, and BGR models."""

import json

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from kneron_mdl.data import read_description, write_picture
from tests.compiler.networks import Net as Chain
from tests.compiler.networks import classifier as small_classifier
from tests.compiler.test_tail import detector
from tests.runtime.networks import Net, assert_same, decibels, reference

pytestmark = pytest.mark.filterwarnings("error::kneron_mdl.KneronWarning")

MEAN, STD = (100.0, 120.0, 140.0), (50.0, 60.0, 70.0)
PIXELS = ["--bgr", "--mean", "100,120,140", "--std", "50,60,70"]
PICTURES = np.random.default_rng(0).integers(0, 256, (8, 8, 12, 3), np.uint8)
BLUE_FIRST = ((PICTURES[..., ::-1] - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


def network(pool_first=False):
    net = Net()
    x = net.node("MaxPool", "pool", "x", kernel_shape=[2, 2], strides=[2, 2]) if pool_first else "x"
    return net.model(net.conv("y", x, 3, 4))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, picture in enumerate(PICTURES):
        write_picture(f"pictures/{number}.png", picture)
    onnx.save(network(), "model.onnx")
    np.save("inputs.npy", BLUE_FIRST)


@pytest.fixture
def compile_(kneron, files):
    def run(*options, data="pictures"):
        flags = ["--image-format", "rgba8888", *options]
        return kneron("compile", "model.onnx", "--calibration", data, "-o", "model.nef", *flags)

    return run


@pytest.mark.parametrize("data", ["pictures", "inputs.npy"])
@pytest.mark.parametrize("pool_first", [False, True])
def test_a_bgr_model_becomes_a_nef_for_the_devices_rgb(compile_, data, pool_first):
    onnx.save(network(pool_first), "model.onnx")
    compile_(*PIXELS, data=data)
    (got,) = km.Session("model.nef").run_pictures(PICTURES[0])
    (wanted,) = reference(network(pool_first), BLUE_FIRST[:1])
    inner = np.s_[..., 1:-1, 1:-1]  # the border is padded with the device's grey, not the mean
    assert decibels(got[inner], wanted[inner]) > 30


def test_a_source_model_takes_the_same_flags(kneron, files):
    kneron("run", "model.onnx", "pictures/0.png", "--device", "cpu", "--image-format", "rgba8888",
           *PIXELS, "--out", "out")  # fmt: skip
    assert decibels(np.load("out/output_0.npy"), reference(network(), BLUE_FIRST[:1])[0]) > 80
    kneron("quantize", "model.onnx", "--calibration", "pictures", *PIXELS, "-o", "small.onnx")
    (small,) = reference(onnx.load("small.onnx"), BLUE_FIRST)
    assert decibels(small, reference(network(), BLUE_FIRST)[0]) > 25


def test_no_flag_needs_repeating(kneron, compile_):
    compile_(*PIXELS, "--resize", "corner", "--normalize", "yolo")
    result = kneron("run", "model.nef", "pictures/0.png")
    assert "(rgba8888, resize corner, normalize yolo)" in result.stdout
    assert not result.stderr
    overridden = kneron("run", "model.nef", "pictures/0.png", "--resize", "stretch").stdout
    assert "(rgba8888, resize stretch, normalize yolo)" in overridden
    scored = ["eval", "model.nef", "pictures", "--against", "model.onnx", "--json"]
    flags = [*PIXELS, "--image-format", "rgba8888", "--resize", "corner", "--normalize", "yolo"]
    assert kneron(*scored).stdout == kneron(*scored, *flags).stdout


def test_flags_that_contradict_it_give_a_warning(kneron, compile_):
    compile_(*PIXELS, "--normalize", "yolo")
    run = ["run", "model.nef", "pictures/0.png"]
    assert "compiled for --normalize yolo" in kneron(*run, "--normalize", "kneron").stderr
    assert "mean cannot change a compiled model" in kneron(*run, "--mean", "1,2,3").stderr
    assert not kneron(*run, *PIXELS).stderr


def test_arrays_and_names_are_as_without_it(compile_, tmp_path):
    compile_()
    described, alone = km.Session("model.nef"), km.Session((tmp_path / "model.nef").read_bytes())
    assert_same(described.run(BLUE_FIRST / 8), alone.run(BLUE_FIRST / 8))
    assert described.outputs.names == alone.outputs.names
    assert described.outputs["y"].index == 0
    assert (described.description.outputs, alone.description) == (("y",), None)


@pytest.mark.parametrize(("change", "message"), [
    (lambda content: content | {"nef_sha256": "0"}, "another build"),
    (lambda content: content | {"version": 2}, "newer"),
    (lambda content: content | {"models": [{"id": 32768}]}, "damaged"),
])  # fmt: skip
def test_a_description_that_does_not_fit_is_not_used(compile_, tmp_path, change, message):
    compile_()
    path = tmp_path / "model.nef.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.warns(km.KneronWarning, match=message):
        assert km.Session("model.nef").options.preprocessing.image_format == "rgb565"


def test_it_may_be_saved_again_by_an_editor(compile_, tmp_path):
    compile_(*PIXELS)
    before, path = read_description("model.nef"), tmp_path / "model.nef.json"
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16", newline="")
    assert read_description("model.nef") == before
    compile_()
    assert not read_description("model.nef").bgr


def test_combine_hands_each_description_on(kneron, compile_, classifier):
    compile_(*PIXELS)
    old_id = km.load("model.nef").model().id
    kneron("combine", classifier, "model.nef", "--renumber", f"2:{old_id}=5", "-o", "both.nef")
    assert read_description("both.nef", 5).mean == MEAN
    assert read_description("both.nef", 7) is None
    wanted = km.Session("model.nef").run_pictures(PICTURES[0])
    assert_same(km.Session("both.nef", 5).run_pictures(PICTURES[0]), wanted)


def test_extract_and_pack_hand_it_on_unless_the_parts_are_edited(kneron, compile_, tmp_path):
    compile_(*PIXELS)
    kneron("extract", "model.nef", "-o", "parts")
    assert not kneron("pack", "parts", "-o", "again.nef").stderr
    assert read_description("again.nef").mean == MEAN
    manifest = tmp_path / "parts/manifest.json"
    manifest.write_text(manifest.read_text().replace('"id": 32768', '"id": 5'))
    assert "description.json is not used" in kneron("pack", "parts", "-o", "edited.nef").stderr
    assert not (tmp_path / "edited.nef.json").exists()


def test_another_programs_file_of_that_name_stays(compile_, tmp_path):
    (tmp_path / "model.nef.json").write_text('{"classes": 3}')
    assert "model.nef.json exists, and is something else" in compile_().stderr
    assert (tmp_path / "model.nef.json").read_text() == '{"classes": 3}'
    assert km.Session("model.nef").description is None


def test_source_outputs_need_a_description(classifier):
    with pytest.raises(km.InputError, match=r"NAME\.nef\.json"):
        km.Session(classifier, source_outputs=True)


@pytest.mark.parametrize(
    ("options", "count"), [([], 4), (["--end-at", "relu1"], 1), (["--input-shape", "1x3x24x16"], 4)]
)
def test_eval_compares_what_the_nef_holds_of_the_source(kneron, compile_, options, count):
    onnx.save(detector().model(), "model.onnx")
    compile_(*options)
    report = kneron("eval", "model.nef", "pictures", "--against", "model.onnx", "--json").stdout
    ratios = [output["snr_db"] for output in json.loads(report)["float"]["outputs"]]
    assert len(ratios) == count
    assert min(ratios) > 25


def test_eval_leaves_out_an_activation_that_the_nef_lacks(kneron, compile_):
    net = Net()
    onnx.save(net.model(net.node("Sigmoid", "mask", net.conv("y", "x", 3, 4))), "model.onnx")
    compile_()
    report = kneron("eval", "model.nef", "pictures", "--against", "model.onnx", "--json").stdout
    assert json.loads(report)["float"]["outputs"][0]["snr_db"] > 25


def uneven_concats(net):
    small, other, large = (net.conv(3, 2, x="x", gain=gain) for gain in (1, 1, 100))
    net.op("Concat", other, x=net.op("Concat", large, x=small, axis=1), axis=1)


@pytest.mark.parametrize(("end", "count"), [
    (lambda net: net.op("Softmax", x=net.conv(3, 4), axis=1), 1),
    (lambda net: net.op("Transpose", x=net.conv(3, 4), perm=[0, 1, 3, 2]), 1),
    (lambda net: net.conv(3, 4, x=net.op("Transpose", perm=[0, 1, 3, 2])), 1),
    (uneven_concats, 3),
])  # fmt: skip
def test_eval_is_not_misled_by_what_the_host_does(kneron, compile_, end, count):
    net = Chain((1, 3, 8, 8))
    end(net)
    onnx.save(net.model(), "model.onnx")
    compile_("--tail", "tail.onnx")
    report = kneron("eval", "model.nef", "pictures", "--against", "model.onnx", "--json").stdout
    ratios = [output["snr_db"] for output in json.loads(report)["float"]["outputs"]]
    assert len(ratios) == count
    assert min(ratios) > 25


def test_fine_tuning_takes_the_flags_and_hands_the_description_on(kneron, files):
    for number, picture in enumerate(PICTURES):
        write_picture(f"classes/{number % 2}/{number}.png", picture)
    onnx.save(small_classifier().model(), "model.onnx")
    flags = ["--epochs", 1, "--validation", 0]
    kneron(
        "finetune", "model.onnx", "classes", "-o", "a.nef", *flags, *PIXELS, "--resize", "corner"
    )
    kneron("finetune", "a.nef", "classes", "-o", "b.nef", *flags)
    described = read_description("b.nef")
    assert (described.mean, described.bgr, described.tail) == (MEAN, True, None)
    assert described.preprocessing.resize == "corner"
    refused = kneron("finetune", "a.nef", "classes", "-o", "b.nef", *PIXELS, status=1)
    assert "cannot change a compiled model" in refused.stderr
