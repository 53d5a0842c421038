"""From whatever a session is given to the backend that serves it."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from kneron_mdl import parser
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import DeviceError, Error, FormatError, InputError, UnsupportedError
from kneron_mdl.data.description import ModelDescription, read_description
from kneron_mdl.graph import Graph
from kneron_mdl.parser.recognise import is_source_model
from kneron_mdl.runtime.backends import Backend, Compiled, open_compiled
from kneron_mdl.runtime.devices import simulated_chip
from kneron_mdl.runtime.options import Options


def open_backend(
    source: Any,
    model_id: int | None,
    options: Options,
    note_error: Callable[[Error], None],
    prepare: bool,
) -> Backend:
    """`note_error` is told of each device that failed and was passed over."""
    compiled = load_compiled(source, model_id, simulated_chip(options.devices[0]))
    if compiled is not None:
        return _open_described(*compiled, source, options, note_error)
    from kneron_mdl.runtime.source.backend import SourceBackend

    return SourceBackend(source, options, note_error, prepare)


def load_compiled(
    source: Any, model_id: int | None, chip: str | None = None
) -> tuple[parser.Nef | None, parser.Model] | None:
    """The file and its chosen model, or None for a source model.

    A fixed-point graph is compiled, for `chip` if that is a target.
    """
    if isinstance(source, parser.Model):
        if model_id not in (None, source.id):
            raise InputError(f"the model has the id {source.id}, not {model_id!r}")
        return None, source
    if isinstance(source, Graph) and any(source.values[name].radix for name in source.inputs):
        from kneron_mdl.compiler.targets import DEFAULT_TARGET, TARGETS, find_target

        target = find_target(chip if chip and chip in TARGETS else DEFAULT_TARGET)
        try:
            source = target.generate({1 if model_id is None else model_id: source}).nef
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the graph does not compile for the {target.name}: {error}"
            ) from error
    if nef := load_file(source):
        return nef, nef.model(model_id)
    if model_id is not None:
        raise InputError("model_id picks a model of a NEF; a source model has none")
    return None


def load_file(source: Any) -> parser.Nef | None:
    """A compiled file, or None for a source model."""
    if is_source_model(source):
        return None
    try:
        return parser.load(source)
    except FormatError:
        if _is_named_like_source(source):
            return None
        raise


def _is_named_like_source(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and os.fsdecode(source).lower().endswith((".onnx", ".tflite"))


def _open_described(
    nef: parser.Nef | None,
    model: parser.Model,
    source: Any,
    options: Options,
    note_error: Callable[[Error], None],
) -> Backend:
    description = read_description(source, model.id)
    tail = description and description.tail
    if options.source_outputs and description and not tail:
        raise InputError(
            "the NEF's description has no tail to give the source model's outputs, as when the "
            "tail did not fit --input-shape; export the model at that size, or use the NEF's own"
        )
    if options.source_outputs and not tail:
        raise InputError(
            "the source model's outputs need the NEF as a file, with the description that compile "
            "writes beside it as NAME.nef.json"
        )
    _warn_of_unused_pixel_options(options, description or ModelDescription())
    backend = _first_that_serves(nef, model, options, note_error)
    if description is not None:
        backend.describe(description)
    if not (options.source_outputs and tail):
        return backend
    from kneron_mdl.runtime.source.tail import WithTail

    try:
        return WithTail(backend, tail)
    except BaseException:
        backend.close()
        raise


def _warn_of_unused_pixel_options(options: Options, built_in: ModelDescription) -> None:
    pairs = {"mean": (options.mean, built_in.mean), "std": (options.std, built_in.std)}
    unused = [
        name
        for name, (given, known) in pairs.items()
        if given is not None and (known is None or list(np.ravel(given)) != list(known))
    ]
    unused += ["bgr"] if options.bgr and not built_in.bgr else []
    if unused:
        warn(f"{' and '.join(unused)} cannot change a compiled model; give that to compile")


def _first_that_serves(
    nef: parser.Nef | None,
    model: parser.Model,
    options: Options,
    note_error: Callable[[Error], None],
) -> Compiled:
    if options.input_shapes is not None:
        raise UnsupportedError("a compiled model has fixed shapes; input_shapes cannot change them")
    *preferred, last = options.devices
    for device in preferred:
        try:
            return open_compiled(device, nef, model, options)
        except (DeviceError, UnsupportedError) as error:
            note_error(error)
            warn(f"{device} cannot serve ({error}); trying the next device")
    return open_compiled(last, nef, model, options)
