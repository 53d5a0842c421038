"""Reading any Kneron model file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kneron_mdl._support.notices import warn
from kneron_mdl.core import flatbuffer, nef_schema
from kneron_mdl.core.chips import CHIPS, Chip, find_chip, legacy_chip
from kneron_mdl.core.errors import Error, FormatError, InputError, UnsupportedError
from kneron_mdl.parser import legacy
from kneron_mdl.parser.checksums import HEADER_CRC, checksums, ends_with_its_crc
from kneron_mdl.parser.fields import Fields, decode, version_triple
from kneron_mdl.parser.fw_info import BUFFERS, STORED, Entry, FwInfo, parse_fw_info, usual_sizes
from kneron_mdl.parser.manifest import KNE_FILE, LOOSE_FILES, MANIFEST, refuse_unpacked_edits
from kneron_mdl.parser.model import Model, Segment
from kneron_mdl.parser.nef import EMPTY, Header, Nef
from kneron_mdl.parser.recognise import recognise, refuse_foreign
from kneron_mdl.parser.storage import read_file
from kneron_mdl.parser.tensors import chip_with_id

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Nef

_NEF_ENCRYPTION = {1: "customer key", 2: "efuse"}


def load(source: Source, verify: bool = True) -> Nef:
    """Parse a path, bytes, or a folder with fw_info.bin and all_models.bin.

    The file may be a NEF, a KNE, a setup.bin or a fw_info.bin. Bounds are always checked, and
    checksums unless `verify` is false. Bytes are not copied.
    """
    if isinstance(source, Nef):
        return source
    if isinstance(source, str | os.PathLike):
        with _naming(os.fspath(source)):
            path = Path(source)
            nef = _checked(_load_path(path), verify)
        if os.path.isdir(path) or path.name in (*LOOSE_FILES, KNE_FILE):
            refuse_unpacked_edits(path if os.path.isdir(path) else path.parent, nef)
        return nef
    try:
        data = memoryview(source).cast("B").toreadonly() if len(source) else EMPTY
    except TypeError:
        kind = type(source).__name__
        raise InputError(f"a model must be given as a path or as bytes, not {kind}") from None
    return _checked(_parse(data), verify)


def load_parts(
    fw_info: bytes | memoryview, all_models: bytes | memoryview, target: str | None = None
) -> Nef:
    """Parse and check the contents of fw_info.bin and all_models.bin."""
    chip = find_chip(target) if target else None
    return _checked(parse_loose(memoryview(fw_info), memoryview(all_models), chip), verify=True)


@contextmanager
def _naming(place: str, *kinds: type[Error]) -> Iterator[None]:
    """Put `place` in front of the message of an error about the file's content."""
    caught = kinds or (FormatError, UnsupportedError)
    try:
        yield
    except caught as error:
        raise type(error)(f"{place}: {error}") from None


def _checked(nef: Nef, verify: bool) -> Nef:
    for checksum in checksums(nef) if verify else ():
        if checksum.matches:
            continue
        if checksum.covers != HEADER_CRC:
            raise FormatError(checksum.complaint())
        warn(checksum.complaint())  # the vendor's library ignores this one
    return nef


def _load_path(path: Path) -> Nef:
    if os.path.isfile(path / KNE_FILE) and os.path.isfile(path / MANIFEST):
        path /= KNE_FILE  # an extracted KNE
    if os.path.isdir(path):
        return _load_folder(path)
    if path.name == "all_models.bin" and os.path.exists(path.with_name("fw_info.bin")):
        return _load_folder(path.parent)
    data = read_file(path, recognised=True)
    image = path.with_name("all_models.bin")
    if recognise(data) == "fw_info.bin" and os.path.exists(image):
        return parse_loose(data, read_file(image))
    return _parse(data)


def _load_folder(folder: Path) -> Nef:
    paths = [folder / name for name in LOOSE_FILES]
    missing = [path.name for path in paths if not os.path.exists(path)]
    if missing:
        inside = sorted(p.name for p in folder.glob("*") if p.suffix.lower() in (".nef", ".kne"))
        hint = f"; did you mean the file {inside[0]} in it?" if inside else ""
        raise InputError(f"the folder {folder} has no {' and no '.join(missing)}{hint}")
    return parse_loose(read_file(paths[0]), read_file(paths[1]))


def parse_loose(fw_info: memoryview, all_models: memoryview, chip: Chip | None = None) -> Nef:
    """The models of a fw_info.bin and its all_models.bin. Checksums are not verified."""
    try:
        models = _image_models(fw_info, all_models, chip)
    except FormatError:
        for name, data in (("fw_info.bin", fw_info), ("all_models.bin", all_models)):
            with _naming(name):
                refuse_foreign(data)
        raise
    return Nef(models[0].target, _unique(models), "folder", Header(), fw_info, all_models)


def _parse(data: memoryview) -> Nef:
    kind = recognise(data)
    if kind == "NEF":
        return _parse_nef(data)
    if kind == "KNE":
        from kneron_mdl.parser.kne import parse_kne

        with _naming("a KNE that is damaged or cut short", FormatError):
            models, compiler, buffers = parse_kne(data)
        header = Header(compiler_version=compiler)
        return Nef(
            models[0].target,
            _unique(models),
            kind,
            header,
            all_models=data,
            data=data,
            buffers=buffers,
        )
    if kind == "setup.bin":
        model = parse_setup(data, None, None)
        lack = "a setup.bin alone has no commands or weights; use the NEF that it came from"
        return Nef(
            model.target, (replace(model, obstacles=(lack, *model.obstacles)),), kind, data=data
        )
    models = tuple(map(_bare_model, parse_fw_info(data).entries))
    return Nef(models[0].target, _unique(models), kind, fw_info=data, data=data)


def _bare_model(entry: Entry) -> Model:
    # Only the addresses hint at the chip, and only chips with a legacy setup.bin had loose files.
    half = entry.segments["input"].address >> 31
    chip = next(c for c in CHIPS if c.legacy_header and c.dram and c.dram[0] >> 31 == half)
    lack = "a fw_info.bin alone has no commands or weights; put its all_models.bin beside it"
    segments = entry.segments
    return Model(
        entry.id,
        chip.name,
        (),
        (),
        segments,
        EMPTY,
        EMPTY,
        version=entry.version,
        obstacles=(lack,),
    )


def parse_setup(
    setup: memoryview, chip: Chip | None, segments: Mapping[str, Segment] | None
) -> Model:
    """The model that a setup.bin of either kind describes, without commands and weights."""
    with _naming("setup.bin is damaged or cut short", FormatError):
        if legacy.is_legacy(setup):
            return legacy.parse_legacy(setup, chip or legacy_chip(setup), segments)
        from kneron_mdl.parser.flat_setup import parse_flat_setup

        return parse_flat_setup(setup, chip, segments)


def _parse_nef(data: memoryview) -> Nef:
    try:
        fields = decode(data, nef_schema.TABLES)
        if "all_models" not in fields["model_bin"]:
            raise FormatError("it has no all_models.bin")
    except FormatError as error:
        raise FormatError(
            f"a NEF that is cut short (truncated) or damaged: {error}; did the download finish?"
        ) from None
    try:
        return _nef(data, fields)
    except (FormatError, UnsupportedError) as error:
        if ends_with_its_crc(data):
            raise
        raise FormatError(f"a damaged NEF, with a wrong checksum (CRC): {error}") from None


def _nef(data: memoryview, fields: Fields) -> Nef:
    header = _header(fields["header"])
    chip = chip_with_id(
        nef_schema.target_id(fields["header"].get("target", 0), *header.schema_version)
    )
    fw_info = fields["model_bin"].get("fw_info", EMPTY)
    all_models = fields["model_bin"]["all_models"]
    buffers: dict[str, Segment] = {}
    if fw_info:
        models = _image_models(fw_info, all_models, chip)
    elif chip.uses_kne:
        from kneron_mdl.parser.kne import parse_kne

        models, _, buffers = parse_kne(all_models)
    else:
        raise FormatError(f"a NEF for the {chip.name} must have a fw_info.bin, but it is empty")
    labels = {label.get("id", 0) % 2**32: label for label in fields.get("model_info", [])}
    models = tuple(_labelled(model, labels.get(model.id % 2**32, {}), header) for model in models)
    payload = flatbuffer.root(data, nef_schema.TABLES).get("model_bin")
    offsets = payload.get("all_models").start, payload.get("fw_info").start if fw_info else 0
    return Nef(
        chip.name, _unique(models), "NEF", header, fw_info, all_models, data, *offsets, buffers
    )


def _header(fields: Fields) -> Header:
    known = {name: fields[name] for name in Header.__dataclass_fields__ if name in fields}
    known["schema_version"] = version_triple(fields.get("schema_version"))
    return Header(**known)


def _labelled(model: Model, label: Fields, header: Header) -> Model:
    model = replace(model, name=label.get("name", ""), version_text=label.get("version", ""))
    if not header.encryption_mode:
        return model
    encryption = _NEF_ENCRYPTION.get(header.encryption_mode, "unknown")
    if model.encryption not in ("none", "unknown"):
        encryption = model.encryption
    return replace(model, encrypted=True, encryption=encryption)


def _unique(models: Sequence[Model]) -> tuple[Model, ...]:
    ids = [model.id for model in models]
    for model_id in ids:
        if ids.count(model_id) > 1:
            raise FormatError(f"two models have the id {model_id}")
    return tuple(models)


def _image_models(fw_info: memoryview, image: memoryview, chip: Chip | None) -> tuple[Model, ...]:
    info = parse_fw_info(fw_info)
    if len(fw_info) not in usual_sizes(len(info.entries)):
        warn(f"fw_info.bin has the unusual size {len(fw_info)}; its last checksums are ignored")
    parts = [_stored_parts(entry, info, image) for entry in info.entries]
    if sum(len(data) for part in parts for data in part.values()) > 2 * len(image):
        raise FormatError(
            "the segments in all_models.bin overlap: together they are twice its size"
        )
    buffers = [entry.segments[name] for entry in info.entries for name in BUFFERS]
    gap = info.image_address - max(buffer.address + buffer.size for buffer in buffers)
    models = []
    for entry, part in zip(info.entries, parts, strict=True):
        with _naming(f"model {entry.id}"):
            model = parse_setup(part["setup"], chip, entry.segments)
        work = entry.segments["work"]
        spare = info.image_address - work.address - work.size if 16 <= gap < 2**24 else 0
        model = replace(model, id=entry.id, version=entry.version, spare_bytes=spare)
        models.append(replace(model, commands=part["commands"], weights=part["weights"]))
    return tuple(models)


def _stored_parts(entry: Entry, info: FwInfo, image: memoryview) -> dict[str, memoryview]:
    parts = {}
    for name in STORED:
        start = entry.segments[name].address - info.image_address
        end = start + entry.segments[name].size
        if start < 0:
            raise FormatError(f"model {entry.id}: its {name} lie before all_models.bin begins")
        if end > len(image):
            raise FormatError(
                f"model {entry.id}: the {name} segment ends at {end:#x} but all_models.bin ends "
                f"at {len(image):#x}; was it cut short, or is fw_info.bin from another build?"
            )
        parts[name] = image[start:end]
    return parts
