"""Calibration data for a session, and pictures as a source model's input."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler import calibration, pixels
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.parser.storage import read_file
from kneron_mdl.runtime import binding
from kneron_mdl.runtime.tensor_info import TensorInfo, TensorList

MAX_SAMPLES = 100_000


def picture_input(info: TensorInfo, picture: Any, options: Preprocessing) -> np.ndarray:
    """What the device's pre-processing makes of a picture, as the model's input."""
    planes = _Planes(info, options)
    return planes.as_input(pixels.picture_input(picture, planes.info.shape, planes.options))


class _Planes:
    """An input as the device sees it. One that takes plain pixels gets 128 added back."""

    def __init__(self, info: TensorInfo, options: Preprocessing) -> None:
        if info.layout is None:
            raise InputError(f"the input {info.name!r} of shape {info.shape} takes no picture")
        self.info = info.with_layout("NCHW")
        self._takes_pixels = options.normalize == "none" or not info.dtype.startswith("float")
        self.options = replace(options, normalize="kneron") if self._takes_pixels else options

    def as_input(self, real: np.ndarray) -> np.ndarray:
        if self._takes_pixels:
            real = real * 256 + (0 if self.info.dtype == "int8" else 128)
        return np.ascontiguousarray(self.info.in_model_order(real), self.info.dtype)


class Calibration:
    """A folder, a .npy file, stacked arrays, or an iterable of picture files or of inputs."""

    def __init__(self, data: Any, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._folder: Path | None = None
        self._files: list[Path] = []
        self._batches: list[Any] = []
        if calibration.holds_pictures(data):
            self._folder = Path(data).absolute()
        elif isinstance(data, str | os.PathLike):
            self._batches = [dram_formats.read_array(data)]
        elif isinstance(data, np.ndarray):
            self._batches = [data]
        else:
            items = _listed([data] if isinstance(data, Mapping) else data)
            self._files = [item.absolute() for item in items if isinstance(item, Path)]
            self._batches = [item for item in items if not isinstance(item, Path)]
            if self._files and self._batches:
                raise InputError("calibration takes picture files or arrays, not a mixture")

    def content(self) -> Iterator[Any]:
        """Plain data that differs whenever the calibration does."""
        yield from self._batches
        if self._folder is not None or self._files:
            yield self._preprocessing
        yield from map(read_file, self._files)
        if self._folder is not None:
            for path in [self._folder, *sorted(self._folder.rglob("*"))]:
                if path.suffix.lower() in dram_formats.PICTURE_SUFFIXES and path.is_file():
                    yield read_file(path)

    def samples(self, inputs: Sequence[TensorInfo], progress: Progress) -> list[list[np.ndarray]]:
        """One list of inputs for each sample. Arrays may have other sizes than `inputs`."""
        if self._folder is not None or self._files:
            return self._pictures(inputs, progress)
        samples = []
        for number, batch in enumerate(self._batches):
            try:
                samples += _split(TensorList(inputs), batch)
            except InputError as error:
                raise InputError(f"calibration item {number}: {error}") from error
        if not samples:
            raise InputError("the calibration data is empty")
        if len({tuple(x.shape for x in sample) for sample in samples}) > 1:
            raise InputError("the calibration samples differ in shape")
        return samples

    def _pictures(self, inputs: Sequence[TensorInfo], progress: Progress) -> list[list[np.ndarray]]:
        if len(inputs) != 1:
            raise InputError(f"pictures calibrate one input, but the model has {len(inputs)}")
        if self._files:
            return [[self._picture(inputs[0], path)] for path in self._files]
        planes = _Planes(inputs[0], self._preprocessing)
        read = calibration.picture_samples(
            self._folder, planes.info.shape, planes.options, progress
        )
        return [[planes.as_input(real)] for real in read]

    def _picture(self, info: TensorInfo, path: Path) -> np.ndarray:
        try:
            return picture_input(info, dram_formats.read_picture(path), self._preprocessing)
        except Error as error:
            raise InputError(f"calibration: {error}") from error


def _listed(data: Any) -> list[Any]:
    if not hasattr(data, "__iter__"):
        raise InputError(f"calibration takes a folder, a .npy file or arrays, not {data!r}")
    items = [
        Path(item) if isinstance(item, str | os.PathLike) else _as_arrays(item)
        for item in itertools.islice(data, MAX_SAMPLES + 1)
    ]
    if len(items) > MAX_SAMPLES:
        raise InputError(f"calibration takes at most {MAX_SAMPLES} items")
    return items


def _as_arrays(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _as_arrays(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_as_arrays(value) for value in item]
    array = np.array(item)  # a copy, since a generator may fill one array again and again
    if array.dtype.kind not in "biuf":
        raise InputError(f"calibration takes arrays of numbers, not {array.dtype}")
    return array


def _split(inputs: TensorList, batch: Any) -> list[list[np.ndarray]]:
    given = [np.asarray(x) for x in binding.gather(inputs, [batch], {})]
    # A stack of whole samples has one axis more, and a sample without its batch axis one less.
    given = [
        x.reshape(-1, *x.shape[x.ndim - len(info.shape) + 1 :])
        if x.size and abs(x.ndim - len(info.shape)) == 1 and x.ndim >= len(info.shape) - 1 > 0
        else x
        for info, x in zip(inputs, given, strict=True)
    ]
    as_given = TensorList(map(_with_sizes_of, inputs, given))
    arrays, count = binding.bind_inputs(as_given, given, raw=False, copy=False)
    return [arrays] if count == 1 else [[x[i : i + 1] for x in arrays] for i in range(count)]


def _with_sizes_of(info: TensorInfo, x: np.ndarray) -> TensorInfo:
    """The input, resized to the array's rows and columns."""
    if info.layout is None or x.ndim != 4:
        return info
    channels, spatial = (1, (2, 3)) if info.layout == "NCHW" else (3, (1, 2))
    if x.shape[channels] != info.shape[channels]:
        return info  # so that the error shows the model's own shape
    shape = [x.shape[axis] if axis in spatial else size for axis, size in enumerate(info.shape)]
    return replace(info, shape=tuple(shape))
