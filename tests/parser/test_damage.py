"""Damaged, hostile and mistaken input."""

import gzip
import io
import struct
import tracemalloc
import zipfile
from contextlib import suppress

import flatbuffers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.parser import build_nef, load, require_runnable
from tests.parser import samples
from tests.parser.fuzz import exercise
from tests.parser.samples import files, legacy_model, record_offset, setup_offset, with_word

pytestmark = pytest.mark.filterwarnings("ignore::kneron_mdl.KneronWarning")

NAMES = st.sampled_from(sorted(files()))
WORDS = st.sampled_from([0, 1, 4, 0xFFFF, 0x7FC00000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFC])


@settings(max_examples=max(300, settings().max_examples))
@given(NAMES, st.data())
def test_mutations_raise_only_our_errors(name, data):
    damaged = bytearray(files()[name])
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(damaged) // 2 - 2)) * 2
        word = WORDS.map(lambda value: struct.pack("<I", value))
        patch = data.draw(word | st.binary(min_size=1, max_size=2))
        damaged[at : at + len(patch)] = patch
    repaired = samples.with_checksums_repaired(damaged)
    for candidate in (bytes(damaged), repaired):
        with suppress(km.Error):
            load(candidate)
    exercise(repaired)


@given(NAMES, st.data())
def test_truncations_raise_only_our_errors(name, data):
    whole = files()[name]
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    exercise(cut)
    exercise(samples.with_checksums_repaired(cut))


@pytest.mark.parametrize("name", ["kl520.nef", "kl720_flat.nef", "kl730.nef"])
def test_every_cut_of_a_nef_is_named_as_such(name):
    whole = files()[name]
    for size in [*range(1, 200), *range(200, len(whole), 37), *range(len(whole) - 8, len(whole))]:
        with pytest.raises(km.FormatError, match="cut short"):
            load(whole[:size])


@pytest.mark.parametrize("share", [0.00001, 0.001, 0.5, 0.9999, 0.999999])
def test_a_real_download_that_was_cut_short(corpus, share):
    whole = (corpus / "kl520_mobilenet" / "models_520.nef").read_bytes()
    with pytest.raises(km.FormatError, match="cut short"):
        load(whole[: int(share * len(whole))])


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("models_520.nef", files()["kl520.nef"])
    return buffer.getvalue()


def onnx_file():
    from onnx import helper

    return helper.make_model(helper.make_graph([], "empty", [], [])).SerializeToString()


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 4070304\n"
PAGE = '\n\n<!DOCTYPE html>\n<html lang="en"><head><title>Caf\xe9</title></head></html>'
WRONG_FILES = {
    "empty": (bytes, "is empty"),
    "lfs": (LFS.encode, "Git LFS pointer"),
    "lfs from PowerShell": (lambda: LFS.replace("\n", "\r\n").encode("utf-16"), "Git LFS pointer"),
    "page": (lambda: PAGE.encode("utf-8-sig"), "web page"),
    "page in Latin-1": (lambda: PAGE.encode("latin-1"), "web page"),
    "zip": (zipped, "zip archive"),
    "gzip": (lambda: gzip.compress(files()["kl520.nef"]), "gzip archive"),
    "onnx": (onnx_file, "ONNX file; build a NEF from it with `kneron-mdl compile`"),
    "tflite": (lambda: b"\x1c\0\0\0TFL3" + bytes(100), "TensorFlow Lite"),
    "nikon": (lambda: b"MM\0*\0\0\0\x08" + bytes(300) + b"NIKON CORPORATION", "Nikon raw photo"),
    "newer nikon": (lambda: b"II*\0\x08\0\0\0" + bytes(300), "Nikon raw photo"),
    "text": (lambda: b"404: Not Found", "text file"),
    "zeros": (lambda: bytes(5000), "nothing but zeros"),
    "noise": (lambda: bytes(range(255, 0, -1)), "not a Kneron model file"),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
@pytest.mark.parametrize("command", ["inspect", "validate"])
def test_a_wrong_file_is_named(tmp_path, kneron, command, kind):
    make, words = WRONG_FILES[kind]
    path = tmp_path / "models_520.nef"
    path.write_bytes(make())
    message = kneron(command, path, status=1).stderr
    assert words in message
    assert "models_520.nef" in message


def test_a_huge_wrong_file_is_refused_unread(tmp_path):
    path = tmp_path / "photo.nef"
    with path.open("wb") as stream:
        stream.write(b"II*\0")
        stream.truncate(1 << 28)
    refused_cheaply(path, "Nikon")


def test_wrong_paths_and_types(tmp_path):
    (tmp_path / "models_520.nef").write_bytes(files()["kl520.nef"])
    with pytest.raises(km.InputError, match=r"did you mean the file models_520\.nef"):
        load(tmp_path)
    with pytest.raises(km.InputError, match=r"cannot read .*absent\.nef"):
        load(tmp_path / "absent.nef")
    for wrong in (None, 5, [1], "a\0b"):
        with pytest.raises(km.InputError):
            load(wrong)


def test_a_pointer_in_place_of_all_models_is_named(tmp_path):
    (tmp_path / "fw_info.bin").write_bytes(files()["fw_info.bin"])
    (tmp_path / "all_models.bin").write_text(LFS)
    with pytest.raises(km.FormatError, match=r"all_models\.bin: .* Git LFS pointer"):
        load(tmp_path)


def refused_cheaply(source, words):
    tracemalloc.start()
    try:
        with pytest.raises(km.FormatError, match=words):
            load(source)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("offset_of", "number", "value", "words"),
    [
        (record_offset, -1, 0x7FFFFFFF, "2147483647 models"),
        (record_offset, 7, 0x7FFFFFF0, "work segment would need"),
        (record_offset, 3, 0xFFFFFFF0, "input segment would need"),
        (record_offset, 11, 0x1000000, "weights segment ends at"),
        (record_offset, 10, 0, "lie before all_models.bin"),
        (record_offset, 0, 9, "two models have the id 9"),
        (setup_offset, 7, 0x7FFFFFFF, "would need .* bytes"),
        (setup_offset, 17, 0xFFFFFFFF, "announces 4294967295 outputs"),
        (setup_offset, 18, 77, "unknown kind 77"),
        (setup_offset, 21, 0xFFFFFFFF, "where a data node should be"),
    ],
)
def test_absurd_numbers_are_refused(offset_of, number, value, words):
    data = files()["kl520.nef"]
    refused_cheaply(with_word(data, offset_of(data, number), value), words)


@pytest.mark.parametrize(
    ("from_end", "value", "words"),
    [
        (7, 0x70000000, "outside the output buffer"),
        (9, 0x7FC00000, "scale nan"),
        (10, 900, "radix"),
    ],
)
def test_an_inconsistent_tensor_is_listed_but_not_run(from_end, value, words):
    data = files()["kl720.nef"]
    words_in_setup = len(load(data).model().setup) // 4
    model = load(with_word(data, setup_offset(data, words_in_setup - from_end), value)).model()
    with pytest.raises(km.FormatError, match=f"output 1 .*{words}"):
        require_runnable(model)


def table(builder, *slots):
    """A table from Google's builder, which lets offsets be shared: (slot, type, value) each."""
    builder.StartObject(16)
    for slot, kind, value in slots:
        getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
    return builder.EndObject()


def vector(builder, offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in offsets:
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def kne_of_shared_cores(levels, fan_out, weights=b""):
    """A KNE in which each level's cores are all one and the same table."""
    builder, link = flatbuffers.Builder(), "UOffsetTRelative"
    parameters = table(builder, (1, link, builder.CreateByteVector(weights)))
    core = table(builder, (2, "Uint8", 1), (3, link, parameters))
    for _ in range(levels):
        core = table(builder, (1, link, vector(builder, [core] * fan_out)))
    model = table(builder, (1, link, vector(builder, [core])))
    header = table(builder, (2, link, table(builder, (0, "Uint32", 3), (2, "Uint32", 17))))
    builder.Finish(table(builder, (1, link, header), (2, link, vector(builder, [model]))))
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("levels", "fan_out", "weight_bytes", "words"),
    [(30, 10, 0, "offsets repeat"), (2000, 1, 0, "nested more than"), (1, 900, 1 << 20, "repeat")],
)
@pytest.mark.parametrize("padding", [0, 4 << 20])
def test_shared_offsets_cannot_multiply_the_work(levels, fan_out, weight_bytes, words, padding):
    data = kne_of_shared_cores(levels, fan_out, bytes(weight_bytes))
    refused_cheaply(data + bytes(padding), words)


@pytest.mark.parametrize("filler", [b"\0", b"\xff", b"\x1a"])
def test_padding_after_a_nef_is_named(filler):
    data = build_nef([legacy_model("KL520")])
    with pytest.raises(km.FormatError, match=f"100 bytes of padding .* first {len(data)} bytes"):
        load(data + filler * 100)
    with pytest.raises(km.FormatError, match="damaged, cut short or was edited"):
        load(data[:-1] + bytes([data[-1] ^ 1]) + filler * 100)


def test_a_kne_that_is_cut_before_its_roots_slots_is_called_cut_short(shared):
    data = (shared / "oracle" / "synthetic" / "kl730.kne").read_bytes()
    for size in range(1, len(data) - 64, 37):
        with pytest.raises(km.FormatError, match="cut short"):
            load(data[:size])
