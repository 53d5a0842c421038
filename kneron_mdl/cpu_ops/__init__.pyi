from .firmware import firmware_refusal, firmware_supports
from .knots import KnotRoutine, as_resample, run_knot, run_knot_arrays
from .registry import operator_names, register, run_operator, unregister
from .translation import KnotOperator, knot_operator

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
