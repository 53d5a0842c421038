import json

import pytest

import kneron_mdl as km
from kneron_mdl.parser import build_nef, check, extract, load, load_parts, pack
from tests.parser.samples import files, flat_model

WHOLE = ["kl520.nef", "kl720.nef", "kl720_flat.nef", "kl630.nef", "kl730.nef", "kl730.kne"]


def edit_manifest(folder, change, encoding="utf-8"):
    path = folder / "manifest.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)


@pytest.mark.parametrize("name", WHOLE)
def test_extract_then_pack_gives_the_same_bytes(tmp_path, kneron, name):
    (tmp_path / name).write_bytes(files()[name])
    kneron("extract", tmp_path / name, "-o", tmp_path / "parts")
    kneron("pack", tmp_path / "parts", "-o", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == files()[name]


def test_loose_files_extract_and_pack_into_a_nef(tmp_path):
    original = load(files()["kl520.nef"])
    (tmp_path / "fw_info.bin").write_bytes(original.fw_info)
    (tmp_path / "all_models.bin").write_bytes(original.all_models)
    extract(tmp_path, tmp_path / "parts")
    for folder in (tmp_path, tmp_path / "parts"):
        packed = load(pack(folder))
        assert (packed.fw_info, packed.all_models) == (original.fw_info, original.all_models)


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("size", [64, 1000])
def test_edited_weights_are_packed(tmp_path, name, size):
    extract(files()[name], tmp_path)
    original = load(files()[name])
    next(tmp_path.glob(f"model_{original.models[0].id}/weight*.bin")).write_bytes(b"w" * size)
    packed = load(pack(tmp_path))
    assert packed.kind == original.kind
    assert packed.models[0].weights == b"w" * size
    assert [m.weights for m in packed.models[1:]] == [m.weights for m in original.models[1:]]
    assert check(packed) == []


def test_an_edited_setup_is_packed(tmp_path):
    extract(files()["kl520.nef"], tmp_path)
    path = tmp_path / "model_9" / "setup.bin"
    setup = bytearray(path.read_bytes())
    setup[64] = 5
    path.write_bytes(setup)
    assert load(pack(tmp_path)).model(9).inputs[0].radix == (5,)


def test_an_edited_image_is_packed_unless_a_part_was_edited_too(tmp_path):
    extract(files()["kl720.nef"], tmp_path)
    path = tmp_path / "all_models.bin"
    path.write_bytes(path.read_bytes().replace(b"\x10\x11\x12", b"new"))
    with pytest.warns(km.KneronWarning, match=r"all_models\.bin was changed"):
        assert load(pack(tmp_path)).model().weights[16:19] == b"new"
    (tmp_path / "model_1" / "weight.bin").write_bytes(bytes(64))
    with pytest.raises(km.InputError, match=r"both all_models\.bin and model_1/weight\.bin"):
        pack(tmp_path)


@pytest.mark.parametrize("change", [list.pop, list.reverse, lambda m: m[0].update(version=77)])
def test_an_edited_image_does_not_hide_edits_of_the_list_of_models(tmp_path, change):
    extract(files()["kl520.nef"], tmp_path)
    path = tmp_path / "all_models.bin"
    path.write_bytes(path.read_bytes().replace(b"\x10\x11\x12", b"new"))
    edit_manifest(tmp_path, lambda content: change(content["models"]))
    with pytest.raises(km.InputError, match="the list of models"):
        pack(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manifest_renames_renumbers_and_drops_models(tmp_path, encoding):
    def change(content):
        content["models"] = [content["models"][1] | {"id": 4, "name": "caf\xe9", "version": 2}]

    extract(files()["kl520.nef"], tmp_path)
    edit_manifest(tmp_path, change, encoding)
    model = load(pack(tmp_path)).model()
    assert (model.id, model.name, model.version, model.version_text) == (4, "caf\xe9", 2, "2")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(manifest_version=2), "version 2"),
        (lambda m: m["models"][0].update(folder="../model_1"), "not a folder that"),
        (lambda m: m["checksums"].update({"model_1/../../x.bin": 0}), "not a file that"),
        (lambda m: m["models"][0].update(id="one"), "'id' is missing or is not a whole number"),
        (lambda m: m["models"][0].update(id=-1), "model id must be"),
        (lambda m: m["header"].update(kn_number=2**40), "kn_number does not fit"),
        (lambda m: m.update(target="KL720"), "cannot change the target"),
        (lambda m: m.update(models=[]), "1 to 256 models"),
    ],
)
def test_a_wrong_manifest(tmp_path, change, words):
    extract(files()["kl520.nef"], tmp_path)
    edit_manifest(tmp_path, change)
    with pytest.raises(km.Error, match=words):
        pack(tmp_path)


@pytest.mark.parametrize("text", ["", "{", "[" * 100_000, '{"kind": 1, "kind": 2}', "[]"], ids=len)
def test_a_manifest_that_is_no_manifest(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(km.FormatError, match=r"manifest\.json"):
        pack(tmp_path)


def test_names_cannot_escape_the_folder(tmp_path):
    data = build_nef([flat_model(name="../../escape", output_name=str(tmp_path / "escape"))])
    folder = tmp_path / "a" / "b"
    written = extract(data, folder)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(written)
    assert all(folder in path.parents and "escape" not in path.name for path in written)
    assert pack(folder) == data


def test_edits_and_inputs_are_never_overwritten(tmp_path, kneron):
    source, folder = tmp_path / "model.nef", tmp_path / "parts"
    source.write_bytes(files()["kl720.nef"])
    weights = folder / "model_1" / "weight.bin"
    for _ in range(2):
        kneron("extract", source, "-o", folder)
    weights.write_bytes(b"mine")
    assert "--force" in kneron("extract", source, "-o", folder, status=1).stderr
    assert "also an input" in kneron("pack", folder, "-o", weights, status=1).stderr
    assert weights.read_bytes() == b"mine"
    kneron("extract", source, "-o", folder, "--force")
    assert len(weights.read_bytes()) == 64


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("part", ["weight*.bin", "command*.bin", "manifest.json"])
def test_a_folder_with_unpacked_edits_is_never_read_as_it_was(tmp_path, kneron, name, part):
    extract(files()[name], tmp_path)
    assert load(tmp_path).models[0].weights == load(files()[name]).models[0].weights
    if part == "manifest.json":
        edit_manifest(tmp_path, lambda content: content["models"][0].update(id=77))
    else:
        path = next(tmp_path.glob(f"model_*/{part}"))
        path.write_bytes(path.read_bytes() + bytes(16))
    whole = next(path for path in tmp_path.iterdir() if path.name.startswith(("all_", "models.")))
    for source in (tmp_path, whole):
        assert "`kneron-mdl pack" in kneron("validate", source, status=1).stderr


def test_an_edited_folder_of_loose_files_still_packs(tmp_path):
    original = load(files()["kl720.nef"])
    extract(load_parts(original.fw_info, original.all_models), tmp_path)
    (tmp_path / "model_1" / "weight.bin").write_bytes(b"w" * 32)
    assert load(pack(tmp_path)).model().weights == b"w" * 32
