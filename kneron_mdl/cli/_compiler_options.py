"""The options that `check`, `compile` and `quantize` share."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from kneron_mdl.cli._image_options import Integers, Reals, image_options, with_options
from kneron_mdl.cli._image_options import is_given as is_given

Shapes = dict[str, tuple[int, ...]] | tuple[int, ...] | None


def _shapes(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> Shapes:
    pairs = (text.rpartition("=") for text in texts)
    shapes = {name: Integers("1xCxHxW").convert(sizes, param, ctx) for name, _, sizes in pairs}
    if len(shapes) < len(texts) or ("" in shapes and len(shapes) > 1):
        raise click.BadParameter("give one shape, or one NAME=SHAPE for each input")
    return shapes.get("") or shapes or None


input_shape_option = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    callback=_shapes,
    metavar="[NAME=]SHAPE",
    help="Resize an input, in the model's own layout: 1x3x224x224.",
)
end_at_option = click.option(
    "--end-at",
    multiple=True,
    metavar="NAME",
    help="Make this tensor, or the result of this node, an output, and drop what follows.",
)
inferred_modes_option = click.option(
    "--inferred-modes",
    is_flag=True,
    help="Also use modes that no real file has, where they are quicker: the KL720's other pools.",
)
_PIXEL_OPTIONS = (
    click.option(
        "--mean", type=Reals("R,G,B"), help="The source model takes (pixel - mean) / std."
    ),
    click.option(
        "--std",
        type=Reals("R,G,B"),
        help="If both are fractions, pixels run from 0 to 1, otherwise to 255.",
    ),
    click.option(
        "--bgr", is_flag=True, help="It takes blue first; give --mean and --std in that order too."
    ),
)


def pixel_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add mean, std and bgr."""
    return with_options(function, *_PIXEL_OPTIONS)


def source_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add input_shapes, end_at, mean, std, bgr and preprocessing, as `CompileOptions` has them."""
    return with_options(function, input_shape_option, end_at_option, pixel_options, image_options)
