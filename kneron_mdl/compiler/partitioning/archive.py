"""Graphs and other plain data as one checked file, without pickle.

An archive is a zip file. `content.json` holds the structure, and `data.bin` every array's bytes.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl.core.errors import FormatError, UnsupportedError

VERSION = 1
_ALIGNMENT = 16


class _Chunks(list[Any]):
    """Buffers that are to be laid end to end."""

    size = 0

    def add(self, chunk: Any) -> list[int]:
        """Append a buffer of bytes, and return where it starts and ends."""
        padding = -self.size % _ALIGNMENT
        self.extend([bytes(padding), chunk])
        self.size += padding + len(chunk)
        return [self.size - len(chunk), self.size]


def flatten(value: Any) -> tuple[Any, list[Any]]:
    """`value` as something that JSON can hold, and the buffers that this refers to."""
    data = _Chunks()
    return _encode(value, data), data


def dumps(value: Any) -> bytes:
    """The archive's bytes."""
    content, data = flatten(value)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("content.json", json.dumps({"version": VERSION, "content": content}))
        archive.writestr("data.bin", b"".join(data))
    return buffer.getvalue()


def loads(file: bytes, classes: Iterable[type]) -> Any:
    """The value again. Only dataclasses among `classes` are made."""
    try:
        with zipfile.ZipFile(io.BytesIO(file)) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")
            document, data = json.loads(archive.read("content.json")), archive.read("data.bin")
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']}, not {VERSION}")
        return _decode(document["content"], data, {each.__name__: each for each in classes})
    except Exception as error:  # zipfile and json report damage in many ways
        raise FormatError(f"{type(error).__name__}: {error}") from error


def _encode(value: Any, data: _Chunks) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        place = data.add(np.ravel(value).view(np.uint8).data)
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return {kind: [value.dtype.str, value.shape, *place]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes | memoryview):
        return {"bytes": data.add(value)}
    if isinstance(value, list):
        return {"list": [_encode(item, data) for item in value]}
    if isinstance(value, tuple):
        return [_encode(item, data) for item in value]
    if isinstance(value, Mapping):
        return {"mapping": [_encode(pair, data) for pair in value.items()]}
    if dataclasses.is_dataclass(value):
        fields = {f.name: _encode(getattr(value, f.name), data) for f in dataclasses.fields(value)}
        return {type(value).__name__: fields}
    if type(value).__name__ == "GraphProto":  # the body of a loop or a branch
        return {"onnx": data.add(value.SerializeToString())}
    raise UnsupportedError(f"a {type(value).__name__} cannot be stored")


def _decode(content: Any, data: bytes, classes: Mapping[str, type]) -> Any:
    if isinstance(content, list):
        return tuple(_decode(item, data, classes) for item in content)
    if not isinstance(content, dict):
        return content
    ((kind, body),) = content.items()
    if kind in ("array", "number"):
        dtype, shape, start, end = body
        array = np.frombuffer(memoryview(data)[start:end], dtype).reshape(shape)
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return data[body[0] : body[1]]
    if kind == "onnx":
        return require("onnx", "compile").GraphProto.FromString(data[body[0] : body[1]])
    if kind in ("list", "mapping"):
        items = _decode(body, data, classes)
        return list(items) if kind == "list" else dict(items)
    return classes[kind](**{name: _decode(item, data, classes) for name, item in body.items()})
