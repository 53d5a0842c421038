"""A call of a session as a job: its arguments, its work, and how its result is handed over."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import DeviceError, Error, InputError, StateError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.npu_sim.simulator import Steps, each_sample
from kneron_mdl.runtime import binding
from kneron_mdl.runtime.backends import Arrays, Backend
from kneron_mdl.runtime.jobs import Job, Timing
from kneron_mdl.runtime.shortcut import Shortcut
from kneron_mdl.runtime.tensor_info import TensorList

if TYPE_CHECKING:
    from kneron_mdl.runtime.watching import Watching


@dataclass
class History:
    """What a session remembers of its runs."""

    durations: tuple[float, float, float] | None = None  # the fields of a `Timing`
    device_error: Error | None = None

    def note_error(self, error: Error) -> None:
        self.device_error = error


@dataclass(frozen=True)
class Setup:
    """How a session is set up. A change replaces it, so that a call sees one state throughout."""

    backend: Backend
    inputs: TensorList
    outputs: TensorList
    history: History
    watching: "Watching | None" = None
    shapes_version: int = 0

    @cached_property
    def shortcut(self) -> Shortcut | None:
        model, engine = self.backend.model, self.backend.sole_engine
        if model is None or engine is None or self.watching is not None:
            return None
        if any(info.transposed for info in (*self.inputs, *self.outputs)):
            return None
        return Shortcut(model, engine, self.history) if Shortcut.serves(model, engine) else None


class Run(Job):
    """One inference on a batch."""

    def __init__(self, setup: Setup, raw: bool, priority: int, timeout: float | None) -> None:
        super().__init__(priority, timeout)
        self._setup, self._raw = setup, raw
        self._targets: list[binding.Target] | None = None
        if setup.watching is not None:
            self.probe = setup.watching

    def work(self) -> Steps[Arrays]:
        setup = self._setup
        if setup.shapes_version != setup.backend.shapes_version:
            raise StateError("an input was resized while this run was waiting")
        try:
            return (yield from self._compute(setup.backend))
        except DeviceError as error:
            setup.history.note_error(error)
            raise

    def deliver(self, results: Arrays) -> Arrays:
        setup = self._setup
        outputs = binding.deliver(setup.outputs, results, self._targets, self._raw)
        now = time.perf_counter()
        durations = (self.started - self.called, self.device_seconds, now - self.called)
        self.timing, setup.history.durations = Timing(*durations), durations
        if setup.watching is not None:
            setup.watching.tell(f"run on {setup.backend.device}", "request", self.called, now)
            setup.watching.tell("before the device", "request", self.called, self.started)
        return outputs

    def _bind_out(self, out: Any, count: int) -> None:
        if out is not None:
            self._targets = binding.bind_targets(self._setup.outputs, out, self._raw, count)

    def _compute(self, backend: Backend) -> Steps[Arrays]:
        raise NotImplementedError


class ArrayRun(Run):
    def bind(self, given: Sequence[Any], named: dict[str, Any], out: Any, copy: bool) -> "ArrayRun":
        inputs = self._setup.inputs
        arguments = binding.gather(inputs, given, named)
        self._arrays, self._count = binding.bind_inputs(inputs, arguments, self._raw, copy)
        self._bind_out(out, self._count)
        return self

    def _compute(self, backend: Backend) -> Steps[Arrays]:
        if self._count == 1:
            return backend.run(self._arrays, self)
        return each_sample(lambda sample: backend.run(sample, self), self._arrays)


class PictureRun(Run):
    def bind(self, given: Sequence[Any], options: Preprocessing, out: Any) -> "PictureRun":
        inputs = self._setup.inputs
        if not isinstance(options, Preprocessing):
            raise InputError(f"preprocessing must be a Preprocessing, not {options!r}")
        if len(given) != len(inputs):
            raise InputError(
                f"the model has {len(inputs)} input(s), but {len(given)} pictures were given; "
                "a batch is one list for each input"
            )
        if self._raw:
            binding.require_stored(inputs[0])
        self._batches = [list(each) if isinstance(each, list | tuple) else [each] for each in given]
        counts = set(map(len, self._batches))
        if len(counts) != 1 or 0 in counts:
            raise InputError("every input needs the same number of pictures, and at least one")
        self._options = options
        self._bind_out(out, counts.pop())
        return self

    def _compute(self, backend: Backend) -> Steps[Arrays]:
        def run(sample: Sequence[Any]) -> Steps[Arrays]:
            return backend.run_pictures([_read(part[0]) for part in sample], self._options, self)

        return each_sample(run, self._batches)


class Change(Job):
    """A change to the backend, which waits for every run that was queued before it."""

    def __init__(self, action: Callable[[], Any]) -> None:
        super().__init__(priority=-(1 << 62))
        self._action = action

    def work(self) -> Steps[Any]:
        yield
        return self._action()


def _read(picture: Any) -> Any:
    if isinstance(picture, str | bytes | os.PathLike):
        return dram_formats.read_picture(picture)
    return picture
