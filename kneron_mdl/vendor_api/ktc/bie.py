"""Our stand-in for the vendor's encrypted .bie: a zip file with a NEF and its description."""

import io
import json
import zipfile
from pathlib import Path
from typing import NamedTuple

from kneron_mdl._support.text import decode_text
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.data.description import ModelDescription, format_descriptions, parse_descriptions
from kneron_mdl.parser.storage import read_file

VERSION = 1

_MANIFEST, _NEF, _DESCRIPTION = "kneron_mdl.json", "model.nef", "model.nef.json"


class Quantized(NamedTuple):
    """One compiled model. Its id and version are set when it goes into a script's NEF."""

    nef: bytes
    description: ModelDescription


def bie_bytes(model: Quantized, model_id: int) -> bytes:
    """The file for a model that has this id in its NEF."""
    members = {
        _MANIFEST: json.dumps({"version": VERSION}).encode(),
        _NEF: model.nef,
        _DESCRIPTION: format_descriptions({model_id: model.description}, model.nef).encode(),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # without a date, so that builds repeat
    return buffer.getvalue()


def read_bie(path: Path) -> Quantized:
    """One of our files. The vendor's are refused by name."""
    data = bytes(read_file(path))
    if _MANIFEST.encode() not in data[:64]:
        raise UnsupportedError(
            f"{path} is not from `kneron-mdl toolchain`. A .bie from the vendor's toolchain is "
            "encrypted, and only that can read it; run analysis() on the ONNX model again"
        )
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")
            if json.loads(archive.read(_MANIFEST))["version"] > VERSION:
                raise UnsupportedError(f"a newer kneron_mdl wrote {path}; upgrade to read it")
            nef = archive.read(_NEF)
            text = decode_text(archive.read(_DESCRIPTION))
            (description,) = parse_descriptions(text, nef).values()
    except UnsupportedError:
        raise
    except Exception as error:  # zipfile reports damage in many ways
        raise FormatError(f"{path} is damaged ({error}); run analysis() again") from error
    return Quantized(nef, description)
