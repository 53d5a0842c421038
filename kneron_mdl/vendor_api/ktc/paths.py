"""Where the toolchain's folder /data1 lies outside its Docker image."""

import os
from pathlib import Path

from kneron_mdl._support.files import PathLike
from kneron_mdl.core.errors import InputError

DATA1 = "/data1"
FLOW_FOLDER = f"{DATA1}/kneron_flow"
VARIABLE = "KNERON_MDL_DATA1"  # names the folder that stands in for it


def stand_in() -> str:
    """The folder that takes the place of /data1, which may be that one itself."""
    return os.environ.get(VARIABLE) or (DATA1 if os.access(DATA1, os.W_OK) else os.curdir)


def output_path(path: PathLike) -> Path:
    """An absolute path, in which the stand-in has taken the place of /data1."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path, not {path!r}")
    path = Path(path)
    if path.is_relative_to(DATA1):
        path = stand_in() / path.relative_to(DATA1)
    return path.absolute()


def output_folder(output_dir: PathLike | None) -> Path:
    """The folder that an `output_dir` means. Older scripts give None for the default."""
    return output_path(output_dir or FLOW_FOLDER)


def input_path(path: PathLike) -> Path:
    """Like `output_path`, but a file that only the real /data1 has is found there."""
    for place in (output_path(path), Path(path).absolute()):
        if place.exists():
            return place
    raise InputError(f"{output_path(path)} does not exist")
