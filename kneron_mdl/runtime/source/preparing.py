"""A source model made ready: from the cache or compiled, and opened on the devices that work."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import Error
from kneron_mdl.runtime.source.build import Build
from kneron_mdl.runtime.source.cache import Entry
from kneron_mdl.runtime.source.calibration import Calibration
from kneron_mdl.runtime.source.model import SourceModel, custom_operators
from kneron_mdl.runtime.source.records import Ranges
from kneron_mdl.runtime.source.stages import BoardFailure, OpenBuild

if TYPE_CHECKING:
    from kneron_mdl.runtime.source.compiling import Compiler


class Preparation:
    def __init__(
        self,
        model: SourceModel,
        data: Calibration | Ranges | None,
        note_error: Callable[[Error], None],
    ) -> None:
        self._model, self._data, self._note_error = model, data, note_error
        self._compiler: Compiler | None = None

    def run(self, checkpoint: Progress | None = None) -> OpenBuild:
        """`checkpoint` is called with each report of progress, and may end the work by raising."""

        def progress(stage: str, done: int, total: int) -> None:
            for callback in filter(None, (checkpoint, self._model.options.progress)):
                callback(stage, done, total)

        unavailable: dict[str, str] = {}
        while True:
            build = self._build(unavailable, progress)
            if checkpoint is not None:
                checkpoint("Opening the devices", 0, 1)
            try:
                return OpenBuild(build, self._model.options)
            except BoardFailure as failure:
                unavailable[failure.device] = f"{failure.device} cannot serve ({failure})"
                self._note_error(failure.cause)
                warn(f"{unavailable[failure.device]}; trying the next device")

    def _build(self, unavailable: Mapping[str, str], progress: Progress) -> Build:
        folder = self._model.options.cache_dir
        entry = None if folder is None else Entry(folder, self._key(unavailable))
        if entry is not None and (cached := entry.read()) is not None:
            return cached
        from kneron_mdl.runtime.source.compiling import Compiler

        self._compiler = self._compiler or Compiler(self._model, self._data, progress)
        build = self._compiler.build(unavailable)
        if entry is not None:
            entry.write(build)
        return build

    def _key(self, unavailable: Mapping[str, str]) -> Iterator[Any]:
        """All that decides a build. The engine, threads and timeout do not."""
        model, options, data = self._model, self._model.options, self._data
        choices = (
            options.cache_token,
            options.devices,
            sorted(options.placement.items()),
            options.preference,
            options.cpu_fallback,
            model.shapes,
            custom_operators(),
            unavailable,
        )
        ranges = data.content() if isinstance(data, Calibration) else [data]
        return itertools.chain([choices], model.content(), ranges)
