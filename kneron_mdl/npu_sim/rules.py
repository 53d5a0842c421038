"""The arithmetic rules that no board has settled, each as a small named choice."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.graph.arithmetic import Shift, Shifts, rnd, sat16


def _ties_away(x: np.ndarray, shift: np.ndarray | int) -> np.ndarray:
    return np.sign(x) * rnd(np.abs(x), shift)


def _ties_even(x: np.ndarray, shift: np.ndarray | int) -> np.ndarray:
    up, down = rnd(x, shift), -rnd(-x, shift)
    return np.where(up & 1, down, up)


def _floor(x: np.ndarray, shift: np.ndarray | int) -> np.ndarray:
    right = np.maximum(shift, 0)
    return x << (right - shift) >> right


_ROUNDINGS: Mapping[str, Shift] = {
    "up": rnd,
    "away": _ties_away,
    "even": _ties_even,
    "floor": _floor,
}
_TIES = tuple(_ROUNDINGS)

# The first choice of each rule is the one that the simulator uses.
CHOICES: Mapping[str, tuple[str, ...]] = {
    "narrowing": ("block", "command", "layer"),
    "block_rounding": _TIES,
    "scale_rounding": _TIES,
    "slope_rounding": _TIES,
    "slope_exp_6": ("18", "17", "19"),
    "total_rounding": _TIES,
    "total_limit": ("none", "int16"),
    "average_rounding": _TIES,
    "store_rounding": _TIES,
    "pool_padding": ("zero", "ignored"),
    "shift_rounding": _TIES,
    "store_steps": ("one", "two"),
    "low_bit": ("cleared", "rounded"),
    "narrow_rounding": _TIES,
    "average_steps": ("one", "two"),
}


@dataclass(frozen=True)
class Rules:
    """One choice for each rule. A rounding sends ties up, away from zero or to even, or floors."""

    narrowing: str = "block"  # sums become int16 after each block, each command, or once
    block_rounding: str = "up"
    scale_rounding: str = "up"
    slope_rounding: str = "up"
    slope_exp_6: str = "18"  # the shift of a leaky slope whose exponent field is 6
    total_rounding: str = "up"  # of a global sum, before it is multiplied
    total_limit: str = "none"
    average_rounding: str = "up"  # of a global sum, after it is multiplied
    store_rounding: str = "up"
    pool_padding: str = "zero"
    shift_rounding: str = "up"  # of the shifts before and after the activation of a 24-bit sum
    store_steps: str = "one"  # from 24 bits to 8: at once, or by way of 16
    low_bit: str = "cleared"  # of a 15-bit result: after rounding to 16 bits, or rounded away
    narrow_rounding: str = "up"  # of a copy from 16 bits to 8
    average_steps: str = "one"  # as `store_steps`, for the average of 16-bit values

    def __post_init__(self) -> None:
        for rule in fields(self):
            choice, choices = getattr(self, rule.name), CHOICES[rule.name]
            if choice not in choices:
                raise InputError(f"{rule.name} is one of {', '.join(choices)}, not {choice!r}")

    def shifts(self, unit: str = "CONV", bits: int = 8) -> Shifts:
        """How a step of this unit shifts on its way to a result of that many bits."""
        total = _ROUNDINGS[self.total_rounding]
        return Shifts(
            block=_ROUNDINGS[self.block_rounding],
            scale=_ROUNDINGS[self.scale_rounding],
            slope=_ROUNDINGS[self.slope_rounding],
            total=total if self.total_limit == "none" else lambda x, n: sat16(total(x, n)),
            average=_ROUNDINGS[self.average_rounding],
            store=self._store(unit, bits),
            bias=_ROUNDINGS[self.shift_rounding],
        )

    def _store(self, unit: str, bits: int) -> Shift:
        shift = _ROUNDINGS[self.narrow_rounding if unit == "PFUNC" else self.store_rounding]
        if bits == 15 and self.low_bit == "rounded":
            return lambda x, n: shift(x, n + 1) << 1
        if bits == 8 and self.store_steps == "two":
            return lambda x, n: shift(sat16(shift(x, n - 8)), 8) if np.max(n) > 8 else shift(x, n)
        return shift
