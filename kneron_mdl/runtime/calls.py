"""A call of a session as a job: its arguments, its work, and how its result is handed over."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kneron_mdl.core.errors import DeviceError, Error, InputError, StateError
from kneron_mdl.data.pictures import read_picture
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.engines import Probe
from kneron_mdl.runtime import binding
from kneron_mdl.runtime.backends import Arrays, Backend
from kneron_mdl.runtime.jobs import Job, Timing
from kneron_mdl.runtime.tensor_info import TensorList

if TYPE_CHECKING:
    from kneron_mdl.runtime.watching import Watching

_LOWEST_PRIORITY = -(1 << 62)


@dataclass
class History:
    """What a session remembers of its runs."""

    timing: Timing | None = None
    device_error: Error | None = None
    warned: set[Any] = field(default_factory=set)  # so that no warning comes with every run

    def note_error(self, error: Error) -> None:
        """Keep the latest failure of a device."""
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


class Run(Job):
    """One inference on a batch."""

    def __init__(self, setup: Setup, raw: bool, priority: int, timeout: float | None) -> None:
        super().__init__(priority, timeout)
        self._setup, self._raw = setup, raw
        self._targets: list[binding.Target] | None = None

    def work(self) -> Arrays:
        setup = self._setup
        if setup.shapes_version != setup.backend.shapes_version:
            raise StateError("an input was resized while this run was waiting")
        probe = self if setup.watching is None else setup.watching.within(self)
        try:
            if self._count == 1:
                return self._run_sample(0, probe)
            samples = []
            for number in range(self._count):
                self.checkpoint()
                samples.append(self._run_sample(number, probe))
            return [_joined(parts) for parts in zip(*samples, strict=True)]
        except DeviceError as error:
            setup.history.note_error(error)
            raise

    def deliver(self, results: Arrays) -> Arrays:
        setup = self._setup
        outputs = binding.deliver(setup.outputs, results, self._targets, self._raw)
        now = time.perf_counter()
        self.timing = Timing(self.started - self.called, self.device_seconds, now - self.called)
        setup.history.timing = self.timing
        if setup.watching is not None:
            setup.watching.tell(f"run on {setup.backend.device}", "request", self.called, now)
            setup.watching.tell("before the device", "request", self.called, self.started)
        return outputs

    def _bind_batch(self, out: Any, count: int) -> None:
        self._count = count
        if out is not None:
            self._targets = binding.bind_targets(self._setup.outputs, out, self._raw, count)

    @abstractmethod
    def _run_sample(self, number: int, probe: Probe) -> Arrays: ...


class ArrayRun(Run):
    """A run on the caller's arrays."""

    def bind(self, given: Sequence[Any], named: dict[str, Any], out: Any, copy: bool) -> "ArrayRun":
        """Check and convert the arguments, in the caller's thread. Returns the job."""
        inputs = self._setup.inputs
        arguments = binding.gather(inputs, given, named)
        self._arrays, count = binding.bind_inputs(
            inputs, arguments, self._raw, copy, self._setup.history.warned
        )
        self._bind_batch(out, count)
        return self

    def _run_sample(self, number: int, probe: Probe) -> Arrays:
        arrays = self._arrays
        sample = arrays if self._count == 1 else [x[number : number + 1] for x in arrays]
        return self._setup.backend.run(sample, self, probe)


class PictureRun(Run):
    """A run on pictures, with the device's pre-processing."""

    def bind(self, given: Sequence[Any], options: Preprocessing, out: Any) -> "PictureRun":
        """Check the arguments, in the caller's thread. Returns the job."""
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
        self._bind_batch(out, counts.pop())
        return self

    def _run_sample(self, number: int, probe: Probe) -> Arrays:
        pictures = [_read(batch[number]) for batch in self._batches]
        backend, checked = self._setup.backend, self._setup.history.warned
        outputs = backend.run_pictures(pictures, self._options, self, probe)
        for info, picture in zip(backend.inputs, pictures, strict=True):
            options = self._options
            if isinstance(picture, Frame):
                options = replace(options, image_format=picture.image_format)
            if (key := (info.index, options.image_format, options.normalize)) not in checked:
                checked.add(key)
                backend.check_preprocessing(info, options)
        return outputs


class Change(Job):
    """A change to the backend, which waits for every run that was queued before it."""

    def __init__(self, action: Callable[[], Any]) -> None:
        super().__init__(priority=_LOWEST_PRIORITY)
        self._action = action

    def work(self) -> Any:
        return self._action()


class Burst:
    """Each `run` overwrites and returns the arrays of the first. It belongs to one thread."""

    def __init__(self, run: Callable[..., Arrays]) -> None:
        self._run: Callable[..., Arrays] | None = run
        self._outputs: Arrays | None = None

    def run(self, /, *inputs: Any, **options: Any) -> Arrays:
        """Takes what `Session.run` takes, but for `out`. Every batch must be of one size."""
        if self._run is None:
            raise StateError("the burst has ended")
        if "out" in options:
            raise InputError("a burst has its own output arrays; for `out` use the session's run")
        self._outputs = self._run(*inputs, out=self._outputs, **options)
        return list(self._outputs)

    def close(self) -> None:
        """Let go of the arrays. The session stays open."""
        self._run = self._outputs = None

    def __enter__(self) -> "Burst":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        raise InputError("an output's shape differs from sample to sample; run them one by one")
    return np.concatenate(parts) if parts[0].ndim else np.stack(parts)


def _read(picture: Any) -> Any:
    if isinstance(picture, str | bytes | os.PathLike):
        return read_picture(picture)
    return picture
