"""Checks of the arguments of public functions."""

import numbers

from kneron_mdl.core.errors import InputError


def whole_number(value: object, name: str, least: int = 1) -> int:
    """`value` as a plain int. numpy's integers count; `True` does not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)
