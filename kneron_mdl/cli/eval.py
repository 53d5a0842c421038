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
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.evaluation import evaluate, open_dataset
from kneron_mdl.postprocess import Detector, read_labels
from kneron_mdl.reports.eval_figures import class_name, headline, percent, worst_confusions

_MATRIX_CLASSES = 12
_LISTED = 10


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
@click.option("--out", type=PATH, help="Keep the report and each picture's result in this folder.")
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

    for entry in report["unreadable"][:_LISTED]:
        click.echo(printable(f"Unreadable: {entry['picture']}: {entry['error']}"), err=True)
    if report["unreadable_count"] > _LISTED:
        click.echo(f"Unreadable: {report['unreadable_count'] - _LISTED} more", err=True)
    click.echo(json.dumps(report) if as_json else "\n".join(map(printable, _lines(report))))
    if page:
        from kneron_mdl.reports.eval_page import render

        write_atomically(page, render(report, file.name).encode())


@contextmanager
def _resume_hint() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise click.ClickException("interrupted; run the same command again to resume") from None


def _lines(report: dict[str, Any]) -> Iterator[str]:
    model = report["model"]
    yield f"Model {model['id']} for {model['target']}; {Preprocessing(**report['preprocessing'])}"
    resumed = f", {report['resumed']} from an earlier run" if report["resumed"] else ""
    unreadable = f"; {report['unreadable_count']} unreadable" if report["unreadable_count"] else ""
    yield f"{report['pictures']} pictures ({report['data']}){resumed}{unreadable}"
    yield ""
    yield from _table([[name, value] for name, value in headline(report)])
    for output in report.get("float", {}).get("outputs", ()):
        ratio = "none" if output["snr_db"] is None else f"{output['snr_db']:.1f} dB"
        yield f"{output['name']}: signal to noise {ratio}, largest error {output['max_error']:.3g}"
    yield ""
    if report["task"] == "detection":
        rows = [
            [class_name(row), str(row["boxes"]), percent(row["ap"]), percent(row["ap50"])]
            for row in report["classes"]
        ]
        yield from _table([["Class", "Boxes", "AP", "AP50"], *rows])
    elif not report["labelled"]:
        common = sorted(report["classes"], key=lambda row: -row["predicted"])[:_LISTED]
        yield "The pictures have no labels. The commonest answers:"
        yield from _table([[class_name(row), str(row["predicted"])] for row in common])
    elif len(report["classes"]) <= _MATRIX_CLASSES:
        yield from _matrix(report)
    else:
        yield "Commonest confusions (--json and --html have the whole matrix):"
        rows = [list(map(str, row)) for row in worst_confusions(report, _LISTED)]
        yield from _table([["Truth", "Answer", "Pictures"], *rows], text_columns=2)


def _matrix(report: dict[str, Any]) -> Iterator[str]:
    counts = {(truth, answer): count for truth, answer, count in report["confusion"]}
    numbers = [row["class"] for row in report["classes"]]
    rows = [
        [
            class_name(row),
            *(str(counts.get((row["class"], n), ".")) for n in numbers),
            percent(row["top1"]),
        ]
        for row in report["classes"]
        if row["pictures"]
    ]
    yield "Confusion matrix (rows: truth, columns: answer)"
    yield from _table([["", *map(str, numbers), "Top-1"], *rows])


def _table(rows: list[list[str]], text_columns: int = 1) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        yield "  ".join(cells)
