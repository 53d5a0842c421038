"""An input and a board's output for it, as the board's owner saved them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from firmware_bridge.comparison import read_result
from firmware_bridge.rule_search import Case
from kneron_mdl import dram_formats
from kneron_mdl._support.files import PathLike
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.arrays import same_but_for_ones
from kneron_mdl.parser import Model, Tensor


def read_case(model: Model, input_path: PathLike, output_path: PathLike) -> Case:
    """The integers in two files or folders."""
    inputs = _read(Path(input_path), model.inputs, model.target)
    return Case(model, inputs, _read(Path(output_path), model.outputs, model.target))


def _read(path: Path, tensors: Sequence[Tensor], target: str) -> list[np.ndarray]:
    if not path.is_dir() and path.suffix.lower() != ".npy":
        return _in_buffer(path, np.fromfile(path, np.uint8), tensors, target)
    arrays = list(read_result(path).values())
    if len(arrays) == 1 and arrays[0].dtype == np.uint8:  # no tensor is stored unsigned
        return _in_buffer(path, arrays[0].ravel(), tensors, target)
    if len(arrays) != len(tensors):
        raise InputError(
            f"{path} holds {len(arrays)} arrays for {len(tensors)} tensors; "
            "give a folder with one numbered .npy file for each"
        )
    return [_as_stored(path, *pair) for pair in zip(arrays, tensors, strict=True)]


def _in_buffer(
    path: Path, data: np.ndarray, tensors: Sequence[Tensor], target: str
) -> list[np.ndarray]:
    """The tensors in the bytes from the first one's start to the last one's end."""
    start = min(tensor.address for tensor in tensors)
    size = max(tensor.address + tensor.size for tensor in tensors) - start
    if len(data) != size:
        raise InputError(
            f"{path} has {len(data)} bytes, but the model's buffer has {size}; "
            "save it without any header, or save the integers as .npy"
        )
    return [dram_formats.unpack(data[t.address - start :], t, target) for t in tensors]


def _as_stored(path: Path, array: np.ndarray, tensor: Tensor) -> np.ndarray:
    dtype = dram_formats.stored_dtype(tensor)
    if not same_but_for_ones(array.shape, tensor.shape):
        raise InputError(f"{path} holds the shape {array.shape} where the model has {tensor.shape}")
    is_stored = array.dtype.kind == dtype.kind and np.array_equal(array.astype(dtype), array)
    if not is_stored:
        raise InputError(
            f"{path} holds {array.dtype} values where the chip stores {dtype}; "
            "save the fixed-point values, not the converted ones"
        )
    return array.astype(dtype).reshape(tensor.shape)
