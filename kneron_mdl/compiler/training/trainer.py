"""The step interface of fine-tuning."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl import dram_formats, parser
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.compiling import CompileOptions
from kneron_mdl.compiler.export import export_onnx
from kneron_mdl.compiler.pixels import PerChannel
from kneron_mdl.compiler.training import checkpoints
from kneron_mdl.compiler.training.epochs import Epoch, Schedule, TrainingData, hold_out
from kneron_mdl.compiler.training.features import Features, FrozenLayers
from kneron_mdl.compiler.training.learner import Learner, StepResult, as_expected
from kneron_mdl.compiler.training.options import TrainingOptions
from kneron_mdl.compiler.training.sources import open_source
from kneron_mdl.compiler.training.split import split
from kneron_mdl.core.errors import FormatError, InputError, StateError
from kneron_mdl.data.calibration import CalibrationData
from kneron_mdl.data.description import ModelDescription, write_described
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.graph import Graph


class Trainer:
    """Trains the last layers of a model, with the chip's arithmetic in every forward pass.

    `source` is a compiled model, or an ONNX, TFLite or built one with `calibration` inputs
    and their `preprocessing`, `target`, `mean`, `std` and `bgr`, as for compiling.
    `classes` replaces a classifier's head with a new one of that many outputs.
    """

    def __init__(
        self,
        source: Any,
        options: TrainingOptions | None = None,
        *,
        classes: int | None = None,
        model_id: int | None = None,
        calibration: CalibrationData | None = None,
        preprocessing: Preprocessing | None = None,
        target: str | None = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        bgr: bool = False,
    ) -> None:
        options = options or TrainingOptions()
        if classes is not None and not 2 <= classes <= 8192:
            raise InputError(f"a classifier has 2 to 8192 classes, not {classes}")
        compiling = CompileOptions(preprocessing=preprocessing, mean=mean, std=std, bgr=bgr)
        self._origin = origin = open_source(source, model_id, calibration, compiling, target)
        self.preprocessing = (
            preprocessing or (origin.description or ModelDescription()).preprocessing
        )
        self._split = split(origin, options.layers, classes, options.seed)
        self._learner = Learner(self._split, options)
        self._stack: ExitStack | None = ExitStack()
        self._frozen = FrozenLayers(self._split, self._stack)
        self.target = origin.target.name
        (value,) = self._split.inputs.values()
        self.input = parser.Tensor("input", value.shape, "4W4C8B", value.radix, value.scale)
        values = {**self._split.frozen.values, **self._split.learning.values}
        self.output_shapes = tuple(values[name].shape for name in self._split.outputs)

    @property
    def options(self) -> TrainingOptions:
        """The options in force."""
        return self._learner.options

    @options.setter
    def options(self, options: TrainingOptions) -> None:
        """Between steps, anything but `layers` may change. Another optimiser starts afresh."""
        before = self.options
        if options.layers != before.layers:
            raise StateError("which layers learn is fixed when a Trainer is made")
        self._learner.options = options
        if options.optimizer != before.optimizer:
            self._learner.restart_optimizer()

    @property
    def trained_layers(self) -> tuple[str, ...]:
        """The names of the layers whose weights change."""
        return self._split.trained

    def step(self, inputs: ArrayLike, expected: Any, update: bool = True) -> StepResult:
        """Run one batch, and learn from it if `update` is set.

        `inputs` is (N, C, H, W): real values, or the integers that the chip stores. `expected` is
        class numbers or real values; for several outputs, a list with such an entry for each.
        """
        self._check_open()
        batch = self._stored(inputs)
        wanted = self._expected(expected, len(batch))
        return self._learner.step(self._frozen.remembered(batch), wanted, update)

    def fit(
        self,
        inputs: np.ndarray | Sequence[np.ndarray | None],
        expected: Any,
        epochs: int = 10,
        *,
        validation: float = 0.0,
        checkpoint: PathLike | None = None,
        progress: Progress | None = None,
    ) -> list[Epoch]:
        """Train on a whole data set, given as for `step`. Each input is read once; None skips one.

        `validation` is the share that is kept out to measure with. If `checkpoint` exists training
        goes on from it, and ends with the same weights as if it had never stopped.
        """
        self._check_open()
        if epochs < 1 or not 0 <= validation < 1 or not len(inputs):
            raise InputError(
                "training needs inputs, 1 or more epochs and a validation share below 1"
            )
        wanted, options, position = self._expected(expected, len(inputs)), self.options, None
        if checkpoint is not None and os.path.exists(checkpoint):
            position = self.load_checkpoint(checkpoint)
            self.options = options
        features, rows = self._extract(inputs, progress or silent)
        data = TrainingData(features, wanted, *hold_out(rows, wanted[0], validation, options.seed))
        schedule = Schedule(self._learner, data, position)

        def save() -> None:
            if checkpoint is not None:
                self.save_checkpoint(checkpoint, schedule.position)

        schedule.run(epochs, save, progress or silent)
        return schedule.history

    @property
    def graph(self) -> Graph:
        """The fixed-point graph as it is now."""
        if self._learner.network.statistics:
            return self._split.joined(self._learner.network.fixed())
        if self._split.new_head:
            raise StateError("the new head has no numbers yet; run a step first")
        return self._origin.graph

    def to_nef(self) -> bytes:
        """The model as it is now, compiled."""
        origin = self._origin
        return origin.target.generate({origin.model_id: self.graph}, version=origin.version).nef

    def save(self, path: PathLike) -> None:
        """Write the compiled model and any description, atomically and never over its source."""
        origin, descriptions = self._origin, {}
        if origin.description:
            description = replace(origin.description, preprocessing=self.preprocessing)
            if self._split.new_head:
                description = replace(description, outputs=(), tail=None)
            descriptions[origin.model_id] = description
        write_described(path, self.to_nef(), descriptions, origin.files)

    def export_onnx(self, path: PathLike, mode: str = "float") -> None:
        """Write the model as it is now in ONNX; `mode` is as for `compiler.export_onnx`."""
        exported = export_onnx(parser.load(self.to_nef()).models[0], mode)
        write_atomically(path, exported.SerializeToString(), self._origin.files)

    def save_checkpoint(self, path: PathLike, position: dict[str, Any] | None = None) -> None:
        """Write weights, ranges and optimiser state. `position` is any JSON to keep with them."""
        arrays = self._learner.state()
        record = {
            "model": self._fingerprint(),
            "options": asdict(self.options),
            "first_loss": self._learner.first_loss,
            "position": position or {},
            "arrays": checkpoints.digest(arrays),
        }
        checkpoints.write_checkpoint(path, arrays, record, self._origin.files)

    def load_checkpoint(self, path: PathLike) -> dict[str, Any]:
        """Go on from a checkpoint, with the options that it was made with. Returns its position."""
        arrays, record = checkpoints.read_checkpoint(path)
        if record.get("model") != self._fingerprint():
            raise InputError(
                f"{path} is a checkpoint of another model, or of other layers or classes"
            )
        try:
            options = replace(TrainingOptions(**record["options"]), layers=self.options.layers)
            sound = record["arrays"] == checkpoints.digest(arrays)
            first_loss, position = record["first_loss"], dict(record["position"])
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise FormatError(f"{path} is damaged: its contents do not match its record")
        self._learner.options, self._learner.first_loss = options, first_loss
        self._learner.restore(arrays)
        return position

    def close(self) -> None:
        """Free the engines and temporary files. The model can still be saved."""
        if self._stack:
            self._stack.close()
        self._stack = None

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._stack is None:
            raise StateError("the trainer is closed")

    def _extract(self, inputs: Any, progress: Progress) -> tuple[Features, np.ndarray]:
        """The features of a data set, and the numbers of the rows that have any."""
        table, rows = self._frozen.table(len(inputs)), []
        for row, x in enumerate(inputs):
            if x is not None:
                rows.append(row)
                for name, array in self._frozen.run(self._stored(np.asarray(x)[None])).items():
                    table[name][row] = array[0]
            progress("Running the frozen layers", row + 1, len(inputs))
        if not rows:
            raise InputError("every input is None")
        return table, np.array(rows)

    def _fingerprint(self) -> str:
        shapes = {name: tuple(x.shape) for name, x in self._learner.network.parameters.items()}
        return checkpoints.digest((self._origin.graph.layers, shapes))

    def _stored(self, inputs: ArrayLike) -> np.ndarray:
        array, shape = np.asarray(inputs), self.input.shape
        if array.shape[1:] != shape[1:] or not array.size:
            raise InputError(
                f"the inputs must have the shape (N, {str(shape[1:])[1:]}, not {array.shape}"
            )
        convert = dram_formats.as_stored if array.dtype.kind in "iu" else dram_formats.quantize
        return np.ascontiguousarray(convert(array, self.input))

    def _expected(self, expected: Any, count: int) -> list[np.ndarray]:
        shapes = self.output_shapes
        if len(shapes) == 1:
            expected = [expected]
        if not isinstance(expected, Sequence) or len(expected) != len(shapes):
            raise InputError(
                f"the model has {len(shapes)} outputs; give a list of expected values for each"
            )
        pairs = enumerate(zip(expected, shapes, strict=True))
        return [as_expected(own, shape, count, index) for index, (own, shape) in pairs]
