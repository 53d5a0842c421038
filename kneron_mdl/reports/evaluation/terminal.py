"""The report of an evaluation as text."""

from collections.abc import Iterator

from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import table
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.reports.evaluation.figures import (
    Report,
    class_name,
    decibels,
    headline,
    percent,
    worst_confusions,
)

LISTED = 10  # the rows of a list that may be long
_MATRIX_CLASSES = 12


def text(report: Report) -> str:
    """The figures of a report from `evaluate`, for a terminal."""
    return "\n".join(map(printable, _lines(report)))


def _lines(report: Report) -> Iterator[str]:
    model = report["model"]
    yield f"Model {model['id']} for {model['target']}; {Preprocessing(**report['preprocessing'])}"
    resumed = f", {report['resumed']} from an earlier run" if report["resumed"] else ""
    unreadable = f"; {report['unreadable_count']} unreadable" if report["unreadable_count"] else ""
    yield f"{report['pictures']} pictures ({report['data']}){resumed}{unreadable}"
    yield ""
    yield from _table([[name, value] for name, value in headline(report)])
    for output in report.get("float", {}).get("outputs", ()):
        ratio = decibels(output["snr_db"])
        yield f"{output['name']}: signal to noise {ratio}, largest error {output['max_error']:.3g}"
    if not report["classes"]:
        return
    yield ""
    if report["task"] == "detection":
        rows = [
            [class_name(row), str(row["boxes"]), percent(row["ap"]), percent(row["ap50"])]
            for row in report["classes"]
        ]
        yield from _table([["Class", "Boxes", "AP", "AP50"], *rows])
    elif not report["labelled"]:
        common = sorted(report["classes"], key=lambda row: -row["predicted"])[:LISTED]
        yield "The pictures have no labels. The commonest answers:"
        yield from _table([[class_name(row), str(row["predicted"])] for row in common])
    elif len(report["classes"]) <= _MATRIX_CLASSES:
        yield from _matrix(report)
    else:
        yield "Commonest confusions (--json and --html have the whole matrix):"
        rows = [list(map(str, row)) for row in worst_confusions(report, LISTED)]
        yield from _table([["Truth", "Answer", "Pictures"], *rows], text_columns=2)


def _matrix(report: Report) -> Iterator[str]:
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


def _table(rows: list[list[str]], text_columns: int = 1) -> list[str]:
    return table(rows, right=range(text_columns, len(rows[0]))).split("\n") if rows else []
