"""Fixed-point graphs to KL520 command streams, weights and NEF files."""

from kneron_mdl.compiler.planning import PREFERENCES
from kneron_mdl.compiler.targets.base import Compiled
from kneron_mdl.compiler.targets.emitting import InferredUse, ModelReport
from kneron_mdl.compiler.targets.kl520.lower import legalise
from kneron_mdl.compiler.targets.kl520.support import fit_layer, unsupported_reason
from kneron_mdl.compiler.targets.kl520.target import TARGET

generate = TARGET.generate

__all__ = [
    "PREFERENCES",
    "TARGET",
    "Compiled",
    "InferredUse",
    "ModelReport",
    "fit_layer",
    "generate",
    "legalise",
    "unsupported_reason",
]
