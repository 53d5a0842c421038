import threading
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kneron_mdl as km
from kneron_mdl import compiler, cpu_ops
from kneron_mdl.compiler.partitioning.placing import group_layers
from kneron_mdl.data.pictures import write_picture
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.graph import Layer
from tests.runtime.networks import Net, assert_same, decibels, plain, reference, samples, split


def places(session):
    return {each.name: (each.device, each.runs_as) for each in session.plan}


def reasons(session):
    return {each.name: each.reason for each in session.plan.fallbacks}


def assert_quantised_like(session, model, *inputs):
    for got, wanted in zip(session.run(*inputs), reference(model, *inputs), strict=True):
        assert got.shape == wanted.shape
        assert 25 < decibels(got, wanted) < 70


@pytest.mark.parametrize(("channels", "form"), [(8, "fixed-point layers"), (4, "NEF")])
def test_a_model_runs_split_around_an_operator_that_the_npu_lacks(channels, form, tmp_path):
    onnx.save(model := split(channels=channels), path := tmp_path / "model.bin")
    with km.Session(path, calibration=samples(16)) as session:
        assert places(session) == {
            "first": ("sim", "NEF"),
            "middle": ("cpu", "ONNX Runtime"),
            "y": ("sim", form),
        }
        assert "has Tanh" in str(session.plan).splitlines()[2]
        assert_quantised_like(session, model, samples(3, seed=5))
        with pytest.raises(km.InputError, match="no stored integers"):
            session.run_raw(np.zeros(session.inputs[0].shape, np.int8))


def test_the_cpu_equals_onnx_runtime():
    batch = samples(2)
    for source in (plain(), plain().SerializeToString()):
        with km.Session(source, device="cpu") as session:
            assert (session.device, session.engine, session.plan.fallbacks) == ("cpu", None, ())
            assert_same(session.run(batch.astype(np.float64)), reference(plain(), batch))
            with pytest.raises(km.InputError, match="NaN"):
                session.run(batch * np.nan)


def test_a_graph_opens_too(x):
    with km.Session(compiler.import_model(split()), calibration=samples()) as session:
        assert_quantised_like(session, split(), x)


def test_without_ranges_the_model_stays_in_float(x):
    with pytest.warns(km.KneronWarning, match="without calibration"):
        session = km.Session(split())
    assert "give calibration or auto_compile" in reasons(session)["first"]
    assert decibels(session.run(x)[0], reference(split(), x)[0]) > 100


def test_two_inputs_branches_knots_and_flat_outputs():
    net = Net()
    net.inputs["z"] = (1, 8, 8, 12)
    a = net.node("Sigmoid", "a", net.conv("left", "x", 3, 8))
    b = net.node("Tanh", "b", net.conv("right", "x", 3, 8))
    total = net.node("Add", "sum", net.conv("ca", a, 8, 8), net.conv("cb", b, 8, 8))
    scales = net.constant(np.array([1, 1, 2, 2], np.float32))
    total = net.node("Add", "more", total, net.conv("cz", "z", 8, 8))
    large = net.node("Resize", "large", total, "", scales, mode="nearest")
    model = net.model(net.node("Flatten", "flat", net.conv("last", large, 8, 2)), "a")
    data = {"x": samples(), "z": samples(shape=net.inputs["z"])}
    with km.Session(model, calibration=data) as session:
        assert places(session)["large"] == ("sim", "CPU knot")
        assert len({each.region for each in session.plan}) == 4
        assert_quantised_like(session, model, data["x"][:2], data["z"][:2])


def test_placement_by_node_beats_placement_by_type(x):
    with km.Session(
        plain(), calibration=samples(), placement={"Conv": "cpu", "second": "sim"}
    ) as s:
        assert [places(s)[name][0] for name in ("first", "second", "map")] == ["cpu", "sim", "cpu"]
        assert decibels(s.run(x)[1], reference(plain(), x)[1]) > 25
    with km.Session(split(), device="cpu", calibration=samples(), placement={"y": "sim"}) as s:
        assert [name for name, (device, _) in places(s).items() if device == "sim"] == ["y"]
    with pytest.raises(km.InputError, match="'Conf'"):
        km.Session(plain(), device="cpu", placement={"Conf": "cpu"})


def test_fallback_can_be_forbidden():
    for ranges in ({"calibration": samples()}, {"auto_compile": 2}):
        with pytest.raises(km.UnsupportedError, match=r"middle \(Tanh\)"):
            km.Session(split(), cpu_fallback=False, **ranges)
        km.Session(split(), cpu_fallback=False, placement={"Tanh": "cpu"}, **ranges).close()


def test_a_board_takes_the_region_that_it_can(board, x):
    with km.Session(split(), device=["bench", "sim"], calibration=samples()) as session:
        assert [each.device for each in session.plan] == ["bench", "cpu", "sim"]
        assert "1 to 4 channels" in reasons(session)["y"]
        assert_same(session.run(x), km.Session(split(), calibration=samples()).run(x))
    assert (len(board.seen), board.open_count) == (1, 0)
    with km.Session(split(channels=4), device="bench", calibration=samples()) as session:
        assert "holds one region" in reasons(session)["y"]


def test_an_absent_board_is_passed_over(board):
    with pytest.warns(km.KneronWarning, match="nothing is plugged in"):
        session = km.Session(plain(), device=["bench:absent", "sim"], calibration=samples())
    assert session.device == "sim"
    assert "nothing is plugged in" in reasons(session)["first"]
    assert isinstance(session.last_device_error, km.DeviceError)


def test_custom_operators(x):
    model = split("Squash", domain="example")
    with pytest.raises(km.UnsupportedError, match=r"cpu_ops.register\('Squash'"):
        km.Session(model, calibration=samples())
    cpu_ops.register("Squash", lambda value: np.tanh(value))
    try:
        with km.Session(model, calibration=samples()) as session:
            assert places(session)["middle"] == ("cpu", "custom operator")
            assert_quantised_like(session, split(), x)
    finally:
        cpu_ops.unregister("Squash")


@pytest.mark.parametrize("preference", ["low-power", "memory", "compile-time"])
def test_a_preference_never_changes_results(preference, x):
    usual = km.Session(plain(), calibration=samples())
    with km.Session(plain(), calibration=samples(), preference=preference) as session:
        assert_same(session.run(x), usual.run(x))


@pytest.mark.parametrize("early", [True, False])
def test_inputs_are_resized_before_or_after_preparing(early):
    larger = samples(2, (1, 3, 10, 20))
    model = split()
    with km.Session(model, calibration=samples(16), prepare=not early) as session:
        session.set_input_layout("x", "NHWC")
        session.resize_input("x", (1, 10, 20, 3))
        if early:
            session.prepare()
        assert (session.inputs[0].layout, session.outputs[0].shape) == ("NHWC", (1, 4, 10, 20))
        session.set_input_layout("x", "NCHW")
        with pytest.raises(km.Error):
            session.resize_input("x", (1, 5, 10, 20))
        assert session.plan[0].device == "sim"
        for axis in (2, 3):
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        assert_quantised_like(session, model, larger)


def test_channels_last_models_take_pictures_and_a_folder(tmp_path):
    net = Net((1, 8, 12, 3))
    planes = net.node("Transpose", "planes", "x", perm=[0, 3, 1, 2])
    model = net.model(net.node("Transpose", "y", net.conv("c", planes, 3, 5), perm=[0, 2, 3, 1]))
    pictures = np.random.default_rng(0).integers(0, 256, (4, 8, 12, 3), np.uint8)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    options = Preprocessing("rgba8888", normalize="tensorflow")
    (wanted,) = reference(model, pictures.astype(np.float32) / 128 - 1)
    with km.Session(model, calibration=tmp_path, preprocessing=options, cpu_fallback=False) as s:
        assert s.inputs[0].layout == s.outputs[0].layout == "NHWC"
        assert 25 < decibels(s.run_pictures(list(pictures))[0], wanted) < 70


def test_every_form_of_calibration_is_the_same(x, tmp_path):
    data = samples()
    np.save(path := tmp_path / "data.npy", data)
    wanted = km.Session(plain(), calibration=data).run(x)
    for form in (path, list(data), data[:, None], ({"x": s[None]} for s in data), [[data]]):
        assert_same(km.Session(plain(), calibration=form).run(x), wanted)


@pytest.mark.parametrize("data", [[], samples()[:, :2], samples() * np.nan, 5, ["a"], np.zeros(())])
def test_wrong_calibration_is_refused(data):
    with pytest.raises(km.InputError, match="calibration"):
        km.Session(plain(), calibration=data)


def test_compilation_honours_its_timeout(x):
    gate = threading.Event()
    cpu_ops.register("Slow", lambda value: gate.wait(30) * value)
    try:
        with pytest.raises(km.DeadlineError, match=r"timeout of 0.2 s"):
            km.Session(split("Slow", domain="example"), calibration=samples(), compile_timeout=0.2)
    finally:
        gate.set()
        cpu_ops.unregister("Slow")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_quantised_like(
            km.Session(split(), calibration=samples(), compile_timeout=60), split(), x
        )


@given(st.lists(st.tuples(st.sets(st.integers(0, 30), max_size=3), st.booleans()), max_size=30))
def test_regions_keep_every_layer_after_its_inputs(wiring):
    layers = [
        Layer(str(k), tuple(str(n % (k + 1) - 1) for n in reads), (str(k),))
        for k, (reads, _) in enumerate(wiring)
    ]
    regions = group_layers(layers, [place for _, place in wiring])
    made = {"-1"}
    for place, numbers in regions:
        for number in numbers:
            assert wiring[number][1] == place
            assert made.issuperset(layers[number].inputs)
            made.add(str(number))
    assert len(made) - 1 == len(layers) == sum(len(numbers) for _, numbers in regions)


def test_outputs_without_a_batch_axis_or_a_fixed_shape():
    net = Net()
    total = net.node("ReduceSum", "total", "x", keepdims=0)
    model = net.model(total, net.node("NonZero", "where", net.node("Relu", "relu", "x")), "x")
    model.graph.output[1].ClearField("type")
    batch = samples(2)
    with km.Session(model, device="cpu") as session:
        assert session.outputs["where"].shape == (4, -1)
        _, where, same = session.run(first := batch[:1])
        assert_same([where, same], [np.array(np.nonzero(first > 0)), first])
        assert not np.shares_memory(same, batch)
        totals = session.run(np.abs(batch), out={"total": np.zeros(2, np.float32)})[0]
        assert totals == pytest.approx(np.abs(batch).sum(axis=(1, 2, 3)))
        with pytest.raises(km.InputError, match="one by one"):
            session.run(batch)


def test_a_built_model_opens_in_its_own_layout():
    builder = compiler.Builder()
    x = builder.add_operand((1, 6, 6, 3))
    kernel = np.random.default_rng(0).normal(size=(5, 1, 1, 3)).astype(np.float32)
    y = builder.apply("CONV_2D", x, kernel, np.zeros(5, np.float32))
    builder.identify_inputs_and_outputs([x], [builder.apply("TANH", y)])
    data = samples(8, (1, 6, 6, 3))
    for source in (builder, builder.finish()):
        with km.Session(source, calibration=data) as session:
            assert session.inputs[0].layout == session.outputs[0].layout == "NHWC"
            assert 25 < decibels(session.run(data)[0], np.tanh(data @ kernel[:, 0, 0].T)) < 70


def test_open_sizes_are_chosen_before_preparation():
    net = Net(("n", 3, "h", "w"))
    net.inputs["other"] = (1, 3, "h", "w")
    model = net.model(net.conv("y", net.node("Add", "sum", "x", "other"), 3, 4))
    with km.Session(model.SerializeToString(), device="cpu", prepare=False) as session:
        assert [info.shape for info in session.inputs] == [(-1, 3, -1, -1), (1, 3, -1, -1)]
        session.resize_input("x", (1, 3, 8, 12))
        with pytest.raises(km.InputError, match="'other': its shape is"):
            session.prepare()
        session.resize_input("other", (1, 3, 8, 12))
        assert session.outputs["y"].shape == (1, 4, 8, 12)
        session.prepare()
        a, b = samples(1), samples(1, seed=2)
        assert decibels(session.run(a, b)[0], reference(model, a, b)[0]) > 100


def test_a_model_that_stays_wholly_on_the_cpu_says_why():
    net = Net((4, 3, 8, 12))
    model = net.model(net.conv("y", "x", 3, 4))
    with pytest.warns(km.KneronWarning, match="no layer runs on sim.* the batch is 4"):
        assert km.Session(model, calibration=samples(4)).device == "cpu"
    assert km.Session(model, calibration=samples(4), input_shapes=(1, 3, 8, 12)).device == "sim"


def test_a_list_of_picture_files_calibrates_like_their_folder(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    paths = [folder / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        pixels = np.random.default_rng(seed).integers(0, 80 * (seed + 1), (8, 12, 3), np.uint8)
        Image.fromarray(pixels).save(path)

    def outputs(calibration):
        return km.Session(split(), calibration=calibration, cache_dir=tmp_path).run(samples(1))

    assert_same(outputs(map(str, paths)), outputs(folder))
    assert not np.array_equal(outputs(paths[:1])[0], outputs(paths)[0])
    with pytest.raises(km.InputError, match="not a mixture"):
        outputs([paths[0], samples(1)])


def test_calibration_in_the_wrong_layout_is_named():
    with pytest.raises(km.InputError, match=r"\(8, 8, 12, 3\).*\(N, 3, 8, 12\)"):
        km.Session(split(), calibration=samples().transpose(0, 2, 3, 1))


def test_cpu_fallback_is_not_a_text():
    with pytest.raises(km.InputError, match="True or False"):
        km.Session(plain(), cpu_fallback="false")


def test_mean_and_std_make_pictures_into_the_models_own_input(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (8, 8, 12, 3), np.uint8)
    for number, picture in enumerate(pictures):
        write_picture(tmp_path / f"{number}.png", picture)
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    x = ((pictures[:1] / 255 - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)
    options = {"mean": mean, "std": std, "preprocessing": Preprocessing("rgba8888")}
    with km.Session(split(), calibration=tmp_path, **options) as session:
        assert session.device == "sim"
        assert decibels(session.run_pictures(pictures[0])[0], reference(split(), x)[0]) > 25
