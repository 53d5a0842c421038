"""Fixed-point graphs to KL520 command streams, weights and NEF files."""

from kneron_mdl.compiler.targets.base import PREFERENCES, Compiled, InferredUse, ModelReport
from kneron_mdl.compiler.targets.kl520.build import generate
from kneron_mdl.compiler.targets.kl520.lower import legalise
from kneron_mdl.compiler.targets.kl520.support import fit_layer, unsupported_reason
from kneron_mdl.compiler.targets.kl520.target import TARGET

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
