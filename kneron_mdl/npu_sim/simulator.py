"""A whole model on a simulated chip: NPU segments and CPU knots, in the core scheduler's order."""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from kneron_mdl import cpu_ops, dram_formats, npu_sim
from kneron_mdl._support.arguments import whole_number
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import FormatError, InputError, StateError, UnsupportedError
from kneron_mdl.core.scheduler import Npu, Program, Request, Scheduler
from kneron_mdl.engines import Engine, open_engine
from kneron_mdl.graph import Graph, Layer, split_at_operators
from kneron_mdl.parser import Model, Tensor, require_runnable

ENGINES = ("auto", "reference", "numpy", "native")

T = TypeVar("T")
Steps = Generator[None, None, T]  # work that pauses wherever it may be abandoned


class Probe:
    """Watches a run. This one sees nothing; a subclass times it or keeps its tensors."""

    def run_segment(self, engine: Engine, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return engine.run(inputs)

    def span(self, name: str, kind: str) -> AbstractContextManager[object]:
        """Surrounds a part of the run that is not a fast engine's."""
        return nullcontext()

    def operator(self, layer: Layer) -> AbstractContextManager[object]:
        """Surrounds one layer that runs on the CPU."""
        return nullcontext()

    def saw(self, values: Mapping[str, np.ndarray]) -> None:
        """Is given the tensors that such a part made."""


NO_PROBE = Probe()


class Simulator:
    """One model on the reference engine or a fast one. Calls from several threads take turns.

    `rules` picks other rounding rules than the chip's known ones, and needs the reference engine.
    `lifted` is `lift(model)`, from a caller who has it already.
    """

    def __init__(
        self,
        model: Model,
        engine: str = "auto",
        threads: int | None = None,
        rules: npu_sim.Rules | None = None,
        lifted: Graph | None = None,
    ) -> None:
        check_engine(engine, threads)
        _check_simulated(model)
        self.model = model
        self._program = _choose_program(model, engine, threads, rules, lifted)
        self.engine = self._program.engine_name
        self.graph = self._program.graph  # None on the reference engine
        self.sole_engine = self._program.sole_engine  # if one call of it is the whole model
        self._scheduler = Scheduler(self._program, capacity=1, buffers=1, hang_ms=None)
        self._scheduler.add_model(model.id, self._program)
        self._lock = threading.Lock()
        self._closed = False

    def run(self, inputs: Sequence[np.ndarray], probe: Probe = NO_PROBE) -> list[np.ndarray]:
        """The integers that the chip stores, for integer (N, C, H, W) inputs."""
        return finish(each_sample(lambda sample: self.steps(sample, probe), inputs))

    def run_buffers(self, buffers: Sequence[Any]) -> list[bytes]:
        """The output buffers for the input buffers, each in its tensor's DRAM layout."""
        model = self.model
        self._check_count(buffers)
        pairs = zip(buffers, model.inputs, strict=True)
        outputs = self.run([dram_formats.unpack(data, t, model.target) for data, t in pairs])
        return [bytes(data) for data in _pack_all(outputs, model.outputs, model.target)]

    def steps(
        self, sample: Sequence[np.ndarray], probe: Probe = NO_PROBE
    ) -> Steps[list[np.ndarray]]:
        """Run one sample, pausing after each knot. Closing the generator abandons the run."""
        self._check_count(sample)
        scheduler = self._scheduler
        with self._lock:
            if self._closed:
                raise StateError("the simulator is closed")
            request = scheduler.submit(self.model.id, (sample, probe))
            try:
                while scheduler.step():
                    yield
            finally:
                if scheduler.cancel(request):
                    scheduler.step()
        return request.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._program.close()

    def _check_count(self, inputs: Sequence[object]) -> None:
        if len(inputs) != len(self.model.inputs):
            raise InputError(
                f"model {self.model.id} takes {len(self.model.inputs)} inputs, not {len(inputs)}"
            )


def check_engine(engine: str, threads: int | None) -> None:
    if engine not in ENGINES:
        raise InputError(f"unknown engine {engine!r}; choose one of {', '.join(ENGINES)}")
    if threads is not None:
        whole_number(threads, "threads")


def finish(steps: Steps[T]) -> T:
    """Run `steps` to its end without pausing."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def each_sample(
    run: Callable[[Sequence[Any]], Steps[list[np.ndarray]]], batch: Sequence[Any]
) -> Steps[list[np.ndarray]]:
    """Run a batch one sample at a time, pausing between them, and join the results."""
    count = len(batch[0]) if batch else 1
    if count <= 1:
        return (yield from run(batch))
    results = []
    for i in range(count):
        results.append((yield from run([x[i : i + 1] for x in batch])))
        yield
    return [_joined(parts) for parts in zip(*results, strict=True)]


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        raise InputError("an output's shape differs from sample to sample; run them one by one")
    return np.concatenate(parts) if parts[0].ndim else np.stack(parts)


def _check_simulated(model: Model) -> None:
    if model.target not in npu_sim.SIMULATED_CHIPS:
        raise UnsupportedError(
            f"model {model.id} is for the {model.target}, whose files can be inspected but not "
            "simulated: its NPU's instruction set is not known"
        )
    require_runnable(model)
    for knot in model.cpu_knots:
        cpu_ops.knot_operator(knot, model.target)  # raises if it has no routine


def _choose_program(
    model: Model,
    engine: str,
    threads: int | None,
    rules: npu_sim.Rules | None,
    lifted: Graph | None,
) -> "_Simulated":
    if rules is not None and engine not in ("auto", "reference"):
        raise UnsupportedError(f"other rounding rules need the reference engine, not {engine}")
    if engine == "reference" or rules is not None:
        return _OnDram(model, rules)
    try:
        graph = lifted or npu_sim.lift(model)
    except UnsupportedError as error:
        # If the stream has unknown features, this raises with the list of all of them.
        reference = _OnDram(model, None)
        if engine != "auto":
            raise UnsupportedError(
                f"{error}; the {engine} engine needs whole layers, so use reference or auto"
            ) from error
        warn(f"{error}; so it runs on the slow reference engine")
        return reference
    return _OnArrays(model, graph, engine, threads)


def _pack_all(arrays: Sequence[np.ndarray], tensors: Sequence[Tensor], target: str) -> list[Any]:
    return [dram_formats.pack(q, tensor, target) for q, tensor in zip(arrays, tensors, strict=True)]


class _Simulated(Npu, Program):
    """Both sides of the scheduler for one model. A segment is computed while it is waited for."""

    engine_name: str
    graph: Graph | None = None
    sole_engine: Engine | None = None

    def __init__(self, model: Model) -> None:
        self.model = model
        self.knot_count = len(model.cpu_knots)
        self._segment = 0
        self._probe = NO_PROBE

    def start(self, request: Request) -> None:
        self._segment = 0
        self._probe = request.data[1]

    def resume(self, request: Request) -> None:
        self._segment = request.segment

    def close(self) -> None:
        pass


class _OnArrays(_Simulated):
    """The lifted graph on a fast engine. Nothing passes through DRAM layouts."""

    graph: Graph

    def __init__(self, model: Model, graph: Graph, engine: str, threads: int | None) -> None:
        super().__init__(model)
        self.graph = graph
        segments, self._operators = split_at_operators(graph)
        is_whole = not self._operators and segments[0].inputs == graph.inputs
        is_whole = is_whole and sorted(segments[0].outputs) == sorted(graph.outputs)
        if is_whole:
            segments = [replace(segments[0], outputs=graph.outputs)]
        self._engines = [open_engine(segment, engine, threads) for segment in segments]
        self.engine_name = max(self._engines, key=lambda each: len(each.graph.layers)).name
        self.sole_engine = self._engines[0] if is_whole else None
        self._made = {name for layer in graph.layers for name in layer.outputs}
        self._values: dict[str, np.ndarray] = {}

    def load(self, request: Request) -> None:
        self._values = dict(zip(self.graph.inputs, request.data[0], strict=True))

    def place_constants(self, request: Request) -> None:
        self._values.update(self.graph.constants)

    def wait(self, timeout_ms: int) -> bool:
        engine, values = self._engines[self._segment], self._values
        if engine.graph.layers:
            results = self._probe.run_segment(engine, [values[n] for n in engine.graph.inputs])
            values.update(zip(engine.graph.outputs, results, strict=True))
        return True

    def run_knot(self, request: Request, index: int) -> None:
        knot, target = self.model.cpu_knots[index], self.model.target
        operator = self._operators[index]
        with self._probe.operator(operator):
            operands = [self._values[name] for name in operator.inputs[: len(knot.inputs)]]
            arrays = cpu_ops.run_knot_arrays(knot, target, operands)
        results = dict(zip(operator.outputs, arrays, strict=True))
        self._probe.saw(results)
        self._values.update(results)

    def read(self, request: Request) -> list[np.ndarray]:
        values, self._values = self._values, {}
        unshared = set(self._made)
        outputs = []
        for name in self.graph.outputs:
            outputs.append(values[name] if name in unshared else values[name].copy())
            unshared.discard(name)
        return outputs

    def close(self) -> None:
        for engine in self._engines:
            engine.close()


class _OnDram(_Simulated):
    """The command stream on the reference engine, in fresh DRAM for each run."""

    engine_name = "reference"
    _dram: Any
    _stops: Iterator[object]

    def __init__(self, model: Model, rules: npu_sim.Rules | None) -> None:
        super().__init__(model)
        self._engine = npu_sim.reference_engine(model, rules)

    def load(self, request: Request) -> None:
        model = self.model
        self._dram = npu_sim.Dram(model)
        self._write(model.inputs, _pack_all(request.data[0], model.inputs, model.target))

    def place_constants(self, request: Request) -> None:
        stored = [tensor for tensor in self.model.constants if tensor.data]
        self._write(stored, [tensor.data for tensor in stored])

    def start(self, request: Request) -> None:
        super().start(request)
        self._stops = self._engine.run(self._dram)

    def wait(self, timeout_ms: int) -> bool:
        ended = object()
        with self._probe.span(f"segment {self._segment}", "NPU"):
            stopped = next(self._stops, ended) is not ended
        if stopped != (self._segment < self.knot_count):
            raise FormatError(
                f"model {self.model.id} describes {self.knot_count} CPU knots, but its commands "
                f"stop for {'more' if stopped else self._segment}"
            )
        return True

    def run_knot(self, request: Request, index: int) -> None:
        knot = self.model.cpu_knots[index]
        with self._probe.span(knot.name, knot.operator):
            operands = [self._dram.view(tensor.address, tensor.size) for tensor in knot.inputs]
            self._write(knot.outputs, cpu_ops.run_knot(knot, self.model.target, operands))

    def read(self, request: Request) -> list[np.ndarray]:
        dram, self._dram = self._dram, None
        return [
            np.array(dram_formats.unpack(dram.view(t.address, t.size), t, self.model.target))
            for t in self.model.outputs
        ]

    def _write(self, tensors: Sequence[Tensor], buffers: Sequence[Any]) -> None:
        for tensor, data in zip(tensors, buffers, strict=True):
            stored = np.frombuffer(data, np.uint8)
            self._dram.view(tensor.address, len(stored))[:] = stored
