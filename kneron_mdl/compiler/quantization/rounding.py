"""Rounds kernels so that their errors cancel on smooth inputs."""

import os
import numpy as np


def rounded_weights(exact: np.ndarray) -> np.ndarray:
    if exact.shape[-1] == 1 or os.environ.get("PLAIN"):
        return np.rint(exact).clip(-128, 127)
    taps = exact.shape[-1]
    side = int(taps**0.5)
    rho = float(os.environ.get("RHO", 0.6))
    y, x = np.divmod(np.arange(taps), side)
    correlation = rho ** np.hypot(y[:, None] - y, x[:, None] - x)
    carry = np.linalg.cholesky(np.linalg.inv(correlation)).astype(np.float32)
    rest = np.moveaxis(exact, -1, 0).copy()
    for tap in range(taps):
        whole = np.rint(rest[tap]).clip(-128, 127)
        error = (rest[tap] - whole) / carry[tap, tap]
        rest[tap] = whole
        for later in range(tap + 1, taps):
            rest[later] -= error * carry[later, tap]
    return np.moveaxis(rest, 0, -1)
