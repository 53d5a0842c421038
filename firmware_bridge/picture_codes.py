"""`Preprocessing` as the numbers that each protocol has for it, and back."""

from collections.abc import Sequence

import numpy as np

from firmware_bridge.families import Family
from kneron_mdl.core import kdp, kdp2
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats import IMAGE_FORMATS, NORMALIZATIONS, Frame, Preprocessing

_KDP2_FORMATS = (0x0D, 0x20, 0x60, *range(0x2F, 0x38))
_KDP_RENAMED = {0x0D: kdp.RGBA8888, 0x2F: 0x37}
_NORMALIZE_CODES = {
    "none": 0xFF,
    "kneron": 1,
    "tensorflow": 2,
    "yolo": 3,
    "sub128": 5,
    "div2": 6,
    "sub128-div2": 7,
}
_RESIZE_AND_PADDING = {"none": (1, 1), "stretch": (2, 1), "corner": (2, 2), "center": (2, 3)}


def device_frame(picture: np.ndarray | Frame, options: Preprocessing) -> Frame | None:
    """The picture in the format to send, or None if no firmware takes it."""
    frame = picture if isinstance(picture, Frame) else Frame.from_rgb(picture, options.image_format)
    width = frame.width if isinstance(picture, Frame) else np.shape(picture)[1]
    name = frame.image_format
    if IMAGE_FORMATS[name].code not in _KDP2_FORMATS or width % (4 if name == "raw8" else 2):
        return None
    return frame


def size_refusal(family: Family, size: Sequence[int], input_size: Sequence[int]) -> int | None:
    """The code with which the firmware refuses to fit a picture to an input; both are (w, h)."""
    if not family.enlarges and any(a < b for a, b in zip(size, input_size, strict=True)):
        return kdp2.PICTURE_TOO_SMALL
    limits = family.largest_resize or input_size
    if any(a > b for a, b in zip(input_size, limits, strict=True)):
        return kdp2.INPUT_TOO_LARGE
    return None


def kdp2_settings(frame: Frame, options: Preprocessing) -> tuple[int, ...]:
    """The settings of `kdp2.image_job`."""
    code = IMAGE_FORMATS[frame.image_format].code
    resizing = _RESIZE_AND_PADDING[options.resize]
    return (frame.width, frame.height, *resizing, code, _NORMALIZE_CODES[options.normalize])


def from_kdp2(resize: int, padding: int, normalize: int) -> Preprocessing:
    """The pre-processing that a job's codes ask for."""
    modes = {codes: name for name, codes in _RESIZE_AND_PADDING.items()}
    names = {code: name for name, code in _NORMALIZE_CODES.items()} | {4: "none"}
    if (resize, padding) not in modes or normalize not in names:
        raise InputError(f"resize {resize}, padding {padding} and normalising {normalize} clash")
    return Preprocessing(resize=modes[resize, padding], normalize=names[normalize])


def kdp_format(frame: Frame, options: Preprocessing) -> int:
    """The format word that asks for raw outputs."""
    code = IMAGE_FORMATS[frame.image_format].code
    subtract, halve = NORMALIZATIONS[options.normalize]
    fit = {"corner": 0, "center": kdp.PAD_BOTH_SIDES}.get(options.resize, kdp.STRETCH)
    normalize = subtract * kdp.SUBTRACT_128 | halve * kdp.HALVE
    return kdp.RAW_OUTPUT | normalize | fit | _KDP_RENAMED.get(code, code)


def from_kdp(format_word: int) -> Preprocessing:
    """The pre-processing that a format word asks for."""
    steps = bool(format_word & kdp.SUBTRACT_128), bool(format_word & kdp.HALVE)
    normalize = next(name for name, known in NORMALIZATIONS.items() if known == steps)
    padding = "center" if format_word & kdp.PAD_BOTH_SIDES else "corner"
    resize = "stretch" if format_word & kdp.STRETCH else padding
    return Preprocessing(hex(format_word & 0xFF or 0x0D), resize, normalize)
