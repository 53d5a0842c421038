"""The pictures of a data set, and what is known to be in them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_BOXES = 10_000  # in one picture
BOX_SLACK = 0.1  # of the picture: tools let a box stand out a little


@dataclass(frozen=True)
class Sample:
    """One picture and what is known to be in it."""

    name: str  # unique in its data set
    path: Path
    label: str | None = None  # classification
    boxes: Sequence[Sequence[float]] | None = None  # class, x, y, width, height, area, crowd
    relative: bool = False  # the boxes are in fractions of the picture, and lack their area
    id: int | str | None = None  # in a COCO file
    size: Sequence[int] | None = None  # the width and height that the boxes were drawn on
    place: str | None = None  # where the label stands, for messages


@dataclass(frozen=True)
class Dataset:
    """Samples that are read as they are iterated, once."""

    description: str
    samples: Iterable[Sample]
    categories: Sequence[tuple[int, str]] = ()  # detection: id and name of each class of `boxes`
    files: tuple[Path, ...] = ()  # the folder and the list that it was read from
    class_names: Sequence[str] = ()  # its own, where it labels boxes by number
