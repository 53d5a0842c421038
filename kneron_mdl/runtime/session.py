"""`Session`: one model, ready to run on a simulator, a board or the CPU."""

import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.progress import Progress
from kneron_mdl._support.threads import per_process
from kneron_mdl.core.errors import Error, InputError, StateError, UnsupportedError
from kneron_mdl.data.description import ModelDescription
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.backends import Arrays
from kneron_mdl.runtime.calls import ArrayRun, Burst, Change, History, PictureRun, Setup
from kneron_mdl.runtime.devices import is_board
from kneron_mdl.runtime.dispatcher import Dispatcher
from kneron_mdl.runtime.jobs import Timing
from kneron_mdl.runtime.opening import open_backend
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.providers import DeviceInfo
from kneron_mdl.runtime.tensor_info import Key, TensorList

if TYPE_CHECKING:
    from onnx import ModelProto

    from kneron_mdl.compiler import Quantization
    from kneron_mdl.graph import Graph
    from kneron_mdl.runtime.futures import RunFuture
    from kneron_mdl.runtime.plan import Plan
    from kneron_mdl.runtime.records import Records
    from kneron_mdl.runtime.watching import Watcher, Watching


class Session:
    """Runs a NEF, an ONNX or TFLite model, or a graph. Threads may share a session.

    Args:
        source: A file, its bytes, a folder with fw_info.bin and all_models.bin, or a loaded model.
        model_id: Which model of a NEF, if it holds several.
        device: A name from `list_devices`, or several in order of preference.
        engine: Of the simulator: "auto", "reference", "numpy" or "native".
        threads: Of one run. The default suits the model's size.
        prepare: With False, nothing is compiled until `prepare()`.
        device_options: For a board's driver, such as `{"baud": 921600}`.
        preprocessing: How pictures become inputs, in `run_pictures` and in calibration. The
            default is that of the NEF's description, or else `Preprocessing()`.
        preference: "fast-single-answer", "sustained-speed" or "low-power" (one thread each),
            "memory" or "compile-time". It never changes a result.
        source_outputs: Give the outputs of the model that a NEF was compiled from, by running the
            tail in its description on the host. It needs the extra `compile`.

    A NEF ignores the other arguments, which say how a source model is compiled.

    Args:
        calibration: Typical inputs: a folder or list of pictures, a .npy file, or arrays.
        auto_compile: Calibrate on this many first runs instead, which are made in float.
        records_file: Keeps the ranges of those runs for the next session.
        mean: With `std`: the model takes a picture as `(pixel - mean) / std`. One number, or one
            for each channel; fractions mean pixels from 0 to 1.
        std: See `mean`.
        bgr: The model takes blue first. `mean` and `std` are in the model's order.
        quantization: The quantiser's options.
        input_shapes: One shape, or shapes by name, for a model that leaves sizes open.
        placement: A device for a node's name or an operator type, such as `{"Conv": "cpu"}`.
        cpu_fallback: With False, a layer that no other device can run is an error.
        cache_dir: A folder that keeps compiled models.
        cache_token: Becomes part of the cache's key.
        compile_timeout: Seconds, after which compiling raises `DeadlineError`.
        progress: Is called with (stage, done, total) during compilation.
    """

    def __init__(
        self,
        source: "PathLike | bytes | Nef | Model | Graph | ModelProto",
        model_id: int | None = None,
        device: str | DeviceInfo | Sequence[str | DeviceInfo] = "sim",
        engine: str = "auto",
        threads: int | None = None,
        *,
        prepare: bool = True,
        device_options: Mapping[str, Any] | None = None,
        preprocessing: Preprocessing | None = None,
        preference: str = "fast-single-answer",
        source_outputs: bool = False,
        calibration: Any = None,
        auto_compile: int | None = None,
        records_file: PathLike | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        bgr: bool = False,
        quantization: "Quantization | None" = None,
        input_shapes: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
        placement: Mapping[str, str] | None = None,
        cpu_fallback: bool = True,
        cache_dir: PathLike | None = None,
        cache_token: str | bytes | None = None,
        compile_timeout: float | None = None,
        progress: Progress | None = None,
        **unknown: NoReturn,  # so that a misspelt keyword is a `km.Error` too
    ) -> None:
        self.options = Options.checked(locals(), unknown)  # its fields are these arguments
        history = History()
        backend = open_backend(source, model_id, self.options, history.note_error, prepare)
        if preprocessing is None and backend.description and backend.description.preprocessing:
            self.options = replace(self.options, preprocessing=backend.description.preprocessing)
        self._setup = Setup(backend, backend.inputs, backend.outputs, history)
        has_board = any(map(is_board, (*self.options.devices, *self.options.placement.values())))
        self._dispatcher = per_process(lambda: Dispatcher(shielded=has_board))
        self._setup_lock = per_process(threading.RLock)
        self._prepared, self._closed, self._released = prepare, False, False

    @property
    def inputs(self) -> TensorList:
        """The name, shape, type and layout of each input, by index or by name."""
        return self._current().inputs

    @property
    def outputs(self) -> TensorList:
        """The name, shape, type and layout of each output, by index or by name."""
        return self._current().outputs

    @property
    def model(self) -> Model | None:
        """The compiled model; None for a source model."""
        return self._setup.backend.model

    @property
    def description(self) -> ModelDescription | None:
        """What the file beside the NEF says about the model; None if there is no such file."""
        return self._setup.backend.description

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
        return self._setup.history.timing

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
        job = ArrayRun(self._ready(), False, priority, timeout)
        return self._dispatcher().call(job.bind(inputs, named, out, copy=False))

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
        return self._dispatcher().call(job.bind(inputs, named, out, copy=False))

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
        return self._dispatcher().submit(job.bind(inputs, named, out, copy=True))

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
        return self._dispatcher().call(job.bind(pictures, options, out))

    def burst(self, raw: bool = False) -> Burst:
        """For many runs in a row that reuse one set of output arrays."""
        self._ready()
        return Burst(self.run_raw if raw else self.run)

    def set_input_layout(self, key: Key, layout: str) -> None:
        """Take this input as NCHW or NHWC from now on."""
        with self._setup_lock():
            self._setup = replace(self._open(), inputs=self.inputs.with_layout(key, layout))

    def set_output_layout(self, key: Key, layout: str) -> None:
        """Give this output as NCHW or NHWC from now on."""
        with self._setup_lock():
            self._setup = replace(self._open(), outputs=self.outputs.with_layout(key, layout))

    def resize_input(self, key: Key, shape: Sequence[int]) -> None:
        """Change the shape of a source model's input. A prepared session compiles again."""
        info = self._open().inputs[key]
        sizes = _checked_shape(shape, len(info.shape))
        own_shape = tuple(sizes[axis] for axis in info.model_axes())
        self._dispatcher().call(Change(lambda: self._setup.backend.resize(info.index, own_shape)))

    def prepare(self) -> None:
        """Partition and compile. Only a session opened with `prepare=False` needs this call."""
        self._open()
        if self._prepared:
            raise StateError("the session is prepared already")
        self._dispatcher().call(Change(self._setup.backend.prepare))
        self._prepared = True

    @contextmanager
    def watch(self, *watchers: "Watcher") -> Iterator[None]:
        """Show the runs that are started in this block, in any thread, to the watchers."""
        from kneron_mdl.runtime.watching import Watching

        watching = Watching(watchers)
        try:
            self._begin_watching(watching)
            yield
        finally:
            watching.is_over = True  # one step, which Ctrl-C cannot split
            self._current()

    def close(self) -> None:
        """Cancel the runs that have not ended, and let go of the device. Closing twice is fine."""
        self._dispatcher().close()
        self._closed = True
        with self._setup_lock():
            if not self._released:
                self._setup.backend.close()
                self._released = True

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self.device}"
        inputs, outputs = ([info.shape for info in side] for side in (self.inputs, self.outputs))
        return f"<Session {state}: {inputs} -> {outputs}>"

    def __enter__(self) -> "Session":
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin_watching(self, watching: "Watching") -> None:
        with self._setup_lock():
            setup = self._ready()
            if setup.watching is not None:
                raise StateError("the session is being watched already; give all watchers at once")
            if (watching.wants_layers or watching.wants_values) and not setup.backend.shows_layers:
                raise UnsupportedError(
                    "a board and the reference engine do not show their layers; "
                    "use the simulator with the numpy or native engine"
                )
            self._setup = replace(setup, watching=watching)

    def _open(self) -> Setup:
        if self._closed:
            raise StateError("the session is closed")
        return self._current()

    def _ready(self) -> Setup:
        setup = self._open()
        if not self._prepared:
            raise StateError("the session was opened with prepare=False; call prepare() first")
        return setup

    def _current(self) -> Setup:
        """The setup, updated here so that an interrupted change cannot leave it stale."""
        backend, watching = self._setup.backend, self._setup.watching
        if watching is not None and watching.is_over:
            with self._setup_lock():
                if self._setup.watching is watching:
                    self._setup = replace(self._setup, watching=None)
        if self._setup.shapes_version != backend.shapes_version:
            with self._setup_lock():
                setup, version = self._setup, backend.shapes_version
                inputs = backend.inputs.with_layouts_of(setup.inputs)
                outputs = backend.outputs.with_layouts_of(setup.outputs)
                self._setup = replace(setup, inputs=inputs, outputs=outputs, shapes_version=version)
        return self._setup


def _checked_shape(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        sizes = ()
    if len(sizes) != rank or min(sizes, default=1) < 1:
        raise InputError(f"the new shape must be {rank} whole numbers from 1, not {shape!r}")
    return sizes
