"""How far values may go on inputs that calibration has not seen."""

import numpy as np

from kneron_mdl.compiler.quantization.statistics import Statistics

NARROWEST = 1e-9
# Tuned on ResNet-18 and ResNet-50 with the photographs of benchmarks/compiler_accuracy.py, as are
# the powers in `with_margin`.
MARGIN = 1.08
INACTIVE_SHARE = 1 / 2  # of the median range, for a channel that calibration hardly activates
_OUTPUT_MARGIN = 1.3  # a clipped output cannot tell the best class from the second best
# A range of so many may exceed that margin, as its steps are still fine. Chosen
# with the networks of benchmarks/zoo.py.
_OUTPUT_DEVIATIONS = 6
_SETTLED_PEAK_RATIO = 0.68  # from here on, the calibration data has shown how far a channel goes
# Factors on the distances from a channel's mean to its ends. Tuned on MobileNetV3-Small.
_LEAST_GROWTH, _MOST_GROWTH = 1.3, 4
_FEW_VALUES = 32  # with so few in a channel, the least factor is greater by 1

Ends = tuple[np.ndarray, np.ndarray]


def likely_ends(seen: Statistics) -> Ends:
    """The least and the greatest value to prepare for in each channel."""
    mean = np.clip(seen.mean, seen.low, seen.high)

    def greatest(mean: np.ndarray, high: np.ndarray) -> np.ndarray:
        least, most = (mean + x * (high - mean) for x in (_least_growth(seen), _MOST_GROWTH))
        wanted = with_margin(np.maximum(high, 0), seen.peak_ratio, INACTIVE_SHARE)
        return np.maximum(least, np.minimum(wanted, most))

    return -greatest(-mean, -seen.low), greatest(mean, seen.high)


def _least_growth(seen: Statistics) -> float:
    return _LEAST_GROWTH + _FEW_VALUES / max(seen.count, _FEW_VALUES / 2)


def output_limit(seen: Statistics) -> float:
    """The margin is for what varies. An autoencoder's outputs are mostly a constant."""
    ends = seen.mean + _least_growth(seen) * (np.stack([seen.low, seen.high]) - seen.mean)
    peak = seen.peak.max()
    deviation = np.median(seen.deviation) if seen.count else 0
    most = max(_OUTPUT_MARGIN * peak, _OUTPUT_DEVIATIONS * deviation)
    return float(np.clip(np.abs(ends).max(), MARGIN * peak, most))


def with_margin(sizes: np.ndarray, peak_ratio: float, floor: float = 0) -> np.ndarray:
    """Ranges for pictures that calibration has not seen.

    Late in a network, a channel is active only for some subjects, and its peak in a few dozen
    pictures says little. The more the samples' peaks differ, the further each channel may grow
    towards the large channels of its tensor.
    """
    active = np.sort(sizes[sizes > 0])
    if not active.size:
        return np.full_like(sizes, NARROWEST)
    median, large = np.interp((0.5, 0.95), np.linspace(0, 1, active.size), active)
    growth = max(_SETTLED_PEAK_RATIO / peak_ratio, 1) ** 1.5
    sizes = np.maximum(sizes, max(floor, NARROWEST) * median)
    return MARGIN * growth**0.15 * np.clip(large, sizes, sizes * growth)
