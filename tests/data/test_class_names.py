import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.cli import demo
from kneron_mdl.data import read_labels, write_labels
from kneron_mdl.data.class_names import names_for
from kneron_mdl.data.class_numbers import number_classes
from tests.cli.models import COLOURS, save_colour

pytestmark = pytest.mark.filterwarnings("error::kneron_mdl.KneronWarning")

FOLDERS = sorted(f"{number} {letter}" for number, letter in enumerate("abcdefghijk"))


@pytest.fixture
def read(tmp_path):
    def labels(text, name="a.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name)

    return labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "café\nbig dog"),
        ("a.txt", "café \r\nbig dog\r\n\r\n"),
        ("a.txt", "café\rbig dog"),
        ("a.txt", "café\r\r\nbig dog\r\r\n"),
        ("a.txt", "# my classes\ncafé\nbig dog"),
        ("a.txt", "1 big dog\n0 café\n"),
        ("a.txt", "2: big dog\n1: café"),
        ("a.txt", "1. café\n2. big dog"),
        ("a.txt", "big dog\t1\ncafé\t0"),
        ("a.txt", "id name\n1 big dog\n0 café"),
        ("a.txt", "{0: 'café',\n 1: 'big dog'}"),
        ("a.txt", "['café', \"big dog\"]"),
        ("a.csv", 'name\n"café"\nbig dog,'),
        ("a.csv", "Pets, 2024\n\nid;name\n1;big dog\n0;café"),
        ("a.csv", "Name,ClassId\nbig dog,1\ncafé,0"),
        ("a.csv", "ClassId,SignName\n1,big dog\n0,café"),
        ("a.csv", 'index,mid,display_name\n0,/m/1,café\n1,/m/2,"big dog"'),
        ("a.csv", ",name,colour\n0,café,brown\n1,big dog,black"),
        ("a.csv", "name,code\nbig dog,1\ncafé,0"),
        ("a.csv", ",target,name\n0,1,big dog\n1,0,café"),
        ("a.csv", "id,name,number\n0,café,500\n1,big dog,300"),
        ("a.csv", '"big dog","1"\n"café","0"'),
        ("a.txt", "1 -> big dog\n0 -> café"),
        ("a.txt", '"café",\n"big dog"'),
        ("a.json", '[["big dog", 1], ["café", 0]]'),
        ("a.json", '[{"value": 1, "label": "big dog"}, {"value": 0, "label": "café"}]'),
        ("a.json", '{"ids": [1, 0], "names": ["big dog", "café"]}'),
        ("a.json", '{"classes": ["big dog", "café"], "class_to_idx": {"big dog": 1, "café": 0}}'),
        ("a.json", '["caf\\u00e9", "big dog"]'),
        ("a.json", '{"1": ["big", "dog"], "0": "café"}'),
        ("a.json", '{"big dog": 1, "café": 0}'),
        ("a.json", '[{"id": 1, "name": "big dog"}, {"id": 0, "name": "café"}]'),
        ("a.json", '[{"label": "café"}, {"label": "big dog"}]'),
        ("a.json", '{"categories": [{"id": 2, "name": "big dog"}, {"id": 1, "name": "café"}]}'),
        ("a.json", '{"hidden_size": 8, "id2label": {"0": "café", "1": "big dog"}}'),
        ("a.yaml", "nc: 2\nnames:\n  1: big dog  # barks\n  0: café"),
        ("a.pbtxt", "item {\n id: 2\n name: '/m/2'\n display_name: \"big dog\"\n}\n"
         "item {\n id: 1\n name: '/m/1'\n display_name: 'café'\n}"),
    ],
)  # fmt: skip
def test_every_form_gives_the_same_names(read, name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(text, name, encoding) == ["café", "big dog"]


@pytest.mark.parametrize(
    "names",
    [
        ["30 km/h", "50 km/h"],
        ["1 star", "2 star", "3 star"],
        ["1:1", "4:3", "16:9"],
        ["0", "1", "2"],
        ["cat,500", "dog,300"],
        ["30 - limit", "50 - limit"],
        ["cat,255,0,0", "dog,0,255,0"],
        ["[PAD]", "[UNK]", "#", "{"],
        sorted(f"{number}_{letter}" for number, letter in enumerate("abcdefghijk")),
        ["digit 2", "digit 0", "digit 1"],
        ["no entry", "name tag", "class 1"],
        ["label", "name", "date"],
        ["tench, Tinca tinca", "label, tag", "goldfish"],
    ],
)
def test_names_that_look_like_more(read, names):
    assert read("\n".join(names)) == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n", "no class names"),
        ("a.txt", "cat\n\ndog", "empty line follows 'cat'"),
        ("a.txt", "0: cat\n0: dog", "class 0 is both"),
        ("a.txt", "0: cat\n2: dog\nhen\n1: cow", "'hen' has none"),
        ("a.txt", "\n".join(FOLDERS), "sorted as text"),
        ("a.txt", "{0: 'cat',\n 0: 'dog'}", "stands twice"),
        ("a.csv", "id,name\n0,cat\n,dog\n1,hen", "no class number"),
        ("a.txt", "50 - limit\n30 - zone", "neither count up"),
        ("a.txt", "dog 1\ncat 0", "lines such as 'dog 1'"),
        ("a.txt", "[2] dog\n[1] cat", "lines such as"),
        ("a.csv", "index,id,name\n0,1,dog\n1,0,cat", "'index' or 'id'"),
        ("a.csv", "name,rank\ndog,2\ncat,1", "'rank' may be"),
        ("a.csv", "id,name\n", "no names stand under"),
        ("a.json", '{"pet": "dog"}', "neither"),
        ("a.json", '{"0": 0, "1": 1, "2": 3, "3": 4, "4": 2}', "keys or its values"),
        ("a.json", '[{"id": 0, "colour": "red", "size": 3}]', "no name"),
        ("a.json", '{"999999999": "dog"}', "above the limit"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_unclear_is_named(read, name, text, message):
    with pytest.raises(km.FormatError, match=message):
        read(text, name)


def test_names_may_be_digits(read):
    assert read("index,label\n0,1\n1,0", "a.csv") == ["1", "0"]


def test_a_legacy_encoding_must_be_named(read):
    with pytest.raises(km.FormatError, match="--encoding"):
        read("café\ndog", encoding="cp1252")


def test_the_number_of_classes_settles_what_a_file_leaves_open(read):
    gaps = read("1: cat\n2: dog\n4: hen")
    assert names_for(gaps, 3) == ["cat", "dog", "hen"]
    assert names_for(gaps, 4) == ["cat", "dog", "", "hen"]
    assert names_for(gaps, 5) == ["", "cat", "dog", "", "hen"]
    assert number_classes(["4", "1"], 3, names_for(gaps, 3)) == {"1": 0, "4": 2}
    assert number_classes(["2", "0"], 3, names_for(gaps, 3)) == {"0": 0, "2": 2}
    assert names_for(read("name\ncat\ndog"), 2) == names_for(read("cat, dog"), 2) == ["cat", "dog"]
    with pytest.warns(km.KneronWarning, match="2 class names, but the model has 3"):
        assert names_for(read("cat\ndog"), 3) == ["cat", "dog"]


def test_the_lists_that_finetune_once_wrote_keep_their_order(read):
    for folders in (FOLDERS, [name.replace(" ", ". ") for name in FOLDERS], ["a 2", "b 1"]):
        assert read("\n".join(folders), "new.labels.txt") == folders
    assert number_classes(["0 a", "1 b"], 2, read("0 a\n1 b")) == {"0 a": 0, "1 b": 1}


@given(
    st.just(FOLDERS)
    | st.lists(st.text() | st.text("012 ,:#[\"'.a\n") | st.sampled_from(["id", "name"]), min_size=1)
)
def test_what_is_written_reads_back_the_same(tmp_path, names):
    write_labels(tmp_path / "names.txt", names)
    assert read_labels(tmp_path / "names.txt") == names


@pytest.mark.filterwarnings("ignore::kneron_mdl.KneronWarning")
@given(
    st.lists(st.sampled_from([*"01 ,:\n\n[]{}\"'-&*", "id", "name", "item"])).map("".join)
    | st.recursive(
        st.none() | st.integers(-1, 3) | st.text("a1", max_size=2),
        lambda x: st.lists(x) | st.dictionaries(st.sampled_from(["0", "id", "name", "names"]), x),
    ).map(json.dumps),
    st.sampled_from(["a.txt", "a.csv", "a.yaml"]),
)
def test_nonsense_raises_only_our_errors(read, text, name):
    with contextlib.suppress(km.FormatError):
        assert all(isinstance(label, str) for label in read(text, name))


def test_run_calls_a_class_as_finetune_did(kneron, tmp_path):
    for name, colour in zip(FOLDERS, [*COLOURS, *COLOURS], strict=False):
        save_colour(tmp_path / "data" / name / "a.png", colour)
    new, labels = tmp_path / "new.nef", tmp_path / "new.labels.txt"
    kneron(
        "finetune",
        demo.FOLDER / demo.MODEL,
        tmp_path / "data",
        "-o",
        new,
        "--epochs",
        1,
        "--validation",
        0,
    )
    shown = kneron(
        "run", new, tmp_path / "data/10 k/a.png", "--labels", labels, "--top", 11, "--json"
    )
    rows = json.loads(shown.stdout)["outputs"][0]["top"]
    assert {row["class"]: row["label"] for row in rows} == dict(enumerate(FOLDERS))
    kneron("eval", new, tmp_path / "data", "--labels", labels)
