"""Choosing each layer's mode, and which neighbouring layers share an operation."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.planning.ops import PlannedTensor, nest_concats
from kneron_mdl.compiler.planning.order import running_order
from kneron_mdl.compiler.targets.emitting import Lowered
from kneron_mdl.compiler.targets.kernels import UNIT_WEIGHT, depthwise_copy
from kneron_mdl.compiler.targets.kl720.geometry import Layout
from kneron_mdl.compiler.targets.kl720.ops import KL720Op, Task
from kneron_mdl.compiler.targets.kl720.rewrite import only_leaves, restated
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Graph,
    Layer,
    MaxPool,
    Pass,
    Resample,
    Slice,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.npu_sim.kl720 import records
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import BY_CHANNEL, BY_COLUMN, RGBA, Packing, Shape

# For a layer: the values that its tasks read, and those tasks.
_tasks: LayerTable[tuple[tuple[str, ...], list[Task]]] = LayerTable("the KL720's code generator")


def lower(graph: Graph, own_pools: bool) -> Lowered[KL720Op]:
    """A fixed-point graph as the operations of the KL720."""
    return _Lowering(restated(graph, own_pools)).run()


def plain_copy(shape: Shape) -> Task:
    """A task that changes nothing, for a PFUNC or a WDMA to follow."""
    return Task(records.BYPASS, Pass("", (), (), FixedFinish.neutral(shape[0])), shape)


def scaled_copy(shape: Shape, zeros: bool = False) -> Task:
    """A copy in the one mode with which real streams interleave; or `zeros` in its place."""
    return Task(records.SCALE, depthwise_copy(shape[0], tap=0 if zeros else UNIT_WEIGHT), shape)


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._ops: list[KL720Op] = []
        self._makers = {layer.outputs[0]: layer for layer in graph.layers}
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in graph.layers:
            for name in layer.inputs:
                self._readers[name].append(layer)
        # Where each value is: in a tensor of which it may be a slice, from some group on.
        self._places: dict[str, tuple[PlannedTensor[Layout], int]] = {}
        self._converted: dict[str, PlannedTensor[Layout]] = {}
        # A concat that is only an output is put together in 16W1C8B, where any channel can start.
        self._parts = {name: self._output_parts(name) for name in graph.outputs}
        self._leaving = Counter(part for parts in self._parts.values() for part in parts)

    def shape(self, name: str) -> Shape:
        _, channels, rows, columns = self.graph.values[name].shape
        return channels, rows, columns

    def run(self) -> Lowered[KL720Op]:
        picture = self._tensor(self.graph.inputs[0], RGBA)
        self._places[picture.name] = picture, 0
        for layer in self.graph.layers:
            name = layer.outputs[0]
            if (
                name not in self._places
                and name not in self._converted
                and not self._is_absorbed(name)
            ):
                self._lower(layer)
        outputs = tuple(map(self._output, self.graph.outputs))
        for tensor in (picture, *outputs):
            tensor.pinned = tensor.is_edge = True
        nest_concats(self._ops)
        ops = tuple(op for op in running_order(self._ops) if not op.is_view)
        return Lowered(self.graph, ops, picture, outputs)

    def scaling_for_add(self, name: str) -> Conv | None:
        """The layer that makes a value, if the copy that interleaves it for an addition can."""
        maker = self._makers.get(name)
        if not isinstance(maker, Conv) or not isinstance(self._sole_reader(name), Add):
            return None
        still = maker.strides == (1, 1) and not any(maker.pads)
        return maker if still and self.mode(maker) == records.SCALE else None

    def mode(self, layer: Conv) -> int:
        if layer.inputs[0] == self.graph.inputs[0]:
            return records.CONV_RGBA
        if layer.kernel == (1, 1):
            return records.SCALE if layer.is_depthwise else records.CONV1
        return records.DEPTHWISE if layer.is_depthwise else records.CONV3

    def _output_parts(self, name: str) -> tuple[str, ...]:
        maker = self._makers[name]
        joins = isinstance(maker, Concat) and only_leaves(name, self.graph, self._readers[name])
        return maker.inputs if joins else (name,)

    def _is_absorbed(self, name: str) -> bool:
        return self._parts.get(name, (name,)) != (name,) or self.scaling_for_add(name) is not None

    def _sole_reader(self, name: str) -> Layer | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self.graph.outputs else None

    def _only_leaves_once(self, name: str) -> bool:
        """Whether the one use of a value is to be an output, or a part of one."""
        return self._leaving[name] == 1 == len(self._readers[name]) + (name in self.graph.outputs)

    def _tensor(self, name: str, packing: Packing, *repeats: int) -> PlannedTensor[Layout]:
        shape = self.shape(name)
        return PlannedTensor(name, shape, Layout(packing, shape[0], shape[2], *repeats))

    def _append(self, op: KL720Op) -> PlannedTensor[Layout]:
        self._ops.append(op)
        op.connect()
        return op.output

    def _lower(self, layer: Layer) -> None:
        name = layer.outputs[0]
        if isinstance(layer, Concat | Slice):
            self._places[name] = self._view(layer)
            return
        operands, tasks = _tasks(layer, self)
        pool = layer if isinstance(layer, MaxPool) else self._following_pool(name, tasks)
        name = pool.outputs[0] if pool else name
        converts = not pool and not isinstance(layer, Resample) and self._only_leaves_once(name)
        if isinstance(layer, Resample):
            factor = len(layer.rows) // tasks[0].shape[1]
            result = self._tensor(name, BY_CHANNEL, len(tasks), factor)
        else:
            result = self._tensor(name, BY_COLUMN if converts else BY_CHANNEL)
        op = self._op(layer, operands, tasks, result)
        op.pool, op.row_factor = pool, result.layout.row_factor
        op.spaces_rows = isinstance(layer, Resample) and bool(layer.rows.min() < 0)
        self._append(op)
        if converts:
            self._converted[name] = result
        else:
            self._places[name] = result, 0

    def _op(
        self,
        layer: Layer,
        operands: tuple[str, ...],
        tasks: list[Task],
        result: PlannedTensor[Layout],
    ) -> KL720Op:
        places = [self._places[name] for name in operands]
        for task in tasks:
            task.first_group = 0 if task.mode == records.ADD else places[task.operand][1]
        inputs = tuple(tensor for tensor, _ in places)
        return KL720Op(layer.name, layer, inputs, result, tasks=tuple(tasks))

    def _view(self, layer: Concat | Slice) -> tuple[PlannedTensor[Layout], int]:
        name, (source, group) = layer.outputs[0], self._places[layer.inputs[0]]
        if isinstance(layer, Slice):
            start = group * GROUP + layer.start
            # A command can start at any group, but a global sum must not load more than it needs.
            if not any(isinstance(x, Pass) and x.finish.pools for x in self._readers[name]):
                return source, start // GROUP
            layer = replace(layer, start=start, stop=start + self.shape(name)[0])
        inputs = tuple(self._places[part][0] for part in layer.inputs)
        return self._append(KL720Op(layer.name, layer, inputs, self._tensor(name, BY_CHANNEL))), 0

    def _following_pool(self, name: str, tasks: list[Task]) -> MaxPool | None:
        """The pool that can follow a layer of one command in the same step."""
        reader, (task, *others) = self._sole_reader(name), tasks
        single = not others and len(task.runs) == len(task.passes) == 1
        single = single and isinstance(self._makers[name], Conv | Pass) and not task.finish.pools
        return reader if single and isinstance(reader, MaxPool) else None

    def _output(self, name: str) -> PlannedTensor[Layout]:
        parts = tuple(map(self._leave, self._parts[name]))
        if self._parts[name] == (name,):
            return parts[0]
        layer = self._makers[name]
        return self._append(KL720Op(layer.name, layer, parts, self._tensor(name, BY_COLUMN)))

    def _leave(self, name: str) -> PlannedTensor[Layout]:
        """A value in 16W1C8B, for one use."""
        if name in self._converted:
            return self._converted[name]
        copy = plain_copy(self.shape(name))
        layer = replace(copy.layer, name=self._makers[name].name)
        return self._append(self._op(layer, (name,), [copy], self._tensor(name, BY_COLUMN)))


@_tasks.register(Conv)
def _conv(layer: Conv, lowering: _Lowering) -> tuple[tuple[str, ...], list[Task]]:
    return layer.inputs, [Task(lowering.mode(layer), layer, lowering.shape(layer.inputs[0]))]


@_tasks.register(Dense, Pass)
def _single(layer: Dense | Pass, lowering: _Lowering) -> tuple[tuple[str, ...], list[Task]]:
    mode = records.DENSE if isinstance(layer, Dense) else records.BYPASS
    return layer.inputs, [Task(mode, layer, lowering.shape(layer.inputs[0]))]


@_tasks.register(MaxPool)
def _pool(layer: MaxPool, lowering: _Lowering) -> tuple[tuple[str, ...], list[Task]]:
    """A PFUNC takes only whole tensors, so a copy first cuts out its band."""
    return layer.inputs, [plain_copy(lowering.shape(layer.inputs[0]))]


@_tasks.register(Add)
def _add(layer: Add, lowering: _Lowering) -> tuple[tuple[str, ...], list[Task]]:
    shape, operands, tasks = lowering.shape(layer.inputs[0]), [], []
    for index, name in enumerate(layer.inputs):
        scaling = lowering.scaling_for_add(name)
        operands.append(scaling.inputs[0] if scaling else name)
        copy = scaling or scaled_copy(shape).layer
        tasks.append(Task(records.SCALE, copy, shape, operand=index, turn=index))
    return tuple(operands), [*tasks, Task(records.ADD, layer, shape)]


@_tasks.register(Resample)
def _repeat(layer: Resample, lowering: _Lowering) -> tuple[tuple[str, ...], list[Task]]:
    shape = lowering.shape(layer.inputs[0])
    turns = np.asarray(layer.columns[: len(layer.columns) // shape[2]])
    tasks = [replace(scaled_copy(shape, pick < 0), turn=turn) for turn, pick in enumerate(turns)]
    return layer.inputs, tasks
