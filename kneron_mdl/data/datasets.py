"""Recognising how a data set is laid out."""

from dataclasses import replace
from itertools import starmap
from pathlib import Path

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.box_labels import read_coco, read_yolo
from kneron_mdl.data.folders import walk_classes
from kneron_mdl.data.label_table import names_pictures, read_table
from kneron_mdl.data.pictures import has_picture_suffix
from kneron_mdl.data.samples import Dataset, Sample

RESULT_FILES = ("predictions.csv", "detections.json", "report.json")  # `eval --out` writes them


def open_dataset(
    data: PathLike,
    annotations: PathLike | None = None,
    *,
    boxes: bool = False,
    label_column: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """A folder of pictures, or the table or COCO file that lists them.

    Classes come from a table or from subfolders; `boxes` come from COCO or YOLO labels.
    """
    folder, listing = Path(data), Path(annotations) if annotations else None
    for path in filter(None, (folder, listing)):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    if not folder.is_dir():
        if listing or has_picture_suffix(folder.name):
            raise InputError(f"{folder} is not a folder of pictures")
        folder, listing = folder.parent, folder
    listing = listing or _find_listing(folder, boxes, encoding)
    dataset = _read(folder, listing, boxes, label_column, encoding)
    return replace(dataset, files=(folder, listing) if listing else (folder,))


def _read(
    folder: Path, listing: Path | None, boxes: bool, label_column: str | None, encoding: str | None
) -> Dataset:
    if boxes:
        if listing and not listing.is_dir():
            return read_coco(listing, folder, encoding)
        return read_yolo(folder, listing)
    if listing is None:
        return Dataset("class folders", starmap(Sample, walk_classes(folder)))
    if listing.is_dir() or listing.suffix.lower() == ".json":
        raise InputError(f"{listing} would hold boxes; say how to decode the model's with --post")
    if listing.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{listing} is a workbook; save its sheet as CSV")
    return Dataset(f"labels in {listing.name}", read_table(listing, folder, label_column, encoding))


def _find_listing(folder: Path, boxes: bool, encoding: str | None) -> Path | None:
    patterns = ("*.json", "annotations/*.json") if boxes else ("*.csv", "*.tsv")
    found = sorted(
        path
        for pattern in patterns
        for path in folder.glob(pattern)
        if not path.name.startswith((".", "~$")) and path.name not in RESULT_FILES
    )
    if boxes and (folder / "labels").is_dir():
        found = [path for path in found if path.name != "notes.json"]  # Label Studio's, for YOLO
    elif not boxes:
        tables, found = found, [path for path in found if names_pictures(path, folder, encoding)]
        if tables and not found:
            warn(f"{tables[0]} has no row with a picture and a label, and is not used")
    if len(found) > 1:
        names = " or ".join(path.name for path in found[:5])
        raise InputError(f"the labels could be in {names}; choose with --annotations")
    return found[0] if found else None
