"""The NPU simulator: listings, the reference engine, and lifting to a `Graph`."""

from kneron_mdl.npu_sim.dram import Dram
from kneron_mdl.npu_sim.lifting import dram_traffic, lift
from kneron_mdl.npu_sim.listing import assemble, disassemble
from kneron_mdl.npu_sim.program import SIMULATED_CHIPS, Survey, survey
from kneron_mdl.npu_sim.reference import reference_engine
from kneron_mdl.npu_sim.rules import Rules

__all__ = [
    "SIMULATED_CHIPS",
    "Dram",
    "Rules",
    "Survey",
    "assemble",
    "disassemble",
    "dram_traffic",
    "lift",
    "reference_engine",
    "survey",
]
