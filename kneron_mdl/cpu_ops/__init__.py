"""CPU knots and host operators, and the registry for custom ones."""

from kneron_mdl.cpu_ops.firmware import firmware_refusal, firmware_supports
from kneron_mdl.cpu_ops.knots import KnotRoutine, as_resample, run_knot, run_knot_arrays
from kneron_mdl.cpu_ops.registry import operator_names, register, run_operator, unregister
from kneron_mdl.cpu_ops.translation import KnotOperator, knot_operator

__all__ = [
    "KnotOperator",
    "KnotRoutine",
    "as_resample",
    "firmware_refusal",
    "firmware_supports",
    "knot_operator",
    "operator_names",
    "register",
    "run_knot",
    "run_knot_arrays",
    "run_operator",
    "unregister",
]
