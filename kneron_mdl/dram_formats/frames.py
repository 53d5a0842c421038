"""The pixel formats that a device takes, and their conversion from and to RGB."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats.packing import Buffer


class PixelFormat(NamedTuple):
    """A format of headerless images."""

    code: int  # in the firmware's image format word
    bits: int  # for each pixel
    order: tuple[str, ...] = ()  # of the bytes of a luma and chroma unit, lowest first
    signed_chroma: bool = False  # YUV rather than YCbCr

    @property
    def shares_columns(self) -> bool:
        """Whether two neighbouring pixels have one colour, so that the width must be even."""
        return "y1" in self.order or self.bits == 12


def _packed(code: int, order: str, signed_chroma: bool = False) -> PixelFormat:
    return PixelFormat(code, 16 if "y1" in order else 32, tuple(order.split()), signed_chroma)


IMAGE_FORMATS = {
    "rgb565": PixelFormat(0x60, 16),
    "rgba8888": PixelFormat(0x0D, 32),
    "raw8": PixelFormat(0x20, 8),
    "yuyv": _packed(0x2F, "y0 cb y1 cr"),
    "ycbcr422-cry1cby0": _packed(0x30, "cr y1 cb y0"),
    "ycbcr422-cby1cry0": _packed(0x31, "cb y1 cr y0"),
    "ycbcr422-y1cry0cb": _packed(0x32, "y1 cr y0 cb"),
    "ycbcr422-y1cby0cr": _packed(0x33, "y1 cb y0 cr"),
    "ycbcr422-cry0cby1": _packed(0x34, "cr y0 cb y1"),
    "ycbcr422-cby0cry1": _packed(0x35, "cb y0 cr y1"),
    "ycbcr422-y0cry1cb": _packed(0x36, "y0 cr y1 cb"),
    "ycbcr422-y0cby1cr": _packed(0x37, "y0 cb y1 cr"),
    "ycbcr444": _packed(0x50, "unused cr cb y0"),
    "yuv422": _packed(0x10, "cr y1 cb y0", signed_chroma=True),
    "yuv444": _packed(0x40, "unused cr cb y0", signed_chroma=True),
    "yuv420": PixelFormat(0x70, 12),
}
_CODE_FOR_ZERO = IMAGE_FORMATS["rgba8888"].code  # the firmware's own list numbers it 0
_ALIASES = {"ycbcr422": "ycbcr422-cry1cby0", "uyvy": "ycbcr422-cby0cry1"}
_BAND_PIXELS = 1 << 17  # converted at a time, since the steps between need wide types


def image_format_name(key: str | int) -> str:
    """The key of `IMAGE_FORMATS` for a name in any case, or for the firmware's code."""
    wanted = key.lower().replace("_", "-") if isinstance(key, str) else key or _CODE_FOR_ZERO
    for name, pixel_format in IMAGE_FORMATS.items():
        if wanted in (name, pixel_format.code, hex(pixel_format.code)):
            return name
    if isinstance(wanted, str) and wanted in _ALIASES:
        return _ALIASES[wanted]
    raise InputError(f"unknown image format {key!r}; choose from {', '.join(IMAGE_FORMATS)}")


def frame_size(width: int, height: int, image_format: str) -> int:
    """The bytes of a headerless image."""
    pixel_format = IMAGE_FORMATS[image_format_name(image_format)]
    if width < 1 or height < 1:
        raise InputError(f"an image cannot have the size {width}x{height}")
    if (pixel_format.shares_columns and width % 2) or (pixel_format.bits == 12 and height % 2):
        raise InputError(f"{image_format} pairs its pixels, so {width}x{height} must be even")
    return width * height * pixel_format.bits // 8


@dataclass(frozen=True, eq=False)
class Frame:
    """A headerless image as a camera or a host hands it to the device."""

    data: Buffer = field(repr=False)
    width: int
    height: int
    image_format: str = "rgb565"

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_format", image_format_name(self.image_format))
        view = memoryview(self.data)  # type: ignore[arg-type]
        expected = frame_size(self.width, self.height, self.image_format)
        if view.nbytes != expected:
            raise InputError(
                f"a {self.width}x{self.height} {self.image_format} image has {expected} bytes, "
                f"not {view.nbytes}"
            )
        if not view.c_contiguous:
            object.__setattr__(self, "data", bytes(view))

    @classmethod
    def from_rgb(cls, picture: np.ndarray, image_format: str = "rgb565") -> "Frame":
        """Convert as the vendor's host code does, truncating each result.

        A format that pairs its pixels repeats the last column or row of an odd size.
        """
        name, rgb = image_format_name(image_format), as_rgb(picture)
        pixel_format = IMAGE_FORMATS[name]
        extra_row = rgb.shape[0] % 2 if name == "yuv420" else 0
        extra_column = rgb.shape[1] % 2 if pixel_format.shares_columns else 0
        if extra_row or extra_column:
            rgb = np.pad(rgb, ((0, extra_row), (0, extra_column), (0, 0)), "edge")
        height, width = rgb.shape[:2]
        frame = cls(bytearray(frame_size(width, height, name)), width, height, name)
        for rows in frame._bands():
            _encode(rgb[rows], frame._planes(rows), name)
        return frame

    def to_rgb(self) -> np.ndarray:
        """The uint8 pixels (height, width, 3) that the device makes of this image."""
        rgb = np.empty((self.height, self.width, 3), np.uint8)
        for rows in self._bands():
            for channel, plane in enumerate(_decode(self._planes(rows), self.image_format)):
                rgb[rows, :, channel] = plane
        return rgb

    def _bands(self) -> list[slice]:
        step = 2 * max(_BAND_PIXELS // (2 * self.width), 1)
        return [slice(top, top + step) for top in range(0, self.height, step)]

    def _planes(self, rows: slice) -> dict[str, np.ndarray]:
        """Views of some rows of each component."""
        raw = np.frombuffer(self.data, np.uint8)
        if self.image_format == "yuv420":
            luma, chroma = np.split(raw, [self.width * self.height])
            cb, cr = chroma.reshape(2, self.height // 2, -1)[:, rows.start // 2 : rows.stop // 2]
            return {"y": luma.reshape(self.height, -1)[rows], "cb": cb, "cr": cr}
        lines = raw.reshape(self.height, -1)[rows]
        if self.image_format == "rgb565":
            return {"words": lines.view("<u2")}
        if self.image_format == "raw8":
            return {"y": lines}
        order = IMAGE_FORMATS[self.image_format].order or "rgba"
        return {name: lines[:, index::4] for index, name in enumerate(order)}


def as_rgb(picture: np.ndarray) -> np.ndarray:
    """Check a grey, RGB or RGBA array and view it as (height, width, 3)."""
    array = np.asarray(picture)
    channels = array.shape[2] if array.ndim == 3 else int(array.ndim == 2)
    if array.dtype != np.uint8 or channels not in (1, 3, 4) or array.size == 0:
        raise InputError(
            "a picture is a uint8 array of shape (height, width) or (height, width, 1, 3 or 4), "
            f"not {array.dtype} of shape {array.shape}"
        )
    if channels == 1:
        return np.broadcast_to(array.reshape(*array.shape[:2], 1), (*array.shape[:2], 3))
    return array[..., :3]


def _encode(rgb: np.ndarray, planes: dict[str, np.ndarray], name: str) -> None:
    if name == "rgba8888":
        for channel, key in enumerate("rgb"):
            planes[key][...] = rgb[..., channel]
        return
    if name == "rgb565":
        r, g, b = (rgb[..., channel].astype(np.uint16) for channel in range(3))
        planes["words"][...] = (r >> 3 << 11) | (g >> 2 << 5) | (b >> 3)
        return
    red, green, blue = (rgb[..., channel].astype(np.float64) for channel in range(3))
    if name == "raw8":
        planes["y"][...] = 0.3 * red + 0.59 * green + 0.11 * blue
        return

    # Unlike grey, these pass through float32, which keeps 254.99999... from becoming 254.
    luma = (0.299 * red + 0.587 * green + 0.114 * blue).astype(np.float32)
    if "y1" in planes:
        planes["y0"][...], planes["y1"][...] = luma[:, 0::2], luma[:, 1::2]
    else:
        planes["y" if "y" in planes else "y0"][...] = luma
    red, green, blue = (_shared_mean(plane, planes["cb"].shape) for plane in (red, green, blue))
    planes["cb"][...] = (-0.169 * red - 0.331 * green + 0.5 * blue + 128).astype(np.float32)
    planes["cr"][...] = (0.5 * red - 0.419 * green - 0.081 * blue + 128).astype(np.float32)
    if IMAGE_FORMATS[name].signed_chroma:
        planes["cb"] ^= 0x80
        planes["cr"] ^= 0x80


def _shared_mean(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if plane.shape[1] != shape[1]:
        plane = (plane[:, 0::2] + plane[:, 1::2]) / 2
    if plane.shape[0] != shape[0]:
        plane = (plane[0::2] + plane[1::2]) / 2
    return plane


def expand_rgb565(words: np.ndarray) -> tuple[np.ndarray, ...]:
    """Red, green and blue with zero low bits."""
    return (words >> 8) & 0xF8, (words >> 3) & 0xFC, (words << 3) & 0xF8


def _decode(planes: dict[str, np.ndarray], name: str) -> tuple[np.ndarray, ...]:
    if name == "rgba8888":
        return planes["r"], planes["g"], planes["b"]
    if name == "rgb565":
        return expand_rgb565(planes["words"])
    if name == "raw8":
        return (planes["y"],) * 3

    if "y1" in planes:
        luma = np.stack([planes["y0"], planes["y1"]], axis=2).reshape(len(planes["y0"]), -1)
    else:
        luma = planes["y" if "y" in planes else "y0"]
    y = luma.astype(np.int32)
    cb, cr = (_spread(planes[key], luma.shape) for key in ("cb", "cr"))
    if IMAGE_FORMATS[name].signed_chroma:
        y, u, v = 1024 * y, cb.view(np.int8).astype(np.int32), cr.view(np.int8).astype(np.int32)
        sums = (y + 1436 * v, y - 354 * u - 732 * v, y + 1814 * u)
    else:
        y, u, v = 1192 * (y - 16), cb.astype(np.int32) - 128, cr.astype(np.int32) - 128
        sums = (y + 1634 * v, y - 401 * u - 833 * v, y + 2065 * u)
    return tuple(np.clip((total + 512) >> 10, 0, 255) for total in sums)


def _spread(chroma: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = shape[0] // chroma.shape[0], shape[1] // chroma.shape[1]
    return chroma.repeat(columns, axis=1).repeat(rows, axis=0)
