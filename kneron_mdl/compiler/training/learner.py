"""One step of training, from the frozen layers' features, and the state that it changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl.compiler.training._torch import torch
from kneron_mdl.compiler.training.features import Features
from kneron_mdl.compiler.training.network import LearningLayers, Tensors
from kneron_mdl.compiler.training.options import TrainingOptions
from kneron_mdl.compiler.training.split import Split
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats import factor

_DIVERGED = 1000  # times the first loss, or times 1 if that was smaller


@dataclass(frozen=True)
class StepResult:
    """For each output: its loss, and the values that the compiled model gave before any update."""

    losses: tuple[float, ...]
    outputs: tuple[np.ndarray, ...]

    def total(self, options: TrainingOptions) -> float:
        """The sum of the losses of all samples and outputs."""
        return sum(self.losses) * (len(self.outputs[0]) if options.reduction == "mean" else 1)


class Learner:
    """The layers that learn, with their optimiser."""

    def __init__(self, split: Split, options: TrainingOptions) -> None:
        self._split, self.options = split, options
        self.network = LearningLayers(split)
        self.first_loss: float | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self.restart_optimizer()

    def restart_optimizer(self) -> None:
        parameters = list(self.network.parameters.values())
        kind = torch.optim.Adam if self.options.optimizer == "adam" else torch.optim.SGD
        self._optimizer = kind(parameters, lr=self.options.learning_rate) if parameters else None

    def calibrate(self, features: Features) -> None:
        if not self.network.statistics:
            self.network.calibrate(features)

    def step(self, features: Features, expected: Sequence[np.ndarray], update: bool) -> StepResult:
        self.calibrate(features)
        options, optimizer = self.options, self._optimizer if update else None
        with torch.set_grad_enabled(optimizer is not None):
            values, unrounded = self.network.forward(features)
            for name in set(self._split.outputs) & set(features):
                real = features[name] / factor(self._split.frozen.values[name])
                values[name] = torch.from_numpy(real)
            outputs = [values[name] for name in self._split.outputs]
            each = [
                _sample_losses(options.loss, *pair) for pair in zip(outputs, expected, strict=True)
            ]
            totals = torch.stack(
                [x.mean() if options.reduction == "mean" else x.sum() for x in each]
            )
            if optimizer:
                self._learn(optimizer, totals.sum(), sum(x.mean().item() for x in each), unrounded)
        return StepResult(tuple(totals.tolist()), tuple(x.detach().numpy() for x in outputs))

    def _learn(
        self, optimizer: torch.optim.Optimizer, loss: torch.Tensor, mean: float, unrounded: Tensors
    ) -> None:
        if self.first_loss is None:
            self.first_loss = mean
        optimizer.param_groups[0]["lr"] = self.options.learning_rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        self.network.update_ranges(unrounded)
        if not (mean <= _DIVERGED * max(self.first_loss, 1) and self.network.is_sound()):
            raise InputError(
                f"training has diverged: the loss went from {self.first_loss:.3g} to {mean:.3g} "
                f"and the weights keep growing; choose a learning rate below "
                f"{self.options.learning_rate:g}"
            )

    def state(self) -> dict[str, np.ndarray]:
        network = self.network
        arrays = {f"weights/{n}": x.detach().numpy() for n, x in network.parameters.items()}
        arrays |= {f"statistics/{n}": x.numpy() for n, x in network.statistics.items()}
        for name, parameter in network.parameters.items():
            state = self._optimizer.state.get(parameter, {}) if self._optimizer else {}
            arrays |= {f"optimizer/{role}/{name}": x.numpy() for role, x in state.items()}
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        network = self.network
        self.restart_optimizer()
        network.statistics.clear()
        network.changed()
        for key, array in arrays.items():
            kind, _, name = key.partition("/")
            if kind == "weights":
                network.parameters[name].data.copy_(torch.from_numpy(array))
            elif kind == "statistics":
                network.statistics[name] = torch.from_numpy(array)
            elif self._optimizer:
                role, _, name = name.partition("/")
                self._optimizer.state[network.parameters[name]][role] = torch.from_numpy(array)


def as_expected(values: ArrayLike, shape: tuple[int, ...], count: int, index: int) -> np.ndarray:
    """Class numbers as int64 (count,), or real values as float32 in the output's shape."""
    array = np.asarray(values)
    if (
        array.dtype.kind in "iu"
        and array.shape == (count,)
        and shape[1] > 1
        and shape[2:] == (1, 1)
    ):
        if array.min() < 0 or array.max() >= shape[1]:
            raise InputError(
                f"output {index} has the classes 0 to {shape[1] - 1}, but the expected ones go "
                f"from {array.min()} to {array.max()}"
            )
        return array.astype(np.int64)
    wanted = (count, *shape[1:])
    if (
        array.dtype.kind not in "fiub"
        or array.shape[:1] != (count,)
        or _sizes(array.shape) != _sizes(wanted)
    ):
        raise InputError(
            f"output {index} needs {count} class numbers, or real values of shape {wanted}; "
            f"got {array.dtype} of shape {array.shape}"
        )
    if not np.isfinite(array).all():
        raise InputError(f"the expected values of output {index} are not all finite")
    return array.reshape(wanted).astype(np.float32)


def _sizes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _sample_losses(loss: str, output: torch.Tensor, expected: np.ndarray) -> torch.Tensor:
    """One loss for each sample. Cross-entropy takes the output's channels for logits."""
    target = torch.from_numpy(np.array(expected))
    if target.ndim == 1:
        target = torch.nn.functional.one_hot(target, output.shape[1]).float()[:, :, None, None]
    if loss == "mse":
        return ((output - target) ** 2).mean(dim=(1, 2, 3))
    return torch.nn.functional.cross_entropy(output, target, reduction="none").mean(dim=(1, 2))
