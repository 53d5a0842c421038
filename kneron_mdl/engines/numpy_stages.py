"""Stages on arrays of floats that hold whole numbers, each in the narrowest type that is exact."""

from functools import cached_property

import numpy as np

from kneron_mdl.engines.numpy_tape import Tape
from kneron_mdl.engines.stages import AffineStage

FLOAT32_LIMIT, FLOAT64_LIMIT = 2.0**24, 2.0**53  # every integer below is a float of that type


def exact_float(peak: float) -> type[np.floating]:
    """The type for sums and products that, counted in their smallest step, stay below `peak`."""
    return np.float32 if peak < FLOAT32_LIMIT else np.float64


class FloatStage:
    """Records `floor(x * gain + bias)` and a clip. Dividing by a power of two is exact.

    It works on (rows, columns * channels), since numpy is slow where the last axis is short.
    """

    def __init__(self, stage: AffineStage, columns: int) -> None:
        self._stage, self._columns = stage, columns
        peak = stage.peak
        self._wide = peak >= FLOAT64_LIMIT
        self.foldable = not self._wide and not stage.leaky
        self.dtype = exact_float(peak)
        self._carry: np.ndarray | None = None
        if self.dtype is np.float64 and self.foldable:
            stage = self._without_whole_offset(stage)
        unit = np.ldexp(1.0, -stage.shift.astype(np.intc))
        self.gain = (stage.factor * unit).astype(self.dtype)
        self.bias = (stage.offset * unit).astype(self.dtype)
        self._rounds = bool(stage.shift.any())
        self._limits = [self._row(limit) for limit in _shared_limits(self._stage)]

    def record(self, tape: Tape, x: np.ndarray) -> None:
        """The whole stage, in place."""
        if self._wide:
            tape.call(_in_integers, self._stage, x.reshape(len(x), self._columns, -1))
            return
        leaky = self._stage.leaky
        v = x if x.dtype == self.dtype and not leaky else tape.take(x.shape, self.dtype)
        if v is not x or self._multiplies:
            tape.call(np.multiply, x, self._gain, v, dtype=self.dtype)
        if self._bias is not None:
            tape.call(np.add, v, self._bias, v)
        self._round(tape, v)
        if leaky and (self.gain <= 1).all():  # such a slope raises x exactly where x < 0
            tape.call(np.maximum, v, x, out=v)
        elif leaky:
            tape.call(_keep_positive, v, x)
        self._clip(tape, v)
        if v is not x:
            tape.copy(x, v)
            tape.give(v)

    def record_rest(self, tape: Tape, x: np.ndarray) -> None:
        """For a caller that has applied `gain` and `bias` itself."""
        self._round(tape, x)
        self._clip(tape, x)

    def _round(self, tape: Tape, x: np.ndarray) -> None:
        if self._rounds:
            tape.call(np.floor, x, x)
        if self._carry is not None:
            tape.call(np.add, x, self._carry, x)

    def _clip(self, tape: Tape, x: np.ndarray) -> None:
        low, high = self._limits
        if low.ndim == high.ndim == 0:
            tape.call(x.clip, low, high, x)
        else:
            tape.call(np.maximum, x, np.full(x.shape[1], low), out=x)
            tape.call(np.minimum, x, np.full(x.shape[1], high), out=x)

    @cached_property
    def _multiplies(self) -> bool:
        return bool((self.gain != 1).any())

    @cached_property
    def _gain(self) -> np.ndarray:
        return self._row(self.gain)

    @cached_property
    def _bias(self) -> np.ndarray | None:
        return self._row(self.bias) if self.bias.any() else None

    def _row(self, values: np.ndarray) -> np.ndarray:
        """A value for each element of a row, or a single one where all channels agree."""
        values = values.astype(self.dtype)
        return (
            np.array(values[0]) if (values == values[0]).all() else np.tile(values, self._columns)
        )

    def _without_whole_offset(self, stage: AffineStage) -> AffineStage:
        """Add the offset's whole part after the shift, if float32 is then enough."""
        whole = stage.offset >> stage.shift
        rest = stage._replace(offset=stage.offset - (whole << stage.shift))
        if rest.peak + np.abs(whole).max() >= FLOAT32_LIMIT:
            return stage
        self.dtype = np.float32
        self._carry = self._row(whole)
        return rest


def _keep_positive(result: np.ndarray, x: np.ndarray) -> None:
    np.copyto(result, x, where=x >= 0)


def _in_integers(stage: AffineStage, x: np.ndarray) -> None:
    result = (x.astype(np.int64) * stage.factor + stage.offset) >> stage.shift
    result = np.where(x < 0, result, x) if stage.leaky else result
    x[...] = result.clip(stage.low, stage.high)


def _shared_limits(stage: AffineStage) -> tuple[np.ndarray, np.ndarray]:
    """The stage's limits, widened to those of other channels where they are never reached."""
    lowest, highest = (
        (end * stage.factor + stage.offset) >> stage.shift
        for end in (stage.input_low, stage.input_high)
    )
    lowest, highest = np.minimum(lowest, highest), np.maximum(lowest, highest)
    if stage.leaky:
        lowest, highest = np.minimum(lowest, 0), np.maximum(highest, stage.input_high)
    return (
        np.where(lowest < stage.low, stage.low, stage.low.min()),
        np.where(highest > stage.high, stage.high, stage.high.max()),
    )
