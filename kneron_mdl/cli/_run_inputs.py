"""The inputs of `run`: reading them, saying what is done with them, and handing them over."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.inputs import Size, is_array_file, read_image, read_stored
from kneron_mdl.dram_formats import Frame, Geometry, Preprocessing
from kneron_mdl.parser.model import Tensor
from kneron_mdl.runtime.session import Session
from kneron_mdl.runtime.tensor_info import TensorInfo

# For each input radix, the usual training conventions and the mode that gives each.
_CONVENTIONS = {
    8: {"kneron": "-0.5..0.5"},
    7: {"tensorflow": "-1..1", "yolo": "0..1", "sub128-div2": "-0.5..0.5"},
}


class Input(NamedTuple):
    """A picture, or an array as the session takes it."""

    picture: np.ndarray | Frame | None = None
    array: np.ndarray | None = None
    was_float: bool = False

    def geometry(self, info: TensorInfo, options: Preprocessing) -> Geometry:
        """An array counts as a picture of the model's own size."""
        tensor = info.stored or _as_picture_tensor(info)
        if self.picture is not None:
            return dram_formats.geometry(self.picture, tensor, options)
        size = tensor.shape[-1], tensor.shape[-2]
        return Geometry(size, (0, 0, *size), size, size, (0, 0))


def load_input(path: Path, info: TensorInfo, options: Preprocessing, size: Size | None) -> Input:
    if not is_array_file(path):
        return Input(picture=read_image(path, options, size))
    array = dram_formats.read_array(path)
    if info.stored:
        return Input(array=read_stored(path, info.stored), was_float=array.dtype.kind == "f")
    return Input(array=array[None] if array.ndim + 1 == len(info.shape) else array)


def infer(session: Session, inputs: Sequence[Input], options: Preprocessing) -> list[np.ndarray]:
    """The stored integers of a compiled model's outputs, or a source model's own values."""
    model = session.model
    pictures = [given.picture for given in inputs if given.picture is not None]
    if len(pictures) == len(inputs):
        return session.run_pictures(*pictures, preprocessing=options, raw=model is not None)
    if model is None:
        if pictures:
            raise InputError("a source model takes pictures or arrays, but not some of each")
        return session.run(*(given.array for given in inputs))
    arrays = [
        given.array
        if given.picture is None
        else dram_formats.preprocess(given.picture, tensor, model.target, options)
        for given, tensor in zip(inputs, model.inputs, strict=True)
    ]
    return session.run_raw(*arrays)


def describe_input(given: Input, info: TensorInfo, options: Preprocessing) -> str:
    if given.picture is None:
        action = "floats, quantised" if given.was_float else "values, used as they are"
        return f"{np.shape(given.array)} {action}"  # type: ignore[arg-type]
    where = given.geometry(info, options)
    sizes = ["{}x{}".format(*size) for size in (where.picture_size, where.input_size)]
    text = f"{sizes[0]} to {sizes[1]} ({options})"
    if info.stored:
        black, white = dram_formats.input_range(info.stored, options)
        text += f"; black is {black:.2g}, white {white:.2g}"
    return text


def check_preprocessing(given: Input, info: TensorInfo, options: Preprocessing) -> None:
    """A file does not record how its model was trained, but its input gives some hints."""
    tensor = info.stored
    if given.picture is None or tensor is None:
        return
    if tensor.shape[1] == 1 and options.image_format != "raw8":
        warn("the model has one channel, so it sees only red; for grey, give --image-format raw8")
    usual = _CONVENTIONS.get(tensor.radix[0], {}) if abs(tensor.scale[0] - 1) < 0.02 else {}
    operation = dram_formats.NORMALIZATIONS[options.normalize]
    if not usual:
        warn(
            f"the input has radix {tensor.radix[0]} and scale {tensor.scale[0]:.4g}, which no "
            "normalisation of the device is made for; if the result is poor, give a .npy of floats"
        )
    elif operation not in [dram_formats.NORMALIZATIONS[mode] for mode in usual]:
        modes = " or ".join(usual)
        warn(
            f"the input radix {tensor.radix[0]} suits --normalize {modes}, not {options.normalize}"
        )


def normalization_hint(given: Input, info: TensorInfo) -> str | None:
    """What to try when the default was used and the radix allows several conventions."""
    usual = _CONVENTIONS.get(info.radix[0], {}) if info.radix else {}
    if given.picture is None or len(usual) < 2:
        return None
    others = ", ".join(f"{mode} for {span}" for mode, span in list(usual.items())[1:])
    return f"Hint: if the model was not trained on -1..1, try --normalize {others}"


def _as_picture_tensor(info: TensorInfo) -> Tensor:
    shape = info.shape
    if len(shape) != 4:
        raise InputError(f"the input {info.name!r} of shape {shape} does not hold a picture")
    size = shape[1:3] if info.layout == "NHWC" else shape[2:]
    return Tensor(info.name, (1, 3, *size), "4W4C8B", (8,), (1.0,))
