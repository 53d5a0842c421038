"""The fixed-point graph that training starts from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import npu_sim, parser
from kneron_mdl.compiler.compiling import DEFAULT_MODEL_ID, CompileOptions, quantize_model
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.data.calibration import CalibrationData
from kneron_mdl.data.description import ModelDescription, read_description
from kneron_mdl.graph import Graph
from kneron_mdl.parser.recognise import is_source_model


@dataclass(frozen=True)
class Origin:
    """A fixed-point graph, and what the file that is made of it again must keep."""

    graph: Graph
    target: Target
    model_id: int
    files: tuple[Path, ...] = ()
    version: int = 0
    # The limits of a source model's ReLU6s and ramps, which quantising merges into saturation.
    clamps: Mapping[str, np.ndarray] = field(default_factory=dict)
    description: ModelDescription | None = None


def open_source(
    source: Any,
    model_id: int | None,
    calibration: CalibrationData | None,
    options: CompileOptions,
    chip: str | None = None,
) -> Origin:
    """From a compiled model in any form that `km.load` takes, or whatever the compiler takes."""
    if isinstance(source, parser.Model) or not is_source_model(source):
        if options.mean is not None or options.std is not None or options.bgr:
            raise InputError("mean, std and bgr cannot change a compiled model; leave them out")
        files = (Path(source),) if isinstance(source, str | os.PathLike) else ()
        compiled = (
            source if isinstance(source, parser.Model) else parser.load(source).model(model_id)
        )
        description = read_description(source, compiled.id)
        return replace(_lifted(compiled, files, chip), description=description)
    if calibration is None:
        raise InputError("a model that is not compiled yet needs calibration inputs")
    target = find_target(chip or DEFAULT_TARGET)
    model = quantize_model(source, calibration, options, target)
    model_id = DEFAULT_MODEL_ID if model_id is None else model_id
    return Origin(
        model.graph,
        target,
        model_id,
        model.files,
        clamps=model.limits,
        description=model.description,
    )


def _lifted(model: parser.Model, files: tuple[Path, ...], chip: str | None) -> Origin:
    if chip and find_target(chip).name != model.target:
        raise InputError(
            f"model {model.id} is for the {model.target}; move it to the {chip} first, with "
            f"`kneron-mdl compile --target {chip}`"
        )
    try:
        target = find_target(model.target)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"model {model.id}: {error}. To train it, first move it with `kneron-mdl compile`"
        ) from error
    return Origin(npu_sim.lift(model), target, model.id, files, model.version)
