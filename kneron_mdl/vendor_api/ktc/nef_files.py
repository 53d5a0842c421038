"""A script's NEFs, each with the description of its models."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from kneron_mdl import parser
from kneron_mdl.data.description import ModelDescription, read_descriptions, write_described
from kneron_mdl.parser.storage import read_file

Descriptions = dict[int, ModelDescription]

# By the hash of each NEF that this process wrote, since scripts copy a NEF and nothing beside it.
_written: dict[bytes, Descriptions] = {}


def write_nef(
    folder: Path, nef: bytes, descriptions: Descriptions, inputs: Sequence[Path] = ()
) -> Path:
    """Write a NEF under the name that the vendor's toolchain gives it."""
    path = folder / f"models_{parser.load(nef).target.removeprefix('KL')}.nef"
    write_described(path, nef, descriptions, inputs)
    _written[hashlib.sha256(nef).digest()] = descriptions
    return path


def read_nef(path: Path) -> tuple[bytes, Descriptions]:
    """A NEF's bytes, and the descriptions of its models as far as they are known."""
    nef = bytes(read_file(path))
    return nef, _written.get(hashlib.sha256(nef).digest()) or read_descriptions(path)
