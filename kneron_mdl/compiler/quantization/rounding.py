"""Rounds weights so that their errors cancel on inputs that are alike."""

import numpy as np

# Tuned on ResNet-18 and ResNet-50 with the photographs of benchmarks/compiler_accuracy.py.
_NEIGHBOUR_CORRELATION = 0.6
_DAMPING = 0.02  # of a measured covariance, as a share of each variance
_DAMPING_FOR_CHANCE = 0.1  # the same, times the channels for each position that was seen


def rounded_kernels(exact: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Round the last axis, a kernel's taps, taking close pixels to be alike."""
    y, x = np.divmod(np.arange(rows * columns), columns)
    return _rounded(exact, _NEIGHBOUR_CORRELATION ** np.hypot(y[:, None] - y, x[:, None] - x))


def rounded_across_channels(exact: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Round the last axis, the input channels, given (channels, positions) of them in steps."""
    centred = (inputs - inputs.mean(axis=1, keepdims=True)).astype(np.float32)
    covariance = (centred @ centred.T).astype(np.float64) / inputs.shape[1]
    damping = _DAMPING + _DAMPING_FOR_CHANCE * len(inputs) / inputs.shape[1]
    variance = covariance.diagonal()
    order = np.argsort(-variance, kind="stable")  # the weak channels are left with the last errors
    damped = covariance + np.diag(damping * (variance + variance.mean()) + 1 / 12)
    return _rounded(exact[..., order], damped[np.ix_(order, order)])[..., np.argsort(order)]


def _rounded(exact: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round the last axis to int8 values, one weight after another.

    Each error is handed on to the weights still to come, in the shares that minimise the variance
    of the error of the sum. Zeros stay zeros, as in a dilated kernel or between groups.
    """
    shares = np.linalg.cholesky(np.linalg.inv(covariance))
    shares = (shares / shares.diagonal()).astype(np.float32)
    weights = exact.reshape(-1, len(shares)).T.clip(-128, 127, order="C")
    errors = np.zeros_like(weights)
    for index, own in enumerate(weights):
        wanted = own - shares[index, :index] @ errors[:index]
        weights[index] = np.rint(wanted).clip(-128, 127) * (own != 0)
        errors[index] = wanted - weights[index]
    return weights.T.reshape(exact.shape)
