import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from kneron_mdl.compiler import Quantization
from kneron_mdl.compiler.partitioning import building
from tests.runtime.networks import Net, assert_same, samples, split


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that a model is compiled."""
    calls, build = [], building.RegionCompiler.build
    monkeypatch.setattr(building.RegionCompiler, "build", lambda *a: calls.append(1) or build(*a))
    return calls


def opened(folder, model=None, **options):
    return km.Session(
        model or split(), **{"calibration": samples(), "cache_dir": folder, **options}
    )


def test_a_hit_is_the_same_session_without_compiling(tmp_path, builds, x):
    first, second = opened(tmp_path), opened(tmp_path, threads=1, engine="numpy")
    assert len(builds) == 1
    assert_same(second.run(x), first.run(x))
    assert (second.plan, second.inputs, second.outputs) == (first.plan, first.inputs, first.outputs)


@pytest.mark.parametrize("change", [
    {"model": split(seed=1)},
    {"calibration": samples(seed=9)},
    {"cache_token": "other"},
    {"placement": {"y": "cpu"}},
    {"preference": "memory"},
    {"quantization": Quantization("mse")},
    {"input_shapes": (1, 3, 4, 4)},
    {"device": "cpu"},
], ids=lambda change: next(iter(change)))  # fmt: skip
def test_whatever_decides_the_build_is_in_the_key(tmp_path, builds, change):
    for options in ({}, change, {}, change):
        opened(tmp_path, **options)
    assert len(builds) == len(list(tmp_path.iterdir())) == 2


def test_the_version_and_external_weights_are_in_the_key(tmp_path, builds, monkeypatch):
    path, cache = tmp_path / "model.onnx", tmp_path / "cache"
    for seed in (0, 1):
        (tmp_path / "weights").unlink(missing_ok=True)
        model = split(seed=seed)
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        opened(cache, path)
    monkeypatch.setattr("kneron_mdl.compiler.partitioning.cache.__version__", "99")
    opened(cache, path)
    assert len(builds) == 3


@pytest.mark.parametrize("damage", [
    lambda data: b"",
    lambda data: data[: len(data) // 2],
    lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    lambda data: data[:-400] + bytes([data[-400] ^ 1]) + data[-399:],
])  # fmt: skip
def test_a_damaged_entry_is_rebuilt(tmp_path, builds, damage, x):
    wanted = opened(tmp_path).run(x)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(km.KneronWarning, match="damaged"):
        assert_same(opened(tmp_path).run(x), wanted)
    assert_same(opened(tmp_path).run(x), wanted)
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, x):
    (tmp_path / "file").touch()
    with pytest.warns(km.KneronWarning, match="not cached"):
        assert len(opened(tmp_path / "file").run(x)) == 1


def test_nested_graphs_are_cached(tmp_path, builds, x):
    def branch(op_type):
        inner = Net()
        inner.inputs = {}
        return inner.model(inner.node(op_type, op_type, "c")).graph

    net = Net()
    total = net.node("ReduceSum", "total", net.conv("c", "x", 3, 4), keepdims=0)
    test = net.node("Greater", "test", total, net.constant(np.zeros((), np.float32)))
    model = net.model(
        net.node("If", "y", test, then_branch=branch("Abs"), else_branch=branch("Neg"))
    )
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, (1, 4, 8, 12)))
    assert_same(opened(tmp_path, model).run(x), opened(tmp_path, model).run(x))
    assert len(builds) == 1


def test_processes_share_a_folder(tmp_path, builds):
    onnx.save(split(), model := tmp_path / "model.onnx")
    np.save(data := tmp_path / "data.npy", samples())
    script = (
        "import sys, kneron_mdl as km; _, model, data, cache = sys.argv;"
        "[km.Session(model, calibration=data, cache_dir=cache, cache_token=t) for t in 'abc']"
    )
    command = [
        sys.executable,
        "-W",
        "error::UserWarning",
        "-c",
        script,
        model,
        data,
        tmp_path / "c",
    ]
    children = [subprocess.Popen(command) for _ in range(2)]
    assert [child.wait(120) for child in children] == [0, 0]
    assert len(list((tmp_path / "c").iterdir())) == 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        opened(tmp_path / "c", model, calibration=data, cache_token="b")
    assert not builds


def test_a_file_that_is_replaced_before_preparation_does_not_poison_the_cache(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(split(seed=1).SerializeToString())
    options = {"calibration": samples(), "cache_dir": tmp_path / "cache"}
    early = km.Session(path, prepare=False, **options)
    path.write_bytes(split(seed=2).SerializeToString())
    early.prepare()
    for session, seed in ((early, 1), (km.Session(path, **options), 2)):
        uncached = km.Session(split(seed=seed), calibration=samples())
        assert_same(session.run(samples(1)), uncached.run(samples(1)))


def test_a_region_with_a_cpu_knot_is_cached(tmp_path, builds, x):
    net = Net()
    scales = net.constant(np.array([1, 1, 2, 2], np.float32))
    larger = net.node("Resize", "larger", net.conv("c", "x", 3, 4), "", scales)
    model = net.model(net.conv("y", larger, 4, 4))
    first, second = opened(tmp_path, model), opened(tmp_path, model)
    assert "CPU knot" in [each.runs_as for each in second.plan]
    assert_same(second.run(x), first.run(x))
    assert len(builds) == 1
