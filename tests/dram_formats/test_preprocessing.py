import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import dram_formats
from kneron_mdl.dram_formats import IMAGE_FORMATS, Frame, Preprocessing, preprocess
from kneron_mdl.parser.model import Tensor

pytestmark = pytest.mark.usefixtures("each_implementation")

PLAIN = Preprocessing("rgba8888", normalize="none")


def tensor(width, height, channels=3):
    return Tensor("", (1, channels, height, width), "4W4C8B", (8,), (1.0,))


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def pixels(picture, width, height, chip="KL520", options=PLAIN):
    q = preprocess(np.array(picture, np.uint8), tensor(width, height), chip, options)
    return q[0].view(np.uint8).transpose(1, 2, 0)


def resize_lines(lines, count, vertical):
    step = (len(lines) - 1) * 4096 // (count - 1)
    result = []
    for j in range(count):
        k = max(j * step - 1, 0) >> 12
        f = j * step - 4096 * k
        if vertical and f == 4096 and step != 4096:
            result.append(lines[min(k + 2, len(lines) - 1)])
        else:
            result.append((lines[k] * (4096 - f) + lines[k + 1] * f) >> 12)
    return np.array(result)


@given(*[st.integers(2, 40)] * 4)
def test_the_kl720_resizes_as_one_tile(width, height, to_width, to_height):
    picture = noise(width, height)
    narrow = resize_lines(picture.astype(int).swapaxes(0, 1), to_width, False).swapaxes(0, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KneronWarning)
        found = pixels(picture, to_width, to_height, "KL720")
    np.testing.assert_array_equal(found, resize_lines(narrow, to_height, True))


def test_the_vertical_pass_has_its_oddities():
    line = np.array([[0, 100, 200, 255]] * 2)
    assert pixels(line, 3, 2)[0, :, 0].tolist() == [0, 150, 255]
    assert pixels(line.T, 2, 3)[:, 0, 0].tolist() == [0, 149, 254]
    with pytest.warns(km.KneronWarning, match="one row below"):
        assert pixels(line.T, 2, 3, "KL720")[:, 0, 0].tolist() == [0, 150, 255]


def test_unknown_tiling_falls_back_to_one_tile_and_warns():
    white = np.full((720, 1280, 3), 255, np.uint8)
    with pytest.warns(km.KneronWarning, match="one tile"):
        found = pixels(white, 416, 416, options=Preprocessing(resize="corner", normalize="yolo"))
    assert (found[:234] == (124, 126, 124)).all()
    assert not found[234:].any()


@given(
    st.tuples(*[st.one_of(st.integers(1, 5), st.integers(1, 700))] * 4),
    st.sampled_from(["stretch", "corner", "center"]),
    st.sampled_from(["KL520", "KL720"]),
)
def test_any_size_fills_exactly_its_area(sizes, resize, chip):
    picture, model = np.full(sizes[:2], 9, np.uint8), tensor(*sizes[2:])
    options = Preprocessing("rgba8888", resize, "none")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KneronWarning)
        q = preprocess(picture, model, chip, options)
    where = dram_formats.geometry(picture, model, options)
    (left, top), (width, height) = where.offset, where.resized_size
    assert (q[..., top : top + height, left : left + width] == 9).all()
    assert np.count_nonzero(q) == 3 * width * height
    corners = where.to_picture(np.array([left, top, left + width, top + height]))
    assert corners == pytest.approx([0, 0, sizes[1], sizes[0]])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("none", [0, 127, -128, -1]),
        ("kneron", [-128, -1, 0, 127]),
        ("tensorflow", [-128, -1, 0, 127]),
        ("yolo", [0, 63, 64, 127]),
        ("sub128-div2", [-64, -1, 0, 63]),
    ],
)
def test_normalisation_and_padding(mode, expected):
    picture = np.array([[0, 127, 128, 255]] * 2, np.uint8)
    q = preprocess(picture, tensor(4, 3, 4), "KL720", Preprocessing("rgba8888", "corner", mode))
    assert q[0, 0].tolist() == [expected, expected, [expected[0]] * 4]
    assert not q[0, 3, :2].any()


@pytest.mark.parametrize("name", IMAGE_FORMATS)
def test_a_picture_goes_through_its_format(name):
    picture, model = noise(22, 14), tensor(9, 10)
    frame = Frame.from_rgb(picture, name)
    options = Preprocessing(name, "center", crop=(3, 1, 16, 12))
    expected = preprocess(
        frame.to_rgb(), model, "KL630", Preprocessing("rgba8888", "center", crop=options.crop)
    )
    for source in (picture, frame):
        np.testing.assert_array_equal(preprocess(source, model, "KL630", options), expected)
    np.testing.assert_array_equal(
        preprocess(frame, tensor(9, 10, 1), "KL630", options), expected[:, :1]
    )


def test_an_odd_size_without_resizing_is_untouched():
    picture = noise(7, 5)
    found = pixels(picture, 7, 5, options=Preprocessing("rgba8888", "none", "none"))
    np.testing.assert_array_equal(found, picture)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Preprocessing(resize="fit"), "unknown resize"),
        (lambda: Preprocessing(normalize="torch"), "unknown normalize"),
        (lambda: Preprocessing(crop=(0, 0, 1.5, 2)), "whole pixels"),
        (lambda: Preprocessing(crop=(-1, 0, 2, 2)), "whole pixels"),
        (lambda: preprocess(np.zeros((4, 4, 3)), tensor(4, 4), "KL520"), "uint8"),
        (lambda: preprocess(noise(4, 4), tensor(4, 4, 8), "KL520"), "does not take a picture"),
        (lambda: preprocess(noise(4, 4), tensor(60000, 60000), "KL520"), "8192"),
        (lambda: Frame(bytes(7), 2, 2), "has 8 bytes, not 7"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(km.InputError, match=message):
        make()
