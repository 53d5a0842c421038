"""The boxes that YOLO text files know to be in pictures."""

import os
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl._support.guard import file_identity
from kneron_mdl._support.notices import Findings, warn
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import Error, FormatError, InputError
from kneron_mdl.data.cells import as_number, is_comment, text_lines
from kneron_mdl.data.class_names import MAX_LABELS_BYTES, read_labels
from kneron_mdl.data.documents import parse_document
from kneron_mdl.data.folders import visible_names, walk_files, walk_pictures
from kneron_mdl.data.samples import BOX_SLACK, MAX_BOXES, Dataset, Sample

LONG_LINES = ("pose", "outline")

_PICTURE_FOLDERS = ("images", "jpegimages")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml")
_OTHER_TEXTS = ("classes", "labels", "names", "notes", "readme", "license", "train", "val", "test")
_OPEN_FOLDERS = 64  # whose listings are kept while a tree is walked
_PROBED_LINES, _PROBED_POINTS = 200, 200
_USUAL_SHARE = 0.9  # of the long lines must suit a reading; labels by people have their slips


class _Line(NamedTuple):
    place: str
    class_index: int
    values: list[float]


def read_yolo(
    folder: Path,
    label_folder: Path | None = None,
    encoding: str | None = None,
    long_lines: str | None = None,
) -> Dataset:
    """A picture's boxes are in a .txt file beside it, or in `labels` in place of `images`.

    `long_lines` says if lines of more than five numbers are a box with keypoints or an outline.
    """
    if long_lines not in (None, *LONG_LINES):
        raise InputError(f"long YOLO lines are {' or '.join(LONG_LINES)}, not {long_lines!r}")
    described = _describing_files(label_folder or folder)
    settings = next((path for path in described if path.suffix == ".yaml"), None)
    long_lines = long_lines or ("pose" if settings and _states_keypoints(settings) else None)
    samples = _samples(folder, label_folder, encoding, long_lines)
    return Dataset("YOLO labels", samples, class_names=_class_names(described, encoding))


def _describing_files(folder: Path) -> list[Path]:
    """They lie with the labels, or at the top of a data set such as `valid/images`."""
    folder = Path(os.path.abspath(folder))
    places = (folder, folder / "labels", *islice(folder.parents, 2))
    return [
        place / name for place in places for name in _NAME_FILES if os.path.isfile(place / name)
    ]


def _states_keypoints(path: Path) -> bool:
    try:
        text = read_text(path, MAX_LABELS_BYTES, errors="replace")
        return "kpt_shape" in parse_document(text, path.suffix)
    except (Error, TypeError):
        return False


def _class_names(files: list[Path], encoding: str | None) -> list[str]:
    """They only serve to check the model's, so a file that is unclear stops nothing."""
    try:
        return read_labels(files[0], encoding) if files else []
    except Error:
        return []


def _samples(
    folder: Path, label_folder: Path | None, encoding: str | None, long_lines: str | None
) -> Iterator[Sample]:
    def label_files() -> Iterator[Path]:
        return (files[0] for _, _, files in _with_files(folder, label_folder) if files)

    findings, used = Findings(), set[int | None]()
    is_labelled = any(label_files())
    for name, path, files in _with_files(folder, label_folder):
        if not is_labelled and label_folder:
            raise InputError(f"no picture in {folder} has a YOLO .txt file in {label_folder}")
        if not is_labelled:
            yield Sample(name, path)
            continue
        if not files:
            findings.note("picture(s) have no YOLO file and count as background", name)
        elif file_identity(files[0]) in used:
            findings.note("picture(s) share their YOLO file with another", name)
        used.update(map(file_identity, files))
        lines = list(_lines(files[0], encoding)) if files else []
        if long_lines is None and any(len(line.values) > 4 for line in lines):
            long_lines = _kind_of_long_lines(label_files(), encoding)
        boxes = [[line.class_index, *_box(line, long_lines), 0.0, False] for line in lines]
        yield Sample(name, path, boxes=boxes, relative=True, place=str(files[0]) if files else name)

    for root in [label_folder] if label_folder else [folder, _in_labels_folder(folder)]:
        for name, file in walk_files(root, {".txt"}) if os.path.isdir(root) else ():
            is_other = file.stem.lower().startswith(_OTHER_TEXTS) and not _holds_boxes(file)
            if file_identity(file) not in used and not is_other:
                used.add(file_identity(file))
                findings.note("YOLO file(s) belong to no picture and are left out", name)
    findings.warn()


def _with_files(folder: Path, label_folder: Path | None) -> Iterator[tuple[str, Path, list[Path]]]:
    """The name and path of each picture, with the copies of its label file."""
    listing, beside = (
        lru_cache(_OPEN_FOLDERS)(_entries),
        lru_cache(_OPEN_FOLDERS)(_in_labels_folder),
    )
    for name, path in walk_pictures(folder):
        places = [path.parent, beside(path.parent)]
        if label_folder:
            places = [(label_folder / each).parent for each in (name, name.removeprefix("images/"))]
        files = [
            place / entry
            for place in dict.fromkeys(places)
            for stem in (path.stem, path.name)
            if (entry := _text_file(stem, listing(place)))
        ]
        if len(files) > 1 and len({file.read_bytes() for file in files}) > 1:
            listed = " and ".join(map(str, files))
            raise InputError(f"{name} has labels in both {listed}; choose with --annotations")
        yield name, path, files


def _entries(folder: Path) -> dict[str, str]:
    """The .txt files of a folder, by their stems as they are and as other systems compare them."""
    names = visible_names(folder) if os.path.isdir(folder) else []
    stems = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    return {_loosely(stem): name for stem, name in stems.items()} | stems


def _text_file(stem: str, entries: dict[str, str]) -> str | None:
    return entries.get(stem) or entries.get(_loosely(stem))


def _loosely(stem: str) -> str:
    return "/" + unicodedata.normalize("NFC", stem).casefold()  # no real stem has a slash


def _in_labels_folder(path: Path) -> Path:
    parts = Path(os.path.abspath(path)).parts
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() in _PICTURE_FOLDERS:
            choices = [Path(*parts[:depth], name) for name in ("labels", "Labels", "LABELS")]
            return next(filter(os.path.isdir, choices), choices[0]).joinpath(*parts[depth + 1 :])
    return path


def _holds_boxes(path: Path) -> bool:
    try:
        return any(_lines(path, None))
    except Error:
        return False


def _lines(path: Path, encoding: str | None) -> Iterator[_Line]:
    count = 0
    for number, line in enumerate(text_lines(read_text(path, MAX_LABELS_BYTES, encoding)), 1):
        if not line.strip() or is_comment(line):
            continue
        place, count = f"{path}, line {number}", count + 1
        if count > MAX_BOXES:
            raise FormatError(f"{place}: a picture may have {MAX_BOXES} boxes at most")
        # Between spaces a comma is a decimal one; without any it parts the numbers.
        words = line.split() if len(line.split()) > 1 else line.split(";" if ";" in line else ",")
        try:
            index, values = as_number(_decimal(words[0])), list(map(_decimal, words[1:]))
        except ValueError:
            index, values = None, []
        if index is None or len(values) < 4:
            raise _unexpected(place, line)
        yield _Line(place, index, values)


def _decimal(word: str) -> float:
    return float(word.rstrip(",").replace(",", "."))


def _unexpected(place: str, found: object) -> FormatError:
    return FormatError(
        f"{place}: expected a class and x, y, width, height between 0 and 1, "
        f"but found {str(found)[:80]!r}"
    )


def _box(line: _Line, long_lines: str | None) -> list[float]:
    """Left, top, width and height from a centre and a size, or from an outline's points."""
    values = line.values
    if len(values) == 5:
        raise FormatError(
            f"{line.place} has a sixth number, as a detector's results with their scores do; "
            "labels have five"
        )
    if long_lines == "pose":
        values = values[:4]
    if len(values) % 2 or not all(-BOX_SLACK <= value <= 1 + BOX_SLACK for value in values):
        raise _unexpected(line.place, line.values)
    if len(values) > 4:
        xs, ys = values[0::2], values[1::2]
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = values
    if min(width, height) < 0:
        raise _unexpected(line.place, values)
    return [x - width / 2, y - height / 2, width, height]


def _kind_of_long_lines(files: Iterator[Path], encoding: str | None) -> str:
    """Poses and outlines look alike. It counts as known only if just one reading makes sense."""
    long = (line for file in files for line in _lines(file, encoding) if len(line.values) > 4)
    lines = list(islice(long, _PROBED_LINES))
    lengths = {len(line.values) for line in lines}
    if len(lengths) > 1:
        return "pose" if all(_has_visibilities(line.values[4:]) for line in lines) else "outline"
    if max(lengths) > 3 * _PROBED_POINTS or lengths == {5}:
        return "outline"
    fitting = [
        kind
        for kind, fits in (("pose", _is_pose), ("outline", _is_outline))
        if np.mean([fits(np.array(line.values)) for line in lines]) >= _USUAL_SHARE
    ]
    if len(fitting) != 1:
        raise FormatError(
            f"{lines[0].place}: its {max(lengths)} numbers may be a box with keypoints or an "
            "outline; say which with --yolo-lines pose or --yolo-lines outline"
        )
    if fitting == ["outline"]:  # keypoints outside their box may form one too
        warn(
            f"{lines[0].place}: its {max(lengths)} numbers are taken for an outline; "
            "settle that with --yolo-lines outline or --yolo-lines pose"
        )
    return fitting[0]


def _has_visibilities(keypoints: ArrayLike) -> bool:
    """Triples of x, y, and 0, 1 or 2."""
    values = np.asarray(keypoints)
    return len(values) % 3 == 0 and bool(np.isin(values[2::3], (0, 1, 2)).all())


def _is_pose(values: np.ndarray) -> bool:
    """A box, then triples that end in a visibility, or points that lie in that box."""
    centre, size, rest = values[:2], values[2:4], values[4:]
    if _has_visibilities(rest) or len(rest) % 6 == 3:  # an outline's count is even
        return True
    if len(rest) % 2 or (abs(centre - 0.5) + size / 2 > 0.5 + BOX_SLACK).any():
        return False
    points = rest.reshape(-1, 2)
    points = points[(points > 0).any(axis=1)]  # an unseen one is at 0, 0
    return bool((abs(points - centre) <= size / 2 * (1 + 2 * BOX_SLACK)).all())


def _is_outline(values: np.ndarray) -> bool:
    """Points in the picture that enclose an area, with no edge crossing another."""
    if len(values) % 2 or not (abs(values - 0.5) <= 0.5 + BOX_SLACK).all():
        return False
    starts = values[0::2] + 1j * values[1::2]
    ends = np.roll(starts, -1)
    # For each edge, the sides on which the two ends of each other edge lie.
    sides = [((x - starts[:, None]) * (ends - starts).conj()[:, None]).imag for x in (starts, ends)]
    straddles = sides[0] * sides[1] < -1e-12
    return abs((starts.conj() * ends).imag.sum()) > 1e-9 and not (straddles & straddles.T).any()
