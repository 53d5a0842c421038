"""Warnings about inputs that give a plausible but wrong answer."""

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import warn
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.parser.model import Tensor

# For each input radix, the usual training conventions and the mode that gives each.
_CONVENTIONS = {
    8: {"kneron": "-0.5..0.5"},
    7: {"tensorflow": "-1..1", "yolo": "0..1", "sub128-div2": "-0.5..0.5"},
}
_SCALE_TOLERANCE = 0.02  # 127/128 and 255/256 count as a scale of 1


def check_preprocessing(tensor: Tensor, options: Preprocessing) -> None:
    """Warn if the options do not suit the input. A NEF does not say how its model was trained."""
    if tensor.shape[1] == 1 and options.image_format != "raw8":
        warn("the model has one channel, so it sees only red; for grey, give --image-format raw8")
    is_unscaled = abs(tensor.scale[0] - 1) < _SCALE_TOLERANCE
    usual = _CONVENTIONS.get(tensor.radix[0], {}) if is_unscaled else {}
    operation = dram_formats.NORMALIZATIONS[options.normalize]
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
