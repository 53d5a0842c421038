"""The options that say how a picture becomes a model's input."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats import Preprocessing

Command = Callable[..., Any]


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


_FIELDS = ("image_format", "resize", "normalize", "crop")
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


def image_options(function: Command) -> Command:
    """Add the image options; the command gets them as `preprocessing: Preprocessing`."""

    @functools.wraps(function)
    def gathered(*arguments: Any, **options: Any) -> Any:
        preprocessing = Preprocessing(**{name: options.pop(name) for name in _FIELDS})
        return function(*arguments, preprocessing=preprocessing, **options)

    return with_options(gathered, *_OPTIONS)


def given_fields(preprocessing: Preprocessing) -> dict[str, Any]:
    """The image options that stand on the command line; they override a NEF's description."""
    return {name: getattr(preprocessing, name) for name in _FIELDS if is_given(name)}


def is_given(name: str) -> bool:
    """Whether an option stands on the command line."""
    source = click.get_current_context().get_parameter_source(name)
    return source is not click.core.ParameterSource.DEFAULT


def with_options(function: Command, *options: Callable[[Command], Command]) -> Command:
    """The command with these click options, in this order."""
    for option in reversed(options):
        function = option(function)
    return function
