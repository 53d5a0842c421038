"""What stands behind a session: a compiled model on the simulator or on a board."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import DeviceError, InputError, StateError, UnsupportedError
from kneron_mdl.data.description import ModelDescription
from kneron_mdl.data.input_checks import check_preprocessing
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.engines import Probe
from kneron_mdl.graph import Graph
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.parser import Nef
from kneron_mdl.parser.model import Model
from kneron_mdl.runtime.devices import find_provider, is_board, simulated_chip
from kneron_mdl.runtime.jobs import Job
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.providers import DeviceResult, LoadedModel
from kneron_mdl.runtime.tensor_info import TensorInfo, TensorList

if TYPE_CHECKING:
    from kneron_mdl.runtime.plan import Plan
    from kneron_mdl.runtime.records import Records

Arrays = list[np.ndarray]


class Backend(ABC):
    """Computes on stored integers where a tensor has them, and on real values elsewhere.

    The session makes one call at a time.
    """

    inputs: TensorList
    outputs: TensorList
    device: str
    engine: str | None = None
    model: Model | None = None
    description: ModelDescription | None = None
    records: "Records | None" = None
    shapes_version = 0  # counts the changes of `inputs` and `outputs`
    shows_layers = False  # whether a probe sees the layers and their tensors

    @abstractmethod
    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        """The outputs of one sample."""

    @abstractmethod
    def check_preprocessing(self, info: TensorInfo, options: Preprocessing) -> None:
        """Warn if the options contradict what is known of the input."""

    @abstractmethod
    def plan(self) -> "Plan":
        """Where each layer runs."""

    @abstractmethod
    def close(self) -> None:
        """Let go of threads and devices."""

    @abstractmethod
    def run_pictures(
        self, pictures: Sequence[Any], options: Preprocessing, job: Job, probe: Probe
    ) -> Arrays:
        """The outputs for one picture an input."""

    def prepare(self) -> None:  # noqa: B027
        """Compile what is still to be compiled."""

    def resize(self, index: int, shape: tuple[int, ...]) -> None:
        """Give one input a new shape, in the model's own layout."""
        raise UnsupportedError(
            "a compiled model has fixed shapes; resize its source model and compile that"
        )


class Compiled(Backend):
    """One model of a NEF."""

    model: Model

    def __init__(self, model: Model, device: str) -> None:
        self.model, self.device = model, device
        self.inputs = TensorList.of_stored(model.inputs, "input")
        self.outputs = TensorList.of_stored(model.outputs, "output")

    def describe(self, description: ModelDescription) -> None:
        """Take in what the file beside the NEF says."""
        self.description = description
        if len(description.outputs) == len(self.outputs):
            pairs = zip(self.outputs, description.outputs, strict=True)
            self.outputs = TensorList(replace(info, source_name=name) for info, name in pairs)

    def run_pictures(
        self, pictures: Sequence[Any], options: Preprocessing, job: Job, probe: Probe
    ) -> Arrays:
        pairs = zip(pictures, self.model.inputs, strict=True)
        arrays = [dram_formats.preprocess(x, t, self.model.target, options) for x, t in pairs]
        return self.run(arrays, job, probe)

    def check_preprocessing(self, info: TensorInfo, options: Preprocessing) -> None:
        compiled_for = self.description.preprocessing if self.description else None
        check_preprocessing(self.model.inputs[info.index], options, compiled_for)

    def plan(self) -> "Plan":
        from kneron_mdl.runtime.plan import plan_of_compiled

        return plan_of_compiled(self.model, self.device)


class OnSimulator(Compiled):
    """A compiled model on this computer's engines."""

    def __init__(
        self, model: Model, device: str, engine: str, threads: int | None, lifted: Graph | None
    ) -> None:
        self._simulator = Simulator(model, engine, threads, lifted=lifted)
        super().__init__(model, device)
        self.engine = self._simulator.engine
        self.shows_layers = self._simulator.graph is not None

    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        return job.on_device(self._simulator.run, arrays, probe)

    def close(self) -> None:
        self._simulator.close()


class OnBoard(Compiled):
    """A compiled model that a provider has loaded."""

    def __init__(self, model: Model, device: str, loaded: LoadedModel) -> None:
        super().__init__(model, device)
        self._loaded, self._process = loaded, os.getpid()

    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        pairs = zip(arrays, self.model.inputs, strict=True)
        buffers = [dram_formats.pack(q, tensor, self.model.target) for q, tensor in pairs]
        began = time.perf_counter()
        with probe.span(self.device, "board"):
            result = self._board().run_buffers(buffers, job.seconds_left())
        return self._unpack(result, job, began)

    def run_pictures(
        self, pictures: Sequence[Any], options: Preprocessing, job: Job, probe: Probe
    ) -> Arrays:
        began = time.perf_counter()
        with probe.span(self.device, "board"):
            result = self._board().run_pictures(pictures, options, job.seconds_left())
        if result is None:
            return super().run_pictures(pictures, options, job, probe)
        return self._unpack(result, job, began)

    def close(self) -> None:
        if self._process == os.getpid():
            self._loaded.close()

    def _board(self) -> LoadedModel:
        if self._process != os.getpid():
            raise StateError(f"{self.device} was opened before a fork, and serves only the parent")
        return self._loaded

    def _unpack(self, result: DeviceResult, job: Job, began: float) -> Arrays:
        elapsed = time.perf_counter() - began
        job.device_seconds += elapsed if result.seconds is None else result.seconds
        tensors = self.model.outputs
        if len(result.buffers) != len(tensors):
            raise DeviceError(
                f"{self.device} returned {len(result.buffers)} outputs, "
                f"but model {self.model.id} has {len(tensors)}"
            )
        try:
            pairs = zip(result.buffers, tensors, strict=True)
            return [dram_formats.unpack(data, t, self.model.target) for data, t in pairs]
        except InputError as error:
            raise DeviceError(f"{self.device} returned too little: {error}") from error


def open_compiled(
    device: str, nef: Nef | None, model: Model, options: Options, lifted: Graph | None = None
) -> Compiled:
    """`model`, ready on one device. On `cpu` the simulator's engines compute it."""
    if not is_board(device):
        if simulated_chip(device) not in (None, model.target):
            raise UnsupportedError(f"model {model.id} is for the {model.target}, not for {device}")
        return OnSimulator(model, device, options.engine, options.thread_count, lifted)
    if nef is None:
        raise InputError(f"{device} needs the whole file, not one Model; pass the Nef and an id")
    kind, _, address = device.partition(":")
    return OnBoard(
        model, device, find_provider(kind).open(address, nef, model, options.device_options)
    )
