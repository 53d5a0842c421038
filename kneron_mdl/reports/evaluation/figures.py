"""The figures of an evaluation that both the text and the page show."""

from typing import Any

Report = dict[str, Any]  # as `evaluate` returns it

_CLASSIFICATION = {"top1": "Top-1", "top5": "Top-5"}
_DETECTION = {"map": "mAP 0.50:0.95", "map50": "mAP 0.50", "map75": "mAP 0.75", "recall": "Recall"}
_NAME_LENGTH = 32


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}%"


def decibels(ratio: float | None) -> str:
    return "none" if ratio is None else f"{ratio:.1f} dB"


def class_name(row: dict[str, Any]) -> str:
    name = row["name"]
    short = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 3] + "..."
    return f"{row['class']} {short}".strip()


def headline(report: Report) -> list[tuple[str, str]]:
    is_detection = report["task"] == "detection"
    titles = _DETECTION if is_detection else _CLASSIFICATION
    figures = [(title, report[key]) for key, title in titles.items()]
    if against := report.get("float"):
        figures += [(f"{title}, float", against.get(key)) for key, title in titles.items()]
        figures.append(
            ("Box agreement" if is_detection else "Top-1 agreement", against["agreement"])
        )
    return [(title, percent(share)) for title, share in figures if share is not None]


def worst_confusions(report: Report, count: int) -> list[tuple[str, str, int]]:
    names = {row["class"]: class_name(row) for row in report["classes"]}
    wrong = sorted(
        (cell for cell in report["confusion"] if cell[0] != cell[1]), key=lambda c: -c[2]
    )
    return [(names[truth], names[answer], pictures) for truth, answer, pictures in wrong[:count]]
