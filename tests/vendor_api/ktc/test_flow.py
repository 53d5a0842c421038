"""From an ONNX model to a NEF, against ONNX Runtime."""

import json
import re
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from kneron_mdl.analysis import estimate
from kneron_mdl.compiler.targets import TARGETS
from kneron_mdl.vendor_api import ktc
from kneron_mdl.vendor_api.ktc import bie, nef_files, paths
from tests.runtime.networks import Net, assert_same, reference, samples
from tests.vendor_api.ktc.models import (
    PICTURES,
    UNSEEN,
    analysed,
    assert_close,
    classifier,
    finished,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*the last . node")


def on_each_file(model, given, folder, pictures=PICTURES, **options):
    """What `kneron_inference` gives for the ONNX, the .bie and the NEF."""
    onnx.save(model, folder / "model.onnx")
    config = analysed(model, pictures=pictures)
    files = {
        "onnx_file": folder / "model.onnx",
        "bie_file": config.bie_path,
        "nef_file": ktc.compile([config]),
    }
    return [ktc.kneron_inference([given], **{key: x}, **options) for key, x in files.items()]


@pytest.mark.parametrize("chip", TARGETS)
def test_the_nef_has_the_scripts_labels_and_the_models_answers(chip, data1):
    platform = chip.removeprefix("KL")
    with pytest.warns(UserWarning, match=r"Softmax\) are not in the NEF"):
        config = analysed(platform=platform, threads=8, optimize=2)
    path = ktc.compile([config])
    assert path == str(data1 / f"kneron_flow/models_{platform}.nef")
    nef = km.load(path)
    assert (nef.target, nef.model().id, nef.model().version) == (chip, 32769, 0x8B28)
    got = ktc.kneron_inference([UNSEEN], ["x"], nef_file=path, platform=int(platform))
    assert_close(got, reference(classifier(), UNSEEN))
    assert_same(ktc.kneron_inference([UNSEEN], ["x"], bie_file=config.bie_path), got)


@pytest.mark.parametrize("options", [{}, {"percentage": 0.999}, {"datapath_range_method": "mmse"}])
@pytest.mark.parametrize(("divisor", "offset", "radix"), [(256, 0.5, 8), (255, 0, 7), (1, 128, 0)])
def test_the_input_takes_what_the_devices_preprocessing_gives(options, divisor, offset, radix):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 1, 3, 8, 12))
    config = analysed(pictures=list(pixels / divisor - offset), **options)
    (tensor,) = km.load(ktc.compile([config])).model().inputs
    assert (set(tensor.radix), set(tensor.scale)) == ({radix}, {1})
    assert ktc.get_radix(list(pixels / divisor - offset)) == radix


def test_range_options_reach_the_quantiser():
    choices = [{}, {"percentage": 0.95}, {"outlier": 0.95}, {"datapath_range_method": "mmse"}]
    pictures = list(np.random.default_rng(0).standard_t(4, (64, 1, 3, 8, 12)) / 16)
    default, new, old, mmse = (
        Path(analysed(pictures=pictures, **each).bie_path).read_bytes() for each in choices
    )
    assert new == old
    assert len({default, new, mmse}) == 3


def test_channels_last_in_gives_channels_last_out(tmp_path):
    feature_map, scores = reference(classifier(), UNSEEN)
    old_style = [x[0].transpose(1, 2, 0).astype(np.float64) for x in (UNSEEN, *PICTURES)]
    for got in on_each_file(classifier(), old_style[0], tmp_path, old_style[1:]):
        assert_close(got, [feature_map.transpose(0, 2, 3, 1), scores])


@pytest.mark.parametrize("element", [onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8])
def test_a_model_that_is_channels_last_keeps_its_own_shapes_and_types(tmp_path, element):
    net = Net((1, 8, 12, 3))
    real = net.node("Cast", "real", "x", to=onnx.TensorProto.FLOAT)
    planes = net.node("Transpose", "planes", real, perm=[0, 3, 1, 2])
    net.node("Transpose", "y", net.conv("map", planes, 3, 10), perm=[0, 2, 3, 1])
    model = finished(net, "y")
    model.graph.input[0].type.tensor_type.elem_type = element
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    x, *pictures = np.random.default_rng(0).integers(0, 128, (9, 1, 8, 12, 3)).astype(dtype)
    for got in on_each_file(model, x, tmp_path, pictures):
        assert_close(got, reference(model, x))


def test_a_model_of_vectors(tmp_path):
    net = Net((1, 640))
    weights = net.constant(net.rng.normal(0, 0.05, (640, 7)).astype(np.float32))
    model = finished(net, net.node("MatMul", "y", "x", weights))
    x, *vectors = samples(17, (1, 640))
    for got in on_each_file(model, x, tmp_path, vectors):
        assert_close(got, reference(model, x[None]))


def test_open_sizes_come_from_the_data(tmp_path):
    model = classifier(shape=("n", 3, "h", "w"))
    with pytest.raises(km.InputError, match="overwrite_input_shapes"):
        ktc.ModelConfig(1, "0001", "520", onnx_model=model).evaluate()
    for got in on_each_file(model, UNSEEN, tmp_path):
        assert_close(got, reference(model, UNSEEN))


def test_reordering(tmp_path):
    for got in on_each_file(classifier(), UNSEEN, tmp_path, reordering=["scores", 0]):
        assert_close(got, reference(classifier(), UNSEEN)[::-1])


def test_fixed_outputs_are_the_chips_integers():
    path = ktc.compile([analysed()])
    with km.Session(path) as session:
        wanted = session.run_raw(np.rint(UNSEEN * 256).clip(-128, 127).astype(np.int8))
    assert_same(ktc.kneron_inference([UNSEEN], nef_file=path, data_type="fixed"), wanted)


def test_input_names_order_the_arrays(tmp_path):
    net = Net((1, 4))
    net.inputs["z"] = (1, 4)
    onnx.save(finished(net, net.node("Sub", "y", "x", "z")), path := tmp_path / "two.onnx")
    (y,) = ktc.kneron_inference([np.ones(4), np.full(4, 3)], ["z", "x"], onnx_file=path)
    assert y.tolist() == [[2] * 4]


def test_several_models_share_a_nef_and_a_bie_takes_a_new_id(data1):
    second = ktc.ModelConfig(7, "0002", "520", bie_path=analysed(classifier(1), 3).bie_path)
    together = ktc.compile([analysed(), second], "/data1/both")
    parts = [ktc.compile([x], f"/data1/{x.id}") for x in (analysed(), second)]
    assert ktc.combine_nef(parts) == str(data1 / "combined")
    for path in (together, "/data1/combined/models_520.nef"):
        for model_id, seed in ((32769, 0), (7, 1)):
            got = ktc.kneron_inference([UNSEEN], nef_file=path, model_id=model_id)
            assert_close(got, reference(classifier(seed), UNSEEN))
    with pytest.raises(km.Error, match="duplicate id"):
        ktc.compile([second, second])


def test_a_file_that_is_written_again_is_opened_again():
    for seed in (0, 1):
        got = ktc.kneron_inference([UNSEEN], nef_file=ktc.compile([analysed(classifier(seed))]))
        assert_close(got, reference(classifier(seed), UNSEEN))


def test_a_nef_that_was_copied_alone(tmp_path):
    path = ktc.compile([analysed()])
    first, second = (shutil.copy(path, tmp_path / name) for name in ("a.nef", "b.nef"))
    assert ktc.kneron_inference([UNSEEN], nef_file=first)[1].shape == (1, 5)
    nef_files._written.clear()  # as in a later script
    with pytest.warns(UserWarning, match=r"b\.nef\.json is missing"):
        assert ktc.kneron_inference([UNSEEN], nef_file=second)[1].shape == (1, 5, 1, 1)


def test_evaluate_gives_the_estimate_and_a_page(data1):
    config = ktc.ModelConfig(1, "0001", "520", onnx_model=classifier())
    before = config.evaluate()
    assert "Bound by" in before
    assert "<html" in (data1 / "kneron_flow/model_fx_report.html").read_text(encoding="utf-8")
    assert config.analysis({"x": PICTURES}, mode=0) == ""
    config.analysis({"x": iter(PICTURES)})
    report = json.loads((data1 / "kneron_flow/model_fx_report.json").read_bytes())
    (timing,) = estimate(ktc.compile([config]))
    for text in (before, config.evaluate()):
        for key in ("output_fps = ", "estimate FPS float = ", "kdp520/ip_eval/fps: "):
            fps = float(re.search(f"^{key}([0-9.]+)$", text, re.MULTILINE)[1])
            assert fps == pytest.approx(1000 / timing.milliseconds, rel=1e-4)
    assert float(report["kdp520/ip_eval/fps"]) == fps
    assert report["kdp520/ip_eval/cpu_node"] == "N/A"
    assert report["kdp520/bie"] == Path(config.bie_path).name


def test_the_bie_has_the_vendors_name_and_replaces_no_other_models(data1):
    names = [Path(analysed(model_id=each).bie_path).name for each in (1, 2, 1)]
    assert names == [f"{stem}.kdp520.scaled.bie" for stem in ("input", "input_2", "input")]


def test_older_scripts_name_the_bie(data1):
    config = ktc.ModelConfig(1, "0001", "520", onnx_model=classifier())
    assert config.analysis({"x": PICTURES}, "/data1/a.bie") == str(data1 / "a.bie")
    assert config.analysis({"x": PICTURES}, output_bie="/data1/b.bie") == str(data1 / "b.bie")
    config.evaluate(output_folder="/data1/old")
    assert (data1 / "old/model_fx_report.html").exists()


def test_a_data1_that_cannot_be_written_is_still_read(tmp_path, monkeypatch, data1):
    monkeypatch.setattr(paths, "DATA1", str(real := tmp_path / "real"))
    real.mkdir()
    (real / "model.onnx").touch()
    assert paths.input_path(real / "model.onnx") == real / "model.onnx"
    assert paths.output_path(real / "model.onnx") == data1 / "model.onnx"


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"datapath_bitwidth_mode": "mix light"}, "8 bits"),
        ({"bitwidth_mode": "int16"}, "8 bits"),
        ({"quantize_mode": "post_sigmoid"}, "calibration data"),
        ({"export_dynasty_dump": True}, "inspect"),
    ],
)
def test_an_option_that_is_not_honoured_says_so(option, advice):
    with pytest.warns(UserWarning, match=f"{next(iter(option))}=.* is not honoured: .*{advice}"):
        analysed(**option)


def test_options_that_ask_for_nothing_more_are_quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*honoured")
        config = analysed(weight_bitwidth_mode="int8", compiler_tiling="deep_search")
        config.input_fmt = km.load(ktc.compile([config])).model().inputs[0].layout
        path = ktc.encrypt_compile([config], flatbuffer=True)
        ktc.kneron_inference([UNSEEN], nef_file=path, radix=8, ioinfo_file="", dump=False)
    config.input_fmt = "RAW16"
    with pytest.warns(UserWarning, match="input_fmt='RAW16' is not honoured"):
        ktc.compile([config])
    with pytest.warns(UserWarning, match="radix=7 is not honoured"):
        ktc.kneron_inference([UNSEEN], nef_file=path, radix=7)


def fresh(platform="520", version="0001"):
    return ktc.ModelConfig(1, version, platform, onnx_model=classifier())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fresh("730"), "cannot compile for the platform '730'; choose '520'"),
        (lambda: fresh(version="v1"), "hexadecimal"),
        (lambda: ktc.ModelConfig(1, "1", "520"), "takes one of"),
        (lambda: ktc.ModelConfig(1, "1", "520", "a.onnx"), "from onnx.load, not a str"),
        (lambda: ktc.ModelConfig(1, "1", "520", onnx_path="/data1/a"), "does not exist"),
        (lambda: ktc.compile([fresh()]), r"call its analysis\(\) first"),
        (lambda: ktc.compile(fresh()), "takes a list"),
        (lambda: ktc.encrypt_compile([fresh()], mode=1), "only the vendor's tools can encrypt"),
        (lambda: fresh().analysis({"input": PICTURES}), r"each of \['x'\], got \['input'\]"),
        (lambda: analysed(pictures=[]), "an empty list"),
        (lambda: analysed(pictures=[np.zeros((1, 3, 12, 8))]), r"its data has \(1, 3, 12, 8\)"),
        (lambda: analysed(percent=1), "no option 'percent'"),
        (lambda: analysed(percentage=99.9), "expected 0.9 to 1.0"),
        (lambda: analysed(mode=4), "mode is"),
        (lambda: ktc.kneron_inference([UNSEEN]), "needs a nef_file"),
        (lambda: ktc.kneron_inference([], bie_file=analysed().bie_path), "got 0 array"),
        (
            lambda: ktc.kneron_inference([UNSEEN], bie_file=analysed().bie_path, platform=720),
            "for the KL520, but platform is 720",
        ),
        (lambda: ktc.onnx_optimizer.keras2onnx_flow("a.h5"), "tf2onnx"),
        (lambda: ktc.onnx_optimizer.caffe2onnx_flow("a", "b"), "caffe2onnx"),
        (lambda: ktc.get_radix([np.zeros(3)]), "no radix"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(km.Error, match=message):
        call()


def test_foreign_newer_and_damaged_bie_files_are_named(tmp_path, monkeypatch):
    ours = Path(analysed().bie_path).read_bytes()
    with pytest.raises(km.FormatError, match=r"it is a \.bie from"):
        km.load(ours)
    with zipfile.ZipFile(tmp_path / "zipped.bie", "w") as archive:
        archive.writestr("model.onnx", b"secret")
    monkeypatch.setattr(bie, "VERSION", 2)
    newer = Path(analysed().bie_path).read_bytes()
    monkeypatch.undo()
    cases = {
        np.random.default_rng(0).bytes(999): "vendor's toolchain is encrypted",
        (tmp_path / "zipped.bie").read_bytes(): "vendor's toolchain is encrypted",
        newer: "a newer kneron_mdl wrote",
        ours[:-99]: "damaged",
        ours[:999] + bytes([ours[999] ^ 1]) + ours[1000:]: "damaged",
    }
    for data, message in cases.items():
        (tmp_path / "a.bie").write_bytes(data)
        with pytest.raises(km.Error, match=message):
            ktc.ModelConfig(1, "1", "520", bie_path=tmp_path / "a.bie")


def test_convert_channel_last_to_first():
    for given in (UNSEEN.transpose(0, 2, 3, 1), UNSEEN[0].transpose(1, 2, 0)):
        assert_same([ktc.convert_channel_last_to_first(given)], [UNSEEN])
