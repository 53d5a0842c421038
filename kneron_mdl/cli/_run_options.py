"""Options that `run` and `eval` share: the device, class names, and a detector's decoding."""

import functools
from collections.abc import Callable
from typing import Any

import click

from kneron_mdl._support.guard import note_input
from kneron_mdl.cli._common import PATH
from kneron_mdl.cli._image_options import Command, Reals, with_options
from kneron_mdl.postprocess import DETECTORS, Detector


def _pairs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for text in values:
        key, separator, value = text.partition("=")
        if not separator:
            raise click.BadParameter(f"{text!r} does not have the form KEY=VALUE")
        note_input(value)  # it may be a firmware file
        options[key] = int(value) if value.isdecimal() and len(value) < 20 else value
    return options


def device_options(function: Command) -> Command:
    """The command gets `engine`, `device` and `device_options`."""
    return with_options(
        function,
        click.option(
            "--engine",
            type=click.Choice(["auto", "reference", "numpy", "native"]),
            default="auto",
            show_default=True,
        ),
        click.option(
            "--device", default="sim", show_default=True, help="See `kneron-mdl devices`."
        ),
        click.option(
            "--device-option",
            "device_options",
            multiple=True,
            callback=_pairs,
            metavar="KEY=VALUE",
            help="A setting of the device, such as its firmware file.",
        ),
    )


def label_options(function: Command) -> Command:
    """The command gets `labels_file` and `encoding`."""
    return with_options(
        function,
        click.option("--labels", "labels_file", type=PATH, help="Class names, one a line."),
        click.option("--encoding", help="Of label files that are not Unicode, such as cp1252."),
    )


def post_options(threshold: float, iou: float) -> Callable[[Command], Command]:
    """The command gets `post`, and a `detector` or None. The arguments are the defaults."""

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def gathered(*arguments: Any, post: str | None, **options: Any) -> Any:
            names = ("anchors", "variances", "score_threshold", "iou_threshold", "max_boxes")
            settings = {name: options.pop(name) for name in names}
            return function(*arguments, post=post, detector=_detector(post, settings), **options)

        share = click.FloatRange(0, 1)
        return with_options(
            gathered,
            click.option(
                "--post",
                type=click.Choice(["softmax", *DETECTORS], case_sensitive=False),
                help="Decode the outputs as probabilities, or as this detector's boxes.",
            ),
            click.option(
                "--anchors",
                type=Reals("W,H,..."),
                multiple=True,
                help="The anchors of one grid; repeat for each, the finest first.",
            ),
            click.option("--variances", type=Reals("XY,WH", 2), help="SSD: as 0.1,0.2."),
            click.option(
                "--threshold",
                "score_threshold",
                type=share,
                default=threshold,
                show_default=True,
                help="The score that a box must exceed.",
            ),
            click.option(
                "--iou",
                "iou_threshold",
                type=share,
                default=iou,
                show_default=True,
                help="Suppress a box that overlaps a better one by more; 1 keeps all.",
            ),
            click.option("--max-boxes", type=click.IntRange(1), default=100, show_default=True),
        )

    return decorate


def _detector(post: str | None, settings: dict[str, Any]) -> Detector | None:
    grids, variances = settings.pop("anchors"), settings.pop("variances")
    if variances and post != "ssd":
        raise click.UsageError("--variances needs --post ssd")
    if post in (None, "softmax"):
        if grids:
            raise click.UsageError("--anchors needs a detector; give --post")
        return None
    if any(len(grid) % 2 for grid in grids):
        raise click.UsageError("--anchors takes pairs of width and height")
    anchors = tuple(tuple(zip(grid[0::2], grid[1::2], strict=True)) for grid in grids)
    return Detector(str(post), anchors or None, variances=variances or (1.0, 1.0), **settings)
