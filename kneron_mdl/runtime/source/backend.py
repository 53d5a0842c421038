"""What stands behind a session on a source model."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import silent
from kneron_mdl._support.threads import per_process
from kneron_mdl.compiler.partitioning.build import SourceTensor, SourceTensors
from kneron_mdl.compiler.partitioning.feeding import (
    CalibrationFeed,
    ModelPixels,
    PictureFeed,
    Ranges,
)
from kneron_mdl.compiler.partitioning.source import SourceModel
from kneron_mdl.core.errors import Error, StateError
from kneron_mdl.data.calibration import Calibration
from kneron_mdl.data.input_checks import check_channels
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.engines import Probe
from kneron_mdl.runtime.backends import Arrays, Backend
from kneron_mdl.runtime.devices import CPU
from kneron_mdl.runtime.jobs import Job
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.plan import Plan
from kneron_mdl.runtime.records import Records
from kneron_mdl.runtime.source.background import Background
from kneron_mdl.runtime.source.preparing import build_options, open_source_model
from kneron_mdl.runtime.source.stages import OpenBuild
from kneron_mdl.runtime.tensor_info import TensorInfo, TensorList


class SourceBackend(Backend):
    """Runs the present build. Under automatic compilation that is first one that records."""

    def __init__(
        self, source: Any, options: Options, note_error: Callable[[Error], None], prepare: bool
    ) -> None:
        self._options, self._note_error = options, note_error
        self._source = SourceModel.open(source, build_options(options), options.input_shapes)
        self._pixels = ModelPixels(options.mean, options.std, options.bgr)
        self._calibration = None
        if options.calibration is not None:
            data = Calibration.of(options.calibration)
            self._calibration = CalibrationFeed(data, options.preprocessing, self._pixels)
        self.device = options.devices[0]
        self._open: OpenBuild | None = None
        self._is_recording = False
        self._compiling: Background[OpenBuild] | None = None
        self._failure: Error | None = None
        self._switch_lock = per_process(threading.Lock)
        if prepare:
            self.prepare()
        else:
            self._describe(self._source.unprepared_tensors())

    def prepare(self) -> None:
        self._prepare(self._source)
        self.shapes_version += 1

    def resize(self, index: int, shape: tuple[int, ...]) -> None:
        shapes = [shape if info.index == index else info.shape for info in self.inputs]
        source = self._source.resized(self.inputs.names, shapes)
        if self._open is None:
            self._describe(source.unprepared_tensors())
            self._source = source
        else:
            source.tensors()  # a shape that the model cannot take leaves the session as it is
            self._release()  # a board serves one build at a time
            try:
                self._prepare(source)
            except BaseException:
                self._reopen()
                raise
        self.shapes_version += 1

    def run(self, arrays: Sequence[np.ndarray], job: Job, probe: Probe) -> Arrays:
        if self._compiling is not None:
            self._switch(0)
        current = self._current()
        results = current.run(arrays, job, probe)
        count = len(self.outputs)
        if len(results) > count:
            self._record(
                dict(zip(current.build.edges.outputs[count:], results[count:], strict=True))
            )
        return results[:count]

    def run_pictures(
        self, pictures: Sequence[Any], options: Preprocessing, job: Job, probe: Probe
    ) -> Arrays:
        arrays, chip = [], self._source.options.target
        for info, picture in zip(self.inputs, pictures, strict=True):
            tensor = SourceTensor(info.name, info.shape, info.dtype, info.layout)
            arrays.append(PictureFeed(tensor, chip, options, self._pixels).input(picture))
        return self.run(arrays, job, probe)

    def check_preprocessing(self, info: TensorInfo, options: Preprocessing) -> None:
        check_channels(info.with_layout("NCHW").shape[1], options)
        data = self._calibration
        if data and data.data.holds_pictures and options.normalize != data.preprocessing.normalize:
            calibrated = data.preprocessing.normalize
            warn(f"the model was calibrated with normalize {calibrated}, not {options.normalize}")

    def plan(self) -> Plan:
        return self._current().plan()

    def close(self) -> None:
        self._release()
        if self._is_recording:
            self._save_records()

    def _describe(self, tensors: SourceTensors) -> None:
        self.inputs, self.outputs = (
            TensorList(
                TensorInfo(i, x.name, x.shape, x.dtype, x.layout) for i, x in enumerate(side)
            )
            for side in tensors
        )

    def _current(self) -> OpenBuild:
        if self._open is None:
            raise StateError("the session is not prepared")
        return self._open

    def _prepare(self, source: SourceModel) -> None:
        options, records = self._options, self._records_for(source)
        is_recording = (
            records is not None and records.count < records.needed and bool(records.names)
        )
        if is_recording:
            from kneron_mdl.compiler.partitioning.building import recording_build

            opened = OpenBuild(recording_build(source, options.auto_compile or 0), options)
        else:
            data = self._calibration if records is None else records.ranges
            opened = self._compile_now(source, data)
        self._source, self.records, self._is_recording = source, records, is_recording
        self._install(opened)
        if not is_recording:
            self._warn_if_only_on_cpu()

    def _warn_if_only_on_cpu(self) -> None:
        if self.device != CPU or self._options.devices[0] == CPU:
            return
        if self.records is None and self._calibration is None:
            warn(
                "without calibration or auto_compile, a source model runs in float on the CPU; "
                "device='cpu' asks for that"
            )
        elif CPU not in self._options.placement.values() and (fallbacks := self.plan().fallbacks):
            warn(
                f"no layer runs on {self._options.devices[0]}, so the model runs in float on the "
                f"CPU ({fallbacks[0].name}: {fallbacks[0].reason}); session.plan has each reason"
            )

    def _compile_now(self, source: SourceModel, data: CalibrationFeed | Ranges | None) -> OpenBuild:
        if self._options.compile_timeout is None:
            return open_source_model(source, data, self._options, self._note_error, silent)
        return self._compile_in_background(source, data).result()

    def _compile_in_background(
        self, source: SourceModel, data: CalibrationFeed | Ranges | None
    ) -> Background[OpenBuild]:
        work = partial(open_source_model, source, data, self._options, self._note_error)
        return Background(work, OpenBuild.close, self._options.compile_timeout)

    def _install(self, opened: OpenBuild) -> None:
        build = opened.build
        used = [stage.device for stage in build.stages]
        order = [*self._options.devices, *used, CPU]
        self.device = next(device for device in order if device in (used or [CPU]))
        self._describe((build.inputs, build.outputs))
        self.engine, self.shows_layers = opened.engine, opened.shows_layers
        self._open = opened

    def _release(self) -> None:
        with self._switch_lock():
            compiling, self._compiling = self._compiling, None
        if compiling is not None:
            compiling.abandon()
        if self._open is not None:
            self._open.close()

    def _reopen(self) -> None:
        build, self._open = self._current().build, None
        self._install(OpenBuild(build, self._options))

    def _records_for(self, source: SourceModel) -> Records | None:
        if self._options.auto_compile is None:
            return None
        from kneron_mdl.compiler.partitioning.building import recorded_channels

        channels = recorded_channels(source)
        if self.records is not None and self.records.suit(source, channels):
            return self.records
        path = self._options.records_file if self.records is None else None
        return Records(source, channels, self._options.auto_compile, path, self._wait)

    def _record(self, values: dict[str, np.ndarray]) -> None:
        records = self.records
        if records is None or not self._is_recording or self._compiling is not None:
            return
        records.add(values)
        if records.count >= records.needed:
            self._save_records()
            self._compiling = self._compile_in_background(self._source, records.ranges)

    def _save_records(self) -> None:
        if self.records is not None and self.records.path is not None and self.records.count:
            try:
                self.records.save()
            except (Error, OSError) as error:
                warn(f"the records are not saved: {error}")

    def _switch(self, timeout: float | None) -> None:
        """Take over the compiled build if it is ready in time. The float one needs no closing."""
        if (compiling := self._compiling) is not None and compiling.is_lost and self.records:
            compiling = self._compile_in_background(self._source, self.records.ranges)
            self._compiling = compiling
        if compiling is None or not compiling.wait(timeout):
            return
        with self._switch_lock():
            if self._compiling is not compiling:
                return
            try:
                self._install(compiling.result())
            except Error as error:
                self._failure = error
                warn(f"automatic compilation failed, so the model stays in float: {error}")
            self._is_recording, self._compiling = False, None

    def _wait(self, timeout: float | None) -> bool:
        self._switch(timeout)
        if self._failure is not None:
            raise self._failure
        return not self._is_recording
