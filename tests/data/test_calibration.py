import os
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import kneron_mdl as km
from kneron_mdl.data.calibration import Calibration, ModelInput, evenly
from kneron_mdl.data.folders import class_folders, walk_pictures
from kneron_mdl.dram_formats import Preprocessing

STACK = np.arange(4 * 3 * 2 * 5, dtype=np.float32).reshape(4, 3, 2, 5)
SHAPE = (1, 3, 2, 5)


def grey(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 64), (level,) * 3).save(path, "PNG")
    return path


def levels(data):
    samples = Calibration(data).pictures((1, 3, 4, 4), Preprocessing("rgba8888"), "KL520")
    return [int(x[0, 0, 0, 0] * 256 + 128) for x in samples]


def reused_buffer():
    buffer = np.empty(SHAPE, np.float32)
    for sample in STACK:
        buffer[0] = sample
        yield buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: STACK,
        lambda: STACK.astype(np.float64)[:, None],
        lambda: np.asfortranarray(STACK),
        lambda: STACK.reshape(2, 2, 3, 2, 5),
        lambda: list(STACK),
        lambda: STACK.tolist(),
        lambda: [STACK[:3], STACK[3]],
        lambda: [[x[None]] for x in STACK],
        lambda: {"x": STACK},
        reused_buffer,
    ],
)
def test_every_form_of_arrays_gives_the_same_samples(make):
    samples = Calibration(make()).array(SHAPE)
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate(list(samples)), STACK, strict=True)
    np.testing.assert_array_equal(list(evenly(samples, 2))[1][0], STACK[2])


def test_a_file_of_arrays(tmp_path):
    np.save(tmp_path / "x.npy", STACK)
    data = Calibration(tmp_path / "x.npy")
    assert (data.files, data.holds_pictures) == ((tmp_path / "x.npy",), False)
    assert data.fits(SHAPE)
    assert not data.fits((1, 2, 5, 3))
    np.testing.assert_array_equal(data.array(SHAPE)[-1][0], STACK[-1])


def test_several_inputs_by_name_or_position_and_sizes_of_their_own():
    inputs = [ModelInput("a", (1, 3, 8, 8), free_axes=(2, 3)), ModelInput("b", (1, 1), "int32")]
    numbers = np.arange(4)[:, None]
    for data in ({"b": numbers, "a": STACK}, [(STACK, numbers)]):
        a, b = Calibration(data).arrays(inputs)[2]
        np.testing.assert_array_equal(a, STACK[2:3])
        np.testing.assert_array_equal(b, np.array([[2]], np.int32), strict=True)
    for data, message in [
        ({"a": STACK}, "has 2 input"),
        ([(STACK, numbers[:2])], "batch size"),
        ([(STACK, numbers), (STACK[..., :2], numbers)], "differ in shape"),
        ([(STACK, numbers << 40)], "int32 input cannot"),
    ]:
        with pytest.raises(km.InputError, match=message):
            list(Calibration(data).arrays(inputs))


def test_links_are_followed_and_hidden_files_passed_over(tmp_path):
    folder = tmp_path / "set"
    for name, level in [("a/1.PNG", 10), ("b.png", 20), (".c/1.png", 1), ("__MACOSX/1.png", 2)]:
        grey(folder / name, level)
    (folder / "linked").symlink_to(grey(tmp_path / "other" / "1.png", 30).parent)
    (folder / "a" / "circle").symlink_to(folder)
    assert [name for name, _ in walk_pictures(folder)] == ["a/1.PNG", "b.png", "linked/1.png"]
    assert levels(folder) == [10, 20, 30]
    with pytest.warns(km.KneronWarning, match="outside the class folders.*b.png"):
        assert list(class_folders(folder)) == ["a", "linked"]


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    good, _ = grey(tmp_path / "a.png", 10), grey(tmp_path / "locked" / "b.png", 20)
    (tmp_path / "c.png").write_bytes(b"")
    listdir = os.listdir

    def refusing(path):  # permissions do not bind the administrator, who may run the tests
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    with pytest.warns(km.KneronWarning) as caught:
        assert levels(tmp_path) == [10]
    assert "locked: Permission denied" in str(caught[0].message)
    assert "c.png is empty" in str(caught[1].message)
    with pytest.raises(km.InputError, match=r"c\.png is empty"):
        levels([good, tmp_path / "c.png"])


def test_memory_does_not_grow_with_the_pictures(tmp_path):
    path = grey(tmp_path / "a.png", 10)

    def peak(count):
        tracemalloc.start()
        samples = Calibration([path] * count).pictures((1, 3, 512, 512), Preprocessing(), "KL520")
        assert sum(x.size for x in samples) == count * 3 * 512 * 512
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(60) < 1.2 * peak(15)


def test_what_only_seems_to_be_a_picture_is_named(tmp_path):
    for name in ("a.png", "download", "b.heic"):
        grey(tmp_path / name, 10)
    (tmp_path / "notes.md").write_text("no picture")
    (tmp_path / "drive").symlink_to("unplugged")
    with pytest.warns(km.KneronWarning) as caught:
        assert levels(tmp_path) == [10]
    assert [str(w.message).rpartition(": ")[2] for w in caught] == ["b.heic", "download", "drive"]
