"""inspect, validate and diff, and merged models at work."""

import json
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import kneron_mdl as km
from kneron_mdl import npu_sim
from kneron_mdl.analysis.differences import diff
from kneron_mdl.analysis.validation import validate
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.parser import Header, build_nef, combine, load
from kneron_mdl.reports.inspection.drawings import draw_graph
from tests.parser.samples import (
    branching_graph,
    compiled,
    files,
    flat_model,
    legacy_model,
    record_offset,
    setup_offset,
    with_word,
)

HOSTILE = "</td><script>document.title='x'</script><img src=x>\x1b]0;x\x07\x1b[31m[bold]\u202e\n"


@pytest.fixture
def saved(tmp_path):
    def save(data, name="model.nef"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def outputs(source, model_id, engine):
    with km.Session(source, model_id, engine=engine) as session:
        rng = np.random.default_rng(1)
        inputs = [rng.integers(-128, 128, each.shape, np.int8) for each in session.inputs]
        return session.run_raw(*inputs)


def assert_same_outputs(merged, sources, engine):
    for source in sources:
        for model in load(source).models:
            before, after = outputs(source, model.id, engine), outputs(merged, model.id, engine)
            assert all(np.array_equal(a, b) for a, b in zip(before, after, strict=True))
            assert any(np.ptp(each) for each in before)


def test_merged_models_give_the_same_outputs():
    sources = [compiled(2, seed=1), compiled(1)]
    merged = combine(sources)
    assert load(merged).model(1).segments != load(sources[1]).model().segments
    assert_same_outputs(merged, sources, "reference")
    assert validate(merged).findings == ()


def test_merged_real_kl520_models_give_the_same_outputs(corpus):
    names = ["kl520_kungbill", "kl520_ssd_fd_lm", "kl520_mobilenet"]
    sources = [corpus / name / "models_520.nef" for name in names]
    merged = combine(sources)
    assert_same_outputs(merged, sources, "numpy")
    split = combine([merged], pick=[18])
    assert [each for each in diff(sources[2], split) if each.model_id] == []


def test_merged_real_kl720_models_keep_their_bytes(corpus):
    nefs = [load(corpus / name / "models_720.nef") for name in ("kl720_regnetx", "kl720_fdfr")]
    merged = load(combine(nefs))
    for model in (*nefs[0].models, *nefs[1].models):
        for part in ("commands", "weights", "setup"):
            assert bytes(getattr(merged.model(model.id), part)) == bytes(getattr(model, part))
    assert_same_outputs(merged, [combine(nefs[1:], pick=[5])], "numpy")


@pytest.mark.parametrize("name", sorted(files()))
def test_every_kind_of_file_can_be_shown(kneron, saved, tmp_path, name):
    path, nef = saved(files()[name]), load(files()[name])
    text = kneron("inspect", path, "--layers", "--html", tmp_path / "page.html").stdout
    found = json.loads(kneron("inspect", path, "--json").stdout)
    assert found["target"] == nef.target
    assert nef.target in text
    for model, described in zip(nef.models, found["models"], strict=True):
        assert f"Model {model.id}" in text
        assert f'id="model-{model.id}"' in (tmp_path / "page.html").read_text(encoding="utf-8")
        assert [t["scale"] for t in described["outputs"]] == [list(t.scale) for t in model.outputs]
        assert [k["operator"] for k in described["cpu_knots"]] == [
            knot.operator for knot in model.cpu_knots
        ]


def test_layers_evidence_and_unconfirmed_behaviour(kneron, saved):
    path = saved(compiled())
    (model,) = json.loads(kneron("inspect", path, "--json", "--layers").stdout)["models"]
    kinds = [layer["type"] for layer in model["layers"]]
    assert {"Conv", "DepthwiseConv", "Add", "Upsample (CPU)"} <= set(kinds)
    first = model["layers"][0]
    assert (first["weights"], first["macs"]) == (8 * 3 * 9, 8 * 3 * 9 * 12 * 12)
    weights = npu_sim.lift(load(path).model()).layers[0].weights
    assert first["weight_histogram"] == np.histogram(weights, 64, (-128, 128))[0].tolist()
    assert model["evidence"]["simulation"] == "board"
    assert "a stop for a CPU knot" in kneron("inspect", path).stdout


def test_mobilenet_shows_as_its_whole_layers(kneron, corpus):
    path = corpus / "kl520_mobilenet" / "models_520.nef"
    (model,) = json.loads(kneron("inspect", path, "--json", "--layers").stdout)["models"]
    kinds = [layer["type"] for layer in model["layers"]]
    assert [kinds.count(kind) for kind in ("Conv", "DepthwiseConv", "Add")] == [35, 17, 10]


def test_the_raw_fields(kneron, saved):
    def fields(name):
        return json.loads(kneron("inspect", saved(files()[name]), "--fields").stdout)

    assert fields("kl520.nef")["setup_by_model_id"]["9"]["header"]["input_col"] == 10
    assert fields("kl520.nef")["fw_info"]["entries"][1]["id"] == 9
    assert fields("kl720_flat.nef")["setup_by_model_id"]["2"]["header"]["addressing_mode"] == 2
    assert fields("kl730.nef")["kne"]["models"][0]["const_input"] == list(range(32))


def test_a_damaged_file_is_shown_only_on_request(kneron, saved):
    path = saved(files()["kl720.nef"][:-1] + b"\0")
    assert "checksum" in kneron("inspect", path, status=1).stderr
    assert "1x3x6x10" in kneron("inspect", path, "--ignore-checksums").stdout


def test_the_page_never_replaces_its_input(kneron, saved):
    path = saved(files()["kl720.nef"])
    assert "also an input" in kneron("inspect", path, "--html", path, status=1).stderr


def hostile_nef():
    model = flat_model(name=HOSTILE, output_name=HOSTILE)
    knots = (replace(model.cpu_knots[0], name=HOSTILE),)
    return build_nef([replace(model, cpu_knots=knots)], Header(HOSTILE, compiler_version=HOSTILE))


def test_names_cannot_send_terminal_codes(kneron, saved):
    path, other = saved(hostile_nef()), saved(files()["kl720_flat.nef"], "other.nef")
    for arguments in (["inspect", path], ["inspect", path, "--json"], ["diff", path, other]):
        text = kneron(*arguments).stdout
        assert "[bold]" in text
        assert text.replace("\n", "").isprintable()


class Elements(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_names_cannot_inject_markup(kneron, saved, tmp_path):
    kneron("inspect", saved(hostile_nef()), "--html", tmp_path / "page.html")
    page = Elements((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "link"} & set(page.tags)
    assert "<script>document.title" in page.text


def test_the_page_in_chromium(kneron, saved, tmp_path, program):
    page, picture = tmp_path / "page.html", tmp_path / "page.png"
    kneron("inspect", saved(compiled()), "--html", page)
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1250,2000"]
    browser = program("chromium", "chromium-browser", "google-chrome")
    command = [browser, *options, f"--screenshot={picture}", "--dump-dom", page.as_uri()]
    dom = Elements(subprocess.run(command, capture_output=True, check=True).stdout.decode())
    for heading in ("Tensors", "Quantisation", "Memory map", "Weight histogram", "Layer graph"):
        assert heading in dom.text
    assert dom.tags.count("circle") == 1 + len(npu_sim.lift(load(compiled()).model()).layers)
    pixels = np.array(Image.open(picture).convert("RGB"))
    for colour in ((0x37, 0x79, 0xD8), (0x2A, 0x9D, 0x6A), (0xE0, 0x77, 0x2B)):
        assert (pixels == colour).all(axis=2).sum() > 100


def test_a_shortcut_gets_a_lane_of_its_own():
    assert [x for x, _ in draw_graph([[], [0], [0, 1]]).centres] == [16, 32, 16]


def messages(data, severity="error"):
    return "\n".join(f.message for f in validate(data).findings if f.severity == severity)


def test_a_sound_file_passes_strictly(kneron, saved):
    result = kneron("validate", saved(compiled()), "--strict", "--json")
    assert json.loads(result.stdout)["sound"] is True
    assert "legacy setup.bin" in json.loads(result.stdout)["firmware"]


def test_validate_answers_in_json_for_a_file_that_does_not_parse(kneron, saved):
    assert json.loads(kneron("validate", saved(b""), "--json", status=1).stdout)["sound"] is False


def test_validate_names_unknown_commands():
    model = load(files()["kl720.nef"]).model()
    data = build_nef([replace(model, commands=memoryview(b"\xff\x7f\0\0" * 4))])
    assert "the simulator cannot check or run" in messages(data, "warning")


def test_validate_lists_every_wrong_checksum(kneron, saved):
    data = bytearray(files()["kl720.nef"])
    data[data.index(bytes(range(20, 30)))] ^= 1
    assert kneron("validate", saved(data), status=1).stdout.count("wrong checksum") == 4


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (2, 0x80220008, "not a multiple of 16"),
        (2, 0x70000000, "does not fit the KL720 firmware's model space"),
        (7, 0x20, "work segment of model 1 overlaps the commands segment"),
        (9, 0x20, "commands segment of model 1 overlaps the weights segment"),
        (4, 0x80220000, "input segment of model 1 overlaps its output"),
        (5, 0x10, "output 0 lies at"),
        (11, 0x20, "setup.bin gives the weights segment 64 bytes, fw_info.bin 32"),
        (15, 0x1000, "not the 4096 stated"),
    ],
)
def test_validate_finds_a_wrong_record(field, value, words):
    data = files()["kl720.nef"]
    assert words in messages(with_word(data, record_offset(data, field), value))


def test_validate_finds_overlapping_outputs_and_odd_versions():
    data = files()["kl720.nef"]
    last_address = len(load(data).model().setup) // 4 - 7
    assert "output 0 overlaps output 1" in messages(
        with_word(data, setup_offset(data, last_address), 16)
    )
    assert "version 2" in messages(with_word(data, setup_offset(data, 1), 2), "warning")


@pytest.mark.parametrize(
    ("chip", "size", "severities"),
    [
        ("KL520", (35 << 20) - 4096, []),
        ("KL520", 35 << 20, ["error"]),
        ("KL720", (75 << 20) - 4096, []),
        ("KL720", 75 << 20, ["warning"]),
        ("KL720", 0x85900000 - 0x80220000 - 4096, ["warning"]),
        ("KL720", 0x85900000 - 0x80220000, ["error"]),
    ],
)
def test_validate_fails_only_memory_that_neither_the_vendor_nor_its_firmware_allows(
    chip, size, severities
):
    findings = validate(build_nef([legacy_model(chip, work_size=size)])).findings
    assert [f.severity for f in findings if "take memory" in f.message] == severities


def test_validate_lists_knots_and_the_firmware_needed(kneron, saved):
    path = saved(files()["kl720_flat.nef"])
    text = kneron("validate", path).stdout
    assert "knot 1 (MaxPool) cannot run on stock firmware" in text
    assert "knot 0" not in text
    assert "FlatBuffers setup.bin" in text
    kneron("validate", path, "--strict", status=1)


def test_validate_looks_into_the_commands(kneron, saved):
    model = load(compiled()).model()
    path = saved(build_nef([replace(model, commands=model.commands[:-4])]))
    assert "without an end" in kneron("validate", path, status=1).stderr
    kneron("validate", path, "--quick")


def changes(first, second):
    return {f"{each.subject}: {each.change}" for each in diff(first, second)}


def test_a_moved_model_is_no_difference(kneron, saved):
    merged = combine([compiled(2, seed=1), compiled(1)])
    assert changes(compiled(1), merged) == {"model: only in the second file"}
    path = saved(merged)
    assert kneron("diff", path, path, "--exit-code").stdout == "No differences.\n"
    kneron("diff", path, saved(compiled(), "one.nef"), "--exit-code", status=1)


def test_diff_sees_the_order_of_outputs_that_look_alike():
    assert "output order: 0 -> 1, 1 -> 0" in changes(compiled(), compiled(swap=True))


def test_diff_names_the_layer_whose_weight_changed():
    graph = branching_graph()
    weights = graph.layers[0].weights.copy()
    weights[0, 0, 0, 0] ^= 2
    layers = (replace(graph.layers[0], weights=weights), *graph.layers[1:])
    other = codegen.generate({1: replace(graph, layers=layers)}).nef
    assert changes(compiled(), other) == {
        "layer conv_0: weights: 1 of 216 values differ, by at most 2"
    }


def test_diff_of_shapes_quantisation_knots_and_bytes(kneron, saved):
    model = flat_model()
    first, second = model.outputs
    knots = (*model.cpu_knots[:2], replace(model.cpu_knots[2], options={"axis": 2}))
    outputs = (replace(second, scale=(1.0, 2.0)), replace(first, shape=(1, 4, 1, 1), radix=(6,)))
    other = replace(model, outputs=outputs, cpu_knots=knots, weights=memoryview(bytes(64)))
    assert changes(build_nef([model]), build_nef([other])) == {
        "output order: 0 -> 1, 1 -> 0",
        "output 0: shape (1, 5, 1, 1) -> (1, 4, 1, 1)",
        "output 0: quantisation: radix 4 -> 6",
        "output 1: quantisation: scale 1 of 2 values differ, by at most 0.5",
        "knot 2 (Softmax): axis 1 -> 2",
        "weights: 63 of 64 bytes differ",
    }
    paths = saved(build_nef([model])), saved(build_nef([other]), "other.nef")
    assert len(json.loads(kneron("diff", *paths, "--json").stdout)["differences"]) == 6
