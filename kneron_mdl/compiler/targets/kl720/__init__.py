"""Fixed-point graphs to KL720 command streams, weights and NEF files."""

from kneron_mdl.compiler.targets.kl720.target import TARGET

__all__ = ["TARGET"]
