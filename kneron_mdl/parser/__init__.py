"""Model files to and from `Model`."""

from kneron_mdl.parser.model import Constant, Core, Knot, Model, Segment, Tensor
from kneron_mdl.parser.nef import Header, Nef
from kneron_mdl.parser.reader import load
from kneron_mdl.parser.soundness import require_runnable

__all__ = [
    "Constant",
    "Core",
    "Header",
    "Knot",
    "Model",
    "Nef",
    "Segment",
    "Tensor",
    "load",
    "require_runnable",
]
