"""Teaching a classifier the classes of a folder of pictures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kneron_mdl import compiler, dram_formats
from kneron_mdl._support.files import PathLike, fitting_name
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler import TrainingOptions
from kneron_mdl.compiler.pixels import PerChannel
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.data.class_names import write_labels
from kneron_mdl.data.folders import class_folders
from kneron_mdl.data.pictures import read_picture
from kneron_mdl.dram_formats import Preprocessing

if TYPE_CHECKING:  # `km.finetune` must load without PyTorch, which these import
    from kneron_mdl.compiler import Epoch, Trainer

_NAMED_FAILURES = 10


@dataclass(frozen=True)
class FineTuned:
    """What `finetune` has learnt."""

    trainer: "Trainer"
    labels: tuple[str, ...]
    history: tuple["Epoch", ...]
    pictures: int  # the readable ones

    def save(self, path: PathLike) -> Path:
        """Write the NEF and, beside it, its class names. Returns the name of that second file."""
        self.trainer.save(path)
        write_labels(labels_path(path), self.labels)
        return labels_path(path)


def labels_path(nef: PathLike) -> Path:
    """Where the class names of a fine-tuned NEF are kept."""
    return Path(nef).with_name(fitting_name(Path(nef).stem, ".labels.txt"))


def finetune(
    source: Any,
    folder: PathLike,
    options: TrainingOptions | None = None,
    *,
    epochs: int = 10,
    validation: float = 0.2,
    preprocessing: Preprocessing | None = None,
    model_id: int | None = None,
    checkpoint: PathLike | None = None,
    progress: Progress | None = None,
    target: str | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    bgr: bool = False,
) -> FineTuned:
    """Give a classifier a new head, with a class for each subfolder, and train it."""
    classes = _checked_classes(Path(folder))
    paths = [path for members in classes.values() for path in members]
    numbers = np.repeat(np.arange(len(classes)), [len(members) for members in classes.values()])
    trainer = compiler.Trainer(
        source,
        options,
        classes=len(classes),
        model_id=model_id,
        calibration=folder,
        preprocessing=preprocessing,
        target=target,
        mean=mean,
        std=std,
        bgr=bgr,
    )
    pictures = _Pictures(paths, [list(classes)[n] for n in numbers], trainer)
    with trainer:
        history = trainer.fit(
            pictures,
            numbers,
            epochs,
            validation=validation,
            checkpoint=checkpoint,
            progress=progress,
        )
    return FineTuned(trainer, tuple(classes), tuple(history), len(paths) - pictures.failures)


def _checked_classes(folder: Path) -> dict[str, list[Path]]:
    classes = class_folders(folder)
    if len(classes) < 2:
        raise InputError(
            f"{folder} needs a subfolder for each of two or more classes; it has {len(classes)}"
        )
    if empty := [name for name, members in classes.items() if not members]:
        raise InputError(
            f"no pictures in the class {', '.join(map(repr, empty))} of {folder}; "
            "add some, or remove the folder"
        )
    return classes


class _Pictures(Sequence[np.ndarray | None]):
    """The model's input for each picture, made when asked for; None for an unreadable one."""

    def __init__(
        self,
        paths: list[Path],
        labels: list[str],
        trainer: "Trainer",
    ) -> None:
        self._paths, self._labels = paths, labels
        self._tensor, self._target = trainer.input, trainer.target
        self._options = trainer.preprocessing
        self._left = Counter(labels)
        self.failures = 0

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        path, label = self._paths[index], self._labels[index]
        try:
            picture = read_picture(path)
        except (FormatError, InputError) as error:
            self._note_failure(label, error)
            return None
        try:
            return dram_formats.preprocess(picture, self._tensor, self._target, self._options)[0]
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def _note_failure(self, label: str, error: Exception) -> None:
        self.failures += 1
        self._left[label] -= 1
        if not self._left[label]:
            raise InputError(f"the class {label!r} has no readable picture: {error}") from error
        if self.failures <= _NAMED_FAILURES:
            warn(f"left out an unreadable picture: {error}")
        elif self.failures == _NAMED_FAILURES + 1:
            warn("more pictures are unreadable; they are left out without being named")
