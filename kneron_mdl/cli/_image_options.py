"""The options that say how a picture becomes a model's input, and reading such inputs."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.data.arrays import NPY_MAGIC
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.dram_formats.fixed_point import factor
from kneron_mdl.parser.model import Tensor

Size = tuple[int, int]

_FAR_OUT_SHARE = 0.25


class Integers(click.ParamType):
    """Whole numbers between commas or x's, such as 640x480 or 1,3,224,224."""

    def __init__(self, name: str, count: int | None = None) -> None:
        self.name, self.count = name, count

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        if isinstance(value, tuple):
            return value
        parts = re.split(r"[,xX\u00d7]", value.strip("()[] "))
        whole = all(re.fullmatch(r"\s*-?\d{1,12}\s*", part) for part in parts)
        if not whole or self.count not in (None, len(parts)):
            self.fail(f"{value!r} does not have the form {self.name}", param, ctx)
        return tuple(map(int, parts))


class Reals(Integers):
    """Finite numbers between commas."""

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            return value
        try:
            numbers = tuple(map(float, re.split(r"\s*[,x]\s*|\s+", value.strip("()[] "))))
        except ValueError:
            numbers = ()
        if not numbers or self.count not in (None, len(numbers)) or not np.isfinite(numbers).all():
            self.fail(f"{value!r} does not have the form {self.name}", param, ctx)
        return numbers


def _image_format(ctx: click.Context, param: click.Parameter, value: str) -> str:
    try:
        return dram_formats.image_format_name(value)
    except InputError as error:
        raise click.BadParameter(str(error)) from error


_OPTIONS = (
    click.option(
        "--image-format",
        default=Preprocessing.image_format,
        show_default=True,
        callback=_image_format,
        metavar="FORMAT",
        help="What the device is sent: rgb565, rgba8888, raw8, yuyv, ycbcr422-ORDER, ...",
    ),
    click.option(
        "--resize",
        type=click.Choice(dram_formats.RESIZE_MODES, case_sensitive=False),
        default=Preprocessing.resize,
        show_default=True,
        help="corner and center keep the proportions, and pad.",
    ),
    click.option(
        "--normalize",
        type=click.Choice(list(dram_formats.NORMALIZATIONS), case_sensitive=False),
        default=Preprocessing.normalize,
        show_default=True,
        help="kneron and tensorflow subtract 128; yolo halves.",
    ),
    click.option("--crop", type=Integers("X,Y,W,H", 4), help="Use only this part of a picture."),
)
size_option = click.option(
    "--size", type=Integers("WxH", 2), help="The size of a headerless image file."
)


def image_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the image options; the command gets them as `preprocessing: Preprocessing`."""

    @functools.wraps(function)
    def gathered(*arguments: Any, **options: Any) -> Any:
        names = ("image_format", "resize", "normalize", "crop")
        preprocessing = Preprocessing(**{name: options.pop(name) for name in names})
        return function(*arguments, preprocessing=preprocessing, **options)

    for option in reversed(_OPTIONS):
        option(gathered)
    return gathered


def is_array_file(path: Path) -> bool:
    if path.suffix.lower() in (".npy", ".npz"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(NPY_MAGIC)) == NPY_MAGIC


def read_image(path: Path, preprocessing: Preprocessing, size: Size | None) -> np.ndarray | Frame:
    """A picture file as an RGB array or, given its `size`, a headerless file as a Frame."""
    named_as_picture = path.suffix.lower() in dram_formats.PICTURE_SUFFIXES
    if size is None or named_as_picture or not path.is_file():
        try:
            return dram_formats.read_picture(path)
        except FormatError as error:
            if named_as_picture or path.stat().st_size == 0:
                raise
            raise FormatError(
                f"{error}. For a headerless image, give --size WxH and --image-format"
            ) from error
    expected = dram_formats.frame_size(*size, preprocessing.image_format)
    if path.stat().st_size != expected:
        raise InputError(
            f"{path} has {path.stat().st_size} bytes, but a {size[0]}x{size[1]} "
            f"{preprocessing.image_format} image has {expected}; check --size and --image-format"
        )
    return Frame(path.read_bytes(), *size, preprocessing.image_format)


def read_tensor_array(path: Path, tensor: Tensor) -> np.ndarray:
    """A .npy file in the tensor's shape, or a batch of that; the batch axis may be left out."""
    array, shape = dram_formats.read_array(path), tuple(tensor.shape)
    if shape[0] == 1 and array.size and array.shape[1:] == shape[1:]:
        return array
    if _without_ones(array.shape) == _without_ones(shape):
        return array.reshape(shape)
    channels_last = len(shape) == 4 and array.shape[-3:] == (*shape[2:], shape[1])
    hint = "; it seems to be NHWC, so transpose it to NCHW" if channels_last else ""
    raise InputError(f"{path} has the shape {array.shape}, but {shape} is needed{hint}")


def read_stored(path: Path, tensor: Tensor) -> np.ndarray:
    """A .npy file as stored integers: floats are quantised, integers are used as they are."""
    array = read_tensor_array(path, tensor)
    try:
        if array.dtype.kind != "f":
            return dram_formats.as_stored(array, tensor)
        stored = dram_formats.quantize(array, tensor)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    warn_if_far_out(path, array, stored, tensor)
    return stored


def warn_if_far_out(path: Path, real: np.ndarray, stored: np.ndarray, tensor: Tensor) -> None:
    """Pixels left at 0..255 saturate nearly everywhere, and still give a plausible answer."""
    if stored.dtype.kind == "f" or not real.size:
        return
    limit = -np.iinfo(stored.dtype).min / np.abs(factor(tensor))
    share = np.count_nonzero(np.abs(real) > 2 * limit) / real.size
    if share > _FAR_OUT_SHARE:
        warn(
            f"{share:.0%} of the values in {path} lie far outside the tensor's range of "
            f"{-limit.max():.3g} to {limit.max():.3g} and were clipped; were they normalised?"
        )


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
