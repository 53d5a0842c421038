"""The choices that quantisation offers."""

from dataclasses import dataclass

from kneron_mdl.core.errors import InputError

METHODS = ("minmax", "percentile", "mse")
HOST_MODES = ("u8-asym", "i16-sym", "wo-i8-sym", "wo-i16-sym")


@dataclass(frozen=True)
class Quantization:
    """How ranges are chosen, and which corrections are made."""

    method: str = "minmax"  # or "percentile", or "mse" for the least squared error
    percentile: float = 99.99
    equalize: bool = True  # give each inner channel a scale of its own
    bias_correction: bool = True  # cancel the mean error of the rounded weights
    # Decibels that the ramps which stand for curves and products must leave of the outputs. Each
    # 6 more take about 1.4 times the ramps. None: 10 more than rounding leaves, from 23 to 36.
    ramp_snr: float | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"unknown method {self.method!r}; choose from {', '.join(METHODS)}")
        if not 90 <= self.percentile <= 100:
            raise InputError(f"the percentile is {self.percentile}; expected 90 to 100")
        if self.ramp_snr is not None and not 0 <= self.ramp_snr <= 60:
            raise InputError(f"ramp_snr is {self.ramp_snr}; expected 0 to 60 decibels")

    @property
    def tail_share(self) -> float:
        """How much of each channel's largest sizes the method looks at."""
        shares = {"minmax": 0.0, "percentile": 1 - self.percentile / 100, "mse": 1e-3}
        return shares[self.method]
