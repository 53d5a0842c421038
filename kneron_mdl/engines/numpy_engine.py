"""The numpy engine. Values are float32 (rows, columns, channels) arrays that hold whole numbers."""

import time
from collections.abc import Callable, Iterator, Sequence
from types import NoneType

import numpy as np

from kneron_mdl.engines.base import Engine
from kneron_mdl.engines.blas import limited_threads
from kneron_mdl.engines.checks import stored_shape
from kneron_mdl.engines.fusion import FusedNode, fuse, last_uses
from kneron_mdl.engines.numpy_stages import FloatStage
from kneron_mdl.engines.numpy_sums import Arithmetic, make_sums
from kneron_mdl.engines.numpy_tape import Tape
from kneron_mdl.engines.stages import Addend, AffineStage
from kneron_mdl.engines.sums import WeightedSums
from kneron_mdl.graph import (
    Concat,
    GlobalSum,
    Graph,
    Layer,
    MaxPool,
    PadChannels,
    Rearrange,
    Resample,
    Slice,
    Value,
)
from kneron_mdl.graph.arithmetic import rnd, sat16

# Both were tuned on the corpus's MobileNetV2 and RegNetX, on a Skylake Xeon.
BAND_ELEMENTS = 1 << 16  # a band's arrays stay in the second-level cache between passes
UFUNC_BUFFER = 512  # numpy copies rows that are shorter than this into a buffer first


class NumpyEngine(Engine):
    name = "numpy"

    def __init__(self, graph: Graph, threads: int | None) -> None:
        super().__init__(graph, threads)
        self.threads = threads or 1  # these matrices are too small to gain from more
        self._tape = Tape()
        self._arrays = {name: self._take(graph.values[name]) for name in graph.inputs}
        self._inputs = [_as_planes(array) for array in self._arrays.values()]
        for name, constant in graph.constants.items():
            self._arrays[name] = self._take(graph.values[name])
            self._tape.call(np.copyto, _as_planes(self._arrays[name]), constant)
        self._layer_calls = [(0, self._tape.calls)] if graph.layers or graph.constants else []
        nodes = fuse(graph)
        for node, released in zip(nodes, last_uses(nodes, graph.outputs), strict=True):
            self._tape.calls = []
            self._layer_calls.append((node.layer_index, self._tape.calls))
            self._record(node)
            for name in released:
                self._tape.give(self._arrays.pop(name))
        self._outputs = [
            (_as_planes(self._arrays[name]), graph.values[name]) for name in graph.outputs
        ]

    def _run(self, inputs: list[np.ndarray], seconds: np.ndarray | None) -> list[np.ndarray]:
        for planes, x in zip(self._inputs, inputs, strict=True):
            planes[...] = x
        buffer_size = np.setbufsize(UFUNC_BUFFER)
        try:
            with limited_threads(self.threads or 1):
                for layer_index, calls in self._layer_calls:
                    start = time.perf_counter()
                    for call in calls:
                        call()
                    if seconds is not None and len(seconds):
                        seconds[layer_index] += time.perf_counter() - start
        finally:
            np.setbufsize(buffer_size)
        return [x.astype(value.dtype, order="C").reshape(value.shape) for x, value in self._outputs]

    def _take(self, value: Value) -> np.ndarray:
        channels, rows, columns = stored_shape(value)
        return self._tape.take((rows, columns, channels))

    def _record(self, node: FusedNode) -> None:
        x = self._arrays[node.inputs[0]]
        out = self._arrays[node.output] = self._take(node.value)
        routines: dict[type, Callable[..., None]] = {
            NoneType: self._record_stages,
            WeightedSums: self._record_products,
            GlobalSum: self._record_total,
            MaxPool: self._record_pool,
            Slice: self._record_slice,
            Concat: self._record_concat,
            **dict.fromkeys((PadChannels, Rearrange, Resample), self._record_move),
        }
        routines[type(node.head)](node, node.head, x, out)

    def _record_stages(self, node: FusedNode, head: None, x: np.ndarray, out: np.ndarray) -> None:
        steps = _float_steps(node.steps, out.shape[1])
        for rows in _bands(out, out.shape[2]):
            self._tape.copy(out[rows], x[rows])
            self._record_steps(steps, _flat(out[rows]), rows)

    def _record_total(
        self, node: FusedNode, head: GlobalSum, x: np.ndarray, out: np.ndarray
    ) -> None:
        self._tape.call(_global_total, head, x, out)
        self._record_steps(_float_steps(node.steps, 1), _flat(out), slice(None))

    def _record_slice(self, node: FusedNode, layer: Slice, x: np.ndarray, out: np.ndarray) -> None:
        self._tape.copy(out, x[:, :, layer.start : layer.stop])

    def _record_concat(
        self, node: FusedNode, layer: Concat, x: np.ndarray, out: np.ndarray
    ) -> None:
        self._tape.call(np.concatenate, [self._arrays[name] for name in node.inputs], 2, out)

    def _record_move(self, node: FusedNode, layer: Layer, x: np.ndarray, out: np.ndarray) -> None:
        operands = [_as_planes(self._arrays[name]) for name in node.inputs]
        self._tape.call(_evaluate_into, _as_planes(out), layer, operands)

    def _record_pool(self, node: FusedNode, layer: MaxPool, x: np.ndarray, out: np.ndarray) -> None:
        """Along the columns first, where the pieces are longest."""
        tape, fill = self._tape, 0 if layer.zero_padding else np.iinfo(node.value.dtype).min
        padded = tape.padded(x, layer.pads, fill) if any(layer.pads) else x
        rows = tape.take((len(out), *padded.shape[1:]))
        for axis, source, target in ((0, padded, rows), (1, rows, out)):
            source, target = source.swapaxes(0, axis), target.swapaxes(0, axis)
            stride = layer.strides[axis]
            taps = [source[i::stride][: len(target)] for i in range(layer.kernel[axis])]
            tape.call(np.maximum, taps[0], taps[-1], out=target)
            for tap in taps[1:-1]:
                tape.call(np.maximum, target, tap, out=target)
        tape.give(rows)
        if padded is not x:
            tape.give(padded)

    def _record_products(
        self, node: FusedNode, head: WeightedSums, x: np.ndarray, out: np.ndarray
    ) -> None:
        tape, (first, *later), columns = self._tape, node.steps, out.shape[1]
        assert isinstance(first, AffineStage)
        arithmetic, steps = Arithmetic(head, first, columns), _float_steps(later, columns)
        sums = make_sums(head, arithmetic, columns)
        for rows in _bands(out, max(out.shape[2], sums.inputs_a_pixel // 2)):
            band = work = out[rows]
            if arithmetic.dtype != band.dtype:
                work = tape.take(band.shape, arithmetic.dtype)
            sums.record(tape, x, rows.start, work)
            arithmetic.finish(tape, _flat(work))
            self._record_steps(steps, _flat(work), rows)
            if work is not band:
                tape.copy(band, work)
                tape.give(work)

    def _record_steps(self, steps: "_FloatSteps", x: np.ndarray, rows: slice) -> None:
        tape = self._tape
        for source, stages in steps:
            if source is None:
                stages[0].record(tape, x)
            elif not stages:
                tape.call(np.add, x, _flat(self._arrays[source][rows]), x)
            else:
                operand = tape.take(x.shape)
                tape.copy(operand, _flat(self._arrays[source][rows]))
                for stage in stages:
                    stage.record(tape, operand)
                tape.call(np.add, x, operand, x)
                tape.give(operand)


_FloatSteps = list[tuple[str | None, list[FloatStage]]]  # with a name: add that value, so staged


def _float_steps(steps: Sequence[AffineStage | Addend], columns: int) -> _FloatSteps:
    return [
        (step.source, [FloatStage(stage, columns) for stage in step.stages])
        if isinstance(step, Addend)
        else (None, [FloatStage(step, columns)])
        for step in steps
    ]


def _as_planes(x: np.ndarray) -> np.ndarray:
    return x.transpose(2, 0, 1)[None]


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)


def _bands(out: np.ndarray, elements_a_pixel: int) -> Iterator[slice]:
    """Bands of nearly equal height."""
    rows = len(out)
    count = min(-(-rows * out.shape[1] * elements_a_pixel // BAND_ELEMENTS), rows)
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def _evaluate_into(out: np.ndarray, layer: Layer, operands: list[np.ndarray]) -> None:
    out[...] = layer.evaluate(operands).reshape(out.shape)


def _global_total(head: GlobalSum, x: np.ndarray, out: np.ndarray) -> None:
    total = rnd(x.sum(axis=(0, 1), dtype=np.float64).astype(np.int64), head.shift)
    out[...] = sat16(rnd(total * head.multiplier.factor, head.multiplier.shift))
