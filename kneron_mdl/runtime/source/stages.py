"""A build, open on its devices and ready to run."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from kneron_mdl import dram_formats, parser
from kneron_mdl._support.notices import warn
from kneron_mdl.compiler.partitioning.build import Build, Stage, StageLayer
from kneron_mdl.compiler.partitioning.host import HostRegion
from kneron_mdl.core.errors import DeviceError, InputError, UnsupportedError
from kneron_mdl.data.input_checks import check_values
from kneron_mdl.engines import Probe, open_engine
from kneron_mdl.graph import Graph
from kneron_mdl.runtime.backends import Arrays, open_compiled
from kneron_mdl.runtime.devices import CPU, is_board
from kneron_mdl.runtime.jobs import Job
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.plan import Placement, Plan
from kneron_mdl.runtime.watching import Watching


class BoardFailure(DeviceError):
    """A board did not take its region."""

    def __init__(self, device: str, cause: DeviceError | UnsupportedError) -> None:
        super().__init__(str(cause))
        self.device, self.cause = device, cause


class OpenBuild:
    """Hands real values from each stage to the next."""

    def __init__(self, build: Build, options: Options) -> None:
        self.build = build
        if build.warning:
            warn(build.warning)
        # These show how the caller has scaled the inputs. Later tensors, such as a gate that is
        # shut, may rightly be next to nothing.
        first = next((x.graph.inputs for x in build.stages if x.device != CPU), ())
        entering = {*build.edges.inputs, *first}
        with ExitStack() as stack:
            self._stages: list[_HostStage | _NpuStage] = [
                _HostStage(stage.graph, options)
                if stage.device == CPU
                else _NpuStage(stage, options, stack, entering)
                for stage in build.stages
            ]
            self._stack = stack.pop_all()
        self.engine = next((each.engine for each in self._stages if each.engine), None)
        self.shows_layers = all(runner.shows_layers for runner in self._stages)
        last_reader = {x: k for k, stage in enumerate(build.stages) for x in stage.graph.inputs}
        self._spent = [
            [x for x in stage.graph.inputs if last_reader[x] == k and x not in build.edges.outputs]
            for k, stage in enumerate(build.stages)
        ]

    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        """The outputs of one sample."""
        edges = self.build.edges
        given = {**edges.constants, **dict(zip(edges.inputs, arrays, strict=True))}
        values = dict(given)
        for number, stage in enumerate(self.build.stages):
            job.checkpoint()
            began, seen_by = time.perf_counter(), probe
            if isinstance(probe, Watching) and stage.nef is not None:
                seen_by = probe.within(job, f"region {number}/")
            inputs = [values[name] for name in stage.graph.inputs]
            results = self._stages[number].run(inputs, job, seen_by)
            values.update(zip(stage.graph.outputs, results, strict=True))
            for name in self._spent[number]:
                del values[name]
            if isinstance(probe, Watching):
                probe.tell(f"region {number}", stage.device, began, time.perf_counter())
        return [values[name].copy() if name in given else values[name] for name in edges.outputs]

    def close(self) -> None:
        """Let go of threads and devices."""
        self._stack.close()

    def plan(self) -> Plan:
        """Where each layer runs."""
        return Plan(
            Placement(
                layer.name, layer.op_type, stage.device, number, runner.runs_as(layer), layer.reason
            )
            for number, (stage, runner) in enumerate(
                zip(self.build.stages, self._stages, strict=True)
            )
            for layer in stage.layers
        )


class _HostStage:
    engine, shows_layers = None, True

    def __init__(self, graph: Graph, options: Options) -> None:
        self._region = HostRegion(graph, options.thread_count)
        pieces = self._region.pieces
        self._executors = {x.name: piece.executor for piece in pieces for x in piece.graph.layers}

    def run(self, inputs: Arrays, job: Job, probe: Probe) -> Arrays:
        results = job.on_device(self._region.run, inputs)
        if isinstance(probe, Watching) and (probe.wants_layers or probe.wants_values):
            self._region.show_layers(inputs, probe)
        return results

    def runs_as(self, layer: StageLayer) -> str:
        return self._executors[layer.name]


class _NpuStage:
    """A NEF or, where no model file can describe a region's inputs, its fixed-point layers."""

    engine: str | None
    _inputs: Sequence[parser.Tensor]
    _outputs: Sequence[parser.Tensor]
    _run: Callable[[Arrays, Job, Probe], Arrays]

    def __init__(
        self, stage: Stage, options: Options, stack: ExitStack, entering: set[str]
    ) -> None:
        self._entering = entering
        self._form = "fixed-point layers" if stage.nef is None else "NEF"
        self._names, self._warned = stage.graph.inputs, set[str]()
        if stage.nef is None:
            self._open_layers(stage.graph, options, stack)
        else:
            self._open_nef(stage, parser.load(stage.nef, verify=False), options, stack)

    def run(self, inputs: Arrays, job: Job, probe: Probe) -> Arrays:
        try:
            stored = list(map(dram_formats.quantize, inputs, self._inputs))
        except InputError as error:
            raise InputError(f"on the way from the host to the NPU: {error}") from error
        for name, x, q, tensor in zip(self._names, inputs, stored, self._inputs, strict=True):
            is_inner = name not in self._entering
            if name not in self._warned and check_values(x, q, tensor, repr(name), is_inner):
                self._warned.add(name)
        return list(map(dram_formats.dequantize, self._run(stored, job, probe), self._outputs))

    def runs_as(self, layer: StageLayer) -> str:
        return "CPU knot" if layer.is_knot else self._form

    def _open_nef(self, stage: Stage, nef: parser.Nef, options: Options, stack: ExitStack) -> None:
        try:
            backend = open_compiled(stage.device, nef, nef.model(), options, stage.lifted)
        except (DeviceError, UnsupportedError) as error:
            if is_board(stage.device):
                raise BoardFailure(stage.device, error) from error
            raise
        stack.callback(backend.close)
        self.engine, self.shows_layers, self._run = (
            backend.engine,
            backend.shows_layers,
            backend.run,
        )
        self._inputs = backend.model.inputs
        self._outputs = [
            _tensor(stage.graph, name) if name in stage.graph.values else tensor
            for name, tensor in zip(stage.graph.outputs, backend.model.outputs, strict=True)
        ]

    def _open_layers(self, graph: Graph, options: Options, stack: ExitStack) -> None:
        if options.engine == "reference":
            raise UnsupportedError(
                f"the region that starts at {graph.layers[0].name} cannot be a NEF, which the "
                "reference engine needs; use the engine auto"
            )
        runner = stack.enter_context(open_engine(graph, options.engine, options.thread_count))
        self.engine, self.shows_layers = runner.name, True
        self._run = lambda stored, job, probe: job.on_device(runner.run, stored, probe)
        self._inputs = [_tensor(graph, name) for name in graph.inputs]
        self._outputs = [_tensor(graph, name) for name in graph.outputs]


def _tensor(graph: Graph, name: str) -> parser.Tensor:
    value = graph.values[name]
    layout = "RAW16B" if value.dtype == "int16" else "RAW8B"
    return parser.Tensor(name, value.shape, layout, value.radix, value.scale)
