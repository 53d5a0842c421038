"""manifest.json: the part of an extracted folder that people edit."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from kneron_mdl._support.guard import note_input
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.parser.model import Model
from kneron_mdl.parser.nef import Header, Nef
from kneron_mdl.parser.storage import read_file

MANIFEST = "manifest.json"
LOOSE_FILES = ("fw_info.bin", "all_models.bin")
KNE_FILE = "models.kne"
VERSION = 1
_MAX_BYTES = 2**24
_FILE_NAME = re.compile(r"(model_-?[0-9]+/)?\w+\.(bin|kne)", re.ASCII)
_FOLDER_NAME = re.compile(r"model_(-?[0-9]{1,10})")
_TYPE_NAMES = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class ModelEntry:
    """What the manifest says of one model."""

    original_id: int  # names the model's folder
    id: int
    name: str
    version: int

    def applied_to(self, model: Model, original: Model) -> Model:
        text = original.version_text if self.version == original.version else str(self.version)
        return replace(model, id=self.id, name=self.name, version=self.version, version_text=text)


@dataclass(frozen=True)
class Manifest:
    """A checked manifest.json."""

    kind: str
    target: str
    header: Header
    models: tuple[ModelEntry, ...]
    all_models_offset: int
    checksums: Mapping[str, int]  # of the files as they were extracted


def make_manifest(nef: Nef, checksums: Mapping[str, int]) -> bytes:
    """The manifest.json for a file whose extracted parts have these checksums."""
    content = {
        "manifest_version": VERSION,
        "kind": nef.kind,
        "target": nef.target,
        "header": asdict(nef.header),
        "models": [
            {"folder": f"model_{m.id}", "id": m.id, "name": m.name, "version": m.version}
            for m in nef.models
        ],
        "all_models_offset": nef.all_models_offset,
        "checksums": checksums,
    }
    return (json.dumps(content, indent=2) + "\n").encode()


def read_manifest(path: Path) -> Manifest:
    """Read a manifest.json, refusing what `extract` would not have written."""
    data = read_file(path)
    if len(data) > _MAX_BYTES:
        raise FormatError(f"{path} has {len(data)} bytes; the limit is {_MAX_BYTES}")
    try:
        return _manifest(json.loads(bytes(data), object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise FormatError(f"the key {key!r} stands twice in one object")
        content[key] = value
    return content


def _get(content: Any, key: str, kind: type) -> Any:
    value = content.get(key) if isinstance(content, dict) else None
    if type(value) is not kind:
        raise FormatError(f"{key!r} is missing or is not {_TYPE_NAMES[kind]}")
    return value


def _manifest(content: Any) -> Manifest:
    version = _get(content, "manifest_version", int)
    if version > VERSION:
        raise UnsupportedError(
            f"it has version {version}, and this kneron-mdl reads up to {VERSION}; upgrade it"
        )
    checksums = _get(content, "checksums", dict)
    for name in checksums:
        if not _FILE_NAME.fullmatch(name):
            raise FormatError(f"{name!r} is not a file that `extract` writes")
    return Manifest(
        kind=_get(content, "kind", str),
        target=_get(content, "target", str),
        header=_header(_get(content, "header", dict)),
        models=tuple(map(_entry, _get(content, "models", list))),
        all_models_offset=_get(content, "all_models_offset", int),
        checksums=checksums,
    )


def _header(content: dict[str, Any]) -> Header:
    version = _get(content, "schema_version", list)
    if [type(part) for part in version] != [int] * 3:
        raise FormatError("'schema_version' must be three whole numbers")
    defaults = asdict(Header())
    del defaults["schema_version"]
    values = {name: _get(content, name, type(default)) for name, default in defaults.items()}
    return Header(**values, schema_version=tuple(version))


def _entry(content: Any) -> ModelEntry:
    folder = _get(content, "folder", str)
    match = _FOLDER_NAME.fullmatch(folder)
    if not match:
        raise FormatError(f"{folder!r} is not a folder that `extract` writes")
    values = (_get(content, "id", int), _get(content, "name", str), _get(content, "version", int))
    return ModelEntry(int(match[1]), *values)


def refuse_unpacked_edits(folder: Path, nef: Nef) -> None:
    """Raise if `nef`, read from an extracted folder, lacks edits that were made there."""
    if not (folder / MANIFEST).is_file() or not any(folder.glob("model_*/*.bin")):
        return
    manifest = read_manifest(folder / MANIFEST)
    for name in manifest.checksums:
        note_input(folder / name)
    edited = [
        name
        for name, crc in manifest.checksums.items()
        if "/" in name and (folder / name).exists() and zlib.crc32(read_file(folder / name)) != crc
    ]
    listed = [(entry.original_id, entry.id, entry.version) for entry in manifest.models]
    is_as_extracted = zlib.crc32(nef.fw_info or nef.all_models) in manifest.checksums.values()
    if is_as_extracted and listed != [(model.id, model.id, model.version) for model in nef.models]:
        edited.append(MANIFEST)
    if edited:
        raise InputError(
            f"{folder / edited[0]} was edited, which only `pack` takes in; run "
            f"`kneron-mdl pack {folder} -o FILE` first, and use that file"
        )
