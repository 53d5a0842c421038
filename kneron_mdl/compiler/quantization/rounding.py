"""Rounds kernels so that their errors cancel on the smooth inputs that pictures give."""

import numpy as np

_NEIGHBOUR_CORRELATION = 0.6


def rounded_kernels(exact: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Round the last axis, a kernel's taps, to int8 values.

    Each tap's error is handed on to the taps that are still to be rounded, in the shares that
    minimise the error of the sum if pixels are the more alike the closer they lie.
    """
    y, x = np.divmod(np.arange(rows * columns), columns)
    correlation = _NEIGHBOUR_CORRELATION ** np.hypot(y[:, None] - y, x[:, None] - x)
    shares = np.linalg.cholesky(np.linalg.inv(correlation))
    shares = (shares / shares.diagonal()).astype(np.float32)
    taps = np.moveaxis(exact, -1, 0).clip(-128, 127, order="C")
    used = taps != 0  # the gaps of a dilated or sparse kernel stay empty
    for tap in range(len(taps)):
        whole = np.rint(taps[tap]).clip(-128, 127) * used[tap]
        error = taps[tap] - whole
        taps[tap] = whole
        for later in range(tap + 1, len(taps)):
            taps[later] -= error * shares[later, tap]
    return np.moveaxis(taps, 0, -1)
