"""Telling what a file is from its content."""

import os
from typing import Any

from kneron_mdl._support.sniffing import HEAD_BYTES, sniff
from kneron_mdl.core import flatbuffer, kne_schema, nef_schema, setup_schema
from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import LEGACY_MAGIC, read_number
from kneron_mdl.parser.checksums import ends_with_its_crc
from kneron_mdl.parser.fw_info import is_fw_info

_SOURCE_KINDS = ("onnx", "tflite")


def is_source_model(source: Any) -> bool:
    """Whether this is a trained network for the compiler, as a file, bytes or an object."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _is_source(source)
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(source) or not os.access(source, os.R_OK):
            return False
        with open(source, "rb") as stream:
            return _is_source(stream.read(HEAD_BYTES))
    # Told by their attributes, since a Graph, a Builder and onnx are not this folder's to import.
    marks = ("layers", "identify_inputs_and_outputs", "opset_import")
    return any(hasattr(source, mark) for mark in marks)


def recognise(data: memoryview) -> str:
    """One of "NEF", "KNE", "setup.bin" and "fw_info.bin". Says what the file is otherwise."""
    kind = _model_kind(data)
    if kind != "NEF":
        refuse_foreign(data)  # TensorFlow Lite files are FlatBuffers too
    if kind:
        return kind
    head = bytes(data[:HEAD_BYTES])
    if len(data) < 64:
        raise FormatError(
            f"the file has only {len(data)} bytes, too few for a model; was it cut short?"
        )
    if not any(head):
        raise FormatError("the file begins with nothing but zeros; did the download finish?")
    if _lacks_its_root(data):
        raise FormatError(
            f"it begins like a NEF, a KNE or a setup.bin, but its {len(data)} bytes do not hold "
            "its first table; was the download cut short?"
        )
    raise FormatError(
        f"not a Kneron model file (NEF, KNE, fw_info.bin or setup.bin), or its start is damaged: "
        f"it begins with {head[:8].hex(' ')}. An all_models.bin needs its fw_info.bin beside it"
    )


def refuse_foreign(data: memoryview) -> None:
    """Raise if the data is empty or of a well-known other kind."""
    if found := sniff(data):
        hint = "; build a NEF from it with `kneron-mdl compile`" if _is_source(data) else ""
        raise FormatError(f"not a Kneron model file: it is {found}{hint}")


def _is_source(data: bytes | bytearray | memoryview) -> bool:
    found = sniff(data)
    return found is not None and found.name in _SOURCE_KINDS


def _model_kind(data: memoryview) -> str | None:
    if len(data) < 8:
        return None
    if read_number(data, 0) == LEGACY_MAGIC:
        return "setup.bin"
    if is_fw_info(data):
        return "fw_info.bin"
    try:
        return _flatbuffer_kind(data)
    except FormatError:
        return None


def _lacks_its_root(data: memoryview) -> bool:
    """Tables share their lists of slots, so the root's may lie anywhere, also beyond a cut."""
    start = read_number(data, 0)
    if start % 4 or not 4 <= start <= 56:
        return False
    return bool(len(data) - 16 < start - read_number(data, start, "i") < 2**28)


def _flatbuffer_kind(data: memoryview) -> str | None:
    """The three roots begin alike (magic, header, a vector) and differ in the fourth slot."""
    root = flatbuffer.root(data, nef_schema.TABLES)
    if not root.position("header") or read_number(data, root.vtable, "H") > 64:
        return None
    if not root.position("model_bin"):
        has_models = flatbuffer.root(data, kne_schema.TABLES).position("models")
        return "KNE" if has_models else None
    as_setup = flatbuffer.root(data, setup_schema.TABLES)
    if setup_schema.is_setup(as_setup) and not ends_with_its_crc(data):
        return "setup.bin"
    return "NEF"
