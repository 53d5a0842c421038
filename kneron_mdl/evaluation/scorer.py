"""Running one picture after another, in whichever process that happens."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import KneronWarning
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.data.pictures import decode_picture
from kneron_mdl.dram_formats import Geometry, Preprocessing
from kneron_mdl.dram_formats.fixed_point import step_size
from kneron_mdl.dram_formats.preprocessing import preprocess_quietly
from kneron_mdl.evaluation.float_model import FloatModel, Original
from kneron_mdl.postprocess import Detector, top_classes
from kneron_mdl.postprocess.classes import is_distribution, is_vector, probabilities
from kneron_mdl.runtime.session import Session

Record = dict[str, Any]  # what one picture gave, as JSON
Picture = Path | bytes | Error  # bytes for a remote worker, or why they could not be read
Result = tuple[Record, bytes | None]  # and the raw outputs, as a .npz file

CAVEAT = "doubt"  # the key, in stored records, of a warning about the picture


@dataclass(frozen=True)
class Task:
    """All that a worker needs."""

    nef: bytes = field(repr=False)
    model_id: int | None
    preprocessing: Preprocessing
    detector: Detector | None = None
    output: int | str | None = None
    against: Original | None = None
    keep_outputs: bool = False
    device: str = "sim"
    engine: str = "auto"
    device_options: dict[str, Any] | None = None


class Scorer:
    """The open model of a task, which turns pictures into records."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._float_model: FloatModel | None = None
        self._session = Session(
            task.nef, task.model_id, task.device, task.engine, 1, device_options=task.device_options
        )
        try:
            self._prepare(task)
        except BaseException:
            self.close()
            raise

    def _prepare(self, task: Task) -> None:
        model = self._session.model
        if model is None or len(model.inputs) != 1:
            raise InputError("only a compiled model with one input can be scored on pictures")
        self._input, self._outputs, self._target = model.inputs[0], model.outputs, model.target
        shapes = [tensor.shape for tensor in model.outputs]
        if task.detector:
            self.class_count = task.detector.class_count(shapes)
        elif task.against and task.output is None and sum(map(is_vector, shapes)) != 1:
            self.class_count = 0  # only the outputs are compared
        else:
            self._scores = self._score_output(task.output)
            self.class_count = int(np.prod(shapes[self._scores]))
        if task.against:
            self._float_model = FloatModel(task.against, model, task.preprocessing)

    def close(self) -> None:
        """Close the sessions."""
        self._session.close()
        if self._float_model:
            self._float_model.close()

    def score_all(self, pictures: Sequence[Picture]) -> list[Result]:
        """A result for each picture. An unreadable one gives a record of its error."""
        return [self._score(picture) for picture in pictures]

    def _score_output(self, key: int | str | None) -> int:
        vectors = [index for index, tensor in enumerate(self._outputs) if is_vector(tensor.shape)]
        chosen = vectors if key is None else [self._session.outputs[key].index]
        if len(chosen) != 1 or chosen[0] not in vectors:
            shapes = ", ".join(f"{i} {tensor.shape}" for i, tensor in enumerate(self._outputs))
            raise InputError(
                f"a classifier has one vector of scores, but the outputs are {shapes}; "
                "choose one with --output, decode a detector with --post, or compare them all "
                "with --against"
            )
        return chosen[0]

    def _score(self, picture: Picture) -> Result:
        if isinstance(picture, Error):
            return {"error": str(picture)}, None
        try:
            with warnings.catch_warnings(record=True) as remarks:
                warnings.simplefilter("ignore")  # Pillow's are about a picture's metadata
                warnings.simplefilter("always", KneronWarning)
                rgb = decode_picture(picture)
            q, geometry, caveat = preprocess_quietly(
                rgb, self._input, self._target, self._task.preprocessing
            )
        except Error as error:
            return {"error": str(error)}, None
        stored = self._session.run_raw(q)
        outputs = list(map(dram_formats.dequantize, stored, self._outputs))
        record: Record = {"size": geometry.picture_size, "found": self._decode(outputs, geometry)}
        if remarks or caveat:
            record[CAVEAT] = str(remarks[0].message) if remarks else caveat
        if self._float_model:
            expected = self._float_model.run(q)
            record["float"] = self._decode(expected, geometry)
            record["noise"] = list(map(_noise, expected, outputs, map(step_size, self._outputs)))
        return record, _as_npz(stored) if self._task.keep_outputs else None

    def _decode(self, outputs: list[np.ndarray], geometry: Geometry) -> list[list[float]]:
        """Rows of (class, score), or of (class, score, x1, y1, x2, y2), best first."""
        if self._task.detector:
            found = self._task.detector(outputs, geometry)
            return [[index, score, *box] for box, score, index in found]
        if not self.class_count:
            return []
        scores = outputs[self._scores].ravel()
        chances = probabilities(scores, step=step_size(self._outputs[self._scores]))
        return [[index, float(chances[index])] for index, _ in top_classes(scores, 5)]


def _noise(expected: np.ndarray, got: np.ndarray, step: float) -> list[float]:
    """The energies of the signal and of the error, and the largest error."""
    signal = expected.astype(np.float64)
    if is_vector(signal.shape) and is_distribution(signal):
        got = probabilities(got, step=step)  # the compiler may have left the softmax to the host
    error = np.abs(signal - got)
    return [float(np.square(signal).sum()), float(np.square(error).sum()), float(error.max())]


def _as_npz(stored: Sequence[np.ndarray]) -> bytes:
    stream = io.BytesIO()
    arrays: dict[str, Any] = {f"output_{index}": array for index, array in enumerate(stored)}
    np.savez(stream, **arrays)
    return stream.getvalue()
