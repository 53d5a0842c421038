"""The device's image pre-processing: crop, convert to RGB, resize, normalise, pad."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl import native
from kneron_mdl._support.notices import warn
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.dram_formats.fixed_point import dequantize, describe, stored_dtype
from kneron_mdl.dram_formats.frames import Frame, as_rgb, image_format_name
from kneron_mdl.dram_formats.packing import pack
from kneron_mdl.dram_formats.resizing import Geometry, keep_proportions, plan_taps, resample
from kneron_mdl.parser.model import Tensor

RESIZE_MODES = ("none", "stretch", "corner", "center")
# All that the hardware can do to a pixel: (subtract 128, halve).
NORMALIZATIONS = {
    "kneron": (True, False),
    "tensorflow": (True, False),
    "yolo": (False, True),
    "none": (False, False),
    "sub128": (True, False),
    "div2": (False, True),
    "sub128-div2": (True, True),
}
# The radix that each mode is meant for: p/256 - 0.5, p/128 - 1 or p/256.
RADIX = {"kneron": 8, "sub128": 8, "sub128-div2": 7, "tensorflow": 7, "yolo": 7, "div2": 7}
MAX_INPUT_SIDE = 8192

_ALL_BITS, _RGB565_BITS = (0xFF, 0xFF, 0xFF), (0xF8, 0xFC, 0xF8)
_KEEP_THEIR_COLOURS = ("rgb565", "rgba8888", "raw8")


@dataclass(frozen=True)
class Preprocessing:
    """What the device is asked to do with an image."""

    image_format: str = "rgb565"  # a picture is converted to this first; a Frame has its own
    resize: str = "stretch"
    normalize: str = "kneron"
    crop: tuple[int, int, int, int] | None = None  # x, y, width, height

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_format", image_format_name(self.image_format))
        for name, choices in (("resize", RESIZE_MODES), ("normalize", NORMALIZATIONS)):
            if getattr(self, name) not in choices:
                raise InputError(
                    f"unknown {name} mode {getattr(self, name)!r}; choose from {', '.join(choices)}"
                )
        if self.crop is not None:
            object.__setattr__(self, "crop", _checked_crop(self.crop))

    def __str__(self) -> str:
        crop = f", crop {','.join(map(str, self.crop))}" if self.crop else ""
        return f"{self.image_format}{crop}, resize {self.resize}, normalize {self.normalize}"


def preprocess(
    picture: np.ndarray | Frame, tensor: Tensor, target: str, options: Preprocessing | None = None
) -> np.ndarray:
    """The int8 NCHW input that the chip `target` makes of an RGB array or a `Frame`."""
    q, _, caveat = preprocess_quietly(picture, tensor, target, options or Preprocessing())
    if caveat:
        warn(caveat)
    return q


def preprocess_to_dram(
    picture: np.ndarray | Frame, tensor: Tensor, target: str, options: Preprocessing | None = None
) -> bytearray:
    """The input buffer after `preprocess`, with what the device leaves in its unused bytes."""
    options = options or Preprocessing()
    q, where = preprocess(picture, tensor, target, options), geometry(picture, tensor, options)
    buffer = pack(q, tensor, target)
    if find_chip(target).resizes_in_tiles and tensor.layout == "4W4C8B" and q.shape[1] < 4:
        width, height = where.input_size
        pixels = np.frombuffer(buffer, np.int8).reshape(height, -1, 4)
        pixels[:, :width, 3] = _black(options.normalize)
        pixels[(*_picture_area(where), 3)] = 0
        pixels[:, width:] = -128
    return buffer


def geometry(
    picture: np.ndarray | Frame, tensor: Tensor, options: Preprocessing | None = None
) -> Geometry:
    """Where `preprocess` puts the picture, for mapping boxes and points back."""
    options = options or Preprocessing()
    if isinstance(picture, Frame):
        width, height = picture.width, picture.height
    else:
        height, width = as_rgb(picture).shape[:2]
    model = _input_size(tensor)
    crop = options.crop or (0, 0, width, height)
    if crop[0] + crop[2] > width or crop[1] + crop[3] > height:
        raise InputError(f"the crop {crop} reaches outside the {width}x{height} picture")
    if options.resize == "none" and crop[2:] != model:
        raise InputError(
            f"the picture is {crop[2]}x{crop[3]} but the model takes {model[0]}x{model[1]}, "
            "and resizing is off"
        )
    padded = options.resize in ("corner", "center")
    resized = keep_proportions(crop[2:], model) if padded else model
    offset = (0, 0)
    if options.resize == "center":
        offset = ((model[0] - resized[0]) // 2, (model[1] - resized[1]) // 2)
    return Geometry((width, height), crop, model, resized, offset)


def input_radix(options: Preprocessing) -> int:
    """The radix of an input that is compiled for this normalisation."""
    if options.normalize not in RADIX:
        raise InputError(
            f"with normalize {options.normalize}, pixels above 127 wrap around; choose from "
            f"{', '.join(RADIX)}"
        )
    return RADIX[options.normalize]


def picture_tensor(shape: Sequence[int], options: Preprocessing) -> Tensor:
    """The input of this (1, C, H, W) shape in a model that is compiled for these options."""
    return Tensor("", tuple(shape), "4W4C8B", (input_radix(options),), (1.0,))


def picture_input(
    picture: np.ndarray | Frame, shape: Sequence[int], target: str, options: Preprocessing
) -> np.ndarray:
    """The real (1, C, H, W) values that the chip `target` makes of a picture."""
    tensor = picture_tensor(shape, options)
    return dequantize(preprocess(picture, tensor, target, options), tensor)


def input_range(tensor: Tensor, options: Preprocessing) -> tuple[float, float]:
    """The real values that black and white become in the model's first channel."""
    first = replace(tensor, radix=tensor.radix[:1], scale=tensor.scale[:1])
    black, white = dequantize(_normalize(np.array([0, 255], np.uint8), options.normalize), first)
    return float(black), float(white)


def preprocess_quietly(
    picture: np.ndarray | Frame, tensor: Tensor, target: str, options: Preprocessing
) -> tuple[np.ndarray, Geometry, str | None]:
    """The input, its geometry, and the warning that `preprocess` would give."""
    chip = find_chip(target)
    where = geometry(picture, tensor, options)
    image_format = picture.image_format if isinstance(picture, Frame) else options.image_format
    if image_format == "yuv420" and not chip.takes_yuv420:
        raise UnsupportedError(f"the {chip.name} does not take yuv420 images; use yuyv or rgb565")

    column_multiple = 4 if image_format == "raw8" else 2
    taps = plan_taps(where, options.resize, chip.resizes_in_tiles, column_multiple)
    caveat = taps.caveat and f"{taps.caveat}; a board may give slightly different pixels"
    is_changed = where.resized_size != where.crop[2:] or image_format not in _KEEP_THEIR_COLOURS
    if is_changed and not chip.known_preprocessing:
        caveat = (
            f"how the {chip.name} resizes and converts pictures is not known, so that was done on "
            "the host; a board may give slightly different pixels"
        )
    source, masks = _device_pixels(picture, image_format)

    q = np.full(tensor.shape, _black(options.normalize), np.int8)
    area = q[(0, slice(None), *_picture_area(where))]
    area[3:] = 0
    if native.available():
        subtract, halve = NORMALIZATIONS[options.normalize]
        rows, columns = (taps.rows[0], taps.rows[1]), (taps.columns[0], taps.columns[1])
        native.resize(source, rows, columns, area[:3], masks, 128 * subtract, int(halve))
    else:
        area[:3] = _normalize(resample(source, taps, masks), options.normalize)[: len(area)]
    return q, where, caveat


def _device_pixels(
    picture: np.ndarray | Frame, image_format: str
) -> tuple[np.ndarray, tuple[int, int, int]]:
    """Arguments for `resample`. The RGB formats need no pass over the whole picture."""
    if not isinstance(picture, Frame):
        if image_format in ("rgb565", "rgba8888"):
            return as_rgb(picture), _RGB565_BITS if image_format == "rgb565" else _ALL_BITS
        picture = Frame.from_rgb(picture, image_format)
    shape = (picture.height, picture.width)
    if image_format == "rgb565":
        return np.frombuffer(picture.data, "<u2").reshape(shape), _ALL_BITS
    if image_format == "rgba8888":
        return np.frombuffer(picture.data, np.uint8).reshape(*shape, 4), _ALL_BITS
    return picture.to_rgb(), _ALL_BITS


def _normalize(pixels: np.ndarray, mode: str) -> np.ndarray:
    """Turn uint8 pixels into int8 inputs, in place."""
    subtract, halve = NORMALIZATIONS[mode]
    if subtract:
        pixels ^= 0x80
    if halve:
        shifted = pixels.view(np.int8) if subtract else pixels
        shifted >>= 1
    return pixels.view(np.int8)


def _black(mode: str) -> int:
    return int(_normalize(np.zeros(1, np.uint8), mode)[0])


def _picture_area(where: Geometry) -> tuple[slice, slice]:
    (left, top), (width, height) = where.offset, where.resized_size
    return slice(top, top + height), slice(left, left + width)


def _input_size(tensor: Tensor) -> tuple[int, int]:
    shape = tensor.shape
    if len(shape) != 4 or shape[0] != 1 or not 1 <= shape[1] <= 4 or stored_dtype(tensor) != "i1":
        raise InputError(
            f"{describe(tensor)} ({tensor.layout}, shape {shape}) does not take a picture, "
            "which needs one image of 1 to 4 eight-bit channels; give it an array"
        )
    if not 1 <= min(shape[2:]) <= max(shape[2:]) <= MAX_INPUT_SIDE:
        raise InputError(
            f"pictures are resized to 1 to {MAX_INPUT_SIDE} pixels a side, not {shape}"
        )
    return shape[3], shape[2]


def _checked_crop(crop: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    problem = InputError(f"a crop is x, y, width, height in whole pixels, not {crop}")
    try:
        x, y, width, height = map(operator.index, crop)
    except (TypeError, ValueError):
        raise problem from None
    if min(x, y) < 0 or min(width, height) < 1:
        raise problem
    return x, y, width, height
