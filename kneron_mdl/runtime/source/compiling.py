"""From a source model to a build."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl import compiler, npu_sim, parser
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.support import judge
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Graph, Layer, Operator
from kneron_mdl.runtime.devices import CPU
from kneron_mdl.runtime.options import PREFERENCES
from kneron_mdl.runtime.plan import operator_type
from kneron_mdl.runtime.source.build import Build, Stage, Step
from kneron_mdl.runtime.source.calibration import Calibration
from kneron_mdl.runtime.source.host import HostRegion
from kneron_mdl.runtime.source.model import SourceModel
from kneron_mdl.runtime.source.placing import Placer, Region, fits_nef
from kneron_mdl.runtime.source.records import Ranges, widened

Samples = Sequence[Sequence[np.ndarray]]
_Compiled = tuple[Graph, bytes | None, Graph | None]  # the last fields of a `Stage`

_UNCALIBRATED = "the NPU needs ranges: give calibration or auto_compile"


def recorded_channels(graph: Graph) -> dict[str, int]:
    """The values whose ranges quantisation may need, with their numbers of channels."""
    layers = (layer for layer in graph.layers if judge(layer, graph).place != "host")
    names = (name for layer in layers for name in (*layer.inputs, *layer.outputs))
    return {name: graph.values[name].shape[1] for name in names}


def recording_build(model: SourceModel) -> Build:
    """The whole model in float, with the values to record after its own outputs."""
    graph, options = model.network.graph, model.options
    placer = Placer(model.network, options, {})
    if not options.cpu_fallback:
        placer.require_no_fallback(placer.regions())
    regions = placer.regions(f"its ranges are being recorded, for {options.auto_compile} runs")
    recorded = tuple(recorded_channels(graph))
    stages = []
    for region in regions:
        made = [name for name in recorded if name not in graph.inputs]
        outputs = tuple(dict.fromkeys([*region.graph.outputs, *made]))
        stages.append(Stage(CPU, _steps(region), replace(region.graph, outputs=outputs)))
    return _assemble(model, stages, recorded)


class Compiler:
    """Compiles one model from calibration data or recorded ranges, each region at most once."""

    def __init__(
        self, model: SourceModel, data: Calibration | Ranges | None, progress: Progress
    ) -> None:
        self._model, self._data, self._progress = model, data, progress
        self._samples: Samples | None = None
        self._ranges = None if isinstance(data, Calibration) else data
        self._done: dict[tuple[Layer, ...], _Compiled] = {}

    def build(self, unavailable: Mapping[str, str]) -> Build:
        """`unavailable` gives the reason for each device that has failed."""
        options = self._model.options
        placer = Placer(self._model.network, options, unavailable)
        while True:
            regions = placer.regions(_UNCALIBRATED if self._data is None else None)
            if not options.cpu_fallback:
                placer.require_no_fallback(regions)
            stages = [stage for region in regions if (stage := self._stage(region, placer))]
            if len(stages) == len(regions):
                return _assemble(self._model, stages)

    def _stage(self, region: Region, placer: Placer) -> Stage | None:
        """None if the compiler refuses the region, which `placer` is then told."""
        graph = region.graph
        if region.device == CPU:
            return Stage(CPU, _steps(region), graph)
        if graph.layers not in self._done:
            self._read_calibration()
            try:
                self._done[graph.layers] = self._compile(graph)
            except UnsupportedError as error:
                placer.refuse(region, f"its region does not compile: {error}")
                return None
        return Stage(region.device, _steps(region), *self._done[graph.layers])

    def _compile(self, graph: Graph) -> _Compiled:
        samples = None
        if self._samples is not None:
            samples = list(self._float_runs(self._model, graph.inputs, self._samples))
        fixed = compiler.quantize_graph(graph, samples, self._ranges, progress=self._progress)
        if not fits_nef(graph):
            return fixed, None, None
        preference = PREFERENCES[self._model.options.preference]
        nef = codegen.generate({1: fixed}, preference, progress=self._progress).nef
        return Graph(fixed.inputs, fixed.outputs, (), {}), nef, _lifted(nef)

    def _read_calibration(self) -> None:
        if not isinstance(self._data, Calibration) or self._samples or self._ranges:
            return
        inputs = self._model.tensors()[0]
        samples = self._data.samples(inputs, self._progress)
        shapes = [x.shape for x in samples[0]]
        if shapes == [info.shape for info in inputs]:
            self._samples = samples
            return
        # The ranges at the samples' own size serve a resized model.
        model = self._model.resized([info.name for info in inputs], shapes)
        names = list(recorded_channels(model.network.graph))
        self._ranges = {}
        for arrays in self._float_runs(model, names, samples):
            self._ranges = widened(self._ranges, dict(zip(names, arrays, strict=True)))

    def _float_runs(
        self, model: SourceModel, names: Sequence[str], samples: Samples
    ) -> Iterator[list[np.ndarray]]:
        """The values `names` of the float network, for each sample."""
        region = HostRegion(pruned(model.network.graph, names), model.options.thread_count)
        for done, sample in enumerate(samples):
            self._progress("Calibrating", done, len(samples))
            yield region.run(sample)


def _lifted(nef: bytes) -> Graph | None:
    try:
        return npu_sim.lift(parser.load(nef, verify=False).model())
    except UnsupportedError:
        return None  # the simulator says so when it opens the model


def _steps(region: Region) -> tuple[Step, ...]:
    return tuple(
        Step(layer.name, operator_type(layer), reason, isinstance(layer, Operator))
        for layer, reason in zip(region.graph.layers, region.reasons, strict=True)
    )


def _assemble(model: SourceModel, stages: Sequence[Stage], recorded: Sequence[str] = ()) -> Build:
    graph = model.network.graph
    constants = {name: graph.constants[name] for name in graph.outputs if name in graph.constants}
    edges = Graph(graph.inputs, (*graph.outputs, *recorded), (), {}, constants)
    return Build(*model.tensors(), tuple(stages), edges)
