"""The chips that the compiler writes code for. Each is a package here with a `TARGET`."""

from importlib import import_module

from kneron_mdl.compiler.planning import PREFERENCES
from kneron_mdl.compiler.targets.base import NumberFormat, Target
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import UnsupportedError

__all__ = ["DEFAULT_TARGET", "PREFERENCES", "TARGETS", "NumberFormat", "Target", "find_target"]

TARGETS = ("KL520", "KL720")
DEFAULT_TARGET: str = TARGETS[0]


def find_target(target: str | Target = DEFAULT_TARGET, *, inferred_modes: bool = False) -> Target:
    """The target for a chip's name. A `Target` is returned as it is.

    `inferred_modes` allows modes that no real stream has, where they are quicker.
    """
    if isinstance(target, Target):
        return target
    name = find_chip(target).name
    if name not in TARGETS:
        known = " and the ".join(TARGETS)
        raise UnsupportedError(f"the compiler writes code for the {known} only, not the {name}")
    found: Target = import_module(f"{__name__}.{name.lower()}").TARGET
    return type(found)(inferred_modes=True) if inferred_modes else found
