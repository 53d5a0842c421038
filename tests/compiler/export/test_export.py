from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, reject

import kneron_mdl as km
from kneron_mdl import compiler, dram_formats
from kneron_mdl import graph as g
from kneron_mdl.compiler._onnx import open_session
from kneron_mdl.compiler.export.exact import EXACT_NODES
from kneron_mdl.compiler.export.float_graph import Writer
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.parser import build_nef
from tests.graphs import fixed_graphs, random_inputs
from tests.npu_sim import kl520_streams, kl720_streams
from tests.npu_sim.test_vectors import VECTORS, load


def with_upsampling(op_type, size):
    """A convolution on each side of one of the KL520 firmware's knots."""
    rng = np.random.default_rng(0)

    def conv(x, y, inputs):
        weights = rng.integers(-60, 60, (4, inputs, 3, 3)).astype(np.int8)
        finish = replace(g.FixedFinish.neutral(4), sum_shift=np.ones(4, np.int32))
        return g.Conv(y, (x,), (y,), weights, finish, pads=(1, 1, 1, 1), block_channels=8)

    layers = [conv("x", "a", 3), g.Operator("up", ("a",), ("b",), op_type), conv("b", "y", 4)]
    known = {"b": g.Value((1, 4, *size), "int8"), "y": g.Value((1, 4, *size), "int8", (1.5,), (2,))}
    graph = g.build_graph({"x": g.Value((1, 3, 5, 7), "int8", (1.0,), (7,))}, layers, ["y"], known)
    return km.load(codegen.generate({1: graph}).nef).models[0], None


def with_newer_knots():
    """Knots of two opsets: one's nodes must be converted to the other's."""
    model, _ = kl720_streams.with_knots()
    first, second = model.cpu_knots
    knots = (
        replace(first, operator="Mish", inputs=first.inputs[:1]),
        replace(second, operator="Softmax", inputs=second.inputs[:1], options={"axis": 3}),
    )
    return replace(model, cpu_knots=knots), None


MODELS = {
    "kl520 modes": kl520_streams.every_mode,
    "kl520 passes": kl520_streams.large_kernel_in_bands,
    "kl520 doubling": lambda: with_upsampling("Upsample", (10, 14)),
    "kl520 stretching": lambda: with_upsampling("Upsample", (12, 17)),
    "kl520 zero fill": lambda: with_upsampling("KneronUpsampleZeroFill", (9, 13)),
    "kl720 modes": kl720_streams.every_mode,
    "kl720 knots": kl720_streams.with_knots,
    "kl720 newer knots": with_newer_knots,
}


def runner(exported):
    onnx.checker.check_model(exported, full_check=True)
    session, names = open_session(exported, 1), [port.name for port in exported.graph.input]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def noise(model, seed=0):
    """Real values that go a little beyond what the inputs can hold."""
    rng = np.random.default_rng(seed)
    return [
        np.float32(rng.uniform(-140, 140, t.shape) / dram_formats.factor(t)) for t in model.inputs
    ]


def cosine(ours, theirs):
    a, b = (np.concatenate([x.ravel() for x in side]) for side in (ours, theirs))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def assert_same_bits(ours, theirs):
    assert [(x.shape, x.tobytes()) for x in ours] == [(x.shape, x.tobytes()) for x in theirs]


@pytest.mark.parametrize("name", MODELS)
def test_each_mode_against_the_reference_engine(name):
    model, _ = MODELS[name]()
    inputs = noise(model)
    wanted = km.Session(model, engine="reference").run(*inputs)
    assert_same_bits(runner(compiler.export_onnx(model, "exact"))(inputs), wanted)
    assert cosine(runner(compiler.export_onnx(model))(inputs), wanted) > 0.98
    plain = compiler.export_onnx(model, "plain")
    assert not {"Scan", "Min", "Max", "Floor"} & {node.op_type for node in plain.graph.node}
    assert cosine(runner(plain)(inputs), wanted) > 0.9


@given(fixed_graphs(max_layers=3, max_size=9))
def test_any_fixed_graph_exports_exactly(graph):
    writer = Writer(graph, EXACT_NODES)
    try:
        for layer in graph.layers:
            writer.write(layer)
    except km.UnsupportedError:  # a dense layer with far larger parts than any chip has
        reject()
    writer.graph = replace(graph, values={n: g.Value(v.shape) for n, v in graph.values.items()})
    inputs = random_inputs(graph, 0)
    wanted = g.evaluate(graph, inputs)
    made = [name for name in graph.outputs if name not in graph.inputs]
    got = runner(writer.model(made))([x.astype(np.float32) for x in inputs])
    for name, array in zip(made, got, strict=True):
        np.testing.assert_array_equal(array, wanted[name])


def test_a_running_sum_that_saturates_is_kept_unless_plain():
    """Blocks of +, + and -: without the limit in between they would cancel to one block's worth."""
    copy = replace(g.FixedFinish.neutral(192), sum_shift=np.full(192, -4, np.int32))
    spread = g.Conv("a", ("x",), ("a",), np.full((192, 1, 1, 1), 16, np.int8), copy)
    weights = np.repeat([4, 4, -4], 64).astype(np.int8).reshape(1, 192, 1, 1)
    total = g.Conv("y", ("a",), ("y",), weights, g.FixedFinish.neutral(1), block_channels=64)
    unit = g.Value((1, 1, 1, 1), "int8", (1.0,), (0,))
    graph = g.build_graph({"x": unit}, [spread, total], ["y"], {"y": unit})
    model, x = km.load(codegen.generate({1: graph}).nef).models[0], np.full(unit.shape, 100, "f4")
    results = [
        runner(compiler.export_onnx(model, m))([x])[0].item() for m in ("exact", "float", "plain")
    ]
    assert results == pytest.approx([28, 28, 100], abs=0.01)


def test_the_command(kneron, tmp_path):
    nef, out = tmp_path / "a.nef", tmp_path / "a.onnx"
    nef.write_bytes(build_nef([kl720_streams.every_mode()[0]]))
    for flags, marker in (([], "Clip"), (["--exact"], "Round"), (["--plain"], "Gemm")):
        kneron("export", nef, "-o", out, *flags)
        graph = onnx.load(out).graph
        assert marker in {node.op_type for node in graph.node}
        assert [port.name for port in graph.output] == ["output_0", "output_1"]
    kneron("export", nef, "-o", out, "--exact", "--plain", status=2)
    assert "also an input" in kneron("export", nef, "-o", nef, status=1).stderr


def test_a_custom_knot_is_named():
    model, _ = kl720_streams.with_knots()
    knots = (replace(model.cpu_knots[0], operator="Mystery"), model.cpu_knots[1])
    with pytest.raises(km.UnsupportedError, match="Mystery"):
        compiler.export_onnx(replace(model, cpu_knots=knots))


@pytest.mark.filterwarnings("ignore::kneron_mdl.KneronWarning")
@pytest.mark.parametrize(("chip", "name", "folder", "model_id"), VECTORS)
def test_real_models(corpus, chip, name, folder, model_id):
    """The vectors' outputs are the reference engine's, as another test shows."""
    model, arrays = (
        load(corpus, chip, folder, model_id),
        np.load(corpus / f"{chip}_vectors/{name}.npz"),
    )
    x = dram_formats.decode(arrays["input"].tobytes(), model.inputs[0], model.target)
    wanted = [dram_formats.dequantize(arrays[f"output{t.index}"][None], t) for t in model.outputs]
    exact, inputs = runner(compiler.export_onnx(model, "exact")), noise(model)
    assert_same_bits(exact([x]), wanted)
    assert_same_bits(exact(inputs), km.Session(model).run(*inputs))
    approximate = runner(compiler.export_onnx(model))
    assert cosine(approximate([x]), wanted) >= 0.98
    other = dram_formats.read_picture(
        corpus / ("kl520_mobilenet/cat.jpg" if chip == "kl720" else "kl720_regnetx/shark.jpg")
    )
    wrong = dram_formats.dequantize(
        dram_formats.preprocess(other, model.inputs[0], model.target), model.inputs[0]
    )
    assert cosine(approximate([wrong]), wanted) < 0.98


def test_mobilenet_exported_plainly_compiles_again(corpus):
    model = load(corpus, "kl520", "mobilenet")
    photos = [
        dram_formats.read_picture(p)
        for kind in ("jpg", "bmp")
        for p in sorted(corpus.glob(f"*/*.{kind}"))
    ]
    tensor = model.inputs[0]

    def inputs(pictures):
        stored = [dram_formats.preprocess(x, tensor, "KL520") for x in pictures]
        return dram_formats.dequantize(np.concatenate(stored), tensor)

    corners = [x[len(x) // 4 :, ::-1][:, x.shape[1] // 4 :] for x in photos]
    again = compiler.compile_model(compiler.export_onnx(model, "plain"), inputs(corners))
    before, after = (km.Session(source).run(inputs(photos))[0] for source in (model, again.nef))
    assert len(photos) == 4
    for old, new in zip(before, after, strict=True):
        assert old.argmax() in np.argsort(-new.ravel())[:5]
