"""The one walk through a user's folders, so that every command sees the same files."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from kneron_mdl._support.guard import note_input
from kneron_mdl._support.notices import Findings, warn
from kneron_mdl._support.sniffing import HEAD_BYTES, sniff
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.pictures import PICTURE_SUFFIXES

MAX_DEPTH = 32

_OTHER_PICTURES = {".heic", ".heif", ".jp2", ".jxl", ".dng", ".cr2", ".arw", ".tga", ".exr", ".dcm"}
_COMPANIONS = {".txt", ".xml", ".json", ".npy", ".npz"}  # may be as many as the pictures


def walk_files(folder: Path, suffixes: Collection[str]) -> Iterator[tuple[str, Path]]:
    """(relative name, path) of each file in a tree with one of these endings, in any case."""
    for name, path in _walk(folder):
        if path.suffix.lower() in suffixes:
            note_input(path)
            yield name, path


def _walk(folder: Path) -> Iterator[tuple[str, Path]]:
    """(relative name, path) of each file in a tree.

    The order is that of the names. Links are followed and hidden files are passed over. A
    subfolder that cannot be listed gives a warning.
    """

    def walk(parent: Path, prefix: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
        if len(ancestors) > MAX_DEPTH:
            raise InputError(f"{parent} lies more than {MAX_DEPTH} folders deep")
        try:
            names = visible_names(parent)
        except InputError as error:
            if not prefix:
                raise
            warn(f"{error}; what it holds is left out")
            return
        for name in names:
            path = parent / name
            if os.path.isdir(path):
                real = os.path.realpath(path)
                if real not in ancestors:
                    yield from walk(path, f"{prefix}{name}/", (*ancestors, real))
            else:
                yield prefix + name, path

    return walk(folder, "", (os.path.realpath(folder),))


def walk_pictures(folder: Path) -> Iterator[tuple[str, Path]]:
    """(relative name, path) of each picture in a tree. Warns of what only seems to be one."""
    findings = Findings()
    for name, path in _walk(folder):
        suffix = path.suffix.lower()
        if suffix in PICTURE_SUFFIXES:
            note_input(path)
            yield name, path
        elif suffix in _OTHER_PICTURES:
            findings.note("picture(s) are left out, as their format cannot be read", name)
        elif suffix not in _COMPANIONS:
            if not os.path.exists(path):
                findings.note("link(s) lead nowhere and are left out", name)
            elif _begins_like_a_picture(path):
                findings.note(
                    "picture(s) are left out, as their names lack an ending like .jpg", name
                )
    findings.warn()


def _begins_like_a_picture(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError), path.open("rb") as stream:
            kind = sniff(stream.read(HEAD_BYTES))
            return kind is not None and kind.name in ("picture", "tiff", "heic")
    return False


def visible_names(folder: Path) -> list[str]:
    """The sorted names in one folder, without hidden files and the leftovers of macOS archives."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
    return sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """The pictures of each subfolder, by its name, in sorted order. A class may have none."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; it needs one subfolder for each class")
    names = [name for name in visible_names(folder) if os.path.isdir(folder / name)]
    classes: dict[str, list[Path]] = {name: [] for name in names}
    for _, path, label in walk_classes(folder):
        if label is not None:
            classes[label].append(path)
    return classes


def walk_classes(folder: Path) -> Iterator[tuple[str, Path, str | None]]:
    """As `walk_pictures`, with the name of each picture's class folder, if it has one."""
    first_loose = ""
    loose_count = filed_count = 0
    for name, path in walk_pictures(folder):
        label, in_subfolder, _ = name.partition("/")
        if in_subfolder:
            filed_count += 1
        else:
            loose_count += 1
            first_loose = first_loose or name
        yield name, path, label if in_subfolder else None
    if loose_count and filed_count:
        warn(
            f"{loose_count} picture(s) lie outside the class folders and count for no class; "
            f"the first is {first_loose}"
        )
