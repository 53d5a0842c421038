"""An evaluation as a web page."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from kneron_mdl.core.errors import Error
from kneron_mdl.data.pictures import read_picture
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.reports import html
from kneron_mdl.reports.evaluation.figures import (
    Report,
    class_name,
    decibels,
    headline,
    percent,
    worst_confusions,
)

Listing = tuple[str, Sequence[str], Sequence[Sequence[Any]]]  # title, heads, rows

_MATRIX_CLASSES = 24
_CONFUSIONS = 100
_THUMBNAIL = (160, 160)


def render_page(report: Report, model_name: str) -> str:
    """The page for a report of `evaluate`."""
    is_detection = report["task"] == "detection"
    has_classes = not is_detection and report["labelled"]
    curves = report["precision_by_recall"] if is_detection else {}
    return html.render(
        "evaluation.html",
        title=f"Evaluation of {model_name}",
        report=report,
        preprocessing=Preprocessing(**report["preprocessing"]),
        headline=headline(report),
        curves={f"IoU {overlap}": values for overlap, values in curves.items()},
        matrix=_matrix(report) if has_classes else None,
        listings=[*(_boxes if is_detection else _classes)(report), *_remarks(report)],
        mistakes=_mistakes(report) if has_classes else (),
        class_name=class_name,
        percent=percent,
    )


def _classes(report: Report) -> Iterator[Listing]:
    if not report["labelled"]:
        common = sorted(report["classes"], key=lambda row: -row["predicted"])
        rows = [
            (class_name(r), r["predicted"], r["predicted"] / report["pictures"]) for r in common
        ]
        yield "Answers", ("Class", "Pictures", "Share"), rows
        return
    known = sorted((row for row in report["classes"] if row["pictures"]), key=lambda r: r["top1"])
    scores = [(class_name(row), row["pictures"], row["top1"], row["top5"]) for row in known]
    yield "Classes, weakest first", ("Class", "Pictures", "Top-1", "Top-5"), scores
    confusions = worst_confusions(report, _CONFUSIONS)
    yield "Commonest confusions", ("Truth", "Answer", "Pictures"), confusions


def _boxes(report: Report) -> Iterator[Listing]:
    known = sorted(report["classes"], key=lambda row: row["ap"])
    rows = [(class_name(row), row["boxes"], row["ap"], row["ap50"]) for row in known]
    yield "Classes, weakest first", ("Class", "Boxes", "AP", "AP50"), rows
    sizes = [(s, report[f"map_{s}"], report[f"recall_{s}"]) for s in ("small", "medium", "large")]
    yield "By size of the object", ("Size", "mAP", "Recall"), sizes


def _remarks(report: Report) -> Iterator[Listing]:
    rows = [
        (row["name"], decibels(row["snr_db"]), f"{row['max_error']:.3g}")
        for row in report.get("float", {}).get("outputs", ())
    ]
    yield "Against the float model", ("Output", "Signal to noise", "Largest error"), rows
    causes = [(entry["picture"], entry["error"]) for entry in report["unreadable"]]
    yield f"{report['unreadable_count']} unreadable picture(s)", ("Picture", "Cause"), causes


def _matrix(report: Report) -> dict[str, Any]:
    """The cells of the confusion matrix, and the classes that have most of its mistakes."""
    counts = {(truth, answer): count for truth, answer, count in report["confusion"]}
    involved: Counter[int] = Counter()
    for (truth, answer), count in counts.items():
        involved.update(dict.fromkeys({truth, answer}, count * (truth != answer)))
    chosen = {index for index, _ in involved.most_common(_MATRIX_CLASSES)}
    shown = [row for row in report["classes"] if row["class"] in chosen]
    return {"counts": counts, "classes": shown, "involved": len(involved)}


def _mistakes(report: Report) -> list[dict[str, Any]]:
    names = {row["class"]: class_name(row) for row in report["classes"]}
    return [
        {
            **mistake,
            "truth": names[mistake["truth"]],
            "predicted": names[mistake["predicted"]],
            "jpeg": _thumbnail(mistake["path"]),
        }
        for mistake in report["mistakes"]
    ]


def _thumbnail(path: str) -> str:
    try:
        image = Image.fromarray(read_picture(path))
    except Error:
        return ""  # it has changed since it was scored
    image.thumbnail(_THUMBNAIL)
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return base64.b64encode(stream.getvalue()).decode()
