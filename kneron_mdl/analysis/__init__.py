"""Describing, checking, comparing and measuring compiled models."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names

if TYPE_CHECKING:
    from kneron_mdl.analysis.benchmarking import measure
    from kneron_mdl.analysis.differences import Difference, diff
    from kneron_mdl.analysis.inspection import describe
    from kneron_mdl.analysis.validation import Validation, validate

_HOMES = {
    "benchmarking": "measure",
    "differences": "Difference diff",
    "inspection": "describe",
    "validation": "Validation validate",
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

__all__ = ["Difference", "Validation", "describe", "diff", "measure", "validate"]
