"""Curves and products, which no chip has, as sums of ramps fitted to the calibration values."""
