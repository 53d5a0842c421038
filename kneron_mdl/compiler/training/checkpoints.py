"""Checkpoints: a safetensors file whose metadata holds one JSON record."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError

VERSION = 1
_KEY = "kneron_mdl.checkpoint"
# The fields with defaults that layers and finishes had when VERSION was set.
_FIRST_FIELDS = {
    *("scale", "slope", "low", "high", "gain", "global_sum", "bits", "strides", "pads", "groups"),
    *("block_channels", "passes", "parts", "part_count", "saturate", "zero_padding"),
    *("domain", "opset"),
}


def write_checkpoint(
    path: PathLike,
    arrays: Mapping[str, np.ndarray],
    record: Mapping[str, Any],
    inputs: Iterable[PathLike],
) -> None:
    """Write atomically, and over nothing but an earlier checkpoint."""
    if os.path.isfile(path):
        read_checkpoint(path)  # any other file is not ours to replace
    metadata = {_KEY: json.dumps({"version": VERSION, **record})}
    whole = {name: np.array(array, order="C") for name, array in arrays.items()}
    write_atomically(path, require("safetensors.numpy", "train").save(whole, metadata), inputs)


def read_checkpoint(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the record."""
    safetensors = require("safetensors", "train")
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            record = json.loads((file.metadata() or {})[_KEY])
            if record["version"] > VERSION:
                raise UnsupportedError(
                    f"{path} is a checkpoint of version {record['version']}, and this release "
                    f"reads up to {VERSION}; upgrade kneron_mdl"
                )
            names = file.keys()
            return {name: np.array(file.get_tensor(name)) for name in names}, record
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(
            f"{path} is not a kneron_mdl checkpoint, or is damaged ({error})"
        ) from error


def digest(item: Any) -> str:
    """A hash of arrays and plain data. Checkpoints store it, so it must never change."""
    hashed = hashlib.sha256()
    for part in _parts(item):
        hashed.update(part)
    return hashed.hexdigest()


def _counts(field: Field[Any], item: Any) -> bool:
    """A later field changes no digest while it has its default. Code, a knot's, never counts."""
    value = getattr(item, field.name)
    is_default = not isinstance(value, np.ndarray) and value == field.default
    return field.name in _FIRST_FIELDS or not (is_default or callable(value))


def _parts(item: Any) -> Iterator[bytes | memoryview]:
    """The content of nested dataclasses, mappings, tuples and arrays."""
    if isinstance(item, np.ndarray):
        yield np.ascontiguousarray(item).data
    elif is_dataclass(item):
        yield from _parts([getattr(item, own.name) for own in fields(item) if _counts(own, item)])
    elif isinstance(item, dict):
        yield from _parts(tuple(sorted(item.items())))
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _parts(part)
    else:
        yield str(item).encode()
