"""The file beside a NEF that says what a NEF cannot: pre-processing, names, and the tail."""

import base64
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.text import decode_text, read_text
from kneron_mdl.core.errors import Error, FormatError, UnsupportedError
from kneron_mdl.dram_formats import Preprocessing

VERSION = 1
MAX_BYTES = 256 << 20
IN_FOLDER = "description.json"  # its name among the parts that `extract` writes

_KIND = "kneron_mdl description"
_PREPROCESSING = ("image_format", "resize", "normalize")  # a crop suits a camera, not a model


@dataclass(frozen=True)
class ModelDescription:
    """How one model of a NEF was compiled.

    `mean`, `std` and `bgr` say what the source model takes; the NEF has them built in.
    """

    preprocessing: Preprocessing | None = None  # None if it was calibrated on arrays alone
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    outputs: tuple[str, ...] = ()  # the source's name for each output of the NEF
    tail: bytes | None = field(default=None, repr=False)  # ONNX, from those to the source's outputs
    # ONNX, from the source's input to the NEF's numbers; None if only the shape may differ.
    head: bytes | None = field(default=None, repr=False)
    end_at: tuple[str, ...] = ()
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # if any were given


def description_path(nef_path: PathLike) -> Path:
    """`model.nef.json`, for `model.nef`."""
    return Path(os.fspath(nef_path) + ".json")


def read_description(source: object, model_id: int | None = None) -> ModelDescription | None:
    """The description beside the NEF at the path `source`, or None if there is none.

    One that is damaged, or was written for other bytes, is not used and gives a warning.
    """
    models = read_descriptions(source)
    if model_id is None and len(models) == 1:
        (model_id,) = models
    return None if model_id is None else models.get(model_id)


def read_descriptions(source: object) -> dict[int, ModelDescription]:
    """Like `read_description`, for every model by its id."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return {}
    return _read(description_path(source), Path(source).read_bytes)


def read_extracted(folder: PathLike, nef: bytes) -> dict[int, ModelDescription]:
    """The descriptions in a folder of parts, if those still make the NEF that they describe."""
    return _read(Path(folder, IN_FOLDER), lambda: nef)


def _read(path: Path, nef: Callable[[], bytes]) -> dict[int, ModelDescription]:
    if not os.path.isfile(path):
        return {}
    try:
        return parse_descriptions(read_text(path, MAX_BYTES), nef())
    except (Error, OSError) as error:
        warn(f"{path} is not used: {error}; compile the model again, or delete that file")
        return {}


def parse_descriptions(text: str, nef: bytes) -> dict[int, ModelDescription]:
    """The descriptions by model id; none if the text is some other program's JSON."""
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or content.get("kind") != _KIND:
            return {}
        if content["version"] > VERSION:
            raise UnsupportedError("a newer kneron_mdl wrote it")
        if content["nef_sha256"] != _digest(nef):
            raise FormatError("it describes another build of the NEF")
        return {int(entry["id"]): _parse_entry(entry) for entry in content["models"]}
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise FormatError(f"it is damaged ({type(error).__name__}: {error})") from error


def _digest(nef: bytes) -> str:
    import hashlib  # loading OpenSSL would delay the models that have no description

    return hashlib.sha256(nef).hexdigest()


def format_descriptions(models: Mapping[int, ModelDescription], nef: bytes) -> str:
    """The text of the file for this NEF."""
    head = {"kind": _KIND, "version": VERSION, "nef_sha256": _digest(nef)}
    entries = [{"id": key, **_entry(model)} for key, model in models.items()]
    return json.dumps({**head, "models": entries}, indent=1) + "\n"


def write_described(
    path: PathLike,
    nef: bytes,
    models: Mapping[int, ModelDescription],
    inputs: Iterable[PathLike] = (),
) -> None:
    """Write a NEF, and beside it its description. The NEF serves alone if that cannot be done."""
    inputs = tuple(inputs)
    write_atomically(path, nef, inputs)
    write_description(description_path(path), nef, models, inputs)


def write_description(
    path: Path, nef: bytes, models: Mapping[int, ModelDescription], inputs: Iterable[PathLike] = ()
) -> None:
    """Write the description alone, or warn. With no models, it only empties an older one."""
    try:
        if os.path.isfile(path) and not _is_ours(path):
            raise FormatError(f"{path} exists, and is something else")
        if models or os.path.isfile(path):
            write_atomically(path, format_descriptions(models, nef).encode(), inputs)
    except Error as error:
        warn(f"the description is not written: {error}")


def _is_ours(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return _KIND in decode_text(stream.read(256), errors="replace")
    return False


def _entry(model: ModelDescription) -> dict[str, Any]:
    options = model.preprocessing
    return {
        "preprocessing": options and {name: getattr(options, name) for name in _PREPROCESSING},
        "mean": model.mean,
        "std": model.std,
        "bgr": model.bgr,
        "outputs": model.outputs,
        "end_at": model.end_at,
        "input_shapes": dict(model.input_shapes),
        "tail": model.tail and base64.b64encode(model.tail).decode(),
        "head": model.head and base64.b64encode(model.head).decode(),
    }


def _parse_entry(entry: Mapping[str, Any]) -> ModelDescription:
    options, tail, head = entry["preprocessing"], entry["tail"], entry["head"]
    mean, std = (None if x is None else tuple(map(float, x)) for x in (entry["mean"], entry["std"]))
    if not isinstance(entry["bgr"], bool) or not isinstance(entry["outputs"], list):
        raise TypeError("bgr is true or false, and outputs is a list")
    return ModelDescription(
        None if options is None else Preprocessing(**{key: options[key] for key in _PREPROCESSING}),
        mean,
        std,
        entry["bgr"],
        tuple(map(str, entry["outputs"])),
        None if tail is None else base64.b64decode(tail, validate=True),
        None if head is None else base64.b64decode(head, validate=True),
        tuple(map(str, entry["end_at"])),
        {name: tuple(map(int, shape)) for name, shape in entry["input_shapes"].items()},
    )
