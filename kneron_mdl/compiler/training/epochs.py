"""Passes over a data set, in an order that a checkpoint can take up again."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.training.checkpoints import digest
from kneron_mdl.compiler.training.features import Features
from kneron_mdl.compiler.training.learner import Learner
from kneron_mdl.core.errors import InputError

CHECKPOINT_SECONDS = 30  # besides the one after each epoch
_CALIBRATION_BYTES = 4 << 20
_CALIBRATION_SAMPLES = 512


@dataclass(frozen=True)
class Epoch:
    """Losses are means for one sample. The held-out figures are the compiled model's own."""

    number: int
    loss: float  # while it was learning
    validation_loss: float | None = None
    validation_accuracy: float | None = None  # where class numbers were expected of one output


@dataclass(frozen=True)
class TrainingData:
    """The features and expected values of a whole data set, and which rows serve for what."""

    features: Features
    expected: Sequence[np.ndarray]
    training: np.ndarray  # row numbers
    held_out: np.ndarray

    def batch(self, rows: np.ndarray) -> tuple[Features, list[np.ndarray]]:
        features = {name: np.asarray(table[rows]) for name, table in self.features.items()}
        return features, [own[rows] for own in self.expected]


def hold_out(
    rows: np.ndarray, expected: np.ndarray, share: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and those to validate with; each class gives its share but keeps one."""
    order = np.random.default_rng(seed).permutation(rows)
    classes = expected[order] if expected.ndim == 1 else np.zeros(len(order))
    held = np.zeros(len(order), bool)
    for label in np.unique(classes):
        members = np.flatnonzero(classes == label)
        held[members[: min(math.ceil(round(share * len(members), 6)), len(members) - 1)]] = True
    return np.sort(order[~held]), np.sort(order[held])


class Schedule:
    """Runs the epochs. A checkpoint needs its `position`, besides the learner's state."""

    def __init__(
        self, learner: Learner, data: TrainingData, position: dict[str, Any] | None
    ) -> None:
        self._learner, self._data = learner, data
        options = learner.options
        parts = (
            dict(data.features),
            data.expected,
            data.training,
            options.seed,
            options.batch_size,
        )
        self._identity = digest(parts)
        position = position or {"data": self._identity, "done": 0, "loss": 0.0, "history": []}
        if position.get("data") != self._identity:
            raise InputError(
                "the checkpoint was made with other data, or another seed, batch size or "
                "validation share; name a new checkpoint file to start again"
            )
        self._done, self._loss = position["done"], position["loss"]  # in the current epoch
        self.history = [Epoch(**epoch) for epoch in position["history"]]

    @property
    def position(self) -> dict[str, Any]:
        history = [asdict(epoch) for epoch in self.history]
        return {"data": self._identity, "done": self._done, "loss": self._loss, "history": history}

    def run(self, epochs: int, save: Callable[[], None], progress: Progress) -> None:
        learner, data = self._learner, self._data
        sample_bytes = sum(table[0].nbytes for table in data.features.values())
        count = min(max(_CALIBRATION_BYTES // sample_bytes, 8), _CALIBRATION_SAMPLES)
        learner.calibrate(data.batch(self._order(0)[:count])[0])
        saved, size = time.monotonic(), len(data.training)
        while len(self.history) < epochs:
            for rows in self._batches(self._order(len(self.history))[self._done :]):
                self._loss += learner.step(*data.batch(rows), update=True).total(learner.options)
                self._done += len(rows)
                progress("Training", len(self.history) * size + self._done, epochs * size)
                if time.monotonic() - saved > CHECKPOINT_SECONDS:
                    save()
                    saved = time.monotonic()
            self.history.append(Epoch(len(self.history) + 1, self._loss / size, *self._validate()))
            self._done, self._loss = 0, 0.0
            save()

    def _order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._learner.options.seed, epoch]).permutation(
            self._data.training
        )

    def _batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        size = self._learner.options.batch_size
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def _validate(self) -> tuple[float | None, float | None]:
        data, loss, correct = self._data, 0.0, 0
        has_classes = len(data.expected) == 1 and data.expected[0].ndim == 1
        for rows in self._batches(data.held_out):
            result = self._learner.step(*data.batch(rows), update=False)
            loss += result.total(self._learner.options)
            if has_classes:
                top = result.outputs[0].reshape(len(rows), -1).argmax(axis=1)
                correct += int((top == data.expected[0][rows]).sum())
        count = len(data.held_out)
        return (loss / count, correct / count if has_classes else None) if count else (None, None)
