"""A compiled model followed by what the compiler cut off, so that it gives the source's outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import FormatError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.engines import Probe
from kneron_mdl.runtime.backends import Arrays, Backend, Compiled
from kneron_mdl.runtime.devices import CPU
from kneron_mdl.runtime.jobs import Job
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.plan import Plan
from kneron_mdl.runtime.source.backend import SourceBackend
from kneron_mdl.runtime.tensor_info import TensorInfo


class WithTail(Backend):
    """The tail, an ONNX model, runs in float on the host."""

    def __init__(self, compiled: Compiled, tail: bytes) -> None:
        self._compiled = compiled
        self._tail = SourceBackend(tail, Options((CPU,), threads=1), lambda _: None, prepare=True)
        taken, given = ([x.shape for x in side] for side in (self._tail.inputs, compiled.outputs))
        if taken != given:
            raise FormatError(f"the description's tail takes {taken}, but the NEF gives {given}")
        self.inputs, self.outputs = compiled.inputs, self._tail.outputs
        self.model, self.description = compiled.model, compiled.description
        self.device, self.engine = compiled.device, compiled.engine
        self.shows_layers = compiled.shows_layers

    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        return self._finish(self._compiled.run(arrays, job, probe), job, probe)

    def run_pictures(
        self, pictures: Sequence[Any], options: Preprocessing, job: Job, probe: Probe
    ) -> Arrays:
        return self._finish(self._compiled.run_pictures(pictures, options, job, probe), job, probe)

    def check_preprocessing(self, info: TensorInfo, options: Preprocessing) -> None:
        self._compiled.check_preprocessing(info, options)

    def plan(self) -> Plan:
        tail = (replace(each, region=each.region + 1) for each in self._tail.plan())
        return Plan([*self._compiled.plan(), *tail])

    def close(self) -> None:
        self._compiled.close()
        self._tail.close()

    def _finish(self, stored: Arrays, job: Job, probe: Probe) -> Arrays:
        real = list(map(dram_formats.dequantize, stored, self._compiled.model.outputs))
        return self._tail.run(real, job, probe)
