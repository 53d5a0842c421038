"""Calibration samples on their way through the regions of a split model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from operator import itemgetter

import numpy as np

from kneron_mdl.compiler.partitioning.build import HOST
from kneron_mdl.compiler.partitioning.host import HostRegion
from kneron_mdl.compiler.partitioning.placing import Region
from kneron_mdl.compiler.quantization import noise
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.data.calibration import Samples
from kneron_mdl.data.spool import LazyArray, Spool
from kneron_mdl.dram_formats import factor
from kneron_mdl.engines import open_engine
from kneron_mdl.graph import Graph, Layer, subgraph

Arrays = list[np.ndarray]
FixedRegions = Mapping[tuple[Layer, ...], Graph]  # by a region's float layers


class Flow:
    """Runs each region once for each sample, and keeps on disk what later ones read.

    Regions run in float, except for those in `fixed`. `ends` are the last values of the NPUs.
    """

    def __init__(
        self,
        whole: Graph,
        regions: Sequence[Region],
        samples: Sequence[Arrays],
        threads: int | None,
        fixed: FixedRegions | None = None,
    ) -> None:
        made = [x for region in regions if region.device != HOST for x in region.graph.outputs]
        needed = pruned(whole, made)
        layers = set(needed.layers)
        parts = ([x for x in region.graph.layers if x in layers] for region in regions)
        self._waiting = [subgraph(needed, part) for part in parts if part]
        read = {name for part in self._waiting for name in part.inputs}
        self.ends = [name for name in made if name not in read or name in whole.outputs]
        self._count, self._threads, self._fixed = len(samples), threads, fixed or {}
        self._values: dict[str, Sequence[np.ndarray]] = {
            name: Samples(samples, itemgetter(index)) for index, name in enumerate(whole.inputs)
        }

    def values(self, names: Sequence[str]) -> Samples[Arrays]:
        """The inputs of a region, or the `ends`, for each sample. Ask in running order."""
        while not self._values.keys() >= set(names):
            self._run(self._waiting.pop(0))
        stacks = [self._values[name] for name in names]
        return Samples(range(self._count), lambda number: [stack[number] for stack in stacks])

    def _run(self, part: Graph) -> None:
        spool = Spool()
        with ExitStack() as stack:
            run = self._open(part, stack)
            kept = [list(map(spool.add, run(arrays))) for arrays in self.values(part.inputs)]
        for name, arrays in zip(part.outputs, zip(*kept, strict=True), strict=True):
            self._values[name] = Samples(arrays, _load)
        wanted = {*self.ends, *(name for later in self._waiting for name in later.inputs)}
        self._values = {name: x for name, x in self._values.items() if name in wanted}

    def _open(self, part: Graph, stack: ExitStack) -> Callable[[Arrays], Arrays]:
        if part.layers not in self._fixed:
            return HostRegion(part, self._threads).run
        graph = self._fixed[part.layers]
        engine = stack.enter_context(open_engine(graph, threads=self._threads))

        def run(arrays: Arrays) -> Arrays:
            real = dict(zip(part.inputs, arrays, strict=True))
            stored = engine.run([noise.to_fixed(real[x], graph.values[x]) for x in graph.inputs])
            results = dict(zip(graph.outputs, stored, strict=True))
            return [results[x] / factor(graph.values[x]) for x in part.outputs]

        return run


def _load(array: LazyArray) -> np.ndarray:
    return array.load()


def noise_warning(
    whole: Graph,
    regions: Sequence[Region],
    fixed: FixedRegions,
    samples: Sequence[Arrays],
    threads: int | None,
) -> str | None:
    """What to say if little is left of a result after all regions have rounded it."""
    samples = noise.noise_samples(samples)
    exact, rounded = (Flow(whole, regions, samples, threads, each) for each in (None, fixed))
    wanted, got = (zip(*flow.values(flow.ends), strict=True) for flow in (exact, rounded))
    for name, *stacks in zip(exact.ends, wanted, got, strict=True):
        if loss := noise.poor_result(*noise.signal_to_noise(*map(np.concatenate, stacks))):
            flow, layers = Flow(whole, regions, samples, threads), []
            for graph in (region.graph for region in regions if region.device != HOST):
                layers += noise.measure_noise(graph, fixed[graph.layers], flow.values(graph.inputs))
            return f"the tensor {name!r} {loss}; {noise.advice(layers)}"
    return None
