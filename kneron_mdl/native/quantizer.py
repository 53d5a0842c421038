"""`quantize` for one shape and factor, with every argument but the input worked out beforehand."""

import numpy as np

from kneron_mdl.native.library import functions, instruction_set
from kneron_mdl.native.plan import address


class Quantizer:
    """Rounds into `result`, which the next call overwrites. Ties go to even."""

    def __init__(self, shape: tuple[int, ...], factor: float) -> None:
        self.result = np.empty(shape, np.int8)
        self._factor = np.array([factor], np.float32)
        self._function, self._kernels = functions().km_quantize, instruction_set().address
        self._rest = (self.result.ctypes.data, 1, self.result.size, self._factor.ctypes.data, 1, 0)
        self._shape, self._float32 = shape, np.dtype(np.float32)

    def take(self, x: np.ndarray) -> bool:
        """False for a NaN, and for anything but a dense, writable float32 array of the shape."""
        if x.dtype is not self._float32 or x.shape != self._shape:
            return False
        try:
            start = address(x)
        except TypeError:
            return False
        return start % 4 == 0 and bool(self._function(self._kernels, start, *self._rest))
