"""How a model is trained."""

import math
from dataclasses import dataclass

from kneron_mdl.core.errors import InputError

LOSSES = ("cross-entropy", "mse")
REDUCTIONS = ("mean", "sum")
OPTIMIZERS = ("adam", "sgd")


@dataclass(frozen=True)
class TrainingOptions:
    """Which layers learn, and how."""

    layers: int | str = 1  # how many of the last layers with weights learn: a number or "all"
    loss: str = "cross-entropy"
    reduction: str = "mean"  # over the samples of a batch
    optimizer: str = "adam"
    learning_rate: float = 0.001
    batch_size: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (
            ("loss", LOSSES),
            ("reduction", REDUCTIONS),
            ("optimizer", OPTIMIZERS),
        ):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {' or '.join(choices)}, not {getattr(self, name)!r}")
        if self.layers != "all" and not (isinstance(self.layers, int) and self.layers >= 0):
            raise InputError(f'layers is a number from 0 or "all", not {self.layers!r}')
        if not (math.isfinite(self.learning_rate) and self.learning_rate > 0):
            raise InputError(f"the learning rate must be above 0, not {self.learning_rate}")
        for name, least in (("batch_size", 1), ("seed", 0)):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < least:
                raise InputError(f"{name} is a number from {least}, not {getattr(self, name)!r}")
