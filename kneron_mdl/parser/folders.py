"""Taking a file apart into a folder, and putting it together again.

No name from a file is ever used as a path, and a manifest can only name the usual files.
"""

import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kneron_mdl._support.files import PathLike, refuse_overwrite, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.parser.combining import rebuild
from kneron_mdl.parser.fw_info import build_fw_info, parse_fw_info
from kneron_mdl.parser.kne import all_cores, parse_kne
from kneron_mdl.parser.manifest import (
    KNE_FILE,
    LOOSE_FILES,
    MANIFEST,
    Manifest,
    make_manifest,
    read_manifest,
)
from kneron_mdl.parser.model import Core, Model
from kneron_mdl.parser.nef import Nef
from kneron_mdl.parser.reader import Source, load, load_parts, parse_loose, parse_setup
from kneron_mdl.parser.storage import read_file
from kneron_mdl.parser.writer import nef_bytes, wrap

_SHELL = "container.bin"  # a NEF without its all_models.bin, kept to give back the same bytes


def extract(source: Source, folder: PathLike, overwrite: bool = False) -> list[Path]:
    """Write the parts of a file into `folder`, and return their paths.

    Files there with other contents are replaced only with `overwrite`.
    """
    nef = load(source)
    if not nef.all_models:
        raise InputError(f"a {nef.kind} alone has no parts to extract")
    files = _wholes(nef) | _parts(nef)
    files[MANIFEST] = make_manifest(nef, {name: zlib.crc32(data) for name, data in files.items()})
    inputs = [source] if isinstance(source, str | os.PathLike) else []
    pending = {}
    for name, data in files.items():
        path = Path(folder, name)
        if os.path.isfile(path) and path.stat().st_size == len(data) and path.read_bytes() == data:
            continue
        refuse_overwrite(path, inputs)
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path} exists with other contents; use another folder, or --force")
        pending[path] = data
    for path, data in pending.items():
        write_atomically(path, data)
    return [Path(folder, name) for name in files]


def _wholes(nef: Nef) -> dict[str, Any]:
    files: dict[str, Any] = {KNE_FILE: nef.all_models}
    if nef.fw_info:
        files = dict(zip(LOOSE_FILES, (nef.fw_info, nef.all_models), strict=True))
    if nef.kind == "NEF":
        start = nef.all_models_offset
        files[_SHELL] = b"".join((nef.data[:start], nef.data[start + len(nef.all_models) :]))
    return files


def _parts(nef: Nef) -> dict[str, memoryview]:
    return {name: data for model in nef.models for name, data in _model_parts(model).items()}


def _model_parts(model: Model) -> dict[str, memoryview]:
    parts = {}
    if model.generation != "kne":
        parts = {"command": model.commands, "weight": model.weights, "setup": model.setup}
    for number, core in enumerate(all_cores(model.cores)):
        if core.commands:
            parts |= {f"command_{number}": core.commands, f"weight_{number}": core.weights}
    return {f"model_{model.id}/{name}.bin": data for name, data in parts.items()}


def pack(folder: PathLike) -> bytes:
    """The file that `folder` was extracted from, with any edits made there.

    A folder that only has fw_info.bin and all_models.bin gives a NEF around them.
    """
    folder = Path(folder)
    if not os.path.isdir(folder):
        raise InputError(f"cannot pack {folder}: it is not a folder")
    if not os.path.exists(folder / MANIFEST):
        return nef_bytes(load(folder))
    manifest = read_manifest(folder / MANIFEST)
    names = (KNE_FILE,) if KNE_FILE in manifest.checksums else LOOSE_FILES
    wholes = {name: read_file(folder / name) for name in names}
    edited = [name for name in names if zlib.crc32(wholes[name]) != manifest.checksums.get(name)]
    if edited:
        return _pack_edited_wholes(folder, wholes, edited[0], manifest)
    original = _original(folder, wholes, manifest)
    if manifest.target != original.target:
        raise InputError(f"{MANIFEST} cannot change the target: the models are {original.target}'s")
    parts = {name: read_file(folder / name) for name in _listed_parts(original, manifest)}
    choices = list(_edited_models(original, manifest, parts))
    is_unchanged = [model for _, _, model in choices] == list(original.models)
    if is_unchanged and manifest.header == original.header:
        return bytes(original.data) or nef_bytes(original)
    data = rebuild(choices, manifest.header if original.kind == "NEF" else None)
    packed = load(data)
    return bytes(packed.all_models) if original.kind == "KNE" else data


def _original(folder: Path, wholes: Mapping[str, memoryview], manifest: Manifest) -> Nef:
    payload = wholes[KNE_FILE if KNE_FILE in wholes else "all_models.bin"]
    if manifest.kind == "KNE":
        return load(payload)
    if manifest.kind == "folder":
        return load_parts(wholes["fw_info.bin"], payload)
    shell = read_file(folder / _SHELL)
    if zlib.crc32(shell) != manifest.checksums.get(_SHELL):
        raise FormatError(f"{folder / _SHELL} is damaged or was edited; extract the file again")
    start = manifest.all_models_offset
    return load(b"".join((shell[:start], payload, shell[start:])))


def _listed_parts(original: Nef, manifest: Manifest) -> Iterator[str]:
    for entry in manifest.models:
        yield from _model_parts(original.model(entry.original_id))


def _edited_models(
    original: Nef, manifest: Manifest, parts: Mapping[str, memoryview]
) -> Iterator[tuple[Nef, int, Model]]:
    for entry in manifest.models:
        model = before = original.model(entry.original_id)
        prefix = f"model_{model.id}/"
        if model.generation == "kne":
            cores = _edited_cores(model.cores, itertools.count(), prefix, parts)
            model = replace(model, cores=cores)
        else:
            if parts[prefix + "setup.bin"] != model.setup:
                chip = find_chip(model.target)
                model = parse_setup(parts[prefix + "setup.bin"], chip, model.segments)
                model = replace(model, spare_bytes=before.spare_bytes)
                model = replace(model, encrypted=model.encrypted or before.encrypted)
            commands, weights = parts[prefix + "command.bin"], parts[prefix + "weight.bin"]
            model = replace(model, commands=commands, weights=weights)
        yield original, before.id, entry.applied_to(model, before)


def _edited_cores(
    cores: tuple[Core, ...], numbers: Iterator[int], prefix: str, parts: Mapping[str, memoryview]
) -> tuple[Core, ...]:
    edited = []
    for core in cores:
        number = next(numbers)
        commands = parts.get(f"{prefix}command_{number}.bin", core.commands)
        weights = parts.get(f"{prefix}weight_{number}.bin", core.weights)
        inner = _edited_cores(core.cores, numbers, prefix, parts)
        edited.append(replace(core, commands=commands, weights=weights, cores=inner))
    return tuple(edited)


def _pack_edited_wholes(
    folder: Path, wholes: Mapping[str, memoryview], edited: str, manifest: Manifest
) -> bytes:
    """The image itself was edited, so the files of the single models must not have been."""
    for name, crc in manifest.checksums.items():
        if name.startswith("model_") and zlib.crc32(read_file(folder / name)) != crc:
            raise InputError(
                f"both {edited} and {name} were changed, and only one of them can be packed; "
                "restore the other"
            )
    if KNE_FILE in wholes:
        payload, fw_info = wholes[KNE_FILE], b""
        models = parse_kne(payload)[0]
    else:
        payload = wholes["all_models.bin"]
        models = parse_loose(wholes["fw_info.bin"], payload, find_chip(manifest.target)).models
        fw_info = build_fw_info(parse_fw_info(wholes["fw_info.bin"]).entries, payload)
    is_listed_alike = all(entry.id == entry.original_id for entry in manifest.models)
    if edited == "all_models.bin":  # fw_info.bin is then unchanged, and has the original list
        listed = [(entry.id, entry.version) for entry in manifest.models]
        is_listed_alike = is_listed_alike and listed == [(m.id, m.version) for m in models]
    if not is_listed_alike:
        raise InputError(
            f"the list of models in {MANIFEST}, with their ids and versions, cannot be changed "
            f"together with {edited}; pack one change, then extract again for the other"
        )
    warn(f"{edited} was changed; it is packed as it is now, with new checksums")
    if manifest.kind == "KNE":
        return bytes(payload)
    names = {entry.id: entry.name for entry in manifest.models}
    labelled = [replace(model, name=names.get(model.id, "")) for model in models]
    return wrap(labelled, fw_info, payload, manifest.header if manifest.kind == "NEF" else None)
