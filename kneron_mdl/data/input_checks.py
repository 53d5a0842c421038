"""Warnings about inputs that give a plausible but wrong answer."""

from collections.abc import Iterable

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.dram_formats.fixed_point import Scaled
from kneron_mdl.dram_formats.preprocessing import picture_tensor
from kneron_mdl.parser.model import Tensor

# For each input radix, the usual training conventions and the mode that gives each.
_CONVENTIONS = {
    8: {"kneron": "-0.5..0.5"},
    7: {"tensorflow": "-1..1", "yolo": "0..1", "sub128-div2": "-0.5..0.5"},
}
_SCALE_TOLERANCE = 0.02  # 127/128 and 255/256 count as a scale of 1
# Calibration by percentile clips 0.01%; pictures in 0..1 in place of -0.5..0.5 clip about 20%.
_CLIPPED_SHARE = 0.01
_TOLERATED_EXCESS = 1.1  # values that are cut by less than a tenth are no cause
_FAR_OUT_SHARE = 0.25  # beyond twice the range, as are pixels left at 0..255
_FEWEST_STEPS = 2  # 0..1 in place of 0..255 spans one
_UNUSABLE_SHARE = 0.1  # of calibration values that the input cannot store
_PIXEL_MODES = ("kneron", "yolo", "tensorflow")  # the narrowest ranges first


def check_clipping(real: np.ndarray, tensor: Scaled, bits: int, what: str) -> bool:
    """Warn if many real values lie outside what `tensor` can store. True if it did."""
    limit = 2 ** (bits - 1) / np.abs(dram_formats.factor(tensor))
    edge = limit * _TOLERATED_EXCESS
    if max(real.max(initial=0), -real.min(initial=0)) <= edge.min():
        return False
    sizes = np.abs(real)
    by_sample = (sizes > edge).reshape(len(real) if real.ndim > 1 else 1, -1).mean(axis=1)
    if by_sample.max() <= _CLIPPED_SHARE:
        return False
    if len(by_sample) > 1 and by_sample.mean() <= _CLIPPED_SHARE:
        worst = int(by_sample.argmax())
        return check_clipping(real[worst : worst + 1], tensor, bits, f"sample {worst} of {what}")
    share = np.count_nonzero(sizes > limit) / real.size
    far = "far " if np.count_nonzero(sizes > 2 * limit) > _FAR_OUT_SHARE * real.size else ""
    warn(
        f"{share:.0%} of the values in {what} lie {far}outside the tensor's range of "
        f"{-limit.max():.3g} to {limit.max():.3g} and were clipped; "
        "are they normalised as the calibration data was?"
    )
    return True


def check_values(
    real: np.ndarray, stored: np.ndarray, tensor: Tensor, what: str, may_be_small: bool = False
) -> bool:
    """Warn if quantising `real` to `stored` has clipped it, or left next to nothing. True if so."""
    if stored.dtype.kind == "f" or not stored.size:
        return False
    peak, bits = max(int(stored.max()), -int(stored.min())), 8 * stored.itemsize
    if peak >= 2 ** (bits - 1) - 2:  # some layouts store only even numbers
        return check_clipping(real, tensor, bits, what)
    if may_be_small or peak >= _FEWEST_STEPS:
        return False
    if np.array_equal(dram_formats.dequantize(stored, tensor), real):
        return False
    limit = 2 ** (bits - 1) / np.abs(dram_formats.factor(tensor)).min()
    warn(
        f"the values in {what} reach only {np.abs(real).max():.3g}, so rounding to the tensor's "
        f"range of {-limit:.3g} to {limit:.3g} leaves next to nothing of them; "
        "are they normalised as the calibration data was?"
    )
    return True


def check_calibration(samples: Iterable[np.ndarray], options: Preprocessing, strict: bool) -> None:
    """Warn if the device cannot make such inputs of pictures with these options.

    The options settle the input's radix, so with `strict`, clipping much is an error.
    """
    shares = np.mean([_shares_outside(sample, options) for sample in samples], axis=0)
    unstorable, foreign, *foreign_by_mode = shares
    if foreign <= _CLIPPED_SHARE:
        return
    black, white = _pixel_range(options)
    modes = zip(_PIXEL_MODES, foreign_by_mode, strict=True)
    fitting = next((mode for mode, share in modes if share <= _CLIPPED_SHARE), None)
    advice = f"give --normalize {fitting}" if fitting and strict else "check --mean and --std"
    message = (
        f"{foreign:.0%} of the calibration values lie outside the {black:.2g} to {white:.2g} that "
        f"normalize {options.normalize} makes of a picture; {advice}, or give no image option"
    )
    if strict and unstorable > _UNUSABLE_SHARE:
        raise InputError(message)
    warn(message)


def _shares_outside(sample: np.ndarray, options: Preprocessing) -> list[float]:
    """Of what the input can store, of the range of `options`, and of each usual mode's."""
    limit = 2.0 ** (7 - picture_tensor((1, 1, 1, 1), options).radix[0])
    usual = (Preprocessing(normalize=mode) for mode in _PIXEL_MODES)
    ranges = [(-limit, limit), *map(_pixel_range, (options, *usual))]
    return [
        float(np.mean(abs(sample - (low + high) / 2) > (high - low) / 2 * _TOLERATED_EXCESS))
        for low, high in ranges
    ]


def _pixel_range(options: Preprocessing) -> tuple[float, float]:
    return dram_formats.input_range(picture_tensor((1, 1, 1, 1), options), options)


def check_channels(channels: int, options: Preprocessing) -> None:
    """Warn if a model for grey pictures is sent colour."""
    if channels == 1 and options.image_format != "raw8":
        warn("the model has one channel, so it sees only red; for grey, give --image-format raw8")


def check_preprocessing(
    tensor: Tensor, options: Preprocessing, compiled_for: Preprocessing | None = None
) -> None:
    """Warn if the options contradict those that a model was compiled for, or else its radix."""
    check_channels(tensor.shape[1], options)
    operation = dram_formats.NORMALIZATIONS[options.normalize]
    if compiled_for is not None:
        if operation != dram_formats.NORMALIZATIONS[compiled_for.normalize]:
            wanted = compiled_for.normalize
            warn(f"the model was compiled for --normalize {wanted}, not {options.normalize}")
        return
    is_unscaled = abs(tensor.scale[0] - 1) < _SCALE_TOLERANCE
    usual = _CONVENTIONS.get(tensor.radix[0], {}) if is_unscaled else {}
    if not usual:
        warn(
            f"the input has radix {tensor.radix[0]} and scale {tensor.scale[0]:.4g}, which no "
            "normalisation of the device is made for; if the result is poor, give a .npy of floats"
        )
    elif operation not in [dram_formats.NORMALIZATIONS[mode] for mode in usual]:
        modes = " or ".join(usual)
        warn(
            f"the input radix {tensor.radix[0]} suits --normalize {modes}, not {options.normalize}"
        )


def normalization_hint(tensor: Tensor) -> str | None:
    """What to try besides the default, if the input's radix allows several conventions."""
    usual = _CONVENTIONS.get(tensor.radix[0], {}) if tensor.radix else {}
    if len(usual) < 2:
        return None
    others = ", ".join(f"{mode} for {span}" for mode, span in list(usual.items())[1:])
    return f"Hint: if the model was not trained on -1..1, try --normalize {others}"
