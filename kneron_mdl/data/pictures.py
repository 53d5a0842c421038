"""Reading picture files as people have them."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from kneron_mdl._support.files import PathLike, atomic_writer
from kneron_mdl._support.guard import note_input
from kneron_mdl._support.notices import warn
from kneron_mdl._support.sniffing import HEAD_BYTES, sniff
from kneron_mdl.core.errors import Error, FormatError, InputError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 120_000_000
PICTURE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif".split()  # noqa: SIM905
)

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_BAND_PIXELS = 1 << 15  # so few that each band's copies stay in the processor's cache


def has_picture_suffix(name: PathLike) -> bool:
    """Whether a file's name says that it is a picture."""
    return os.path.splitext(name)[1].lower() in PICTURE_SUFFIXES


def read_picture(source: PathLike | bytes) -> np.ndarray:
    """A picture file, or its bytes, as upright uint8 RGB of shape (height, width, 3).

    Alpha is dropped and 16-bit samples keep their top byte, as in the vendor's host code, unless
    none is above 255.
    """
    if isinstance(source, str | os.PathLike):
        note_input(source)
    try:
        return decode_picture(source)
    except Error as error:
        name = "the picture" if isinstance(source, bytes | bytearray | memoryview) else source
        raise type(error)(f"{name!s} {error}") from error


def decode_picture(source: PathLike | bytes) -> np.ndarray:
    """As `read_picture`, for a caller who names the file: an error reads "is empty"."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(io.BytesIO(source))
    if os.path.exists(source) and not os.path.isfile(source):
        raise InputError("is a folder" if os.path.isdir(source) else "is not a regular file")
    try:
        with open(os.fspath(source), "rb") as stream:
            return _read(stream)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be opened: {getattr(error, 'strerror', error)}") from error


def write_picture(path: PathLike, rgb: np.ndarray, inputs: Iterable[PathLike] = ()) -> None:
    """Save RGB pixels atomically, in the format that the name's ending says."""
    from PIL import Image

    suffix = os.path.splitext(path)[1].lower()
    picture_format = Image.registered_extensions().get(suffix)
    if picture_format not in _FORMATS:
        raise InputError(f"cannot tell a picture format from {path}; end the name in .png or .jpg")
    with atomic_writer(path, inputs) as stream:
        Image.fromarray(rgb).save(stream, picture_format, quality=90)


def _read(stream: BinaryIO) -> np.ndarray:
    from PIL import Image

    try:
        with _open(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            is_jpeg = image.format in ("JPEG", "MPO")
            return _upright_rgb(_loaded_jpeg(image, stream) if is_jpeg else image)
    except Image.DecompressionBombError:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels") from None
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise FormatError(f"is a damaged or cut-short picture: {error}") from error


def _open(stream: BinaryIO) -> "Image":
    from PIL import Image, JpegImagePlugin, UnidentifiedImageError

    with suppress(SyntaxError):  # `Image.open` would first import four other readers
        return JpegImagePlugin.jpeg_factory(stream)
    with suppress(UnidentifiedImageError, KeyError):  # KeyError: this Pillow lacks AVIF
        return Image.open(stream, formats=_FORMATS)
    stream.seek(0)
    kind = sniff(stream.read(HEAD_BYTES))
    if kind and kind.name in ("empty", "lfs", "html", "heic"):
        raise FormatError(f"is {kind}")
    raise FormatError(
        f"is not a picture in a known format ({', '.join(_FORMATS)}), or its header is damaged"
    )


def _loaded_jpeg(image: "Image", stream: BinaryIO) -> "Image":
    """Some cameras leave out the end marker, and a broken download may end in zeros.

    The decoder makes up what is missing before a marker, and takes zeros for data. So such a
    picture is whole only if other bytes at its end change nothing.
    """
    from PIL import Image

    stream.seek(-2, os.SEEK_END)
    if stream.read() != b"\0\0":
        with suppress(OSError):
            image.load()
            return image
    stream.seek(0)
    data = stream.read().rstrip(b"\0").removesuffix(b"\xff")
    plain, padded = (
        Image.open(io.BytesIO(data + padding + b"\xff\xd9"), formats=["JPEG"])
        for padding in (b"", bytes(range(0x80, 0xFF)))
    )
    if plain.tobytes() != padded.tobytes():
        raise OSError("its data ends before its last pixel")
    return plain


def _bits_to_drop(image: "Image") -> int:
    """Of each sample of a grey picture with more than eight."""
    values = np.asarray(image)
    if image.mode == "F" and not (values.max() > 1 and np.array_equal(values, np.rint(values))):
        raise UnsupportedError("has floating-point pixels; save it with 8 or 16 bits")
    low, high = int(values.min()), int(values.max())
    if low < 0 or high > 0xFFFF:
        raise UnsupportedError(f"has values from {low} to {high}; save it with 8 or 16 bits")
    if 0 < high <= 0xFF and (image.mode.startswith("I;16") or image.format == "PNG"):
        warn("a 16-bit picture has no value above 255, so it is read as an 8-bit one")
    if 0xFF < high <= 0xFFF:
        warn("a 16-bit picture uses 12 bits at most, so its top byte is nearly black")
    return 8 if high > 0xFF else 0


def _upright_rgb(image: "Image") -> np.ndarray:
    from PIL import ImageOps

    image.load()
    with suppress(Exception):  # viewers show a photo whose metadata is damaged, too
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("RGBA", "LA"):
        *colours, alpha = np.ptp(image.getextrema(), axis=1)
        if alpha and not any(colours):
            warn("a picture is drawn in its transparency alone, which is dropped; flatten it")
    image.info.pop("transparency", None)
    shift = _bits_to_drop(image) if image.mode.startswith(("I", "F")) else None
    # Band by band, a large photo is not held several times over.
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    step = max(_BAND_PIXELS // image.width, 1)
    for top in range(0, image.height, step):
        band = image.crop((0, top, image.width, min(top + step, image.height)))
        if shift is not None:
            rgb[top : top + step] = (np.asarray(band, np.int32) >> shift)[..., None]
        else:
            rgb[top : top + step] = np.asarray(band if band.mode == "RGB" else band.convert("RGB"))
    return rgb
