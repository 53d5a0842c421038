import contextlib
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kneron_mdl as km
from kneron_mdl.dram_formats import read_picture

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)


def encoded(image, picture_format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, picture_format, **options)
    return stream.getvalue()


def palette_image():
    image = Image.fromarray(np.arange(35, dtype=np.uint8).reshape(5, 7))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("band_pixels", [14, 1 << 20])
def test_every_kind_of_pixel(monkeypatch, band_pixels):
    monkeypatch.setattr("kneron_mdl.data.pictures._BAND_PIXELS", band_pixels)
    colour, grey = Image.fromarray(RGB), Image.fromarray(RGB[..., 0])
    deep = RGB.astype(np.uint16) * 257
    cases = [
        *((encoded(colour, name), RGB) for name in ("PNG", "BMP", "TIFF", "PPM")),
        (encoded(colour, "WEBP", lossless=True), RGB),
        (encoded(Image.fromarray(np.dstack([RGB, RGB[..., 0]]))), RGB),
        (encoded(palette_image(), transparency=bytes(range(35))), RGB),
        (encoded(palette_image(), "BMP"), RGB),
        (encoded(palette_image(), "GIF"), RGB),
        (encoded(colour.convert("CMYK"), "TIFF"), RGB),
        (cv2.imencode(".png", deep[..., ::-1])[1].tobytes(), RGB),
        (encoded(grey), GREY),
        (encoded(grey.convert("LA")), GREY),
        (encoded(Image.fromarray(deep[..., 0])), GREY),
        (encoded(Image.fromarray(deep[..., 0].astype(">u2")), "TIFF"), GREY),
        (cv2.imencode(".pgm", deep[..., 0])[1].tobytes(), GREY),
        (encoded(Image.fromarray(RGB[..., 0] > 99)), (GREY > 99) * np.uint8(255)),
    ]
    for number, (data, expected) in enumerate(cases):
        np.testing.assert_array_equal(read_picture(data), expected, f"case {number}", strict=True)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_colours(mode):
    data = encoded(Image.new("RGB", (9, 9), (200, 30, 90)).convert(mode), "JPEG", progressive=True)
    np.testing.assert_allclose(read_picture(data)[4, 4], (200, 30, 90), atol=3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_agrees_with_opencv(orientation, monkeypatch):
    monkeypatch.setattr("kneron_mdl.data.pictures._BAND_PIXELS", 15)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(RGB), "JPEG", exif=exif, quality=100, subsampling=0)
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    for picture in (data, *(encoded(Image.fromarray(RGB), f, exif=exif) for f in ("PNG", "TIFF"))):
        np.testing.assert_allclose(read_picture(picture).astype(int), expected, atol=4)


def claiming(width, height):
    data = encoded(Image.fromarray(RGB))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        (encoded(Image.fromarray(RGB))[:90], "cut-short"),
        (encoded(Image.new("F", (2, 2)), "TIFF"), "floating-point"),
        (claiming(100_000, 100_000), "pixels"),
        (claiming(12_000, 12_000), "pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(data, message):
    with pytest.raises(km.Error, match=message):
        read_picture(data)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "BMP", "GIF", "TIFF"]), st.data())
def test_damage_raises_only_our_errors(picture_format, data):
    damaged = bytearray(encoded(Image.fromarray(RGB), picture_format))
    for position in data.draw(st.lists(st.integers(0, len(damaged) - 1), min_size=1, max_size=3)):
        damaged[position] = data.draw(st.integers(0, 255))
    with contextlib.suppress(km.Error):
        assert read_picture(damaged).shape[2] == 3


def test_deep_pictures_with_values_to_255_are_not_black():
    wide = RGB[..., 0].astype(np.int32)
    for values in (wide, wide * 257, wide.astype(np.float32)):
        np.testing.assert_array_equal(read_picture(encoded(Image.fromarray(values), "TIFF")), GREY)
    with pytest.warns(km.KneronWarning, match="no value above 255"):
        picture = read_picture(encoded(Image.fromarray(wide.astype(np.uint16))))
    np.testing.assert_array_equal(picture, GREY)
    with pytest.raises(km.UnsupportedError, match="values from -"):
        read_picture(encoded(Image.fromarray(wide - 256), "TIFF"))


def test_a_picture_that_comes_out_black_is_named():
    with pytest.warns(km.KneronWarning, match="12 bits at most"):
        read_picture(encoded(Image.fromarray(RGB[..., 0].astype(np.uint16) * 16)))
    with pytest.warns(km.KneronWarning, match="transparency alone"):
        assert not read_picture(encoded(Image.fromarray(np.dstack([0 * RGB, RGB[..., 0]])))).any()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_else(progressive):
    noise = np.random.default_rng(1).integers(0, 256, (40, 56, 3), np.uint8)
    data = encoded(Image.fromarray(noise), "JPEG", progressive=progressive)
    for missing in (1, 2):
        np.testing.assert_array_equal(read_picture(data[:-missing]), read_picture(data))
    for missing in (12, 100, len(data) // 2):
        for filling in (b"", bytes(10 * len(data))):
            with pytest.raises(km.FormatError, match="cut-short"):
                read_picture(data[:-missing] + filling)
    np.testing.assert_array_equal(read_picture(data + bytes(99)), read_picture(data))
