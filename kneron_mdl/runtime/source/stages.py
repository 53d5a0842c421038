"""A build, open on its devices and ready to run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from kneron_mdl import dram_formats, parser
from kneron_mdl.core import kl520_knots
from kneron_mdl.core.errors import DeviceError, InputError, UnsupportedError
from kneron_mdl.engines import open_engine
from kneron_mdl.graph import Graph, split_at_operators
from kneron_mdl.npu_sim.simulator import Probe
from kneron_mdl.runtime.backends import Arrays
from kneron_mdl.runtime.devices import CPU, is_board, open_compiled
from kneron_mdl.runtime.jobs import Job
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.plan import Placement, Plan
from kneron_mdl.runtime.source.build import Build, Stage, Step
from kneron_mdl.runtime.source.host import HostRegion
from kneron_mdl.runtime.watching import Watching


class BoardFailure(DeviceError):
    """A board did not take its region."""

    def __init__(self, device: str, cause: DeviceError | UnsupportedError) -> None:
        super().__init__(str(cause))
        self.device, self.cause = device, cause


class OpenBuild:
    def __init__(self, build: Build, options: Options) -> None:
        self.build = build
        with ExitStack() as stack:
            self._runners = [_open_stage(stage, options, stack) for stage in build.stages]
            self._stack = stack.pop_all()
        self.engine = next((each.engine for each in self._runners if each.engine), None)
        self.shows_layers = all(runner.shows_layers for runner in self._runners)
        last_reader = {x: k for k, stage in enumerate(build.stages) for x in stage.graph.inputs}
        self._spent = [
            [x for x in stage.graph.inputs if last_reader[x] == k and x not in build.edges.outputs]
            for k, stage in enumerate(build.stages)
        ]

    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        edges = self.build.edges
        given = {**edges.constants, **dict(zip(edges.inputs, arrays, strict=True))}
        values = dict(given)
        for number, stage in enumerate(self.build.stages):
            job.checkpoint()
            began, seen_by = time.perf_counter(), probe
            if isinstance(probe, Watching) and stage.nef is not None:
                seen_by = probe.within(f"region {number}")
            inputs = [values[name] for name in stage.graph.inputs]
            results = self._runners[number].run(inputs, job, seen_by)
            values.update(zip(stage.graph.outputs, results, strict=True))
            for name in self._spent[number]:
                del values[name]
            if isinstance(probe, Watching):
                probe.tell(f"region {number}", stage.device, began, time.perf_counter())
        return [values[name].copy() if name in given else values[name] for name in edges.outputs]

    def close(self) -> None:
        self._stack.close()

    def plan(self) -> Plan:
        return Plan(
            Placement(step.name, step.op_type, stage.device, number, runner.form(step), step.reason)
            for number, (stage, runner) in enumerate(
                zip(self.build.stages, self._runners, strict=True)
            )
            for step in stage.steps
        )


class _Runner:
    """One stage, from real values to real values."""

    engine: str | None = None
    shows_layers = True

    def run(self, inputs: Arrays, job: Job, probe: Probe) -> Arrays:
        raise NotImplementedError

    def form(self, step: Step) -> str:
        raise NotImplementedError


def _open_stage(stage: Stage, options: Options, stack: ExitStack) -> _Runner:
    if stage.device == CPU:
        return _Float(stage.graph, options)
    if stage.nef is None:
        return _FixedPoint(stage.graph, options, stack)
    return _Nef(stage, parser.load(stage.nef, verify=False), options, stack)


class _Float(_Runner):
    def __init__(self, graph: Graph, options: Options) -> None:
        self._region = HostRegion(graph, options.thread_count)
        self._executors = {
            layer.name: piece.executor
            for piece in self._region.pieces
            for layer in piece.graph.layers
        }

    def run(self, inputs: Arrays, job: Job, probe: Probe) -> Arrays:
        began = time.perf_counter()
        results = self._region.run(inputs)
        job.device_seconds += time.perf_counter() - began
        if isinstance(probe, Watching) and (probe.wants_layers or probe.wants_values):
            self._region.show_layers(inputs, probe)
        return results

    def form(self, step: Step) -> str:
        return self._executors[step.name]


class _Nef(_Runner):
    def __init__(self, stage: Stage, nef: parser.Nef, options: Options, stack: ExitStack) -> None:
        device = stage.device
        settings = (options.engine, options.thread_count, options.device_options, stage.lifted)
        try:
            self._backend = open_compiled(device, nef, nef.model(), *settings)
        except (DeviceError, UnsupportedError) as error:
            if is_board(device):
                raise BoardFailure(device, error) from error
            raise
        stack.callback(self._backend.close)
        self.engine, self.shows_layers = self._backend.engine, self._backend.shows_layers

    def run(self, inputs: Arrays, job: Job, probe: Probe) -> Arrays:
        model = self._backend.model
        results = self._backend.run(_quantized(inputs, model.inputs), job, probe)
        return list(map(dram_formats.dequantize, results, model.outputs))

    def form(self, step: Step) -> str:
        return "CPU knot" if step.is_knot else "NEF"


class _FixedPoint(_Runner):
    """The chip's arithmetic for a region whose inputs no KL520 model file can describe."""

    def __init__(self, graph: Graph, options: Options, stack: ExitStack) -> None:
        if options.engine == "reference":
            raise UnsupportedError(
                f"the region that starts at {graph.layers[0].name} cannot be a NEF, which the "
                "reference engine needs; use the engine auto"
            )
        self._graph = graph
        segments, self._knots = split_at_operators(graph)
        self._engines = [open_engine(s, options.engine, options.thread_count) for s in segments]
        for engine in self._engines:
            stack.callback(engine.close)
        self.engine = self._engines[0].name
        self._inputs = [_tensor(graph, name) for name in graph.inputs]
        self._outputs = [_tensor(graph, name) for name in graph.outputs]

    def run(self, inputs: Arrays, job: Job, probe: Probe) -> Arrays:
        graph = self._graph
        values = dict(zip(graph.inputs, _quantized(inputs, self._inputs), strict=True))
        for engine, knot in zip(self._engines, [*self._knots, None], strict=True):
            began = time.perf_counter()
            if engine.graph.layers:
                results = probe.run_segment(engine, [values[x] for x in engine.graph.inputs])
                values.update(zip(engine.graph.outputs, results, strict=True))
            if knot is not None:
                (source,), (result,) = knot.inputs, knot.outputs
                with probe.operator(knot):
                    values[result] = _upsample(values[source], graph.values[result].shape)
            job.device_seconds += time.perf_counter() - began
        return [dram_formats.dequantize(values[t.name], t) for t in self._outputs]

    def form(self, step: Step) -> str:
        return "CPU knot" if step.is_knot else "fixed-point layers"


def _tensor(graph: Graph, name: str) -> parser.Tensor:
    value = graph.values[name]
    return parser.Tensor(name, value.shape, "16W1C8B", value.radix, value.scale)


def _quantized(arrays: Arrays, tensors: Sequence[parser.Tensor]) -> Arrays:
    try:
        return list(map(dram_formats.quantize, arrays, tensors))
    except InputError as error:
        raise InputError(f"on the way from the host to the NPU: {error}") from error


def _upsample(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = kl520_knots.sources(kl520_knots.NEAREST, x.shape[1:], shape[1:])
    return x.take(rows, axis=2).take(columns[: shape[3]], axis=3)
