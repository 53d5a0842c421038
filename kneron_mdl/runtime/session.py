"""`Session`: one model, ready to run on a simulator, a board or the CPU."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kneron_mdl.core.errors import Error, InputError, StateError, UnsupportedError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.parser import Model
from kneron_mdl.runtime.backends import Arrays, Backend
from kneron_mdl.runtime.calls import ArrayRun, Change, History, PictureRun, Setup
from kneron_mdl.runtime.dispatcher import Dispatcher
from kneron_mdl.runtime.jobs import Timing
from kneron_mdl.runtime.opening import open_backend
from kneron_mdl.runtime.options import collect_options
from kneron_mdl.runtime.providers import DeviceInfo
from kneron_mdl.runtime.tensor_info import Key, TensorList

if TYPE_CHECKING:
    from kneron_mdl.runtime.burst import Burst
    from kneron_mdl.runtime.futures import RunFuture
    from kneron_mdl.runtime.plan import Plan
    from kneron_mdl.runtime.source.records import Records
    from kneron_mdl.runtime.watching import Watcher


class Session:
    """Runs a NEF, an ONNX or TFLite model, or a graph. Threads may share a session.

    `device` is a name, or several in order of preference. `engine` is auto, reference, numpy or
    native. With `prepare=False` nothing is compiled until `prepare()`. docs/runtime.md and
    docs/delegation.md list the further `options`.
    """

    def __init__(
        self,
        source: Any,
        model_id: int | None = None,
        device: str | DeviceInfo | Sequence[str | DeviceInfo] = "sim",
        engine: str = "auto",
        threads: int | None = None,
        *,
        prepare: bool = True,
        **options: Any,
    ) -> None:
        self.options = collect_options(device, engine, threads, options)
        history = History()
        backend = open_backend(source, model_id, self.options, history.note_error, prepare)
        self._setup = Setup(backend, backend.inputs, backend.outputs, history)
        self._dispatcher = Dispatcher()
        self._setup_lock = threading.Lock()
        self._prepared, self._closed = prepare, False

    @property
    def inputs(self) -> TensorList:
        return self._setup.inputs

    @property
    def outputs(self) -> TensorList:
        return self._setup.outputs

    @property
    def model(self) -> Model | None:
        """The compiled model; None for a source model."""
        return self._setup.backend.model

    @property
    def device(self) -> str:
        """The first device of the order that runs any part of the model."""
        return self._setup.backend.device

    @property
    def engine(self) -> str | None:
        """The simulator's engine; None if nothing is simulated."""
        return self._setup.backend.engine

    @property
    def plan(self) -> "Plan":
        """Where each layer runs, and the reason for each fallback."""
        return self._ready().backend.plan()

    @property
    def records(self) -> "Records":
        """The ranges that automatic compilation has recorded."""
        records = self._open().backend.records
        if records is None:
            raise StateError("records need a prepared source model, opened with auto_compile")
        return records

    @property
    def last_timing(self) -> Timing | None:
        """Of the latest run that succeeded, in any thread. A future has its own `timing`."""
        durations = self._setup.history.durations
        return None if durations is None else Timing(*durations)

    @property
    def last_device_error(self) -> Error | None:
        """The latest failure of a device, even if another device then took over."""
        return self._setup.history.device_error

    def run(
        self,
        /,
        *inputs: Any,
        out: Any = None,
        priority: int = 0,
        timeout: float | None = None,
        **named: Any,
    ) -> Arrays:
        """The outputs, as float32, for float arrays given by position, by name, or as a mapping.

        `out` holds arrays to write the outputs into. A higher `priority` starts first, and
        `timeout` is in seconds from now.
        """
        setup = self._ready()
        is_plain = out is None and timeout is None and not named and type(priority) is int
        if is_plain and len(inputs) == 1 and setup.shortcut is not None:
            outputs = setup.shortcut.run(inputs[0], self._dispatcher)
            if outputs is not None:
                return outputs
        job = ArrayRun(setup, False, priority, timeout)
        return self._dispatcher.call(job.bind(inputs, named, out, copy=False))

    def run_raw(
        self,
        /,
        *inputs: Any,
        out: Any = None,
        priority: int = 0,
        timeout: float | None = None,
        **named: Any,
    ) -> Arrays:
        """Like `run`, from and to the integers that the chip stores."""
        job = ArrayRun(self._ready(), True, priority, timeout)
        return self._dispatcher.call(job.bind(inputs, named, out, copy=False))

    def run_async(
        self,
        /,
        *inputs: Any,
        raw: bool = False,
        out: Any = None,
        priority: int = 0,
        timeout: float | None = None,
        **named: Any,
    ) -> "RunFuture":
        """Like `run`, but returns a future. The inputs are checked and read before it returns."""
        job = ArrayRun(self._ready(), raw, priority, timeout)
        return self._dispatcher.submit(job.bind(inputs, named, out, copy=True))

    def run_pictures(
        self,
        *pictures: Any,
        preprocessing: Preprocessing | None = None,
        raw: bool = False,
        out: Any = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Arrays:
        """Run with the device's pre-processing, on one picture or a list of them for each input.

        A picture is a file, its bytes, a uint8 RGB array, or a `dram_formats.Frame`.
        """
        options = self.options.preprocessing if preprocessing is None else preprocessing
        job = PictureRun(self._ready(), raw, priority, timeout)
        return self._dispatcher.call(job.bind(pictures, options, out))

    def burst(self, raw: bool = False) -> "Burst":
        """For many runs in a row that reuse one set of output arrays."""
        from kneron_mdl.runtime.burst import Burst

        self._ready()
        return Burst(self.run_raw if raw else self.run)

    def set_input_layout(self, key: Key, layout: str) -> None:
        """Take this input as NCHW or NHWC from now on."""
        with self._setup_lock:
            self._setup = replace(self._open(), inputs=self.inputs.with_layout(key, layout))

    def set_output_layout(self, key: Key, layout: str) -> None:
        """Give this output as NCHW or NHWC from now on."""
        with self._setup_lock:
            self._setup = replace(self._open(), outputs=self.outputs.with_layout(key, layout))

    def resize_input(self, key: Key, shape: Sequence[int]) -> None:
        """Change the shape of a source model's input. A prepared session compiles again."""
        info = self._open().inputs[key]
        sizes = _checked_shape(shape, len(info.shape))
        own_shape = tuple(sizes[axis] for axis in info.model_axes())
        self._change(lambda backend: backend.resize(info.index, own_shape))

    def prepare(self) -> None:
        """Partition and compile. Only a session opened with `prepare=False` needs this call."""
        self._open()
        if self._prepared:
            raise StateError("the session is prepared already")
        self._change(lambda backend: backend.prepare())
        self._prepared = True

    @contextmanager
    def watch(self, *watchers: "Watcher") -> Iterator[None]:
        """Show the runs that are started in this block, in any thread, to the watchers."""
        from kneron_mdl.runtime.watching import Watching

        watching = Watching(watchers)
        with self._setup_lock:
            setup = self._ready()
            if setup.watching is not None:
                raise StateError("the session is being watched already; give all watchers at once")
            if (watching.wants_layers or watching.wants_values) and not setup.backend.shows_layers:
                raise UnsupportedError(
                    "a board and the reference engine do not show their layers; "
                    "use the simulator with the numpy or native engine"
                )
            self._setup = replace(setup, watching=watching)
        try:
            yield
        finally:
            with self._setup_lock:
                self._setup = replace(self._setup, watching=None)

    def close(self) -> None:
        """Cancel the runs that have not ended, and let go of the device. Closing twice is fine."""
        self._dispatcher.close()
        with self._setup_lock:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self._setup.backend.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self.device}"
        inputs, outputs = ([info.shape for info in side] for side in (self.inputs, self.outputs))
        return f"<Session {state}: {inputs} -> {outputs}>"

    def __enter__(self) -> "Session":
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Setup:
        if self._closed:
            raise StateError("the session is closed")
        return self._setup

    def _ready(self) -> Setup:
        if self._closed or not self._prepared:
            self._open()
            raise StateError("the session was opened with prepare=False; call prepare() first")
        return self._setup

    def _change(self, action: Callable[[Backend], None]) -> None:
        backend = self._setup.backend

        def apply() -> None:
            action(backend)
            with self._setup_lock:
                self._setup = replace(
                    self._setup,
                    inputs=backend.inputs.with_layouts_of(self.inputs),
                    outputs=backend.outputs.with_layouts_of(self.outputs),
                    shapes_version=backend.shapes_version,
                )

        self._dispatcher.call(Change(apply))


def _checked_shape(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        sizes = ()
    if len(sizes) != rank or min(sizes, default=1) < 1:
        raise InputError(f"the new shape must be {rank} whole numbers from 1, not {shape!r}")
    return sizes
