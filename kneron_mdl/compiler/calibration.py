"""Calibration data: a folder of pictures, a .npy file or an array of stacked inputs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.pixels import picture_input
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.graph import Value

MAX_PICTURES = 1000

CalibrationData = PathLike | np.ndarray | Sequence[np.ndarray]


@dataclass(frozen=True)
class Samples(Sequence[np.ndarray]):
    """Inputs that are made when they are asked for, so that a large file costs no memory."""

    items: Sequence[Any] | np.ndarray
    make: Callable[[Any], np.ndarray]
    files: tuple[Path, ...] = ()
    are_pictures: bool = False

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.items[index])

    def then(self, step: Callable[[np.ndarray], np.ndarray]) -> "Samples":
        return Samples(
            self.items, lambda item: step(self.make(item)), self.files, self.are_pictures
        )


def evenly(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` of the items, spread over all of them."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def load_samples(
    data: CalibrationData,
    value: Value,
    preprocessing: Preprocessing | None = None,
    progress: Progress | None = None,
) -> Samples:
    """Inputs of the shape and type of `value`, which may be channels-first or channels-last."""
    if not holds_pictures(data):
        return array_samples(data, value)
    last = len(value.shape) == 4 and value.shape[3] <= 4 < value.shape[1]
    shape = (1, value.shape[3], *value.shape[1:3]) if last else value.shape
    samples = picture_samples(data, shape, preprocessing or Preprocessing(), progress or silent)
    return samples.then(lambda x: x.transpose(0, 2, 3, 1)) if last else samples


def holds_pictures(data: CalibrationData) -> bool:
    if not isinstance(data, str | os.PathLike):
        return False
    return os.path.isdir(data) or Path(data).suffix.lower() in dram_formats.PICTURE_SUFFIXES


def picture_samples(
    folder: Any, shape: tuple[int, ...], preprocessing: Preprocessing, progress: Progress
) -> Samples:
    """The pictures in and below a folder, as the device's pre-processing makes them."""
    if len(shape) != 4 or shape[0] != 1 or shape[1] > 4:
        raise InputError(f"the model's input {shape} is not a picture; calibrate with a .npy file")
    paths = _picture_paths(Path(folder))
    if len(paths) > MAX_PICTURES:
        warn(f"calibrating with {MAX_PICTURES} of the {len(paths)} pictures in {folder}")
    inputs, failures = [], []
    chosen = evenly(paths, MAX_PICTURES)
    for number, path in enumerate(chosen, 1):
        try:
            picture = dram_formats.read_picture(path)
        except (FormatError, InputError) as error:
            failures.append(str(error))
            continue
        try:  # half precision holds every int8 input exactly
            inputs.append(picture_input(picture, shape, preprocessing).astype(np.float16))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        progress("Reading pictures", number, len(chosen))
    if not inputs:
        problem = f"no readable pictures: {failures[0]}" if failures else "no pictures"
        raise InputError(f"{folder} holds {problem}")
    if failures:
        warn(f"{len(failures)} of the calibration pictures were left out; the first: {failures[0]}")
    return Samples(inputs, lambda x: x.astype(np.float32), tuple(paths), are_pictures=True)


def _picture_paths(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return [folder]
    paths = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        paths += [Path(parent, name) for name in files if not name.startswith(".")]
    suffixes = dram_formats.PICTURE_SUFFIXES
    return sorted((x for x in paths if x.suffix.lower() in suffixes), key=lambda x: x.parts)


def stacked(data: CalibrationData) -> tuple[np.ndarray, str]:
    """The array, and how messages name it."""
    if isinstance(data, str | os.PathLike):
        return dram_formats.read_array(data), str(data)
    try:
        return np.asarray(data), "the calibration data"
    except ValueError as error:
        raise InputError("the calibration inputs differ in shape") from error


def fits(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the array stacks inputs of this shape, or is one. Axes of size 1 do not count."""
    wanted = _without_ones(shape)
    return wanted in (_without_ones(array.shape[1:]), _without_ones(array.shape))


def array_samples(data: CalibrationData, value: Value) -> Samples:
    array, name = stacked(data)
    shape = value.shape
    if not fits(array, shape):
        each = shape[1:] if shape[:1] == (1,) else shape
        raise InputError(
            f"{name} has the shape {array.shape}, but the model needs stacked inputs of the shape "
            f"({', '.join(['N', *map(str, each)])})"
        )
    if array.dtype.kind != "f" and (value.dtype == "float32" or array.dtype.kind not in "iub"):
        raise InputError(
            f"{name} holds {array.dtype}; save the model's own float inputs, "
            "or give a folder of pictures"
        )
    if not array.size:
        raise InputError(f"{name} holds no inputs")
    items = array if _without_ones(array.shape[1:]) == _without_ones(shape) else array[None]

    def make(item: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            x = np.asarray(item, value.dtype).reshape(shape)
        if not (np.isfinite(item).all() and np.isfinite(x).all()):
            raise InputError(f"{name} holds NaN or infinity")
        return x

    return Samples(items, make, (Path(data),) if isinstance(data, str | os.PathLike) else ())


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
