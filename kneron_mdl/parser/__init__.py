"""Model files to and from `Model`."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names
from kneron_mdl.parser.model import Constant, Core, Knot, Model, Segment, Tensor
from kneron_mdl.parser.nef import Header, Nef
from kneron_mdl.parser.reader import load, load_parts
from kneron_mdl.parser.soundness import require_runnable

# Running a model needs none of these, so they load on first use.
_HOMES = {
    "checks": "Finding check",
    "combining": "combine",
    "folders": "extract pack",
    "writer": "PLACEHOLDERS build_nef lay_out nef_bytes new_model",
}

if TYPE_CHECKING:
    from kneron_mdl.parser.checks import Finding, check
    from kneron_mdl.parser.combining import combine
    from kneron_mdl.parser.folders import extract, pack
    from kneron_mdl.parser.writer import PLACEHOLDERS, build_nef, lay_out, nef_bytes, new_model
else:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

__all__ = [
    "PLACEHOLDERS",
    "Constant",
    "Core",
    "Finding",
    "Header",
    "Knot",
    "Model",
    "Nef",
    "Segment",
    "Tensor",
    "build_nef",
    "check",
    "combine",
    "extract",
    "lay_out",
    "load",
    "load_parts",
    "nef_bytes",
    "new_model",
    "pack",
    "require_runnable",
]
