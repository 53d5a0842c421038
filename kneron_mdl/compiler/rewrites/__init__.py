"""The named list of rewrites. Each target draws on those that its own refusals call for."""

from kneron_mdl.compiler.float_layers import DilatedConv, PickChannels
from kneron_mdl.compiler.rewrites import channels, kernels, pools, resampling
from kneron_mdl.compiler.rewrites.fitting import Fitting, Rewrite
from kneron_mdl.graph import MaxPool, Pass, Resample

__all__ = ["REWRITES", "Fitting", "Rewrite"]

# For a layer that a target refuses, the first one that applies is taken.
REWRITES = (
    Rewrite("lower limit", Pass, channels.shift_lower_limit),
    Rewrite("channel order", PickChannels, channels.pick_channels),
    Rewrite("small dilation", DilatedConv, kernels.spread_taps),
    Rewrite("pool of one row", MaxPool, pools.square_over_one_row),
    Rewrite("global maximum", MaxPool, pools.halve_until_square),
    Rewrite("every second pixel", Resample, resampling.skip_pixels),
    Rewrite("nearest upsampling", Resample, resampling.upsample),
)
