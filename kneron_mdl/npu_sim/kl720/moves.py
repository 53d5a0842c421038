"""The KL720's pools and resizing modes, as parts of a step."""

from dataclasses import replace

import numpy as np

from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph import Conv, FixedFinish, MaxPool, MinPool, Multiplier, Resample
from kneron_mdl.npu_sim.decoder import pads_of
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720 import features, records
from kneron_mdl.npu_sim.steps import EVERYTHING, Compute, Shape

_UNIT = 32768  # one input column, in the units of HUS_PHASE
_AVERAGE_SHIFT = 23  # dividing a sum of nine int16 by a factor of this precision is exact


def resampling(command: Command, shape: Shape, crop: tuple[slice, slice]) -> Resample:
    """What modes 8, 13 and 14 pick from their input."""
    mode, (rows, columns) = command["CONV.mode"], _cropped(shape, crop)
    if mode == records.UPSAMPLE_ROWS:
        rows = rows[:1].repeat(command["VUS.line"])
    elif mode == records.UPSAMPLE_COLUMNS:
        steps = np.arange(command["HUS.out"]) * command["HUS_PHASE.delta"]
        columns = columns.take((command["HUS_PHASE.init"] + steps) // _UNIT, mode="clip")
    else:
        short = 2 * len(rows) - command["NEXT2.line_cg"]  # no register says if the end is a zero
        if short not in (0, 1):
            raise FormatError(f"it spaces {len(rows)} rows out to {command['NEXT2.line_cg']}")
        rows, columns = (_spaced(picks, 2 * len(picks) - short) for picks in (rows, columns))
    return Resample("", (), (), rows, columns)


def pooled(step: Compute, command: Command) -> Compute:
    """A step that copies, turned into the command's pool."""
    size, stride = features.POOLS[command["PFUNC.mode"], command["POOL.mode"]]
    operation, pads = command["POOL.op"], pads_of(command, "PZPAD.")
    dtype = step.operands[0].packing.dtype
    limits, stored = np.iinfo(dtype), command["NZPAD.v"]
    fill = min(max(stored - (stored >> 15 << 16), limits.min), limits.max)
    never_wins = {features.MAXIMUM: limits.min, features.MINIMUM: limits.max}.get(operation)
    if not any(pads) and fill != never_wins:  # a band without padding is otherwise like the rest
        fill = 0
    if fill not in (0, never_wins):
        rows, columns = _cropped(step.operands[0].shape, step.crop)
        rows, columns = (
            np.pad(picks, pads[axis::2], constant_values=-1)
            for axis, picks in enumerate((rows, columns))
        )
        border = Resample("", (), (), rows, columns, fill if dtype == "int8" else fill & ~1)
        step, pads = replace(step, crop=EVERYTHING, resample=border), (0, 0, 0, 0)
    if operation == features.AVERAGE:
        every = slice(None, None, stride)
        layer = replace(_average(step.finish, size, dtype), pads=pads)
        return replace(step, layer=layer, keep=(every, every))
    kind = MaxPool if operation == features.MAXIMUM else MinPool
    pool = kind("", (), (), (size, size), (stride, stride), pads, zero_padding=fill == 0)
    return replace(step, pool=pool)


def _cropped(shape: Shape, crop: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.arange(shape[1])[crop[0]], np.arange(shape[2])[crop[1]]
    if not len(rows) or not len(columns):
        raise FormatError(f"its crop leaves nothing of an input of shape {shape}")
    return rows, columns


def _spaced(picks: np.ndarray, count: int) -> np.ndarray:
    spaced = np.full(count, -1)
    spaced[::2] = picks
    return spaced


def _average(copy: FixedFinish, size: int, dtype: str) -> Conv:
    """The sum of a window, divided by its size and rounded to nearest."""
    zeros = copy.bias
    share = Multiplier(zeros + round(2**_AVERAGE_SHIFT / size**2), zeros + _AVERAGE_SHIFT)
    finish = replace(copy, scale=share, gain=zeros + 8, width=16 if dtype == "int8" else 24)
    weights = np.ones((len(zeros), 1, size, size), np.int8)
    return Conv("", (), (), weights, finish, groups=len(zeros))
