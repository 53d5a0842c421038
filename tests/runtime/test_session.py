import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import kneron_mdl as km
from kneron_mdl import compiler, dram_formats
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.engines import available_engines
from tests.npu_sim import kl520_streams, kl720_streams
from tests.parser import samples as files
from tests.runtime.networks import (
    SHAPE,
    assert_same,
    compiled,
    decibels,
    plain,
    reference,
    samples,
)

ENGINES = ("reference", *available_engines())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_compiled_model_follows_onnx_runtime(engine, session):
    batch = samples(3, seed=2)
    with km.Session(compiled(), 5, "sim", engine, 1) as named:
        assert named.engine == engine
        outputs = named.run(batch)
    assert_same(outputs, session.run(batch))
    for got, wanted in zip(outputs, reference(plain(), batch), strict=True):
        assert (got.dtype, got.shape) == (np.float32, wanted.shape)
        assert decibels(got, wanted) > 25


def test_raw_runs_give_the_stored_integers(session, x):
    (given,) = session.inputs
    q = np.rint(x * 2.0 ** given.radix[0]).clip(-128, 127).astype(np.int64)
    for info, stored, real in zip(session.outputs, session.run_raw(q), session.run(x), strict=True):
        assert stored.dtype == info.raw_dtype == "int8"
        np.testing.assert_allclose(stored / (info.scale[0] * 2.0 ** info.radix[0]), real, 1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_several_inputs_by_position_or_name_in_batches_with_knots(engine):
    model, expected = kl720_streams.with_knots()
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 3, 16, 2, 3))
    wanted = np.stack([expected(*pair)[0] for pair in zip(a, b, strict=True)]).astype(np.int8)
    with km.Session(model, engine=engine) as session:
        first, second = session.inputs.names
        assert_same(session.run_raw(a, b), [wanted])
        assert_same(session.run_raw([a, b]), [wanted])
        assert_same(session.run_raw({second: b, first: a}), [wanted])
        assert_same(session.run_raw(a, **{second: b}), [wanted])
        with pytest.raises(km.InputError, match=r"input 1 .* is missing"):
            session.run_raw(a)
        with pytest.raises(km.InputError, match="given twice"):
            session.run_raw(a, **{first: a})
        with pytest.raises(km.InputError, match="differ in batch size"):
            session.run_raw(a, b[:2])


def test_tensors_are_found_by_index_or_name(session):
    assert session.inputs[0].shape == SHAPE
    assert [info.shape for info in session.outputs] == [(1, 3, 8, 12), (1, 5, 1, 1)]
    assert session.outputs["output_1"].index == 1
    for key in (2, "scores", None):
        with pytest.raises(km.InputError, match=r"no tensor .*1 \('output_1'\)"):
            session.outputs[key]


def test_each_tensor_has_its_own_layout(session):
    batch = samples(2)
    wanted = session.run(batch)
    session.set_input_layout(0, "NHWC")
    session.set_output_layout("output_0", "nhwc")
    assert session.inputs[0].shape == session.outputs[0].shape == (1, 8, 12, 3)
    turned = [wanted[0].transpose(0, 2, 3, 1), wanted[1]]
    assert_same(session.run(batch.transpose(0, 2, 3, 1)), turned)
    out = [np.zeros_like(array) for array in turned]
    session.run(batch.transpose(0, 2, 3, 1), out=out)
    assert_same(out, turned)
    session.set_input_layout(0, "NCHW")
    assert_same(session.run(batch), turned)


def test_outputs_go_into_the_callers_arrays(session, x):
    wanted = session.run(x)
    mine = np.zeros((1, 5, 1, 1), np.float32)
    outputs = session.run(x, out={"output_1": mine})
    assert outputs[1] is mine
    assert_same(outputs, wanted)
    frozen = mine.copy()
    frozen.flags.writeable = False
    for target in (mine[:, :4], mine.astype(np.float64), frozen, [0.0] * 5):
        with pytest.raises(km.InputError, match="output 1"):
            session.run(x, out=[None, target])


def test_results_outlive_the_next_run(session, x):
    first = session.run(x)
    kept = [array.copy() for array in first]
    session.run(-x)
    assert_same(first, kept)


def test_a_burst_reuses_its_outputs(session, x):
    with session.burst() as burst:
        first = burst.run(x)
        second = burst.run(-x)
    assert all(a is b for a, b in zip(first, second, strict=True))
    assert_same(second, session.run(-x))
    with pytest.raises(km.StateError):
        burst.run(x)


def test_pictures_pass_through_the_devices_preprocessing(session, tmp_path):
    rgb = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(rgb).save(path := tmp_path / "a.png")
    options = Preprocessing(resize="center", normalize="yolo")
    q = dram_formats.preprocess(rgb, session.model.inputs[0], "KL520", options)
    for picture in (rgb, path, str(path), path.read_bytes(), Frame.from_rgb(rgb)):
        got = session.run_pictures(picture, preprocessing=options, raw=True)
        assert_same(got, session.run_raw(q))
    with km.Session(compiled(), preprocessing=options) as preset:
        assert_same(preset.run_pictures([rgb, path], raw=True), session.run_raw(np.vstack([q, q])))


@pytest.mark.parametrize(("given", "message"), [
    (np.zeros((1, 3, 8, 11), np.float32), r"shape \(1, 3, 8, 12\).*\(1, 3, 8, 11\)"),
    (np.zeros((3, 8, 12), np.float32), "add the batch axis"),
    (np.zeros((1, 8, 12, 3), np.float32), "looks like NHWC"),
    (np.zeros((0, 3, 8, 12), np.float32), "shape"),
    (np.zeros(SHAPE, np.uint8), "type uint8; use run_raw"),
    (np.zeros(SHAPE, np.complex64), "type complex64"),
    (np.full(SHAPE, "a"), "type <U1"),
    (np.full(SHAPE, np.nan), "NaN"),
    ("cat.jpg", "run_pictures"),
    (None, "takes an array, not NoneType"),
    ([[1.0], [1.0, 2.0]], "takes an array"),
    ([], "is missing"),
    ({"picture": np.zeros(SHAPE)}, "no tensor 'picture'"),
    ([np.zeros(SHAPE)] * 2, "a batch is one array"),
], ids=range(14))  # fmt: skip
def test_a_wrong_input_is_named(session, x, given, message):
    with pytest.raises(km.InputError, match=message):
        session.run(given)
    assert len(session.run(x)) == 2


@pytest.mark.parametrize(("given", "message"), [
    (np.zeros(SHAPE, np.float32), "use run for real values"),
    (np.full(SHAPE, 128), "-128 to 127"),
    (np.zeros(SHAPE, bool), "bool"),
], ids=range(3))  # fmt: skip
def test_a_wrong_raw_input_is_named(session, given, message):
    with pytest.raises(km.InputError, match=message):
        session.run_raw(given)


@pytest.mark.parametrize(("options", "message"), [
    ({"model_id": 6}, "no model with id 6"),
    ({"engine": "turbo"}, "unknown engine"),
    ({"threads": 0}, "threads"),
    ({"device": "gpu"}, "unknown device 'gpu'"),
    ({"device": []}, "at least one device"),
    ({"device": "sim:KL720"}, "is for the KL520"),
    ({"preference": "quick"}, "unknown preference"),
    ({"cash_dir": "."}, "unknown option 'cash_dir'"),
    ({"input_shapes": SHAPE}, "fixed shapes"),
])  # fmt: skip
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(km.Error, match=message):
        km.Session(compiled(), **options)


@pytest.mark.parametrize(("name", "model_id", "message"), [
    ("kl630.nef", None, "without an end command"),
    ("kl730.nef", 401, "a core of the kind LOOP"),
    ("kl520.nef", None, "several models"),
    ("legacy.setup.bin", None, "no commands or weights"),
])  # fmt: skip
def test_a_file_that_cannot_run_says_why(name, model_id, message):
    with pytest.raises(km.Error, match=message):
        km.Session(files.files()[name], model_id)


def test_encrypted_damaged_and_missing_files_are_refused(tmp_path):
    with pytest.raises(km.UnsupportedError, match="encrypted"):
        km.Session(replace(km.load(compiled()).model(), encrypted=True))
    with pytest.raises(km.FormatError, match="cut short"):
        km.Session(compiled()[:-200])
    with pytest.raises(km.InputError, match="cannot read"):
        km.Session(tmp_path / "absent.nef")
    (path := tmp_path / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(km.FormatError, match="Git LFS"):
        km.Session(path)
    with pytest.raises(km.InputError, match="not int"):
        km.Session(5)


def test_only_auto_falls_back_to_the_reference_engine():
    model, _ = kl520_streams.large_kernel_in_bands(bands=((4, 11, 1), (0, 4, 2)))
    with pytest.warns(km.KneronWarning, match="cannot be lifted.*reference engine"):
        assert km.Session(model).engine == "reference"
    for engine in available_engines():
        with pytest.raises(km.UnsupportedError, match=f"the {engine} engine needs"):
            km.Session(model, engine=engine)


def test_calls_in_the_wrong_state(x):
    session = km.Session(compiled(), prepare=False)
    with pytest.raises(km.StateError, match="call prepare"):
        session.run(x)
    session.prepare()
    with pytest.raises(km.StateError, match="prepared already"):
        session.prepare()
    with pytest.raises(km.UnsupportedError, match="fixed shapes"):
        session.resize_input(0, (1, 3, 4, 4))
    with pytest.raises(km.StateError, match="auto_compile"):
        session.records.save()
    session.close()
    session.close()
    for call in (session.run, session.run_raw, session.run_async, session.run_pictures):
        with pytest.raises(km.StateError, match="closed"):
            call(x)


def test_a_fixed_point_graph_runs_like_its_nef(session, x):
    fixed = compiler.quantize_graph(compiler.import_model(plain()), list(samples()))
    with km.Session(fixed) as direct:
        assert_same(direct.run(x), session.run(x))


def test_a_plain_run_imports_nothing_heavy(tmp_path):
    (path := tmp_path / "model.nef").write_bytes(compiled())
    script = f"""
import sys, numpy, kneron_mdl
kneron_mdl.Session(sys.argv[1]).run(numpy.zeros({SHAPE}))
heavy = "asyncio concurrent.futures importlib.metadata onnx PIL rich kneron_mdl.compiler.support"
print([name for name in heavy.split() if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "[]\n"


def test_every_kind_of_array_gives_the_same_result(session, x):
    x[0, 0, 0, :4] = [np.inf, -np.inf, 1e30, 0.5 / 256]
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(bytearray(b"\0" + x.tobytes()), np.float32, offset=1).reshape(SHAPE)
    wanted = session.run(x, timeout=60)
    for same in (
        x,
        frozen,
        unaligned,
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(float),
        x.tolist(),
    ):
        assert_same(session.run(same), wanted)
    x[0, 2, 7, 11] = np.nan
    with pytest.raises(km.InputError, match="NaN"):
        session.run(x)


def test_habits_from_other_runtimes_get_a_hint(session, x):
    with pytest.raises(km.InputError, match=r"call run\({name: array}\)"):
        session.run(None, {"input_0": x})
    with pytest.raises(km.InputError, match="use run_pictures"):
        session.run(Image.new("RGB", (12, 8)))
    with pytest.raises(km.InputError, match="its own output arrays"):
        session.burst().run(x, out=[None, None])


def test_a_session_describes_itself(session):
    assert "input_0" in session.inputs
    assert session.inputs[0] in session.inputs
    assert "input_0" not in session.outputs
    assert repr(session) == "<Session on sim: [(1, 3, 8, 12)] -> [(1, 3, 8, 12), (1, 5, 1, 1)]>"


def test_numpys_integers_serve_as_counts(session, x):
    with km.Session(compiled(), np.int64(5), threads=np.int64(2)) as other:
        assert_same(other.run(x), session.run(x))
