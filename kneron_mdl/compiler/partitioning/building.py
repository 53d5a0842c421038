"""From a source model to a build."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl import npu_sim, parser
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.importing.cut import is_trained
from kneron_mdl.compiler.partitioning.build import HOST, Build, Stage, StageLayer
from kneron_mdl.compiler.partitioning.feeding import CalibrationFeed, Ranges, widened
from kneron_mdl.compiler.partitioning.flow import Flow, noise_warning
from kneron_mdl.compiler.partitioning.host import HostRegion
from kneron_mdl.compiler.partitioning.placing import Placer, Region
from kneron_mdl.compiler.partitioning.source import SourceModel
from kneron_mdl.compiler.quantization.graphs import quantize
from kneron_mdl.compiler.targets import find_target
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Graph, Layer, Operator, Resample, Value

_Samples = Sequence[list[np.ndarray]]
_Compiled = tuple[Graph, bytes | None, Graph | None]  # the last fields of a `Stage`

_UNCALIBRATED = "the NPU needs ranges: give calibration or auto_compile"


def recorded_channels(model: SourceModel) -> dict[str, int]:
    """The values whose ranges quantisation may need, with their numbers of channels."""
    graph, target = model.network.graph, find_target(model.options.target)
    layers = (layer for layer in graph.layers if target.judge(layer, graph).place != "host")
    names = (name for layer in layers for name in (*layer.inputs, *layer.outputs))
    return {name: graph.values[name].shape[1] for name in names}


def recording_build(model: SourceModel, runs: int) -> Build:
    """The whole model in float, with the values to record after its own outputs."""
    placer = Placer(model.network, model.options, {})
    if not model.options.host_fallback:
        placer.require_no_fallback(placer.regions())
    recorded = tuple(recorded_channels(model))
    made = [name for name in recorded if name not in model.network.graph.inputs]
    stages = []
    for region in placer.regions(f"its ranges are being recorded, for {runs} runs"):
        outputs = tuple(dict.fromkeys([*region.graph.outputs, *made]))
        stages.append(Stage(HOST.name, _layers(region), replace(region.graph, outputs=outputs)))
    return _assemble(model, stages, recorded)


class RegionCompiler:
    """Compiles one model from calibration data or recorded ranges, each region at most once."""

    def __init__(
        self,
        model: SourceModel,
        data: CalibrationFeed | Ranges | None,
        threads: int | None,
        progress: Progress,
    ) -> None:
        self._model, self._data, self._threads, self._progress = model, data, threads, progress
        self._target = find_target(model.options.target)
        self._samples: _Samples | None = None
        self._ranges = None if isinstance(data, CalibrationFeed) else data
        self._done: dict[tuple[Layer, ...], _Compiled] = {}
        self._fixed: dict[tuple[Layer, ...], Graph] = {}

    def build(self, unavailable: Mapping[str, str]) -> Build:
        """`unavailable` gives the reason for each device that has failed."""
        options, whole = self._model.options, self._model.network.graph
        known = None if isinstance(self._data, CalibrationFeed) else self._data
        placer = Placer(self._model.network, options, unavailable, known)
        while True:
            regions = placer.regions(_UNCALIBRATED if self._data is None else None)
            if not options.host_fallback:
                placer.require_no_fallback(regions)
            flow = None
            if any(region.device != HOST for region in regions):
                self._read_calibration()
                if self._samples is not None:
                    flow = Flow(whole, regions, self._samples, self._threads)
            stages = [stage for region in regions if (stage := self._stage(region, placer, flow))]
            if len(stages) == len(regions):
                break
        build = _assemble(self._model, stages)
        if flow is None or self._samples is None:
            return build
        fixed = {x.graph.layers: self._fixed[x.graph.layers] for x in regions if x.device != HOST}
        warning = noise_warning(whole, regions, fixed, self._samples, self._threads)
        return replace(build, warning=warning)

    def _stage(self, region: Region, placer: Placer, flow: Flow | None) -> Stage | None:
        """None if the compiler refuses the region, which `placer` is then told."""
        graph = region.graph
        if region.device == HOST:
            return Stage(HOST.name, _layers(region), graph)
        if graph.layers not in self._done:
            data = self._ranges or {} if flow is None else flow.values(graph.inputs)
            try:
                self._done[graph.layers] = self._compile(graph, data)
            except UnsupportedError as error:
                placer.refuse(region, f"its region does not compile: {error}")
                return None
        return Stage(region.device.name, _layers(region), *self._done[graph.layers])

    def _compile(self, graph: Graph, data: _Samples | Ranges) -> _Compiled:
        options, target, progress = self._model.options, self._target, self._progress
        free = self._free_edges(graph)
        fixed = quantize(graph, target, data, options.quantization, None, progress, free).graph
        self._fixed[graph.layers] = fixed
        if not target.takes_inputs(graph):
            return fixed, None, None
        scaled = {name: fixed.values[name] for name in free}
        unscaled = {name: Value(x.shape, x.dtype, (1.0,), (0,)) for name, x in scaled.items()}
        stored = replace(fixed, values={**fixed.values, **unscaled})
        nef = target.generate({1: stored}, options.preference, progress=progress).nef
        return Graph(fixed.inputs, fixed.outputs, (), scaled), nef, _lifted(nef)

    def _free_edges(self, region: Graph) -> tuple[str, ...]:
        """The inputs and outputs for which the host applies a scale to each channel.

        One for all channels would ruin a network that crosses to the host after every layer. A
        network that is one NEF keeps the numbers that `compile` gives it.
        """
        if not self._target.takes_inputs(region):
            return (*region.inputs, *region.outputs)
        whole = self._model.network.graph
        others = set(whole.layers).difference(region.layers)
        return region.outputs if any(is_trained(x, whole.constants) for x in others) else ()

    def _read_calibration(self) -> None:
        if not isinstance(self._data, CalibrationFeed) or self._samples or self._ranges:
            return
        inputs = self._model.tensors()[0]
        samples = self._data.samples(inputs, self._target.name, self._progress)
        shapes = [x.shape for x in samples[0]]
        if shapes == [tensor.shape for tensor in inputs]:
            self._samples = samples
            return
        # The ranges at the samples' own size serve a resized model.
        model = self._model.resized([tensor.name for tensor in inputs], shapes)
        names = list(recorded_channels(model))
        self._ranges = {}
        for arrays in self._float_runs(model, names, samples):
            self._ranges = widened(self._ranges, dict(zip(names, arrays, strict=True)))

    def _float_runs(
        self, model: SourceModel, names: Sequence[str], samples: _Samples
    ) -> Iterator[list[np.ndarray]]:
        """The values `names` of the float network, for each sample."""
        region = HostRegion(pruned(model.network.graph, names), self._threads)
        for done, sample in enumerate(samples):
            self._progress("Calibrating", done, len(samples))
            yield region.run(sample)


def _lifted(nef: bytes) -> Graph | None:
    try:
        return npu_sim.lift(parser.load(nef, verify=False).model())
    except UnsupportedError:
        return None  # the simulator says so when it opens the model


def _layers(region: Region) -> tuple[StageLayer, ...]:
    return tuple(
        StageLayer(layer.name, layer.kind, reason, isinstance(layer, Operator | Resample))
        for layer, reason in zip(region.graph.layers, region.reasons, strict=True)
    )


def _assemble(model: SourceModel, stages: Sequence[Stage], recorded: Sequence[str] = ()) -> Build:
    graph = model.network.graph
    constants = {name: graph.constants[name] for name in graph.outputs if name in graph.constants}
    edges = Graph(graph.inputs, (*graph.outputs, *recorded), (), {}, constants)
    return Build(*model.tensors(), tuple(stages), edges)
