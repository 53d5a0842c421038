"""The named list of rewrites. Each target draws on those that its own refusals call for."""

from kneron_mdl.compiler.float_layers import Curve, DilatedConv, Interpolate, PickChannels, Product
from kneron_mdl.compiler.rewrites import channels, interpolation, kernels, pools, resampling
from kneron_mdl.compiler.rewrites.fitting import Fitting, Rewrite
from kneron_mdl.graph import Add, Conv, Dense, MaxPool, Pass, Resample

__all__ = ["EXACT_REWRITES", "REWRITES", "Fitting", "Rewrite"]

# For a layer that a target refuses, the first one that applies is taken.
REWRITES = (
    Rewrite("activation", (Conv, Dense, Add, Pass), channels.activate_separately, in_tail=True),
    Rewrite("lower limit", (Pass,), channels.shift_lower_limit, in_tail=True),
    Rewrite("slope", (Pass,), channels.slope_from_relus),
    Rewrite("other limits", (Pass,), channels.limits_as_curve, exact=False),
    Rewrite("curve", (Curve,), channels.curve_as_ramps, exact=False),
    Rewrite("product", (Product,), channels.product_as_ramps, exact=False),
    Rewrite("channel order", (PickChannels,), channels.pick_channels, in_tail=True),
    Rewrite("small dilation", (DilatedConv,), kernels.spread_taps, in_tail=True),
    Rewrite("large dilation", (DilatedConv,), kernels.shift_for_each_tap),
    Rewrite("large kernel", (Conv,), kernels.split_kernel),
    Rewrite("other stride", (Conv,), kernels.skip_afterwards),
    Rewrite("other padding", (Conv,), kernels.crop_or_pad_first),
    Rewrite("large global average", (Pass,), pools.average_in_stages, in_tail=True),
    Rewrite("pool of one row", (MaxPool,), pools.square_over_one_row, in_tail=True),
    Rewrite("global maximum", (MaxPool,), pools.halve_until_square, in_tail=True),
    Rewrite("pool with another stride", (MaxPool,), pools.skip_afterwards),
    Rewrite("oblong pool", (MaxPool,), pools.square_first),
    Rewrite("thin pool", (MaxPool,), pools.compare_neighbours),
    Rewrite("every second pixel", (Resample,), resampling.skip_pixels, in_tail=True),
    Rewrite("crop or shift", (Resample,), resampling.shift_window),
    Rewrite("zero border", (Resample,), resampling.pad_afterwards),
    Rewrite("zeros between pixels", (Resample,), resampling.space_by_two),
    Rewrite("wide upsampling", (Resample,), resampling.double_first),
    Rewrite("other border", (Resample,), resampling.add_border),
    Rewrite("other pixels", (Resample,), resampling.upsample_and_skip),
    Rewrite("bilinear, by a simple ratio", (Interpolate,), interpolation.interpolate_exactly),
    Rewrite("other bilinear", (Interpolate,), interpolation.interpolate_on_a_grid, exact=False),
)
EXACT_REWRITES = tuple(rewrite for rewrite in REWRITES if rewrite.exact)
