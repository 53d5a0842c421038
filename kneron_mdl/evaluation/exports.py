"""The files that a run leaves in its output folder."""

import csv
import hashlib
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from kneron_mdl._support.files import fitting_name
from kneron_mdl.data.class_names import label_of
from kneron_mdl.data.label_table import PREDICTION_COLUMNS
from kneron_mdl.data.samples import Sample
from kneron_mdl.evaluation.ground_truth import frame_conflict, in_stated_size
from kneron_mdl.evaluation.scorer import Record

Results = Iterable[tuple[Sample, Record]]


def raw_outputs_path(folder: Path, sample: Sample) -> Path:
    """Under `outputs`, by the picture's own name unless that would lead out of the folder."""
    name = PureWindowsPath(sample.name)  # both kinds of slash count
    *parents, last = name.parts
    if name.anchor or any(not part.strip(". ") or ":" in part for part in name.parts):
        digest = hashlib.sha256(ascii(sample.name).encode()).hexdigest()[:16]
        parents, last = [], f"{digest}-{name.name.replace(':', '_')}"
    elif "\\" in sample.name:  # a letter like any other, unless on Windows
        *parents, last = Path(sample.name).parts
    return folder.joinpath("outputs", *parents, fitting_name(last, ".npz"))


def write_predictions(stream: BinaryIO, results: Results, labels: Sequence[str]) -> None:
    """One row a picture. The byte order mark makes spreadsheets read it as UTF-8."""
    text = io.TextIOWrapper(stream, "utf-8-sig", "backslashreplace", newline="")
    table = csv.writer(text)
    table.writerow(PREDICTION_COLUMNS)
    for sample, record in results:
        row = [_as_text(sample.name), _as_text(sample.label or "")]
        if "error" in record:
            table.writerow([*row, "", "", "", "", _as_text(record["error"])])
            continue
        best, confidence = record["found"][0]
        top5 = " ".join(str(index) for index, _ in record["found"])
        table.writerow(
            [*row, best, _as_text(label_of(best, labels)), f"{confidence:.6f}", top5, ""]
        )
    text.detach()


def write_detections(stream: BinaryIO, results: Results, category_ids: Mapping[int, int]) -> None:
    """The COCO results format, which pycocotools loads."""
    separator = b"["
    for sample, record in results:
        if "error" in record or frame_conflict(sample, record["size"]):
            continue
        found = in_stated_size(record["found"], sample, record["size"])
        for index, score, left, top, right, bottom in found:
            if index in category_ids:
                entry = {
                    "image_id": sample.name if sample.id is None else sample.id,
                    "category_id": category_ids[index],
                    "bbox": [left, top, right - left, bottom - top],
                    "score": score,
                }
                stream.write(separator + json.dumps(entry).encode())
                separator = b",\n"
    stream.write(b"[]\n" if separator == b"[" else b"]\n")


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
