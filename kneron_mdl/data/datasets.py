"""Recognising how a data set is laid out."""

import os
import re
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.text import decode_text, read_text
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.coco import MAX_COCO_BYTES, read_coco
from kneron_mdl.data.folders import visible_names, walk_classes, walk_pictures
from kneron_mdl.data.label_table import LabelTable
from kneron_mdl.data.pictures import has_picture_suffix
from kneron_mdl.data.samples import Dataset, Sample
from kneron_mdl.data.yolo import read_yolo

RESULT_FILES = ("predictions.csv", "detections.json", "report.json")  # `eval --out` writes them

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_OTHER_LISTS = (".txt", ".json", ".jsonl")
_PROBED_LISTS, _PROBED_BYTES = 100, 4096


def open_dataset(
    data: PathLike,
    annotations: PathLike | None = None,
    *,
    boxes: bool = False,
    label_column: str | None = None,
    picture_column: str | None = None,
    yolo_lines: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """A folder of pictures, or the table or COCO file that lists them.

    Args:
        data: The folder, the table or the COCO file.
        annotations: A table, a COCO file or a folder of YOLO files that lies elsewhere.
        boxes: Read COCO or YOLO labels. Otherwise classes come from a table or from subfolders.
        label_column: The title or the position, from 1, of a table's column of labels.
        picture_column: The same for its column of pictures.
        yolo_lines: "pose" or "outline", for YOLO lines with more than five numbers.
        encoding: Of label files that are not Unicode.
    """
    folder, listing = Path(data), Path(annotations) if annotations else None
    for path in filter(None, (folder, listing)):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    whole_folder = folder.is_dir()
    if not whole_folder:
        if listing or has_picture_suffix(folder.name):
            raise InputError(f"{folder} is not a folder of pictures")
        folder, listing = folder.parent, folder
    listing = listing or (_find_coco(folder) if boxes else _find_table(folder, encoding))
    if boxes and listing and not listing.is_dir():
        if listing.suffix.lower() in (".yaml", ".yml", ".txt", ".csv", ".xml"):
            raise InputError(f"{listing} is no COCO .json file; for YOLO labels, name the folder")
        dataset = read_coco(listing, folder, encoding)
    elif boxes:
        dataset = read_yolo(folder, listing, encoding, yolo_lines)
    elif listing:
        table = _open_table(listing, folder, encoding)
        samples = table.samples(picture_column, label_column, whole_folder)
        dataset = Dataset(f"labels in {listing.name}", samples)
    elif label_column or picture_column:
        raise InputError(
            f"{folder} holds no table to take a column from; name it with --annotations"
        )
    else:
        dataset = Dataset("class folders", starmap(Sample, walk_classes(folder)))
    return replace(dataset, files=(folder, listing) if listing else (folder,))


def unlabelled_pictures(folder: PathLike) -> Dataset:
    """The pictures in and below a folder, whatever labels lie there."""
    samples = starmap(Sample, walk_pictures(Path(folder)))
    return Dataset("no labels", samples, files=(Path(folder),))


def _open_table(path: Path, folder: Path, encoding: str | None) -> LabelTable:
    if path.is_dir() or path.suffix.lower() == ".json":
        raise InputError(f"{path} would hold boxes; say how to decode the model's with --post")
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    return LabelTable(path, folder, encoding)


def _find_coco(folder: Path) -> Path | None:
    found = _files(folder, (".json",)) + _files(folder / "annotations", (".json",))
    has_yolo_folder = (folder / "labels").is_dir()
    if has_yolo_folder or len(found) > 1:  # some may hold class names or a tool's notes
        found = list(filter(_lists_annotations, found)) or ([] if has_yolo_folder else found)
    return _only(found)


def _lists_annotations(path: Path) -> bool:
    return '"annotations"' in read_text(path, MAX_COCO_BYTES, errors="replace")


def _find_table(folder: Path, encoding: str | None) -> Path | None:
    tables = _files(folder, (".csv", ".tsv"))
    found = [path for path in tables if LabelTable(path, folder, encoding).names_pictures]
    if not found:
        for path in tables:
            warn(f"{path} has no row with a picture and a label, and is not used")
        for path in _files(folder, _WORKBOOKS):
            warn(f"{path} is not used; if it holds the labels, save its sheet as CSV")
        for path in filter(_mentions_a_picture, _files(folder, _OTHER_LISTS)[:_PROBED_LISTS]):
            warn(f"{path} is not used; if it holds the labels, give a table with --annotations")
            break
    return _only(found)


def _mentions_a_picture(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as stream:
        start = decode_text(stream.read(_PROBED_BYTES), errors="replace")
    return any(map(has_picture_suffix, re.findall(r"[\w.]+", start)))


def _files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    names = visible_names(folder) if folder.is_dir() else []
    return [
        folder / name
        for name in names
        if name.lower().endswith(suffixes)
        and not name.startswith("~$")
        and name not in RESULT_FILES
    ]


def _only(found: list[Path]) -> Path | None:
    if len(found) > 1:
        names = " or ".join(path.name for path in found[:5])
        raise InputError(f"the labels could be in {names}; choose with --annotations")
    return found[0] if found else None
