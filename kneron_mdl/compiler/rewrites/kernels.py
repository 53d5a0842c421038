"""Rewrites for convolutions whose windows a target lacks."""

from kneron_mdl.compiler.float_layers import DilatedConv
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.graph import Layer


def spread_taps(layer: DilatedConv, walk: Fitting) -> Layer:
    """A larger kernel with zeros between the taps."""
    (rows, columns), limit = layer.span, walk.target.max_kernel
    if max(rows, columns) > limit:
        raise NotOnNpu(f"its window spans {rows}x{columns}; the limit is {limit}x{limit}")
    return layer.spread()
