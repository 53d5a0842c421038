"""One input of a model from a file: a picture, a headerless image, an array or DRAM bytes."""

from pathlib import Path

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.files import PathLike
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.data.arrays import NPY_MAGIC, channels_last_hint, read_array, same_but_for_ones
from kneron_mdl.data.input_checks import check_values
from kneron_mdl.data.pictures import has_picture_suffix, read_picture
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.dram_formats.fixed_point import Ties
from kneron_mdl.parser.model import Tensor

Size = tuple[int, int]  # width, height


def read_tensor(
    path: PathLike,
    tensor: Tensor,
    target: str,
    *,
    preprocessing: Preprocessing | None = None,
    size: Size | None = None,
    ties: Ties = "even",
) -> np.ndarray:
    """The values that the chip `target` stores in `tensor` for a file.

    A picture, or a headerless image of the given `size`, is pre-processed as on the device. The
    floats of a .npy file are quantised, and its integers are used as they are. Any other file
    holds the tensor's DRAM bytes.
    """
    path, preprocessing = Path(path), preprocessing or Preprocessing()
    if is_array_file(path):
        return read_stored(path, tensor, ties)
    if is_image_file(path, size):
        image = read_image(path, preprocessing, size)
        return dram_formats.preprocess(image, tensor, target, preprocessing)
    expected, found = dram_formats.packed_size(tensor, target), path.stat().st_size
    if not path.is_file() or not expected <= found <= max(expected, tensor.size):
        raise InputError(
            f"{path} has {found} bytes, but the shape {tensor.shape} takes {expected} "
            f"in {tensor.layout} on the {target}"
        )
    return dram_formats.unpack(path.read_bytes(), tensor, target)


def is_image_file(path: Path, size: Size | None) -> bool:
    """Whether a file is a picture by its name, or a headerless image since it has a `size`."""
    return not is_array_file(path) and (size is not None or has_picture_suffix(path))


def is_array_file(path: Path) -> bool:
    """Whether a file is numpy's, by its name or its content."""
    if path.suffix.lower() in (".npy", ".npz"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(NPY_MAGIC)) == NPY_MAGIC


def read_image(path: Path, preprocessing: Preprocessing, size: Size | None) -> np.ndarray | Frame:
    """A picture file as an RGB array or, given its `size`, a headerless file as a Frame."""
    named_as_picture = has_picture_suffix(path)
    if size is None or named_as_picture or not path.is_file():
        try:
            return read_picture(path)
        except FormatError as error:
            if named_as_picture or path.stat().st_size == 0:
                raise
            raise FormatError(
                f"{error}. For a headerless image, give --size WxH and --image-format"
            ) from error
    expected = dram_formats.frame_size(*size, preprocessing.image_format)
    if path.stat().st_size != expected:
        raise InputError(
            f"{path} has {path.stat().st_size} bytes, but a {size[0]}x{size[1]} "
            f"{preprocessing.image_format} image has {expected}; check --size and --image-format"
        )
    return Frame(path.read_bytes(), *size, preprocessing.image_format)


def read_stored(path: Path, tensor: Tensor, ties: Ties = "even") -> np.ndarray:
    """A .npy file as stored integers: floats are quantised, integers are used as they are."""
    array, shape = read_array(path), tuple(tensor.shape)
    is_batch = shape[0] == 1 and array.size and array.shape[1:] == shape[1:]
    if not is_batch and not same_but_for_ones(array.shape, shape):
        hint = channels_last_hint(array.shape, shape)
        raise InputError(f"{path} has the shape {array.shape}, but {shape} is needed{hint}")
    array = array if is_batch else array.reshape(shape)
    try:
        if array.dtype.kind != "f":
            return dram_formats.as_stored(array, tensor)
        stored = dram_formats.quantize(array, tensor, ties)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    check_values(array, stored, tensor, str(path))
    return stored
