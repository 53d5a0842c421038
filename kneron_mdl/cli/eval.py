"""`kneron-mdl eval`: a model's score on a data set."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.files import refuse_overwrite, write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH, json_option, model_option, progress_display
from kneron_mdl.cli._image_options import Reals, image_options
from kneron_mdl.cli._run_options import device_options, label_options, post_options
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.evaluation import evaluate, open_dataset
from kneron_mdl.postprocess import Detector, read_labels
from kneron_mdl.reports.eval_text import LISTED, report_text


@click.command("eval")
@click.argument("file", type=PATH)
@click.argument("data", type=PATH)
@model_option
@click.option("--annotations", type=PATH, help="A CSV or COCO file, or a folder of YOLO labels.")
@click.option("--label-column", metavar="NAME", help="The CSV column that holds the labels.")
@label_options
@click.option("--output", metavar="NAME", help="The output with the class scores, or its index.")
@image_options
@post_options(threshold=0.001, iou=0.6)
@click.option("--against", type=PATH, help="Compare with this float ONNX or TFLite model.")
@click.option("--mean", type=Reals("R,G,B"), help="That model takes (pixel - mean) / std.")
@click.option("--std", type=Reals("R,G,B"), help="Give both as they were given to compile.")
@click.option("-o", "--out", type=PATH, help="Keep the report and all results in this folder.")
@click.option("--save-outputs", is_flag=True, help="Keep every raw output in --out too.")
@click.option("--html", "page", type=PATH, help="Write a page with plots to this file.")
@json_option
@click.option("--jobs", type=click.IntRange(1, 1024), help="Processes.  [default: all cores]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@device_options
@sigterm_as_ctrl_c()
def command(
    file: Path,
    data: Path,
    annotations: Path | None,
    label_column: str | None,
    labels_file: Path | None,
    encoding: str | None,
    output: str | None,
    post: str | None,
    detector: Detector | None,
    page: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score a model on a data set.

    DATA is a folder of class subfolders, a folder of pictures with a CSV of labels, or that CSV.
    With --post, it is a folder with COCO or YOLO labels. After an interruption, the same command
    goes on where it stopped.
    """
    dataset = open_dataset(
        data, annotations, boxes=bool(detector), label_column=label_column, encoding=encoding
    )
    if page:
        refuse_overwrite(
            page, [file, *dataset.files, *filter(None, [labels_file, options["against"]])]
        )
        if page.suffix.lower() not in (".html", ".htm"):
            raise click.UsageError("the name for --html must end in .html")
    labels = read_labels(labels_file, encoding) if labels_file else []
    key = int(output) if output and output.isdecimal() and len(output) < 9 else output
    with _resume_hint(), progress_display() as progress:
        report = evaluate(
            file,
            dataset,
            labels=labels,
            detector=detector,
            output=key,
            progress=progress,
            **options,
        )

    for entry in report["unreadable"][:LISTED]:
        click.echo(printable(f"Unreadable: {entry['picture']}: {entry['error']}"), err=True)
    if report["unreadable_count"] > LISTED:
        click.echo(f"Unreadable: {report['unreadable_count'] - LISTED} more", err=True)
    click.echo(json.dumps(report) if as_json else report_text(report))
    if page:
        from kneron_mdl.reports.eval_page import render

        write_atomically(page, render(report, file.name).encode())


@contextmanager
def _resume_hint() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise click.ClickException("interrupted; run the same command again to resume") from None
