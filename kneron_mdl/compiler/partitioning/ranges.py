"""Each channel's least and greatest value, which can stand in for calibration data."""

from collections.abc import Mapping

import numpy as np

Ranges = Mapping[str, tuple[np.ndarray, np.ndarray]]


def widened(ranges: Ranges, values: Mapping[str, np.ndarray]) -> Ranges:
    """The ranges that also hold these NCHW values."""
    seen = {name: (x.min(axis=(0, 2, 3)), x.max(axis=(0, 2, 3))) for name, x in values.items()}
    for name, (low, high) in ranges.items():
        seen[name] = np.minimum(low, seen[name][0]), np.maximum(high, seen[name][1])
    return seen
