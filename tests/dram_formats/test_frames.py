import numpy as np
import pytest

from kneron_mdl.dram_formats import IMAGE_FORMATS, Frame


@pytest.mark.parametrize(
    ("name", "data", "rgb"),
    [
        ("rgb565", [0x1F, 0xF8], (248, 0, 248)),
        ("rgb565", [0xFF, 0xFF], (248, 252, 248)),
        ("rgba8888", [1, 2, 3, 4], (1, 2, 3)),
        ("raw8", [7], (7, 7, 7)),
        ("ycbcr444", [0, 240, 90, 81], (254, 0, 0)),
        ("yuv444", [0, 0x20, 0xF0, 100], (145, 83, 72)),
    ],
)
def test_one_pixel(name, data, rgb):
    assert tuple(Frame(bytes(data), 1, 1, name).to_rgb()[0, 0]) == rgb


def test_the_eight_byte_orders():
    y0, y1, cb, cr = 81, 16, 90, 240
    orders = [
        (cr, y1, cb, y0),
        (cb, y1, cr, y0),
        (y1, cr, y0, cb),
        (y1, cb, y0, cr),
        (cr, y0, cb, y1),
        (cb, y0, cr, y1),
        (y0, cr, y1, cb),
        (y0, cb, y1, cr),
    ]
    for code, data in [*enumerate(orders, 0x30), (0x2F, orders[-1])]:
        assert Frame(bytes(data), 2, 1, code).to_rgb().tolist() == [[[254, 0, 0], [179, 0, 0]]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rgb565", [0x00, 0xF8, 0x1F, 0x00] * 2),
        ("rgba8888", [255, 0, 0, 0, 0, 0, 255, 0] * 2),
        ("raw8", [76, 28] * 2),
        ("yuyv", [76, 170, 29, 181] * 2),
        ("yuv420", [76, 29, 76, 29, 170, 181]),
    ],
)
def test_the_host_s_conversion(name, expected):
    picture = np.array([[(255, 0, 0), (0, 0, 255)]] * 2, np.uint8)
    assert list(Frame.from_rgb(picture, name).data) == expected


def test_grey_keeps_its_level_as_luma():
    grey = np.arange(256, dtype=np.uint8)[None].repeat(2, axis=1)
    data = np.array(Frame.from_rgb(grey, "yuyv").data)
    assert (data[0::2] == grey).all()
    assert (data[1::2] == 128).all()


@pytest.mark.parametrize("name", IMAGE_FORMATS)
def test_bands_and_odd_sizes_leave_no_seams(name, monkeypatch):
    picture = np.random.default_rng(0).integers(0, 256, (11, 7, 3), np.uint8)
    whole = Frame.from_rgb(picture, name)
    rgb = whole.to_rgb()
    monkeypatch.setattr("kneron_mdl.dram_formats.frames._BAND_PIXELS", 30)
    assert Frame.from_rgb(picture, name).data == whole.data
    np.testing.assert_array_equal(whole.to_rgb(), rgb)
