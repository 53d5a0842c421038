"""Boxes that are known to be in pictures, from a COCO file or YOLO text files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.data.class_names import MAX_LABELS_BYTES
from kneron_mdl.data.folders import walk_pictures
from kneron_mdl.data.samples import Dataset, Sample

MAX_COCO_BYTES = 1 << 30
MAX_BOXES = 10_000  # in one picture


def read_coco(path: Path, folder: Path, encoding: str | None = None) -> Dataset:
    """The pictures and boxes of a COCO file. The pictures are looked for from `folder`."""
    text = read_text(path, MAX_COCO_BYTES, encoding)
    try:
        document = json.loads(text, object_hook=_without_outlines)
        categories = sorted((int(c["id"]), str(c["name"])) for c in document["categories"])
        samples = _coco_samples(document, categories, _coco_folders(path, folder))
    except KeyError as error:
        raise FormatError(f"{path} is not a sound COCO file: {error} is missing") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FormatError(f"{path} is not a sound COCO file: {error}") from error
    return Dataset(f"COCO labels in {path.name}", samples, categories)


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # most of a COCO file, and not needed
    return entry


def _coco_folders(path: Path, folder: Path) -> list[Path]:
    """Where pictures may be: annotations/instances_val2017.json goes with val2017."""
    split = path.stem.rpartition("_")[2]
    places = [folder, folder / "images", folder / split, folder / "images" / split]
    if folder.name == "annotations":
        places += _coco_folders(path, folder.parent)
    return [place for place in places if place.is_dir()] or [folder]


def _coco_samples(
    document: dict[str, Any], categories: list[tuple[int, str]], folders: list[Path]
) -> list[Sample]:
    classes = {category: index for index, (category, _) in enumerate(categories)}
    boxes: dict[Any, list[list[float]]] = {image["id"]: [] for image in document["images"]}
    if len(boxes) != len(document["images"]):
        raise ValueError("two images have the same id")
    for entry in document["annotations"]:
        if entry["image_id"] not in boxes or entry["category_id"] not in classes:
            raise ValueError(f"annotation {entry.get('id')} has an unknown image or category")
        x, y, width, height = map(float, entry["bbox"])
        area, crowd = float(entry.get("area", width * height)), bool(entry.get("iscrowd"))
        box = [classes[entry["category_id"]], x, y, width, height, area, crowd]
        boxes[entry["image_id"]].append(box)
        if not all(map(math.isfinite, box)) or len(boxes[entry["image_id"]]) > MAX_BOXES:
            raise ValueError(f"annotation {entry.get('id')} is not finite, or one too many")

    samples = []
    for image in sorted(document["images"], key=lambda image: image["id"]):
        name = str(image["file_name"]).replace("\\", "/")
        paths = [folder / name for folder in folders]
        path = next((path for path in paths if path.is_file()), paths[0])
        samples.append(Sample(name, path, boxes=boxes[image["id"]], id=image["id"]))
    return samples


def read_yolo(folder: Path, label_folder: Path | None = None) -> Dataset:
    """A picture's boxes are in a .txt file beside it, or in `labels` in place of `images`."""
    return Dataset("YOLO labels", _yolo_samples(folder, label_folder))


def _yolo_samples(folder: Path, label_folder: Path | None) -> Iterator[Sample]:
    pictures = labelled = 0
    for name, path in walk_pictures(folder):
        places = [path, _in_labels_folder(path.absolute())]
        if label_folder:
            places = [label_folder / name, label_folder / name.removeprefix("images/")]
        files = [file for place in places if (file := place.with_suffix(".txt")).is_file()]
        pictures, labelled = pictures + 1, labelled + bool(files)
        # A picture without a file shows nothing but background.
        yield Sample(name, path, boxes=_yolo_boxes(files[0]) if files else [], relative=True)
    if pictures and not labelled:
        raise InputError(
            f"no picture in {folder} has a YOLO .txt file, and there is no COCO .json file; "
            "name the labels with --annotations"
        )


def _in_labels_folder(path: Path) -> Path:
    parts = list(path.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _yolo_boxes(path: Path) -> list[list[float]]:
    boxes: list[list[float]] = []
    for number, line in enumerate(read_text(path, MAX_LABELS_BYTES).splitlines(), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
            if len(boxes) == MAX_BOXES or not index.is_integer() or index < 0:
                raise ValueError
            boxes.append([int(index), *_yolo_box(values), 0.0, False])
        except ValueError:
            raise FormatError(
                f"{path}, line {number}: expected a class and x, y, width, height between 0 and 1 "
                f"(at most {MAX_BOXES} lines), but found {line[:80]!r}"
            ) from None
    return boxes


def _yolo_box(values: list[float]) -> list[float]:
    """Left, top, width and height from a centre and a size, or from an outline's points."""
    if not all(-0.1 <= value <= 1.1 for value in values):
        raise ValueError
    if len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[0::2], values[1::2]
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = values
    return [x - width / 2, y - height / 2, width, height]
