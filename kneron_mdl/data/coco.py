"""The boxes that a COCO file knows to be in pictures."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kneron_mdl._support.notices import Findings
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.cells import as_number
from kneron_mdl.data.listed_pictures import ListedPictures
from kneron_mdl.data.samples import MAX_BOXES, Dataset, Sample

MAX_COCO_BYTES = 1 << 30

_CROWD = {"0": False, "false": False, "none": False, "1": True, "true": True}


def read_coco(path: Path, folder: Path, encoding: str | None = None) -> Dataset:
    """The pictures and boxes of a COCO file. The pictures are looked for from `folder`."""
    text = read_text(path, MAX_COCO_BYTES, encoding)
    with _naming(path, ""):
        document = json.loads(text, object_hook=_without_outlines)
        categories = sorted((int(_key(c["id"])), str(c["name"])) for c in document["categories"])
        if any(category["name"] is None for category in document["categories"]):
            raise ValueError("a category has no name")
        if len(dict(categories)) != len(categories):
            raise ValueError("two categories have the same id")
        images = {_key(image["id"]): image for image in document["images"]}
        if len(images) != len(document["images"]):
            raise ValueError("two images have the same id")
        annotations = list(document["annotations"])

    classes = {category: index for index, (category, _) in enumerate(categories)}
    boxes: dict[str, list[list[float]]] = {key: [] for key in images}
    for position, entry in enumerate(annotations, 1):
        name = entry.get("id") if isinstance(entry, dict) else None
        with _naming(path, f"annotation {f'number {position}' if name is None else name}: "):
            if (own := boxes.get(_key(entry["image_id"]))) is None:
                raise ValueError(f"the image {entry['image_id']!r} is unknown")
            if len(own) == MAX_BOXES:
                raise ValueError(f"its image has more than {MAX_BOXES} boxes")
            own.append(_box(entry, classes))

    pictures, findings, samples = (
        ListedPictures([*_folders(path, folder), path.parent]),
        Findings(),
        [],
    )
    with _naming(path, "an image: "):
        # In the order of pycocotools, which decides between boxes with equal scores.
        for image in sorted(images.values(), key=lambda x: (isinstance(x["id"], str), x["id"])):
            name = str(image["file_name"]).replace("\\", "/")
            own, size = boxes[_key(image["id"])], _stated_size(image)
            samples.append(Sample(name, pictures.take(name), boxes=own, id=image["id"], size=size))
    pictures.note_unlisted(findings, path)
    findings.warn()
    return Dataset(f"COCO labels in {path.name}", samples, categories)


@contextmanager
def _naming(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise FormatError(f"{path} is not a sound COCO file: {place}{error} is missing") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(f"{path} is not a sound COCO file: {place}{error}") from error


def _key(value: Any) -> str:
    """Programs write one id as 3, 3.0 and "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # most of a COCO file, and not needed
    return entry


def _folders(path: Path, folder: Path) -> list[Path]:
    """Where pictures may be: annotations/instances_val2017.json goes with val2017."""
    split = path.stem.rpartition("_")[2]
    places = [folder, folder / "images", folder / split, folder / "images" / split, folder / "data"]
    if folder.name == "annotations":
        places += _folders(path, folder.parent)
    return places


def _box(entry: dict[str, Any], classes: dict[int, int]) -> list[float]:
    if (index := classes.get(int(_key(entry["category_id"])))) is None:
        raise ValueError(f"the category {entry['category_id']!r} is unknown")
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError("its bbox is not a list of x, y, width and height")
    x, y, width, height = map(float, entry["bbox"])
    area = float(entry.get("area") or width * height)
    if not all(map(math.isfinite, (x, y, width, height, area))) or min(width, height, area) < 0:
        raise ValueError(f"its bbox {entry['bbox']} is not finite, or has a negative size")
    if (crowd := _CROWD.get(_key(entry.get("iscrowd")).lower())) is None:
        raise ValueError("its iscrowd is neither 0 nor 1")
    return [index, x, y, width, height, area, crowd]


def _stated_size(image: dict[str, Any]) -> tuple[int, int] | None:
    width, height = as_number(image.get("width")), as_number(image.get("height"))
    return (width, height) if width and height else None
