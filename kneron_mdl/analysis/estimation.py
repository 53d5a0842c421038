"""The time on the chip of a compiled file or a source network."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from kneron_mdl import parser
from kneron_mdl._support.notices import KneronWarning, warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Value
from kneron_mdl.npu_sim.estimate import Estimate, estimate_model
from kneron_mdl.runtime.opening import load_file

if TYPE_CHECKING:
    from kneron_mdl.compiler import CompileOptions
    from kneron_mdl.data.calibration import CalibrationData

_NOISE_SAMPLES = 4


def estimate(
    source: Any,
    model_id: int | None = None,
    *,
    target: str | None = None,
    calibration: "CalibrationData | None" = None,
    options: "CompileOptions | None" = None,
    progress: Progress | None = None,
) -> list[Estimate]:
    """How long each model of a NEF, or the one with `model_id`, takes on its chip.

    An ONNX, TFLite or built model is first compiled for `target` with `options`. It is calibrated
    on noise unless `calibration` is given, which matters only for the size of composed curves.
    """
    nef = load_file(source)
    if nef is None and model_id is not None:
        raise InputError("a model id picks a model of a NEF; a source model has none")
    if nef is None:
        nef = parser.load(
            compile_for_timing(source, target, calibration, options, progress or silent)
        )
    elif target and find_chip(target).name != nef.target:
        raise InputError(f"the file is for the {nef.target}; compile it for the {target} first")
    elif calibration is not None or options is not None:
        raise InputError("the file is compiled already, so it takes no options of the compiler")
    models = nef.models if model_id is None else (nef.model(model_id),)
    return [estimate_model(model) for model in models]


def compile_for_timing(
    source: Any,
    chip: str | None,
    calibration: "CalibrationData | None",
    options: "CompileOptions | None",
    progress: Progress,
) -> bytes:
    """A NEF of a source model that is calibrated on noise, unless `calibration` is given."""
    from kneron_mdl.compiler import compiling
    from kneron_mdl.compiler.importing import read_for_chip
    from kneron_mdl.compiler.targets import DEFAULT_TARGET, find_target
    from kneron_mdl.compiler.trimming import trim

    target, options = find_target(chip or DEFAULT_TARGET), options or compiling.CompileOptions()
    with warnings.catch_warnings():
        if calibration is None:
            warnings.simplefilter("ignore", KneronWarning)  # about accuracy on noise
            head = trim(read_for_chip(source, options.input_shapes, options.end_at, target)).head
            calibration = _noise(head.values[head.inputs[0]])
        model = compiling.quantize_model(source, calibration, options, target, progress)
    if model.cut:
        kinds = ", ".join(dict.fromkeys(verdict.op_type for verdict in model.cut))
        warn(f"the time is without the last {len(model.cut)} node(s) ({kinds}), left to the host")
    return target.generate({compiling.DEFAULT_MODEL_ID: model.graph}, progress=progress).nef


def _noise(source_input: Value) -> np.ndarray:
    """Bytes take all their values, and real numbers those of the device's usual pictures."""
    shape, rng = (_NOISE_SAMPLES, *source_input.shape), np.random.default_rng(0)
    if source_input.dtype in ("uint8", "int8"):
        return rng.integers(0, 256, shape, np.uint8).view(source_input.dtype)
    return rng.uniform(-0.5, 0.5, shape).astype(np.float32)
