"""Choosing an engine, refusing bad graphs and inputs, and threads."""

import multiprocessing
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import threadpoolctl

from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.engines import blas, describe_engines, open_engine
from kneron_mdl.graph import FloatFinish, Operator, Pass, Value, build_graph, evaluate
from kneron_mdl.native import library
from kneron_mdl.native.plan import BufferTensor, KernelStep, NativePlan, StepKind
from tests.engines.helpers import conv, finish, one_layer
from tests.graphs import random_inputs

WEIGHTS = np.random.default_rng(0).integers(-50, 50, (40, 24, 3, 3), np.int8)
CONV = conv(WEIGHTS, finish(40, sum_shift=2), pads=(1, 1, 1, 1), block_channels=8)
RESCALE = Pass("z", ("y",), ("z",), finish(40, sum_shift=1))
GRAPH = build_graph({"x": Value((1, 24, 30, 30), "int8")}, [CONV, RESCALE], ["z"])
both_engines = pytest.mark.parametrize("name", ["numpy", "native"])


def expected(inputs):
    return evaluate(GRAPH, inputs)["z"]


def test_auto_is_native_where_it_is_built(kneron, instruction_set):
    assert open_engine(GRAPH).name == "native"
    assert f"native ({instruction_set.name})" in kneron("--version").output


@pytest.fixture
def library_at(tmp_path, monkeypatch):
    """Look for the library in an empty folder."""
    monkeypatch.setattr(library, "STEM", str(tmp_path / "_kernels"))
    monkeypatch.setattr(library, "functions", library.functions.__wrapped__)
    monkeypatch.setattr(library, "instruction_sets", library.instruction_sets.__wrapped__)
    return tmp_path / f"_kernels{library.EXTENSION_SUFFIXES[-1]}"


@pytest.mark.parametrize(("content", "reason"), [(None, "not built"), (b"junk", "does not load")])
def test_without_the_library_auto_is_numpy_and_says_why(kneron, library_at, content, reason):
    if content:
        library_at.write_bytes(content)
    assert open_engine(GRAPH).name == "numpy"
    version = kneron("--version").output
    assert "engine: numpy" in version
    assert reason in version
    with pytest.raises(UnsupportedError, match=reason):
        open_engine(GRAPH, "native")


@pytest.mark.parametrize(("choice", "reason"), [("none", "off"), ("sse9", "runs .*portable")])
def test_the_instruction_set_variable_is_checked(monkeypatch, choice, reason):
    monkeypatch.setenv(library.CHOICE_VARIABLE, choice)
    assert describe_engines().startswith("engine: numpy")
    with pytest.raises(UnsupportedError, match=reason):
        open_engine(GRAPH, "native")


@pytest.mark.parametrize("arguments", [("quick",), ("numpy", 0), ("native", 1.5)])
def test_wrong_arguments(arguments):
    with pytest.raises(InputError):
        open_engine(GRAPH, *arguments)


@both_engines
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strides": (0, 1)}, "strides"),
        ({"pads": (0, 0, 0, 0)}, "to make"),
        ({"weights": WEIGHTS[:, :20]}, "input channels"),
        ({"weights": WEIGHTS.astype(np.float32)}, "int8 weights"),
        ({"groups": 3}, "groups"),
        ({"passes": np.full((3, 3), -1)}, "pass"),
        ({"finish": finish(39)}, "each of its 40 channels"),
        ({"finish": finish(40, sum_shift=99)}, "shifts"),
        ({"finish": FloatFinish()}, "to make"),
        ({"inputs": ("z",)}, "made before"),
    ],
)
def test_a_graph_whose_sizes_disagree_is_refused(name, changes, message):
    with pytest.raises(InputError, match=f"layer y: .*{message}"):
        open_engine(replace(GRAPH, layers=(replace(CONV, **changes), RESCALE)), name)


@both_engines
def test_graphs_that_are_not_for_a_fast_engine(name):
    with pytest.raises(UnsupportedError, match="Tanh does not run"):
        open_engine(replace(GRAPH, layers=(Operator("z", ("x",), ("z",), "Tanh"),)), name)
    with pytest.raises(UnsupportedError, match="float32"):
        open_engine(one_layer(CONV, (1, 24, 3, 3), "float32"), name)
    vast = replace(CONV, pads=(10**5,) * 4, strides=(10**5,) * 2)
    with pytest.raises(UnsupportedError, match="limit"):
        open_engine(one_layer(vast, (1, 24, 3, 3)), name)


def test_a_plan_checks_its_tensors_against_their_buffers():
    tensor = BufferTensor(0, 0, 1, 4, 4, 16, 64, 16, 1)
    step = KernelStep(StepKind.COPY, tensor, tensor, chunk=4)
    with pytest.raises(InputError, match="outside its buffer"):
        NativePlan(library.instruction_set(), [step], [np.zeros(256, np.uint8)], 1)


@both_engines
def test_wrong_inputs(name):
    engine, (x,) = open_engine(GRAPH, name), random_inputs(GRAPH)
    for inputs in ([], [x, x], [x[0]], [x[:0]], [x[..., 1:]], [x.astype(np.int16)]):
        with pytest.raises(InputError, match="expected"):
            engine.run(inputs)


@both_engines
def test_batches_views_and_fresh_results(name):
    engine = open_engine(GRAPH, name)
    batch = np.concatenate([random_inputs(GRAPH, seed)[0] for seed in range(3)])[..., ::-1]
    first = engine.run([batch[:1]])[0]
    np.testing.assert_array_equal(engine.run([batch])[0], expected([batch]))
    np.testing.assert_array_equal(first, expected([batch[:1]]))


@both_engines
def test_a_fused_layer_has_no_time_of_its_own(name):
    convolution, rescale = open_engine(GRAPH, name).profile(random_inputs(GRAPH))
    assert convolution > 0 == rescale


@both_engines
def test_shared_and_separate_engines_on_many_threads(name):
    engines = [open_engine(GRAPH, name, threads) for threads in (1, 2, 5)]
    samples = [random_inputs(GRAPH, seed) for seed in range(4)]
    wanted = list(map(expected, samples))

    def agrees(i):
        if i % 25 == 0:
            engines[i % 3].close()
        return np.array_equal(engines[i % 3].run(samples[i % 4])[0], wanted[i % 4])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(agrees, range(120)))


def test_workers_sleep_when_idle_and_end_with_the_engine():
    engine = open_engine(GRAPH, "native", threads=4)
    engine.run(random_inputs(GRAPH))
    time.sleep(0.05)
    start = time.process_time() - time.thread_time()
    time.sleep(0.3)
    assert time.process_time() - time.thread_time() - start < 0.1
    pool = weakref.ref(engine._segments[0]._plan._pool)
    del engine
    assert pool() is None


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def _check_engine_in_a_forked_child(name):
    engine, inputs = open_engine(GRAPH, name, threads=2), random_inputs(GRAPH)
    wanted = engine.run(inputs)[0]

    def child():
        np.testing.assert_array_equal(engine.run(inputs)[0], wanted)
        engine.close()

    with engine._turn():  # as if another thread were in the middle of a run
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
    process.join(60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(engine.run(inputs)[0], wanted)


if hasattr(os, "fork"):
    test_an_engine_survives_a_fork = both_engines(_check_engine_in_a_forked_child)


def test_blas_threads_are_limited_and_restored():
    def counts():
        return {i["num_threads"] for i in threadpoolctl.threadpool_info() if i["filepath"] in paths}

    paths = {controller.filepath for controller in blas._libraries()}
    with threadpoolctl.threadpool_limits(2):
        before = counts()
        with blas.limited_threads(1), blas.limited_threads(2):
            assert counts() <= {1}
        assert counts() == before
