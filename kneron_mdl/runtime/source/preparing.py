"""A source model made ready: from the cache or compiled, and opened on the devices that work."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.partitioning.build import BuildOptions, Device
from kneron_mdl.compiler.partitioning.cache import cached
from kneron_mdl.compiler.partitioning.feeding import CalibrationFeed, Ranges
from kneron_mdl.compiler.partitioning.source import SourceModel, custom_operators
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.runtime.devices import device_chip, is_board
from kneron_mdl.runtime.options import PREFERENCES, Options
from kneron_mdl.runtime.source.stages import BoardFailure, OpenBuild

if TYPE_CHECKING:
    from kneron_mdl.compiler.partitioning.building import RegionCompiler


def build_options(options: Options) -> BuildOptions:
    """A session's options as the compiler takes them."""

    def device(name: str) -> Device:
        try:
            chip = device_chip(name, options.device_options or {})
        except Error:  # opening it fails likewise, and the next device then takes its place
            chip = None
        return Device(name, chip, is_board(name))

    if not isinstance(options.quantization, Quantization | None):
        raise InputError(f"quantization must be a Quantization, not {options.quantization!r}")
    return BuildOptions(
        tuple(map(device, options.devices)),
        {key: device(name) for key, name in sorted(options.placement.items())},
        options.cpu_fallback,
        PREFERENCES[options.preference],
        options.quantization or Quantization(),
    )


def open_source_model(
    model: SourceModel,
    data: CalibrationFeed | Ranges | None,
    options: Options,
    note_error: Callable[[Error], None],
    checkpoint: Progress,
) -> OpenBuild:
    """`checkpoint` is called with each report of progress, and may end the work by raising."""

    def progress(stage: str, done: int, total: int) -> None:
        checkpoint(stage, done, total)
        if options.progress is not None:
            options.progress(stage, done, total)

    @cache
    def compiler() -> "RegionCompiler":
        """A hit in the cache saves even importing it."""
        from kneron_mdl.compiler.partitioning.building import RegionCompiler

        return RegionCompiler(model, data, options.thread_count, progress)

    def decided_by() -> Iterator[Any]:
        yield options.cache_token, model.options, model.shapes, custom_operators(), unavailable
        yield from model.content()
        yield from data.content() if isinstance(data, CalibrationFeed) else [data]

    unavailable: dict[str, str] = {}
    while True:
        if options.cache_dir is None:
            build = compiler().build(unavailable)
        else:
            build = cached(options.cache_dir, decided_by(), lambda: compiler().build(unavailable))
        checkpoint("Opening the devices", 0, 1)
        try:
            return OpenBuild(build, options)
        except BoardFailure as failure:
            unavailable[failure.device] = f"{failure.device} cannot serve ({failure})"
            note_error(failure.cause)
            warn(f"{unavailable[failure.device]}; trying the next device")
