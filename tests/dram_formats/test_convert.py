import numpy as np
import pytest

from kneron_mdl.dram_formats import read_picture
from tests.cli.models import colour_classifier, save_colour

Q = np.arange(1, 13).reshape(1, 2, 2, 3)


@pytest.fixture
def convert(kneron, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("q.npy", Q)
    np.save("x.npy", Q / 4)
    (tmp_path / "model.nef").write_bytes(colour_classifier())
    (tmp_path / "out.bin").write_bytes(bytes(range(96)))
    return lambda line, status=0: kneron("convert", *line.split(), status=status)


def entries(path):
    return np.fromfile(path, np.int8).reshape(-1, 16)


def test_to_dram_and_back(convert):
    flags = "--chip KL520 --layout 16w1c8b --radix 2"
    convert(f"x.npy -o a.bin {flags}")
    assert entries("a.bin")[:, :4].tolist() == [
        [1, 2, 3, 0],
        [7, 8, 9, 0],
        [4, 5, 6, 0],
        [10, 11, 12, 0],
    ]
    convert(f"a.bin -o back.npy {flags} --shape 1,2,2,3")
    np.testing.assert_array_equal(np.load("back.npy"), (Q / 4).astype(np.float32), strict=True)
    convert(f"a.bin -o back.npy {flags} --shape 1x2x2x3 --raw")
    np.testing.assert_array_equal(np.load("back.npy"), Q.astype(np.int8), strict=True)


def test_one_layout_to_another(convert):
    convert("q.npy -o a.bin --chip KL520 --layout 16W1C8B")
    flags = "--chip KL520 --layout 16W1C8B --shape 1,2,2,3 --to-chip KL720"
    convert(f"a.bin -o b.bin {flags} --to-layout 4W4C8B")
    assert entries("b.bin")[0, :10].tolist() == [1, 7, 0, 0, 2, 8, 0, 0, 3, 9]
    convert(f"a.bin -o b.bin {flags} --to-layout RAW_FLOAT --radix 1")
    assert np.fromfile("b.bin", "<f4").tolist() == (Q.ravel() / 2).tolist()
    assert "bit 0" in convert(f"a.bin -o b.bin {flags} --to-layout 1W16C8BHL").stderr


def test_strides_and_a_factor_for_each_channel(convert):
    convert(
        "x.npy -o a.bin --chip KL730 --layout RAW8B --strides 16,1,8,2 --radix 2,3 --scale 1,-1"
    )
    assert entries("a.bin")[0, :10].tolist() == [1, -14, 2, -16, 3, -18, 0, 0, 4, -20]


def test_the_tensors_of_a_model(convert, tmp_path):
    convert("out.bin -o y.npy --like model.nef")
    assert np.load("y.npy").ravel().tolist() == [0, 1, 2, 3, 4, 5]
    save_colour(tmp_path / "red.png", "red")
    convert("red.png -o in.bin --like model.nef")
    convert("in.bin -o q.npy --like model.nef --tensor input:0 --raw")
    assert (np.load("q.npy")[0].T == (120, -128, -128)).all()


def test_likely_slips_are_named(convert, kneron):
    np.save("pixels.npy", np.full((1, 3, 32, 32), 200.0))
    result = kneron("convert", "pixels.npy", "-o", "in.bin", "--like", "model.nef")
    assert "were clipped; are they normalised" in result.stderr
    result = kneron("convert", "in.bin", "-o", "back.npy", "--like", "model.nef", status=1)
    assert "name another with --tensor" in result.stderr


def test_pictures_and_headerless_images(convert, tmp_path):
    save_colour(tmp_path / "red.png", "red")
    convert("red.png -o red.bin")
    assert (tmp_path / "red.bin").read_bytes() == b"\x00\xf8" * 1200
    convert("red.bin -o back.png --size 40x30")
    assert (read_picture("back.png") == (248, 0, 0)).all()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("q.npy -o a.bin", 2, "--chip and --layout"),
        ("out.bin -o a.npy --chip KL520 --layout 16W1C8B", 2, "--shape"),
        ("x.npy -o a.bin --chip KL520 --layout 16W1C8B", 2, "--radix"),
        ("q.npy -o a.bin --chip KL730 --layout PS_1W16C24B", 1, "byte order is not public"),
        ("q.npy -o a.bin --chip KL730 --layout RAW8B --to-layout PS_1W16C24B", 1, "not public"),
        ("q.npy -o a.bin --chip KL999 --layout RAW8B", 1, "unknown chip"),
        ("q.npy -o q.npy --chip KL720 --layout RAW8B", 1, "also an input"),
        ("q.npy -o model.nef --like model.nef", 1, "also an input"),
        ("q.npy -o a.bin --like model.nef", 1, "(1, 3, 32, 32) is needed"),
        ("q.npy -o a.bin --like model.nef --tensor output:4", 1, "has input:0"),
        ("out.bin -o a.npy --like model.nef --tensor input:0", 1, "has 96 bytes"),
        ("out.bin -o a.npy --chip KL720 --layout RAW8B --shape 1,1,1,95", 1, "takes 95"),
        ("absent.bin -o a.npy --like model.nef", 1, "No such file"),
    ],
)
def test_refusals(convert, tmp_path, line, status, message):
    assert message in convert(line, status).stderr
    assert not list(tmp_path.glob("a.*"))
