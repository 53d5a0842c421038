"""Pictures as the inputs of a source model, and what calibrates it: samples, or ranges."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.partitioning.build import SourceTensor
from kneron_mdl.compiler.pixels import Normalization, PerChannel, swap_red_and_blue
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.calibration import Calibration, ModelInput, Samples
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.dram_formats.preprocessing import picture_input

_ROWS_AND_COLUMNS = {"NCHW": (2, 3), "NHWC": (1, 2), None: ()}


Ranges = Mapping[str, tuple[np.ndarray, np.ndarray]]  # each channel's least and greatest


def widened(ranges: Ranges, values: Mapping[str, np.ndarray]) -> Ranges:
    """The ranges that also hold these NCHW values."""
    seen = {name: (x.min(axis=(0, 2, 3)), x.max(axis=(0, 2, 3))) for name, x in values.items()}
    for name, (low, high) in ranges.items():
        seen[name] = np.minimum(low, seen[name][0]), np.maximum(high, seen[name][1])
    return seen


class ModelPixels(NamedTuple):
    """How a source model takes a picture: as `(pixel - mean) / std`, and in which order."""

    mean: PerChannel = None
    std: PerChannel = None
    bgr: bool = False


class PictureFeed:
    """Makes a model's input of pictures: a chip's pre-processing, then the model's mean and std."""

    def __init__(
        self,
        tensor: SourceTensor,
        chip: str,
        options: Preprocessing,
        pixels: ModelPixels,
    ) -> None:
        mean, std, self._bgr = pixels
        if tensor.layout is None:
            raise InputError(f"the input {tensor.name!r} of shape {tensor.shape} takes no picture")
        self._tensor, self._chip = tensor, chip
        is_float = tensor.dtype.startswith("float")
        is_normalized = mean is not None or std is not None
        if is_normalized and not is_float:
            warn(
                f"the {tensor.dtype} input {tensor.name!r} takes plain pixels, without mean and std"
            )
            is_normalized = False
        self._takes_pixels = options.normalize == "none" or not is_float
        self._options = replace(options, normalize="kneron") if self._takes_pixels else options
        axes = (0, 3, 1, 2) if tensor.layout == "NHWC" else range(4)
        self._shape_nchw = tuple(tensor.shape[axis] for axis in axes)
        self._normalization = None
        if is_normalized:
            self._normalization = Normalization.of(mean, std, self._shape_nchw[1], self._options)

    def input(self, picture: Any) -> np.ndarray:
        """For an RGB array or a `Frame`."""
        return self._from_chip(picture_input(picture, self._shape_nchw, self._chip, self._options))

    def samples(self, data: Calibration, progress: Progress) -> Samples[np.ndarray]:
        """For each calibration picture."""
        made = data.pictures(self._shape_nchw, self._options, self._chip, progress)
        return made.then(self._from_chip)

    def _from_chip(self, real: np.ndarray) -> np.ndarray:
        real = swap_red_and_blue(real) if self._bgr else real
        if self._normalization is not None:
            real = self._normalization.to_model(real)
        elif self._takes_pixels:  # undo pixel / 256 - 0.5
            real = real * 256 + (0 if self._tensor.dtype == "int8" else 128)
        if self._tensor.layout == "NHWC":
            real = real.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(real, self._tensor.dtype)


@dataclass(frozen=True)
class CalibrationFeed:
    """Calibration data, and how its pictures become inputs."""

    data: Calibration
    preprocessing: Preprocessing
    pixels: ModelPixels

    def content(self) -> Iterator[Any]:
        """Plain data that differs whenever the samples do."""
        yield from self.data.content()
        if self.data.holds_pictures:
            yield self.preprocessing, self.pixels

    def samples(
        self, inputs: Sequence[SourceTensor], chip: str, progress: Progress
    ) -> Samples[list[np.ndarray]]:
        """One list of inputs for each sample. Arrays may have rows and columns of their own."""
        if not self.data.holds_pictures:
            return self.data.arrays(
                [ModelInput(x.name, x.shape, x.dtype, _ROWS_AND_COLUMNS[x.layout]) for x in inputs]
            )
        if len(inputs) != 1:
            raise InputError(f"pictures calibrate one input, but the model has {len(inputs)}")
        feed = PictureFeed(inputs[0], chip, self.preprocessing, self.pixels)
        return feed.samples(self.data, progress).then(lambda x: [x])
