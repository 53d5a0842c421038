"""Reading picture files as people have them."""

import io
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from kneron_mdl._support.files import PathLike, atomic_writer
from kneron_mdl.core.errors import Error, FormatError, InputError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 120_000_000
PICTURE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif".split()  # noqa: SIM905
)

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_ORIENTATION_TAG = 0x0112
_UPRIGHTING = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_ON_ITS_SIDE = (5, 6, 7, 8)
_TOP_IS_LAST = (3, 4, 7, 8)  # the top of the view is the last stored row or column
_BAND_PIXELS = 1 << 18


def has_picture_suffix(name: PathLike) -> bool:
    """Whether a file's name says that it is a picture."""
    return os.path.splitext(name)[1].lower() in PICTURE_SUFFIXES


def read_picture(source: PathLike | bytes) -> np.ndarray:
    """A picture file, or its bytes, as upright uint8 RGB of shape (height, width, 3).

    Alpha is dropped and 16-bit samples keep their top byte, as in the vendor's host code.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(io.BytesIO(source), "the picture")
    name = os.fspath(source)
    if os.path.exists(name) and not os.path.isfile(name):
        raise InputError(f"{name} is {'a folder' if os.path.isdir(name) else 'not a regular file'}")
    try:
        with open(name, "rb") as stream:
            return _read(stream, name)
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', error)}") from error


def write_picture(path: PathLike, rgb: np.ndarray, inputs: Iterable[PathLike] = ()) -> None:
    """Save RGB pixels atomically, in the format that the name's ending says."""
    from PIL import Image

    suffix = os.path.splitext(path)[1].lower()
    picture_format = Image.registered_extensions().get(suffix)
    if picture_format not in _FORMATS:
        raise InputError(f"cannot tell a picture format from {path}; end the name in .png or .jpg")
    with atomic_writer(path, inputs) as stream:
        Image.fromarray(rgb).save(stream, picture_format, quality=90)


def _read(stream: BinaryIO, name: str) -> np.ndarray:
    from PIL import Image

    try:
        with _open(stream, name) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise UnsupportedError(
                    f"{name} has floating-point pixels; save it with 8 or 16 bits"
                )
            image.load()
            return _upright_rgb(image)
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels") from None
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise FormatError(f"{name} is a damaged or cut-short picture: {error}") from error


def _open(stream: BinaryIO, name: str) -> "Image":
    from PIL import Image, UnidentifiedImageError

    # Given a name, Pillow loads only the reader for its ending, which is quicker to start.
    is_jpeg_file = isinstance(stream, io.BufferedReader) and name.lower().endswith(
        (".jpg", ".jpeg")
    )
    for picture_format in _FORMATS:
        try:
            return Image.open(name if is_jpeg_file else stream, formats=[picture_format])
        except (UnidentifiedImageError, KeyError):  # KeyError: this Pillow lacks the format
            continue
    stream.seek(0)
    raise FormatError(f"{name} {_what_else(stream.read(64))}")


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the picture; run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, not a picture; download the raw file"
    if start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "is a HEIC photo, which cannot be read; save it as JPEG or PNG"
    return f"is not a picture in a known format ({', '.join(_FORMATS)}), or its header is damaged"


def _orientation(image: "Image") -> int:
    # Parsing EXIF imports the TIFF reader, which is slow to load.
    if not {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"} & image.info.keys():
        return 1
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG)
        return int(orientation or 1) if orientation in _UPRIGHTING else 1
    except Exception:  # viewers show a photo whose metadata is damaged, too
        return 1


def _upright_rgb(image: "Image") -> np.ndarray:
    """Turn and convert in bands, so that a large photo is not held several times over."""
    orientation = _orientation(image)
    image.info.pop("transparency", None)
    width, height = image.size[::-1] if orientation in _ON_ITS_SIDE else image.size
    rgb = np.empty((height, width, 3), np.uint8)
    step = max(_BAND_PIXELS // width, 1)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        band = _upright_band(image, orientation, top, bottom)
        if band.mode.startswith("I"):
            rgb[top:bottom] = np.clip(np.asarray(band) >> 8, 0, 255)[..., None]
        else:
            rgb[top:bottom] = np.asarray(band if band.mode == "RGB" else band.convert("RGB"))
    return rgb


def _upright_band(image: "Image", orientation: int, top: int, bottom: int) -> "Image":
    from PIL.Image import Transpose

    on_its_side = orientation in _ON_ITS_SIDE
    if orientation in _TOP_IS_LAST:
        length = image.width if on_its_side else image.height
        top, bottom = length - bottom, length - top
    band = image.crop(
        (top, 0, bottom, image.height) if on_its_side else (0, top, image.width, bottom)
    )
    return band.transpose(Transpose[_UPRIGHTING[orientation]]) if orientation != 1 else band
