"""Fixed-point graphs to KL520 command streams, weights and NEF files."""

from kneron_mdl.compiler.codegen.build import PREFERENCES, Compiled, ModelReport, generate
from kneron_mdl.compiler.codegen.inferred import InferredUse
from kneron_mdl.compiler.codegen.lower import legalise
from kneron_mdl.compiler.codegen.support import fit_layer, unsupported_reason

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
