"""Fixed-point graphs to KL520 command streams, weights and NEF files."""

from kneron_mdl.compiler.targets.kl520.build import PREFERENCES, Compiled, ModelReport, generate
from kneron_mdl.compiler.targets.kl520.inferred import InferredUse
from kneron_mdl.compiler.targets.kl520.lower import legalise
from kneron_mdl.compiler.targets.kl520.support import fit_layer, unsupported_reason

__all__ = [
    "PREFERENCES",
    "Compiled",
    "InferredUse",
    "ModelReport",
    "fit_layer",
    "generate",
    "legalise",
    "unsupported_reason",
]
