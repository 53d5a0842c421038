"""Telling from its first bytes what a file is, so that an error can name the wrong file given."""

import re
from typing import NamedTuple

from kneron_mdl._support.text import decode_text

HEAD_BYTES = 2048  # no more of a file is looked at


class FileKind(NamedTuple):
    """A well-known kind of file. As text, it completes the sentence "the file is ..."."""

    name: str
    description: str
    advice: str = ""  # only what helps whatever was expected

    def __str__(self) -> str:
        return f"{self.description}; {self.advice}" if self.advice else self.description


_UNPACK = "unpack it and use the file inside"
_EXPORT = "export the model to ONNX or TFLite first"
_BINARY = (
    (rb"\Z", "empty", "empty (0 bytes)", "did the download or the copy fail?"),
    (rb"II\*\0|MM\0\*", "tiff", "a Nikon raw photo (also named .nef) or another TIFF picture"),
    (
        rb"PK\x03\x04.{26}kneron_mdl\.json",
        "bie",
        "a .bie from `kneron-mdl toolchain`",
        "use the NEF that ktc.compile makes of it",
    ),
    (
        rb"PK(\x03\x04|\x05\x06|\x07\x08)",
        "zip",
        "a zip archive",
        f"{_UNPACK}, or if it is a PyTorch or Keras checkpoint, {_EXPORT}",
    ),
    (rb"\x1f\x8b\x08", "archive", "a gzip archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd", "archive", "an archive", _UNPACK),
    (rb".{257}ustar(\x0000|  \0)", "archive", "a tar archive", _UNPACK),
    (rb"....TFL3", "tflite", "a TensorFlow Lite model"),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx", "an ONNX file"),
    (rb"\x89HDF", "hdf5", "an HDF5 (Keras) file", _EXPORT),
    (rb"\x80[\x02-\x05][^\0]", "pickle", "a Python pickle, such as a checkpoint", _EXPORT),
    (rb"\x89PNG", "picture", "a PNG picture"),
    (rb"\xff\xd8\xff", "picture", "a JPEG picture"),
    (rb"BM....\0\0\0\0", "picture", "a BMP picture"),
    (rb"....ftyp(heic|heix|mif1)", "heic", "a HEIC photo", "save it as JPEG or PNG"),
    (rb"\x93NUMPY", "npy", "a numpy array"),
    (rb"%PDF", "pdf", "a PDF document"),
    (rb"\x7fELF", "elf", "a program (ELF)"),
)
_TEXT = (
    (
        r"version https://(git-lfs|hawser)",
        "lfs",
        "a Git LFS pointer",
        "run `git lfs pull` or download the file itself",
    ),
    (
        r"(?is)(?=<).*<(!doctype html|html|head|body|script|meta|title)\b",
        "html",
        "a web page (HTML)",
        "download the raw file instead of the page that shows it",
    ),
    (r"<", "html", "an XML or HTML document, perhaps a server's error page"),
    (r"[{\[]\s*[\"{\d]", "json", "a JSON document, perhaps a server's error message"),
)


def sniff(data: bytes | bytearray | memoryview) -> FileKind | None:
    """The kind of file that begins with `data`, or None if it is no well-known one."""
    head = bytes(data[:HEAD_BYTES])
    for pattern, *kind in _BINARY:
        if re.match(pattern, head, re.DOTALL):
            return FileKind(*kind)
    text = decode_text(head, errors="replace").strip()
    for start, *kind in _TEXT:
        if re.match(start, text) and "\0" not in text:
            return FileKind(*kind)
    is_text = "".join(text.split()).isprintable() and "\ufffd" not in text[:-1]
    is_text = is_text and (text.isascii() or b"\0" not in head)  # any bytes decode as UTF-16
    return FileKind("text", "a text file") if is_text and len(head) > 1 else None
