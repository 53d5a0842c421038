"""The KL720's speed. benchmarks/estimates.py fits the rates to the vendor's published times."""

from kneron_mdl.npu_sim.timing import Timing

TIMING = Timing(
    clock_hz=700e6,
    dram_bytes_per_second=8e9,  # assumed, not fitted
    rows_at_once=1,
    window_channels=16,
    point_channels=16,
    window_macs_per_cycle=761,
    point_macs_per_cycle=479,
    values_per_cycle=114,  # the multipliers' limit; the published times would allow more
)
