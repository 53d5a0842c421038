"""A node's stages as the operations of src/finish.h."""

from collections.abc import Mapping

import numpy as np

from kneron_mdl.engines.memory import Buffers
from kneron_mdl.engines.packing import channel_table
from kneron_mdl.engines.stages import INT32_LIMIT, Addend, AffineStage
from kneron_mdl.engines.sums import WeightedSums
from kneron_mdl.graph.arithmetic import signed_range
from kneron_mdl.native.plan import BufferTensor, OpKind, Terms, TileOp, encode

Steps = tuple[AffineStage | Addend, ...]


class FinishWriter:
    """Keeps the operations and their tables in `memory`. Addends are among `tensors`."""

    def __init__(self, memory: Buffers, tensors: Mapping[str, BufferTensor], lanes: int) -> None:
        self._memory, self._tensors, self._lanes = memory, tensors, lanes

    def fields(self, steps: Steps, result: BufferTensor, *first: TileOp) -> dict[str, int]:
        """The fields of a step that name its finish: the operations `first`, then `steps`."""
        ops = list(first)
        for step in steps[:-1]:
            ops += self._add(step) if isinstance(step, Addend) else [self._stage(step)]
        last = steps[-1]
        assert isinstance(last, AffineStage)
        ops.append(self._stage(last, is_last=True))
        if ops[-1].kind != OpKind.STAGE:
            ops.append(self._stage(_neutral(result), is_last=True))
        ops[-1] = ops[-1]._replace(kind=OpKind.STORE)
        return {"ops": self._memory.constant(encode(ops)), "op_count": len(ops)}

    def table(self, rows: tuple[np.ndarray, ...], dtype: type) -> int:
        return self._memory.constant(channel_table(rows, self._lanes, dtype))

    def _add(self, addend: Addend) -> list[TileOp]:
        source = self._tensors[addend.source]
        ops = [self._stage(stage, 1) for stage in addend.stages or [_neutral(source)]]
        if source.element_bytes == 1 and [op.kind for op in ops] == [OpKind.STAGE]:
            return [ops[0]._replace(kind=OpKind.ADD_LOADED, source=source)]
        return [TileOp(OpKind.LOAD, 1, source=source), *ops, TileOp(OpKind.ADD)]

    def _stage(self, stage: AffineStage, tile: int = 0, is_last: bool = False) -> TileOp:
        if stage.peak >= INT32_LIMIT:
            kind = OpKind.WIDE_LEAKY if stage.leaky else OpKind.WIDE
            return TileOp(kind, tile, self.table(stage[:5], np.int64))
        rows = stage.factor, stage.offset, np.minimum(stage.shift, 31), stage.low, stage.high
        kind = OpKind.LEAKY if stage.leaky else OpKind.STAGE
        clips = (is_last and not stage.leaky) or stage.clips
        return TileOp(kind, tile, self.table(rows, np.int32), _terms(stage, clips), clips)


def _neutral(tensor: BufferTensor) -> AffineStage:
    ones = np.ones(tensor.channels, np.int64)
    low, high = (ones * end for end in signed_range(8 * tensor.element_bytes))
    return AffineStage(ones, 0 * ones, 0 * ones, low, high, low, high)


def _terms(stage: AffineStage, clips: bool) -> Terms:
    if stage.multiplies if clips and not stage.leaky else np.count_nonzero(stage.factor != 1):
        return Terms.MULTIPLIES
    if np.count_nonzero(stage.offset):
        return Terms.ADDS
    return Terms.SHIFTS if np.count_nonzero(stage.shift) else Terms.NOTHING


def changes_nothing(steps: Steps) -> bool:
    stage = steps[0]
    if steps[1:] or isinstance(stage, Addend) or stage.leaky:
        return False
    moves = np.count_nonzero(stage.shift) or np.count_nonzero(stage.offset)
    return not (moves or np.count_nonzero(stage.factor != 1) or stage.clips)


def take_offset(head: WeightedSums, steps: Steps) -> tuple[np.ndarray, Steps]:
    """What the sums can start from instead of 0, and the steps that remain."""
    first = steps[0]
    assert isinstance(first, AffineStage)
    zeros = np.zeros_like(first.offset)
    is_apart = head.narrowed and (head.shifts[0] < 0 or not head.fits_int32)
    if is_apart or first.leaky or first.multiplies or first.peak >= INT32_LIMIT:
        return zeros, steps
    moved = first._replace(
        offset=zeros,
        input_low=first.input_low + first.offset,
        input_high=first.input_high + first.offset,
    )
    return first.offset, (moved, *steps[1:])
