"""The KL730 and the KL630 on streams of our own, against the formulas in `kl730_streams`."""

import functools
import json
import struct
import warnings
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kneron_mdl as km
from firmware_bridge.rule_search import unused_rules
from kneron_mdl import dram_formats, npu_sim, parser
from kneron_mdl.compiler.export import export_onnx
from kneron_mdl.npu_sim.lint import lint
from kneron_mdl.npu_sim.program import candidates
from kneron_mdl.npu_sim.simulator import Simulator
from tests.npu_sim.kl730_streams import NETWORKS, Net, build, record

CASES = [("KL730", name) for name in NETWORKS]
CASES += [("KL630", name) for name in NETWORKS if name != "flattened"]
pytestmark = pytest.mark.filterwarnings("ignore:.*relies on what no real")


def pictures(model):
    noise = np.random.default_rng(1).integers(-128, 128, model.inputs[0].shape).astype(np.int8)
    return [noise, noise >> 3, np.where(noise < 0, -128, 127).astype(np.int8)]


@functools.cache
def rounding_net():
    net = Net("KL730", size=(16, 16))
    x = net.conv(net.input, 64, 3, relu=True, fine=(-3, 2), sum_shifts=(0, 1))
    wide = net.conv(x, 64, wide=True, fine=(-1, 0))
    faint = net.conv(net.input, 32, 3, wide=True, fine=(1, 3))
    for result in (x, wide, faint, net.copy(wide), net.average(wide)):
        net.output(result)
    return net, net.model()


def assert_equal(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("target", "name"), CASES)
def test_every_engine_follows_the_formulas(target, name):
    net = build(name, target)
    model = net.model()
    assert lint(model) == []
    assert npu_sim.assemble(npu_sim.disassemble(target, model.commands)) == model.commands
    assert all(len(np.unique(y)) > 4 for y in net.results(pictures(model)[0]))
    for engine in ("reference", "numpy", "native"):
        simulator = Simulator(model, engine)
        for x in pictures(model):
            assert_equal(simulator.run([x]), net.results(x))


@settings(max_examples=8)
@given(st.sampled_from(CASES), st.integers(1, 5), st.integers(2, 4), st.integers(0, 99))
def test_other_sizes_and_weights_lift_too(case, half_rows, quarter_columns, seed):
    size = (
        (8, 4 * quarter_columns) if case[1] == "flattened" else (2 * half_rows, 4 * quarter_columns)
    )
    net = build(case[1], case[0], size=size, seed=seed)
    model = net.model()
    x = pictures(model)[0]
    for engine in ("reference", "numpy"):
        assert_equal(Simulator(model, engine).run([x]), net.results(x))


def test_passes_cores_and_groups_become_whole_layers():
    layers = npu_sim.lift(build("strided").model()).layers
    assert [(x.weights.shape, x.strides) for x in layers] == [
        ((16, 3, 3, 3), (2, 2)),
        ((16, 1, 3, 3), (2, 2)),
        ((32, 16, 3, 3), (1, 1)),
    ]
    kinds = [layer.kind for layer in npu_sim.lift(build("residual").model()).layers]
    assert (kinds.count("Conv"), kinds.count("PadChannels"), kinds[-1]) == (5, 0, "Add")


@pytest.mark.parametrize("name", NETWORKS)
def test_the_exports_follow_the_simulator(name):
    net = build(name)
    model = net.model()
    x = pictures(model)[1]
    expected = [
        dram_formats.dequantize(y, t) for y, t in zip(net.results(x), model.outputs, strict=True)
    ]
    for mode in ("exact", "float", "plain"):
        session = onnxruntime.InferenceSession(export_onnx(model, mode).SerializeToString())
        found = session.run(None, {"image": dram_formats.dequantize(x, model.inputs[0])})
        if mode == "exact":
            assert_equal(found, expected)
        for got, wanted in zip(found, expected, strict=True):
            unsaturated = np.abs(wanted) < 0.95 * np.abs(wanted).max() if mode == "plain" else ...
            error = np.abs(got - wanted)[unsaturated]
            assert np.median(error) < 0.05 * np.abs(wanted).max()


@pytest.mark.parametrize("rule", candidates("KL730"))
def test_each_rule_changes_a_result(rule):
    net, model = rounding_net()
    assert rule not in unused_rules(model)
    other = Simulator(model, rules=npu_sim.Rules(**{rule: candidates("KL730")[rule][-1]}))
    rolled = (np.roll(pictures(model)[0], shift) >> shift % 3 for shift in range(40))
    x = next(x for x in rolled if not all(map(np.array_equal, other.run([x]), net.results(x))))
    assert_equal(Simulator(model).run([x]), net.results(x))  # so the rule is the cause


def test_a_model_with_unknown_modes_is_listed_and_refused_with_all_of_them(kneron, tmp_path):
    def tweak(stream, name):
        if name == "CONV":
            stream.set("RELU", post_relu_mode=4)
            stream.set("HS", out=16, near=1)
        if name == "PFUNC":
            stream.set("POOL", op=0, mode=5)
            stream.set("PFPAD", t=1)

    net = Net("KL630", tweak=tweak)
    net.max_pool(net.conv(net.conv(net.input, 32, 3, relu=True), 16, wide=True))
    net.fetch(record(0x3F, 0, b"secret", b"secret weights!!"), record(0x1F, 2, b"", bytes(48)))
    net.output(net.depthwise(net.conv(net.input, 16, 3)))
    model = net.model()
    model = replace(model, commands=struct.pack("<I", 0xE1340007) + bytes(model.commands))
    (path := tmp_path / "yolo.nef").write_bytes(parser.build_nef([model]))
    with pytest.raises(km.UnsupportedError) as refusal:
        km.Session(path)
    assert [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]] == [
        "a write to the register at index 0x134",
        "HS (horizontal resizing)",
        "RELU.post_relu_mode = 4",
        "PFPAD (padding in PFUNC)",
        "POOL.op = 0 with POOL.mode = 5",
        "weight records of the kind 0x3f",
        "PCONV records of mode 2",
    ]
    layers = json.loads(kneron("inspect", path, "--layers", "--json").stdout)["models"][0]["layers"]
    assert [layer["type"] for layer in layers] == ["Conv", "Conv", "Pool", "Conv", "DepthwiseConv"]
    assert "activation 4" in kneron("inspect", path, "--layers").stdout
    kneron("inspect", path, "--html", tmp_path / "page.html")
    assert "DepthwiseConv" in (tmp_path / "page.html").read_text()
    assert npu_sim.assemble(kneron("disasm", path).stdout) == model.commands


@pytest.mark.parametrize(("old", "new", "feature"), [
    ("DO\n", "DO\nDO\nLOOP repeats=1\n", "nested loops"),
    ("DO\n", ".word 0xd0000007\n", "the command bits 0xd0000007"),
    ("DO\n", "CONF NMEM wrap_mode=1\nDO\n", "another mode of on-chip memory"),
    ("DO\n", ".word 0xe1b00100\nDO\n", "a write to PCONV with bits outside its fields"),
    ("SYNC\n", ".half 0x100a\n", "the command bits 0x100a"),
    ("CONF FMAP.L ch=4\n", "CONF FMAP.L ch=8\n", "what looks like damage"),
])  # fmt: skip
def test_nothing_unknown_hides_the_features_after_it(old, new, feature):
    model = build("strided").model()
    listing = npu_sim.disassemble("KL730", model.commands).replace(old, new, 1)
    commands = npu_sim.assemble(listing.replace("post_relu_mode=0", "post_relu_mode=3"))
    with pytest.raises(km.UnsupportedError, match=f"(?s){feature}.*RELU.post_relu_mode = 3"):
        Simulator(replace(model, commands=commands))


@pytest.mark.parametrize(("command", "register", "fields", "message"), [
    ("RDMA", "RDMA2_SRC0", {"sa": 4096}, "outside the model's buffers"),
    ("RDMA", "RDMA2_BLK1", {"line": 1}, "pairs 32 bytes of DRAM with 12 entries"),
    ("GETW", "GETW1", {"len": 40}, "no whole record"),
    ("GETW", "GETW0", {"sa": 1 << 20}, "of the weights"),
    ("CONV", "NMEM_ST0_1", {"row_num": 1, "col_num": 1}, "does not fill a view"),
    ("CONV", "FMAP", {"ch": 16}, "does not have the input's size"),
    ("CONV", "CONV", {"mode": 6, "core_en": 1}, "record is for 0b111"),
    ("CONV", "CONV", {"mode": 6, "core_en": 7, "ch_resume": 1}, "resumes sums"),
])  # fmt: skip
def test_damage_is_named(command, register, fields, message):
    def tweak(stream, name):
        if name == command:
            stream.set(register, **fields)

    with pytest.raises(km.FormatError, match=message):
        Simulator(build("strided", tweak=tweak).model())


def test_a_fetch_in_a_long_loop_is_damage():
    model = build("strided").model()
    listing = npu_sim.disassemble("KL730", model.commands)
    looped = listing.replace("GETW queue=4\n", "DO\nGETW queue=4\nLOOP repeats=20000\n", 1)
    with pytest.raises(km.FormatError, match="again and again"):
        Simulator(replace(model, commands=npu_sim.assemble(looped)))


@settings(max_examples=60)
@given(st.sampled_from(CASES), st.sampled_from(["commands", "weights"]), st.data())
def test_a_changed_bit_gives_one_of_our_errors_or_the_same_on_two_engines(case, part, data):
    model = build(case[1], case[0]).model()
    stored = bytearray(getattr(model, part))
    stored[data.draw(st.integers(0, len(stored) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    model, x = replace(model, **{part: memoryview(stored)}), pictures(model)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KneronWarning)
        lint(model)
        try:
            expected = Simulator(model, "reference").run([x])
        except (km.FormatError, km.UnsupportedError):
            return
        assert_equal(Simulator(model).run([x]), expected)
