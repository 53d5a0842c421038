"""The chips' arithmetic written out again, so that tests do not lean on the product's."""

import numpy as np


def rnd(x, shift):
    return (x + (1 << shift - 1)) >> shift if shift > 0 else x << -shift


def sat8(x):
    return np.clip(x, -128, 127)


def sat16(x):
    return np.clip(x, -32768, 32767)


def correlate(x, kernel, pad=0):
    x = np.pad(x.astype(np.int64), ((0, 0), (pad, pad), (pad, pad)))
    rows, columns = x.shape[1] - kernel.shape[2] + 1, x.shape[2] - kernel.shape[3] + 1
    return sum(
        np.einsum("oc,cyx->oyx", kernel[:, :, i, j], x[:, i : i + rows, j : j + columns])
        for i, j in np.ndindex(kernel.shape[2:])
    )
