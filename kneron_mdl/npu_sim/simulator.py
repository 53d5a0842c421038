"""A whole model on a simulated chip: its lifted graph, or its commands on the reference engine."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl import cpu_ops, dram_formats, npu_sim
from kneron_mdl._support.arguments import whole_number
from kneron_mdl._support.notices import warn
from kneron_mdl._support.threads import per_process
from kneron_mdl.core.errors import FormatError, InputError, StateError, UnsupportedError
from kneron_mdl.core.scheduler import Npu, Program, Request, Scheduler
from kneron_mdl.engines import NO_PROBE, Probe, Runner, open_engine
from kneron_mdl.engines.base import each_sample
from kneron_mdl.graph import Graph
from kneron_mdl.npu_sim.reference import ReferenceEngine
from kneron_mdl.parser import Model, Tensor, require_runnable
from kneron_mdl.parser.relocation import with_separate_buffers

ENGINES = ("auto", "reference", "numpy", "native")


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
        self._runner = _open_runner(with_separate_buffers(model), engine, threads, rules, lifted)
        self.engine = self._runner.name
        self.graph = self._runner.graph  # None on the reference engine
        self._turn = per_process(threading.Lock)
        self._closed = False

    def run(self, inputs: Sequence[np.ndarray], probe: Probe = NO_PROBE) -> list[np.ndarray]:
        """The integers that the chip stores, for integer (N, C, H, W) inputs."""
        self._check_count(inputs)
        with self._turn():
            if self._closed:
                raise StateError("the simulator is closed")
            return self._runner.run(inputs, probe)

    def run_buffers(self, buffers: Sequence[Any]) -> list[bytes]:
        """The output buffers for the input buffers, each in its tensor's DRAM layout."""
        model = self.model
        self._check_count(buffers)
        pairs = zip(buffers, model.inputs, strict=True)
        outputs = self.run([dram_formats.unpack(data, t, model.target) for data, t in pairs])
        return [bytes(data) for data in _pack_all(outputs, model.outputs, model.target)]

    def close(self) -> None:
        """End the worker threads. No run is possible afterwards."""
        with self._turn():
            self._closed = True
            self._runner.close()

    def _check_count(self, inputs: Sequence[object]) -> None:
        if len(inputs) != len(self.model.inputs):
            raise InputError(
                f"model {self.model.id} takes {len(self.model.inputs)} inputs, not {len(inputs)}"
            )


def check_engine(engine: str, threads: int | None) -> None:
    """Raise unless these are settings that a `Simulator` takes."""
    if engine not in ENGINES:
        raise InputError(f"unknown engine {engine!r}; choose one of {', '.join(ENGINES)}")
    if threads is not None:
        whole_number(threads, "threads")


def _check_simulated(model: Model) -> None:
    if model.target not in npu_sim.SIMULATED_CHIPS:
        raise UnsupportedError(
            f"model {model.id} is for the {model.target}, whose files can be inspected but not "
            "simulated: its NPU's instruction set is not known"
        )
    require_runnable(model)
    for knot in model.cpu_knots:
        cpu_ops.knot_operator(knot, model.target)  # raises if it has no routine


def _open_runner(
    model: Model,
    engine: str,
    threads: int | None,
    rules: npu_sim.Rules | None,
    lifted: Graph | None,
) -> "Runner | _StreamRunner":
    if rules is not None and engine not in ("auto", "reference"):
        raise UnsupportedError(f"other rounding rules need the reference engine, not {engine}")
    if engine == "reference" or rules is not None:
        return _StreamRunner(model, rules)
    try:
        graph = lifted or npu_sim.lift(model)
    except UnsupportedError as error:
        # If the stream has unknown features, this raises with the list of all of them.
        reference = _StreamRunner(model, None)
        if engine != "auto":
            raise UnsupportedError(
                f"{error}; the {engine} engine needs whole layers, so use reference or auto"
            ) from error
        warn(f"{error}; so it runs on the slow reference engine")
        return reference
    return open_engine(graph, engine, threads)


def _pack_all(arrays: Sequence[np.ndarray], tensors: Sequence[Tensor], target: str) -> list[Any]:
    return [dram_formats.pack(q, tensor, target) for q, tensor in zip(arrays, tensors, strict=True)]


class _StreamRunner:
    """The command stream on the reference engine, behind the calls that a `Runner` has."""

    name = "reference"
    graph = None

    def __init__(self, model: Model, rules: npu_sim.Rules | None) -> None:
        self._model, self._engine = model, npu_sim.reference_engine(model, rules)

    def run(self, inputs: Sequence[np.ndarray], probe: Probe) -> list[np.ndarray]:
        def run_sample(sample: list[np.ndarray]) -> list[np.ndarray]:
            chip = _SimulatedChip(self._model, self._engine, probe)
            scheduler = Scheduler(chip, capacity=1, buffers=1, hang_ms=None)
            scheduler.add_model(self._model.id, chip)
            return scheduler.run(scheduler.submit(self._model.id, sample))

        return each_sample(run_sample, inputs)

    def close(self) -> None:
        pass


class _SimulatedChip(Npu, Program):
    """Both sides of the scheduler for one run in fresh DRAM. Waiting for a segment computes it."""

    def __init__(self, model: Model, engine: ReferenceEngine, probe: Probe) -> None:
        self.knot_count = len(model.cpu_knots)
        self._model, self._probe = model, probe
        self._dram = npu_sim.Dram(model)
        self._stops = engine.run(self._dram, lambda step, stored: probe.checkpoint())
        self._segment = 0

    def load(self, request: Request) -> None:
        model = self._model
        self._write(model.inputs, _pack_all(request.data, model.inputs, model.target))

    def place_constants(self, request: Request) -> None:
        stored = [
            tensor for tensor in self._model.constants if tensor.data and not tensor.is_outside_dram
        ]
        self._write(stored, [tensor.data for tensor in stored])

    def start(self, request: Request) -> None:
        self._segment = 0

    def resume(self, request: Request) -> None:
        self._segment = request.segment

    def wait(self, timeout_ms: int) -> bool:
        ended = object()
        with self._probe.span(f"segment {self._segment}", "NPU"):
            stopped = next(self._stops, ended) is not ended
        if stopped != (self._segment < self.knot_count):
            raise FormatError(
                f"model {self._model.id} describes {self.knot_count} CPU knots, but its commands "
                f"stop for {'more' if stopped else self._segment}"
            )
        return True

    def run_knot(self, request: Request, index: int) -> None:
        knot = self._model.cpu_knots[index]
        self._probe.checkpoint()
        with self._probe.span(knot.name, knot.operator):
            operands = [self._dram.stored(tensor) for tensor in knot.inputs]
            self._write(knot.outputs, cpu_ops.run_knot(knot, self._model.target, operands))

    def read(self, request: Request) -> list[np.ndarray]:
        dram, target = self._dram, self._model.target
        return [
            np.array(dram_formats.unpack(dram.stored(tensor), tensor, target))
            for tensor in self._model.outputs
        ]

    def _write(self, tensors: Sequence[Tensor], buffers: Sequence[Any]) -> None:
        for tensor, data in zip(tensors, buffers, strict=True):
            stored = np.frombuffer(data, np.uint8)
            self._dram.view(tensor.address, len(stored))[:] = stored
