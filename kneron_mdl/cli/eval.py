"""`kneron-mdl eval`: a model's score on a data set."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import OUTPUT, PATH, json_option, model_option, progress_display
from kneron_mdl.cli._compiler_options import pixel_options
from kneron_mdl.cli._image_options import given_fields, image_options
from kneron_mdl.cli._run_options import device_options, label_options, post_options
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.data.cells import as_number
from kneron_mdl.data.yolo import LONG_LINES
from kneron_mdl.evaluation.driver import IOU_THRESHOLD, SCORE_THRESHOLD, evaluate
from kneron_mdl.reports.evaluation.terminal import LISTED, text


@click.command("eval")
@click.argument("file", type=PATH)
@click.argument("data", type=PATH)
@model_option
@click.option("--annotations", type=PATH, help="A CSV or COCO file, or a folder of YOLO labels.")
@click.option("--label-column", metavar="NAME", help="The CSV column that holds the labels.")
@click.option("--picture-column", metavar="NAME", help="The CSV column that names the pictures.")
@click.option(
    "--yolo-lines",
    type=click.Choice(LONG_LINES),
    help="What YOLO lines with more than five numbers hold.",
)
@click.option(
    "--skip-class", "skip_classes", multiple=True, metavar="NAME", help="Leave a COCO category out."
)
@click.option("--unlabelled", is_flag=True, help="Take the pictures in DATA, and no labels.")
@label_options
@click.option("--output", metavar="NAME", help="The output with the class scores, or its index.")
@image_options
@post_options(SCORE_THRESHOLD, IOU_THRESHOLD)
@click.option("--against", type=PATH, help="Compare with this float ONNX or TFLite model.")
@pixel_options
@click.option("-o", "--out", type=OUTPUT, help="Keep the report and all results in this folder.")
@click.option("--save-outputs", is_flag=True, help="Keep every raw output in --out too.")
@click.option("--html", "page", type=OUTPUT, help="Write a page with plots to this file.")
@json_option
@click.option("--jobs", type=click.IntRange(1, 1024), help="Processes.  [default: all cores]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@device_options
@sigterm_as_ctrl_c()
def command(
    file: Path,
    data: Path,
    labels_file: Path | None,
    output: str | None,
    page: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score a model on a data set.

    DATA is a folder of class subfolders, a folder of pictures with a CSV of labels, or that CSV.
    With --post, it is a folder with COCO or YOLO labels. With --against, it needs no labels. After
    an interruption, the same command goes on where it stopped.
    """
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError("the name for --html must end in .html")
    key = output if (index := as_number(output)) is None else index
    options |= given_fields(options.pop("preprocessing"))
    with _resume_hint(), progress_display() as progress:
        report = evaluate(file, data, labels=labels_file, output=key, progress=progress, **options)

    for entry in report["unreadable"][:LISTED]:
        click.echo(printable(f"Unreadable: {entry['picture']}: {entry['error']}"), err=True)
    if report["unreadable_count"] > LISTED:
        click.echo(f"Unreadable: {report['unreadable_count'] - LISTED} more", err=True)
    click.echo(json.dumps(report) if as_json else text(report))
    if page:
        from kneron_mdl.reports.evaluation.page import render_page

        write_atomically(page, render_page(report, file.name).encode())


@contextmanager
def _resume_hint() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise click.ClickException("interrupted; run the same command again to resume") from None
