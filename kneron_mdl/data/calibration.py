"""The one reader of calibration data. It holds one sample at a time in memory."""

import bisect
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.data.arrays import channels_last_hint, read_array, same_but_for_ones
from kneron_mdl.data.folders import walk_pictures
from kneron_mdl.data.pictures import has_picture_suffix, read_picture
from kneron_mdl.data.spool import LazyArray, Spool
from kneron_mdl.dram_formats import Preprocessing, dequantize, preprocess
from kneron_mdl.dram_formats.preprocessing import picture_tensor

MAX_PICTURES = 1000  # of a folder
MAX_ITEMS = 100_000  # of an iterable

CalibrationData = PathLike | np.ndarray | Iterable[Any] | Mapping[Any, Any]
T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Samples(Sequence[T]):
    """A sequence whose members are made each time that they are asked for."""

    items: Sequence[Any]
    make: Callable[[Any], T]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Samples(self.items[index], self.make)
        return self.make(self.items[index])

    def __iter__(self) -> Iterator[T]:
        return map(self.make, self.items)

    def then(self, step: Callable[[T], U]) -> "Samples[U]":
        """These samples, each passed through `step`."""
        return Samples(self.items, lambda item: step(self.make(item)))


def evenly(items: Sequence[T], count: int) -> Samples[T]:
    """At most `count` of the items, spread over all of them."""
    count = min(count, len(items))
    return Samples([number * len(items) // count for number in range(count)], items.__getitem__)


class ModelInput(NamedTuple):
    """What the samples must suit. Along `free_axes` they may have a size of their own."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    free_axes: tuple[int, ...] = ()


_Batch = dict[Any, LazyArray]  # by the name or the position of an input


class Calibration:
    """Calibration data as a user gives it.

    That is a folder of pictures, one picture, a .npy file, an array of stacked inputs, or an
    iterable of picture files or of inputs. For a model with several inputs, an item is a list
    or a mapping of arrays. An iterable is read, and copied, at once.
    """

    def __init__(self, data: CalibrationData) -> None:
        self._name = "the calibration data"
        self._path: Path | None = None
        self._listed: list[Path] = []
        self._batches: list[_Batch] = []
        if isinstance(data, str | os.PathLike):
            self._name, self._path = os.fspath(data), Path(data).absolute()
            if not (self._path.is_dir() or has_picture_suffix(self._path)):
                # A fresh mapping for each sample keeps the pages of earlier ones out of memory.
                path = self._path
                self._batches = [{0: LazyArray(read_array(data).shape, lambda: read_array(path))}]
        elif hasattr(data, "__array__") or _is_list_of_numbers(data):
            array = _numbers(data)
            self._batches = [{0: LazyArray(array.shape, lambda: array)}]
        else:
            self._take_items([data] if isinstance(data, Mapping) else data)
        self.holds_pictures = bool(self._path or self._listed) and not self._batches

    @classmethod
    def of(cls, data: "CalibrationData | Calibration") -> "Calibration":
        """The reader for `data`, which may be one already."""
        return data if isinstance(data, Calibration) else cls(data)

    def _take_items(self, data: Any) -> None:
        if not hasattr(data, "__iter__"):
            raise InputError(f"calibration takes a folder, a .npy file or arrays, not {data!r}")
        spool = Spool()
        for number, item in enumerate(data):
            if number == MAX_ITEMS:
                raise InputError(f"calibration takes at most {MAX_ITEMS} items")
            if isinstance(item, str | os.PathLike):
                self._listed.append(Path(item).absolute())
                continue
            arrays = _by_input(item).items()
            self._batches.append({key: spool.add(_numbers(value)) for key, value in arrays})
        if self._listed and self._batches:
            raise InputError("calibration takes picture files or arrays, not a mixture")

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """Every file that belongs to the data."""
        if self._path and self._path.is_dir():
            return tuple(path for _, path in walk_pictures(self._path))
        return (self._path,) if self._path else tuple(self._listed)

    def content(self) -> Iterator[Any]:
        """Bytes, arrays and keys that differ whenever the data does, for the key of a cache."""
        for batch in self._batches:
            for key, stack in batch.items():
                yield from (key, stack.load())
        if self.holds_pictures:
            for path in self._chosen_pictures():
                yield path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else None

    def _chosen_pictures(self) -> Sequence[Path]:
        return self._listed or evenly(self.files, MAX_PICTURES)

    def pictures(
        self,
        shape: Sequence[int],
        preprocessing: Preprocessing,
        target: str,
        progress: Progress = silent,
    ) -> Samples[np.ndarray]:
        """The real values of `shape` (1, C, H, W) that the chip `target` makes of each picture.

        Each is decoded once. Unreadable ones in a folder are left out, with a warning.
        """
        if len(shape) != 4 or shape[0] != 1 or shape[1] > 4:
            raise InputError(
                f"the model's input {tuple(shape)} is not a picture; calibrate with a .npy file"
            )
        tensor, chosen = picture_tensor(shape, preprocessing), self._chosen_pictures()
        if len(chosen) < len(self.files):
            warn(
                f"calibrating with {len(chosen)} of the {len(self.files)} pictures in {self._name}"
            )
        spool, kept, failures = Spool(), list[LazyArray](), list[str]()
        for number, path in enumerate(chosen, 1):
            try:
                picture = read_picture(path)
            except Error as error:
                if self._listed:
                    raise InputError(f"calibration: {error}") from error
                failures.append(str(error))
                continue
            try:
                kept.append(spool.add(preprocess(picture, tensor, target, preprocessing)))
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
            progress("Reading pictures", number, len(chosen))
        if not kept:
            problem = f"no readable pictures: {failures[0]}" if failures else "no pictures"
            raise InputError(f"{self._name} holds {problem}")
        if failures:
            warn(
                f"{len(failures)} of the calibration pictures were left out; "
                f"the first: {failures[0]}"
            )
        return Samples(kept, lambda stored: dequantize(stored.load(), tensor))

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the arrays are samples for one input of this shape."""
        wanted = ModelInput("", tuple(shape))
        stacks = (_assign(batch, [wanted])[0] for batch in self._batches)
        return all(_sample_shape(stack.shape, wanted) is not None for stack in stacks)

    def array(self, shape: Sequence[int], dtype: str = "float32") -> Samples[np.ndarray]:
        """The samples for a model with one input, each of this shape and type."""
        return self.arrays([ModelInput("", tuple(shape), dtype)]).then(lambda sample: sample[0])

    def arrays(self, inputs: Sequence[ModelInput]) -> Samples[list[np.ndarray]]:
        """For each sample, one array for each of the inputs."""
        batches = [_assign(batch, inputs) for batch in self._batches]
        found = {tuple(map(self._checked_shape, batch, inputs)) for batch in batches}
        if len(found) > 1:
            raise InputError("the calibration samples differ in shape")
        shapes = next(iter(found), ())
        starts = [0, *itertools.accumulate(_sample_count(batch, shapes) for batch in batches)]
        if not starts[-1]:
            raise InputError(f"{self._name} is empty: it holds no inputs")

        def make(index: int) -> list[np.ndarray]:
            batch = bisect.bisect_right(starts, index) - 1
            return [
                self._converted(_pick(stack.load(), index - starts[batch], shape), wanted.dtype)
                for stack, shape, wanted in zip(batches[batch], shapes, inputs, strict=True)
            ]

        return Samples(range(starts[-1]), make)

    def _checked_shape(self, stack: LazyArray, wanted: ModelInput) -> tuple[int, ...]:
        shape = _sample_shape(stack.shape, wanted)
        if shape is None:
            each = wanted.shape[1:] if wanted.shape[:1] == (1,) else wanted.shape
            which = f" for {wanted.name!r}" if wanted.name else ""
            raise InputError(
                f"{self._name} has the shape {stack.shape}, but the model needs stacked inputs "
                f"of the shape ({', '.join(['N', *map(str, each)])}){which}"
                + channels_last_hint(stack.shape, wanted.shape)
            )
        return shape

    def _converted(self, sample: np.ndarray, dtype: str) -> np.ndarray:
        takes_floats = np.dtype(dtype).kind == "f"
        if takes_floats and sample.dtype.kind != "f":
            raise InputError(
                f"{self._name} holds {sample.dtype}; save the model's own float inputs, "
                "or give a folder of pictures"
            )
        with np.errstate(all="ignore"):
            x = sample.astype(dtype, order="C")
        if not (np.isfinite(sample).all() and np.isfinite(x).all()):
            raise InputError(f"{self._name} holds NaN or infinity")
        if not takes_floats and not np.array_equal(x, np.trunc(sample.astype(np.float64))):
            raise InputError(f"{self._name} holds values that the model's {dtype} input cannot")
        return x


def _is_list_of_numbers(data: Any) -> bool:
    return isinstance(data, list | tuple) and bool(data) and isinstance(data[0], numbers.Number)


def _numbers(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError("the calibration inputs differ in shape") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"calibration takes arrays of numbers, not {array.dtype}")
    return array


def _by_input(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, list | tuple) and all(getattr(x, "ndim", 0) for x in item):
        return dict(enumerate(item))
    return {0: item}


def _assign(batch: _Batch, inputs: Sequence[ModelInput]) -> list[LazyArray]:
    """The stack of each input, in their order."""
    names = [wanted.name for wanted in inputs]
    if names == [""] and len(batch) == 1:
        return list(batch.values())
    by_position = {names.index(key) if key in names else key: x for key, x in batch.items()}
    if len(batch) != len(inputs) or by_position.keys() != set(range(len(inputs))):
        raise InputError(
            f"a calibration item has arrays for {list(batch)}, but the model has "
            f"{len(inputs)} input(s), {names}"
        )
    return [by_position[position] for position in range(len(inputs))]


def _sample_shape(stacked: tuple[int, ...], wanted: ModelInput) -> tuple[int, ...] | None:
    """The shape of each sample in a stack, or None if they do not suit the input."""
    shape = wanted.shape
    if same_but_for_ones(stacked[1:], shape) or same_but_for_ones(stacked, shape):
        return shape
    # Otherwise the last axes are those of a sample, and all before them count samples.
    if len(shape) < 2 or not len(shape) - 1 <= len(stacked) <= len(shape) + 1:
        return None
    own = (shape[0], *stacked[len(stacked) - len(shape) + 1 :])
    if any(own[axis] != size for axis, size in enumerate(shape) if axis not in wanted.free_axes):
        return None
    return own if all(own) and math.prod(stacked) % math.prod(own) == 0 else None


def _sample_count(batch: Sequence[LazyArray], shapes: Sequence[tuple[int, ...]]) -> int:
    counts = {
        math.prod(stack.shape) // max(math.prod(shape), 1)
        for stack, shape in zip(batch, shapes, strict=True)
    }
    if len(counts) > 1:
        listed = ", ".join(str(stack.shape) for stack in batch)
        raise InputError(f"the calibration inputs differ in batch size: {listed}")
    return max(counts, default=0)


def _pick(stacked: np.ndarray, index: int, shape: tuple[int, ...]) -> np.ndarray:
    # Indexing first avoids a copy of a whole stack that is not contiguous.
    if same_but_for_ones(stacked.shape[1:], shape) and stacked.ndim:
        return np.asarray(stacked[index]).reshape(shape)
    return np.asarray(stacked.reshape(-1, *shape)[index])
