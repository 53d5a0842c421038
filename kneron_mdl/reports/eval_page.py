"""An evaluation as one self-contained HTML page, without scripts."""

import base64
import html
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import printable
from kneron_mdl.core.errors import Error
from kneron_mdl.reports.eval_figures import class_name, headline, percent, worst_confusions

Report = dict[str, Any]

_MATRIX_CLASSES = 24
_THUMBNAIL = (160, 160)
_PLOT_WIDTH, _PLOT_HEIGHT = 400, 220
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(report: Report, model_name: str) -> str:
    style = resources.files(__package__).joinpath("eval_page.css").read_text("utf-8")
    model = report["model"]
    facts = (
        f"Model {model['id']} for {model['target']} on {model['device']}",
        f"{report['pictures']:,} pictures, {report['data']}",
        dram_formats.Preprocessing(**report["preprocessing"]),
    )
    cards = (f"<div><b>{value}</b>{title}</div>" for title, value in headline(report))
    body = _detection(report) if report["task"] == "detection" else _classification(report)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Evaluation of {_text(model_name)}</title><style>{style}</style>"
        f"<h1>Evaluation of {_text(model_name)}</h1><p>{' &middot; '.join(map(_text, facts))}</p>"
        f'<div class="cards">{"".join(cards)}</div>'
        f"<main>{''.join([*body, *_common(report)])}</main></html>\n"
    )


def _classification(report: Report) -> Iterator[str]:
    if not report["labelled"]:
        common = sorted(report["classes"], key=lambda row: -row["predicted"])
        rows = [
            (class_name(row), row["predicted"], row["predicted"] / report["pictures"])
            for row in common
        ]
        yield _section("Answers", _table(("Class", "Pictures", "Share"), rows))
        return
    yield _section("Confusion matrix", _matrix(report), len(report["classes"]) > 10)
    yield _section("Confidence of the answers", _histogram(report["confidence"]))
    known = sorted((row for row in report["classes"] if row["pictures"]), key=lambda r: r["top1"])
    table = [(class_name(row), row["pictures"], row["top1"], row["top5"]) for row in known]
    yield _section("Classes, weakest first", _table(("Class", "Pictures", "Top-1", "Top-5"), table))
    if report["mistakes"]:
        confusions = _table(("Truth", "Answer", "Pictures"), worst_confusions(report, 100))
        yield _section("Commonest confusions", confusions)
        yield _section("Most confident mistakes", _gallery(report), wide=True)


def _detection(report: Report) -> Iterator[str]:
    yield _section("Precision against recall", _curves(report["precision_by_recall"]))
    known = sorted(report["classes"], key=lambda row: row["ap"])
    rows = [(class_name(row), row["boxes"], row["ap"], row["ap50"]) for row in known]
    yield _section("Classes, weakest first", _table(("Class", "Boxes", "AP", "AP50"), rows))
    sizes = [(s, report[f"map_{s}"], report[f"recall_{s}"]) for s in ("small", "medium", "large")]
    yield _section("By size of the object", _table(("Size", "mAP", "Recall"), sizes))


def _common(report: Report) -> Iterator[str]:
    if "float" in report:
        rows = [
            (row["name"], row["snr_db"] and f"{row['snr_db']:.1f} dB", f"{row['max_error']:.3g}")
            for row in report["float"]["outputs"]
        ]
        table = _table(("Output", "Signal to noise", "Largest error"), rows)
        yield _section("Against the float model", table)
    if report["unreadable"]:
        table = _table(("Picture", "Cause"), (entry.values() for entry in report["unreadable"]))
        yield _section(f"{report['unreadable_count']} unreadable picture(s)", table)


def _text(value: object) -> str:
    return html.escape(printable(value))


def _section(title: str, content: str, wide: bool = False) -> str:
    return f'<section class="{"wide" * wide}"><h2>{title}</h2>{content}</section>'


def _table(titles: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _cell(value: object) -> str:
    """A float is a share, and gets a bar."""
    if isinstance(value, float):
        return f'<td class="bar" style="--share:{100 * value:.0f}%">{percent(value)}</td>'
    return f"<td>{'-' if value is None else _text(value)}</td>"


def _matrix(report: Report) -> str:
    counts = {(truth, answer): count for truth, answer, count in report["confusion"]}
    involved: Counter[int] = Counter()
    for (truth, answer), count in counts.items():
        involved.update(dict.fromkeys({truth, answer}, count * (truth != answer)))
    chosen = {index for index, _ in involved.most_common(_MATRIX_CLASSES)}
    shown = [row for row in report["classes"] if row["class"] in chosen]
    head = "".join(f'<th title="{_text(class_name(row))}">{row["class"]}</th>' for row in shown)
    lines = [f"<tr><th></th>{head}</tr>"]
    for row in (row for row in shown if row["pictures"]):
        cells = []
        for column in shown:
            count = counts.get((row["class"], column["class"]), 0)
            kind, depth = "right" if row is column else "wrong", (count / row["pictures"]) ** 0.5
            cells.append(f'<td class="{kind}" style="--depth:{depth:.2f}">{count or ""}</td>')
        lines.append(f"<tr><th>{_text(class_name(row))}</th>{''.join(cells)}</tr>")
    note = "Rows are the truth, columns the answer."
    if len(involved) > len(shown):
        note += f" These are the {len(shown)} most confused of {len(involved)} classes."
    return f'<p>{note}</p><table class="matrix">{"".join(lines)}</table>'


def _plot(marks: Iterable[str], top: float, x_title: str, legend: dict[str, str]) -> str:
    """Axes from 0 to 1 across and from 0 to `top` upwards."""
    parts = []
    for step in range(5):
        x, y = _PLOT_WIDTH * step / 4, _PLOT_HEIGHT * (1 - step / 4)
        parts.append(f'<path class="grid" d="M0 {y}h{_PLOT_WIDTH}"/>')
        parts.append(f'<text x="-6" y="{y + 4}" text-anchor="end">{top * step / 4:g}</text>')
        parts.append(f'<text x="{x}" y="{_PLOT_HEIGHT + 16}">{step / 4:g}</text>')
    parts.append(f'<text x="{_PLOT_WIDTH / 2}" y="{_PLOT_HEIGHT + 34}">{x_title}</text>')
    keys = "".join(f'<span class="key {kind}">{title}</span>' for kind, title in legend.items())
    box = f"-48 -10 {_PLOT_WIDTH + 64} {_PLOT_HEIGHT + 52}"
    return f'<p>{keys}</p><svg viewBox="{box}" role="img">{"".join([*parts, *marks])}</svg>'


def _histogram(confidence: dict[str, list[int]]) -> str:
    top = -(-max(max(counts) for counts in confidence.values()) // 4) * 4
    marks = []
    for side, (kind, counts) in enumerate(confidence.items()):
        slot = _PLOT_WIDTH / len(counts)
        for index, count in enumerate(counts):
            x, height = slot * (index + 0.1 + 0.4 * side), _PLOT_HEIGHT * count / top
            marks.append(
                f'<rect class="{kind}" x="{x:.1f}" y="{_PLOT_HEIGHT - height:.1f}" '
                f'width="{0.4 * slot:.1f}" height="{height:.1f}"><title>{count}</title></rect>'
            )
    legend = {"right": "right answers", "wrong": "wrong answers"}
    return _plot(marks, top, "probability of the top class", legend)


def _curves(curves: dict[str, list[float]]) -> str:
    marks, legend = [], {}
    for kind, (overlap, values) in zip(("right", "third", "wrong"), curves.items(), strict=False):
        points = " ".join(
            f"{_PLOT_WIDTH * index / (len(values) - 1):.1f},{_PLOT_HEIGHT * (1 - value):.1f}"
            for index, value in enumerate(values)
        )
        marks.append(f'<polyline class="{kind}" points="{points}"/>')
        legend[kind] = f"IoU {overlap}"
    return _plot(marks, 1, "recall", legend)


def _gallery(report: Report) -> str:
    names = {row["class"]: _text(class_name(row)) for row in report["classes"]}
    figures = (
        f"<figure>{_thumbnail(mistake['path'])}<figcaption><b>{names[mistake['predicted']]}</b> "
        f"{mistake['confidence']:.0%}<br>truth: {names[mistake['truth']]}"
        f"<small>{_text(mistake['picture'])}</small></figcaption></figure>"
        for mistake in report["mistakes"]
    )
    return f'<div class="gallery">{"".join(figures)}</div>'


def _thumbnail(path: str) -> str:
    from PIL import Image

    try:
        image = Image.fromarray(dram_formats.read_picture(path))
    except Error:
        return ""  # it has changed since it was scored
    image.thumbnail(_THUMBNAIL)
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return (
        f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}">'
    )
