"""A session on input files, as `kneron-mdl run` uses it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.files import refuse_overwrite
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.arrays import read_array, write_array
from kneron_mdl.data.class_names import names_for
from kneron_mdl.data.input_checks import check_preprocessing
from kneron_mdl.data.inputs import Size, is_array_file, read_image, read_stored
from kneron_mdl.dram_formats import Frame, Geometry, Preprocessing
from kneron_mdl.parser.model import Tensor
from kneron_mdl.postprocess.classes import is_vector
from kneron_mdl.runtime.session import Session
from kneron_mdl.runtime.tensor_info import TensorInfo

if TYPE_CHECKING:
    from kneron_mdl.postprocess import Detections, Detector


class RunInput(NamedTuple):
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


def load_input(path: Path, info: TensorInfo, options: Preprocessing, size: Size | None) -> RunInput:
    """A picture, a headerless image of this `size`, or a .npy array, for one input."""
    if not is_array_file(path):
        return RunInput(picture=read_image(path, options, size))
    array = read_array(path)
    if info.stored:
        return RunInput(array=read_stored(path, info.stored), was_float=array.dtype.kind == "f")
    return RunInput(array=array[None] if array.ndim + 1 == len(info.shape) else array)


def infer(session: Session, inputs: Sequence[RunInput], options: Preprocessing) -> list[np.ndarray]:
    """The stored integers of a compiled model's outputs, or a source model's own values."""
    model = session.model
    pictures = [given.picture for given in inputs if given.picture is not None]
    if len(pictures) == len(inputs):
        return session.run_pictures(*pictures, preprocessing=options, raw=model is not None)
    if model is None:
        if pictures:
            raise InputError("a source model takes pictures or arrays, but not some of each")
        return session.run(*(given.array for given in inputs))
    for given, tensor in zip(inputs, model.inputs, strict=True):
        if given.picture is not None:
            compiled_for = session.description.preprocessing if session.description else None
            check_preprocessing(tensor, options, compiled_for)
    arrays = [
        given.array
        if given.picture is None
        else dram_formats.preprocess(given.picture, tensor, model.target, options)
        for given, tensor in zip(inputs, model.inputs, strict=True)
    ]
    return session.run_raw(*arrays)


def describe_input(given: RunInput, info: TensorInfo, options: Preprocessing) -> str:
    """What is done with an input, in words."""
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


def split_samples(
    session: Session, first: RunInput, outputs: list[np.ndarray]
) -> list[list[np.ndarray]]:
    """The outputs of each sample of a batch."""
    count = len(first.array) if first.array is not None and first.array.ndim else 1
    is_batch = count > 1 and session.inputs[0].shape[0] in (1, -1)
    if is_batch and all(array.shape[:1] == (count,) for array in outputs):
        return [[array[index : index + 1] for array in outputs] for index in range(count)]
    return [outputs]


def real_values(info: TensorInfo, stored: np.ndarray) -> np.ndarray:
    """What one of `infer`'s outputs stands for."""
    return dram_formats.dequantize(stored, info.stored) if info.stored else stored


def detect(
    session: Session,
    first: RunInput,
    outputs: Sequence[np.ndarray],
    options: Preprocessing,
    detector: "Detector",
) -> "Detections":
    """The boxes in `infer`'s outputs for one sample, in the pixels of its first input."""
    real = list(map(real_values, session.outputs, outputs))
    return detector(real, first.geometry(session.inputs[0], options))


def save_outputs(folder: Path, arrays: Sequence[np.ndarray], inputs: Sequence[Path] = ()) -> None:
    """Write output_0.npy and so on, or nothing if that would replace one of `inputs`."""
    paths = [folder / f"output_{index}.npy" for index in range(len(arrays))]
    for path in paths:
        refuse_overwrite(path, inputs)
    for path, array in zip(paths, arrays, strict=True):
        write_array(path, array)


def class_names(
    session: Session, labels: Sequence[str], detector: "Detector | None", softmax: bool
) -> Sequence[str]:
    """`labels` by class number. Warns if they, or a softmax, do not suit a compiled model."""
    shapes = [info.shape for info in session.outputs]
    if detector:
        return detector.class_names(labels, detector.class_count(shapes) if session.model else None)
    sizes = sorted({max(shape) for shape in shapes if is_vector(shape)})
    if len(sizes) == 1 and sizes[0] > 0:
        return names_for(labels, sizes[0])
    if session.model and labels and len(labels) not in sizes:
        classes = " or ".join(map(str, sizes)) or "no"
        warn(f"there are {len(labels)} class names, but the model has {classes} classes")
    elif session.model and softmax and not sizes:
        warn("no output is a vector of scores, so there is no softmax to show")
    return labels


def _as_picture_tensor(info: TensorInfo) -> Tensor:
    shape = info.shape
    if len(shape) != 4:
        raise InputError(f"the input {info.name!r} of shape {shape} does not hold a picture")
    size = shape[1:3] if info.layout == "NHWC" else shape[2:]
    return Tensor(info.name, (1, 3, *size), "4W4C8B", (8,), (1.0,))
