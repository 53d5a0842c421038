"""Expected values, and how far outputs are from them."""

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl.compiler.training._torch import torch
from kneron_mdl.core.errors import InputError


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


def sample_losses(loss: str, output: torch.Tensor, expected: np.ndarray) -> torch.Tensor:
    """One loss for each sample. Cross-entropy takes the output's channels for logits."""
    target = torch.from_numpy(np.array(expected))
    if target.ndim == 1:
        target = torch.nn.functional.one_hot(target, output.shape[1]).float()[:, :, None, None]
    if loss == "mse":
        return ((output - target) ** 2).mean(dim=(1, 2, 3))
    return torch.nn.functional.cross_entropy(output, target, reduction="none").mean(dim=(1, 2))
