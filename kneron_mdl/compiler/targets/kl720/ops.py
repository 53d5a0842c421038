"""An operation of the KL720: one to three layers for its CONV unit, and what follows them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kneron_mdl.compiler.planning.ops import Op, Rows
from kneron_mdl.compiler.targets.kernels import depthwise_copy, pass_count
from kneron_mdl.compiler.targets.kl720.geometry import FoldedView, Layout, folded_view
from kneron_mdl.compiler.targets.restating import fixed_finish
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, Layer, MaxPool, Pass
from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import BY_CHANNEL, BY_COLUMN, ENTRY, Shape, ceil_div

# A convolution whose zero weights leave less than this share of its records is cut into runs.
_SPARSE = 0.75


class Run(NamedTuple):
    """Neighbouring output channels that read the same input channels, in whole batches."""

    outputs: range
    inputs: range


class Needs(NamedTuple):
    """The columns of on-chip memory that an operation takes, enough for each of its bands."""

    areas: dict[str, int]  # its own, by the names of `KL720Op.views`
    inputs: list[int]
    moments: list[int]  # all that it uses at once, during each of its moments


@dataclass(eq=False)
class Task:
    """A layer for the CONV unit, which is one step of the stream."""

    mode: int
    layer: Conv | Dense | Add | Pass
    shape: Shape  # of what it reads
    operand: int = 0  # which input of its operation that is
    first_group: int = 0  # of that input, for a slice
    turn: int = 0  # its place among the tasks that interleave their results

    @cached_property
    def finish(self) -> FixedFinish:
        """What happens to its sums."""
        return fixed_finish(self.layer)

    @cached_property
    def kernel(self) -> tuple[int, int]:
        """Its window's rows and columns."""
        return self.layer.kernel if isinstance(self.layer, Conv) else (1, 1)

    @cached_property
    def stride(self) -> int:
        """Along both axes."""
        return self.layer.strides[0] if isinstance(self.layer, Conv) else 1

    @cached_property
    def skips(self) -> bool:
        """Whether its stride comes from a view of every second row and column."""
        return self.mode == records.CONV1 and self.stride == 2

    @cached_property
    def size(self) -> tuple[int, ...]:
        """The rows and columns of its result, before any global sum."""
        return self.layer.result_shape([(1, *self.shape)] * 2)[1:]

    @cached_property
    def passes(self) -> list[tuple[int, int]]:
        """Where each 3x3 piece of the kernel starts."""
        rows, columns = map(pass_count, self.kernel)
        return [(3 * y, 3 * x) for y in range(rows) for x in range(columns)]

    @cached_property
    def runs(self) -> list[Run]:
        """All its output channels, with the input channels that they need."""
        batch = sizes.BATCHES[self.mode]
        outputs = range(ceil_div(len(self.finish.bias), batch) * batch)
        if self.mode in sizes.CHANNELWISE:
            return [Run(outputs, outputs)]
        if self.mode == records.CONV_RGBA:
            return [Run(outputs, range(4))]
        step = GROUP * sizes.DENSE_ROWS if self.mode == records.DENSE else GROUP
        whole = Run(outputs, range(ceil_div(self.shape[0], step) * step))
        if not isinstance(self.layer, Conv) or len(whole.inputs) == GROUP:
            return [whole]
        runs = list(_sparse_runs(self.layer, outputs))
        products = sum(len(run.outputs) * len(run.inputs) for run in runs)
        return runs if products < _SPARSE * len(outputs) * len(whole.inputs) else [whole]

    @cached_property
    def for_some_rows(self) -> "Task":
        """The same, able to read a part of a band. The vendor's generator never crops in mode 0."""
        if self.mode != records.BYPASS:
            return self
        return replace(self, mode=records.SCALE, layer=depthwise_copy(self.shape[0], self.finish))

    def groups_of(self, run: Run) -> int:
        """The records of one output channel in one pass."""
        if self.mode == records.DENSE:
            return len(run.inputs) // (GROUP * sizes.DENSE_ROWS)
        return records.records_per_channel(self.mode, len(run.inputs))

    @cached_property
    def weight_bytes(self) -> int:
        """Of all its records."""
        count = sum(len(run.outputs) * self.groups_of(run) for run in self.runs) * len(self.passes)
        return count * ENTRY * (1 + records.BODY_ENTRIES[self.mode])

    def sums(self, axis: int, made: Rows) -> range:
        """For these results along an axis: where in the input the window of each sum starts."""
        pad = self.layer.pads[axis] if isinstance(self.layer, Conv) else 0
        start, stop = made[0] * self.stride - pad, (made[1] - 1) * self.stride - pad + 1
        at_edge = stop + self.kernel[axis] - 1 >= self.shape[1 + axis]
        # With a stride, real streams make an even number of sums.
        return range(start, stop + (self.stride == 2 and (at_edge or self.skips)))

    def rows_of_passes(self, made: Rows) -> list[int]:
        """The kernel rows at which those passes start that meet more than padding."""
        sums, side = self.sums(0, made), 3 if self.mode in sizes.WINDOWED else 1
        starts = range(0, self.kernel[0], 3)
        return [y for y in starts if sums.start + y < self.shape[1] and sums[-1] + y + side > 0]

    def has_partial_sums(self, run: Run) -> bool:
        """Whether a run adds up more than one block."""
        return sizes.has_partial_sums(self.mode, len(run.inputs), len(self.passes) > 1)

    def partial_sums(self, made: Rows) -> FoldedView | None:
        """The on-chip memory for the partial sums of these rows, if they need any."""
        rows, columns = len(self.sums(0, made)), len(self.sums(1, (0, self.size[1])))
        rows = sizes.DENSE_ROWS if self.mode == records.DENSE else rows
        if sizes.sums_stay_inside(self.mode, rows, columns) or not self._accumulates:
            return None
        return folded_view(1, rows, sizes.partial_sum_entries(self.mode, columns), 4)

    @cached_property
    def _accumulates(self) -> bool:
        return any(map(self.has_partial_sums, self.runs))


def _sparse_runs(layer: Conv, outputs: range) -> Iterator[Run]:
    count, size = layer.weights.shape[:2]
    used = np.asarray(layer.weights.reshape(count, size, -1).any(axis=2)) | (layer.groups > 1)
    base = np.arange(count) // (count // layer.groups) * size
    first = np.where(used.any(axis=1), base + used.argmax(axis=1), size * layer.groups - 1)
    last = np.where(used.any(axis=1), base + size - 1 - used[:, ::-1].argmax(axis=1), 0)
    starts = np.arange(0, count, GROUP)
    lows = np.minimum.reduceat(first, starts) // GROUP
    highs = np.maximum(np.maximum.reduceat(last, starts) // GROUP, lows) + 1
    changes = np.flatnonzero(np.diff(lows, prepend=-1) | np.diff(highs, prepend=-1)).tolist()
    for start, stop in zip(changes, [*changes[1:], len(starts)], strict=True):
        inputs = range(GROUP * int(lows[start]), GROUP * int(highs[start]))
        yield Run(outputs[GROUP * start : GROUP * stop], inputs)


@dataclass(eq=False, kw_only=True)
class KL720Op(Op[Layout]):
    """Its tasks run in turn, and a PFUNC may follow the last: a pool, or a change to 16W1C8B.

    An addition first interleaves its operands in an area of their own. A repetition interleaves
    its result, and makes each row several by storing it more than once.
    """

    tasks: tuple[Task, ...] = ()
    spaces_rows: bool = False  # the further stores write zeros
    needs_by_bands: dict[tuple[Rows, ...], Needs] = field(default_factory=dict)

    @property
    def adds(self) -> bool:
        """Whether its last task reads the interleaved results of the two before."""
        return self.tasks[-1].mode == records.ADD

    @property
    def converts(self) -> bool:
        """Whether its result is in 16W1C8B."""
        return self.output.layout.packing == BY_COLUMN

    @cached_property
    def window(self) -> tuple[int, int, int]:
        task = self.tasks[-1]
        top = task.layer.pads[0] if isinstance(task.layer, Conv) else 0
        kernel, step = 2 if task.skips else task.kernel[0], task.stride
        if pool := self.pool:
            kernel, top = kernel + (pool.kernel[0] - 1) * step, top + pool.pads[0] * step
            step *= pool.strides[0]
        return kernel, step, top

    @cached_property
    def weight_bytes(self) -> int:
        pool_records = GROUP * self.output.layout.planes if self.pool else 0
        return sum(task.weight_bytes for task in self.tasks) + ENTRY * pool_records

    @cached_property
    def least_rows(self) -> int:
        """That a band must read. Among repeated rows, fewer would not show lifting where it is."""
        factor = max(part.layout.row_factor for tensor in self.inputs for part in tensor.sources)
        return factor + (factor > 1)

    @cached_property
    def pair_layout(self) -> Layout:
        """Of an addition's interleaved operands."""
        return Layout(BY_CHANNEL, self.output.shape[0], 2 * self.output.shape[2], turns=2)

    @cached_property
    def pfunc_layout(self) -> Layout | None:
        """Of what the PFUNC reads, if there is one."""
        columns = 1 if self.is_global else self.tasks[-1].size[1]
        return (
            Layout(BY_CHANNEL, self.output.shape[0], columns)
            if self.pool or self.converts
            else None
        )

    def task_rows(self, made: Rows) -> Rows:
        """The rows that its tasks compute for these rows of its result."""
        rows = self.tasks[-1].size[0]
        if self.is_global:
            return 0, rows
        if self.pool:
            start, stop = self._pooled_rows(self.pool, made)
            return max(start, 0), min(stop, rows) if made[1] < self.output.rows else rows
        return made[0] // self.row_factor, made[1] // self.row_factor

    def band_pool(self, made: Rows) -> MaxPool | None:
        """Its pool, with the padding of the band that makes these rows."""
        if not self.pool:
            return None
        (start, stop), (_, left, _, right) = self._pooled_rows(self.pool, made), self.pool.pads
        below = stop - self.tasks[-1].size[0]
        return replace(self.pool, pads=(max(-start, 0), left, max(below, 0), right))

    @staticmethod
    def _pooled_rows(pool: MaxPool, made: Rows) -> Rows:
        size, step, top = pool.kernel[0], pool.strides[0], pool.pads[0]
        return made[0] * step - top, (made[1] - 1) * step - top + size

    def work(self, read: int, made: int) -> Iterator[tuple[Layer, Shape]]:
        for task in self.tasks:
            channels, _, columns = task.shape
            if task.mode not in sizes.CHANNELWISE:
                products = sum(len(run.outputs) * len(run.inputs) for run in task.runs)
                channels = products // task.runs[-1].outputs.stop
            step = 1 + task.skips
            yield task.layer, (channels, read // step, columns // step)
        channels, _, columns = self.output.shape
        copy = Pass("", (), (), FixedFinish.neutral(1))
        if self.pfunc_layout:
            rows = made * self.pool.strides[0] if self.pool else made
            yield self.pool or copy, (channels, rows, self.pfunc_layout.columns)
        if self.row_factor > 1:
            yield copy, (channels, made, columns)

    def views(self, made: Rows) -> dict[str, FoldedView]:
        """The on-chip memory that it needs besides its inputs, by the names of the areas."""
        computed = self.task_rows(made)
        rows = 1 if self.is_global else computed[1] - computed[0]
        views = {"result": self.output.layout.view((made[1] - made[0]) // self.row_factor)}
        if self.adds:
            views["pair"] = self.pair_layout.view(rows)
        if self.pfunc_layout:
            views["before_pfunc"] = self.pfunc_layout.view(rows)
        if sums := self.tasks[-1].partial_sums(computed):
            views["sums"] = sums
        return views
