"""Finding the pictures that a table or a COCO file lists, and those that it does not."""

import os
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path

from kneron_mdl._support.guard import file_identity, note_input
from kneron_mdl._support.notices import Findings
from kneron_mdl.data.cells import as_number
from kneron_mdl.data.folders import walk_pictures
from kneron_mdl.data.pictures import PICTURE_SUFFIXES, has_picture_suffix

_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".PNG")
_OMITTED_SUFFIXES = (*_USUAL_SUFFIXES, *sorted(PICTURE_SUFFIXES.difference(_USUAL_SUFFIXES)))
_REMEMBERED_NAMES = 1024  # a table is probed cell by cell, and most cells repeat


class ListedPictures:
    """Looks for each name in `folders`, in their order."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [*filter(os.path.isdir, dict.fromkeys(folders))] or folders
        self._listed: set[int] = set()
        self._parents: set[str] = set()
        self.find = lru_cache(_REMEMBERED_NAMES)(self._find)

    def _find(self, name: str) -> Path | None:
        """The file that a name stands for, with or without its ending."""
        written, name = name, name.replace("\\", "/")
        if not name or "\0" in name:
            return None
        # macOS stores an accent apart from its letter, and a list may come from another system.
        spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        spellings.append(name.removeprefix("'"))  # which keeps a spreadsheet from computing it
        spellings.append(written)  # outside Windows, a backslash may be part of a name
        if not name.isdecimal() and (number := as_number(name)) is not None:
            spellings.append(str(number))  # a column of ids that was saved as 1.0, 2.0, ...
        suffixes = ("",) if has_picture_suffix(name) else _OMITTED_SUFFIXES
        for spelling, folder, suffix in product(dict.fromkeys(spellings), self._folders, suffixes):
            if os.path.isfile(path := os.path.join(folder, spelling + suffix)):
                return Path(path)
        return None

    def take(self, name: str) -> Path:
        """The file of a listed picture, or where it should be."""
        paths = [folder / name.replace("\\", "/") for folder in self._folders]
        path = self.find(name) or next(filter(os.path.isfile, paths), paths[0])
        if identity := file_identity(path):
            note_input(path)
            self._listed.add(identity)
            self._parents.add(os.path.abspath(path.parent))
        return path

    def note_unlisted(self, findings: Findings, listing: Path, root: Path | None = None) -> None:
        """Note the other pictures in `root`, or else in the folders that hold listed ones."""
        roots = [root] if root else _outermost(self._parents)
        for folder in roots:
            for name, path in walk_pictures(folder):
                if file_identity(path) not in self._listed:
                    findings.note(f"picture(s) are not in {listing.name} and are left out", name)


def _outermost(folders: set[str]) -> list[Path]:
    paths = set(map(Path, folders))
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
