"""Telling what a file is from its content."""

import os
import re
from typing import Any

from kneron_mdl.core import flatbuffer, kne_schema, nef_schema, setup_schema
from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import LEGACY_MAGIC, read_number
from kneron_mdl.parser.checksums import ends_with_its_crc
from kneron_mdl.parser.fw_info import is_fw_info

_COMPILE = "; build a NEF from it with `kneron-mdl compile`"
_UNPACK = "; unpack it and use the model file inside"
# Patterns for a file's first bytes.
_ONNX, _TFLITE = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", rb"....TFL3"
_SOURCE_START = re.compile(_ONNX + b"|" + _TFLITE, re.DOTALL)
_FOREIGN = (
    (rb"II\*\0|MM\0\*", "a Nikon raw photo (also named .nef) or another TIFF picture"),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "a zip archive" + _UNPACK),
    (rb"\x1f\x8b\x08", "a gzip archive" + _UNPACK),
    (rb"7z\xbc\xaf|Rar!|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd", "an archive" + _UNPACK),
    (rb".{257}ustar(\x0000|  \0)", "a tar archive" + _UNPACK),
    (_ONNX, "an ONNX file" + _COMPILE),
    (_TFLITE, "a TensorFlow Lite model" + _COMPILE),
    (rb"\x89HDF", "an HDF5 (Keras) file; export it to ONNX or TFLite and compile that"),
    (rb"\x89PNG", "a PNG picture"),
    (rb"\xff\xd8\xff", "a JPEG picture"),
    (rb"BM....\0\0\0\0", "a BMP picture"),
    (rb"\x93NUMPY", "a numpy array"),
    (rb"%PDF", "a PDF document"),
    (rb"\x7fELF", "a program"),
)
_TEXT = (
    (
        r"version https://(git-lfs|hawser)",
        "a Git LFS pointer; run `git lfs pull` or download the file itself",
    ),
    (
        r"(?is)(?=<).*<(!doctype html|html|head|body|script|meta|title)\b",
        "a web page (HTML); download the raw file instead of the page that shows it",
    ),
    (r"<", "an XML or HTML document, perhaps a server's error page"),
    (r"[{\[]\s*[\"{\d]", "a JSON document, perhaps a server's error message"),
)


def is_source_model(source: Any) -> bool:
    """Whether this is a trained network for the compiler, as a file, bytes or an object."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bool(_SOURCE_START.match(bytes(source[:8])))
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(source) or not os.access(source, os.R_OK):
            return False
        with open(source, "rb") as stream:
            return bool(_SOURCE_START.match(stream.read(8)))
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
    head = bytes(data[:2048])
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
    if not data:
        raise FormatError("the file is empty (0 bytes); did the download or the copy fail?")
    head = bytes(data[:2048])
    matches = (text for pattern, text in _FOREIGN if re.match(pattern, head, re.DOTALL))
    if description := next(matches, None) or _text_description(head):
        raise FormatError(f"not a Kneron model file: it is {description}")


def _text_description(head: bytes) -> str | None:
    is_utf16 = head[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = head.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").strip()
    for pattern, description in _TEXT:
        if re.match(pattern, text) and "\0" not in text:
            return description
    is_text = "".join(text.split()).isprintable() and "\ufffd" not in text[:-1]
    return "a text file" if is_text and len(head) > 1 else None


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
