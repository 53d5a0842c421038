"""Model files to and from `Model`."""

import importlib
from typing import TYPE_CHECKING

from kneron_mdl.parser.model import Constant, Core, Knot, Model, Segment, Tensor
from kneron_mdl.parser.nef import Header, Nef
from kneron_mdl.parser.reader import load, load_parts
from kneron_mdl.parser.soundness import require_runnable

# Running a model needs none of these, so they load on first use.
_HOMES = {
    "PLACEHOLDERS": "writer",
    "build_nef": "writer",
    "check": "checks",
    "Finding": "checks",
    "combine": "combining",
    "extract": "folders",
    "pack": "folders",
    "lay_out": "writer",
    "nef_bytes": "writer",
    "new_model": "writer",
}

if TYPE_CHECKING:
    from kneron_mdl.parser.checks import Finding, check
    from kneron_mdl.parser.combining import combine
    from kneron_mdl.parser.folders import extract, pack
    from kneron_mdl.parser.writer import PLACEHOLDERS, build_nef, lay_out, nef_bytes, new_model
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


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
