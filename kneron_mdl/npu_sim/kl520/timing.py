"""The KL520's speed. benchmarks/estimates.py fits the rates to the vendor's published times."""

from kneron_mdl.npu_sim.timing import Timing

TIMING = Timing(
    clock_hz=300e6,
    dram_bytes_per_second=0.8e9,  # from the idle times and traffic in the vendor's reports
    rows_at_once=8,  # as its areas for partial sums show
    window_channels=8,
    point_channels=64,
    window_macs_per_cycle=351,
    point_macs_per_cycle=266,
    values_per_cycle=4.9,
)
