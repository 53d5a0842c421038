"""From a trained model and calibration data to a NEF."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler import calibration, pixels
from kneron_mdl.compiler.calibration import CalibrationData, Samples
from kneron_mdl.compiler.importing import Source, read_for_chip
from kneron_mdl.compiler.importing.tracer import Shapes
from kneron_mdl.compiler.pixels import Normalization, PerChannel
from kneron_mdl.compiler.quantization.graphs import quantize_graph
from kneron_mdl.compiler.quantization.noise import LayerNoise, measure_noise
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.support import Verdict
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.compiler.trimming import Trimmed, trim
from kneron_mdl.core.chips import KL520, find_chip
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.graph import Graph

DEFAULT_MODEL_ID = 32768  # above the numbers of the vendor's own models
NOISE_SAMPLES = 4
POOR_SNR = 10.0


@dataclass(frozen=True)
class CompileOptions:
    """Everything about one model but its weights and its calibration data."""

    input_shapes: Shapes = None
    end_at: Sequence[str] = ()  # tensors of the source that become the outputs
    preprocessing: Preprocessing | None = None  # None: the default for pictures, none for arrays
    mean: PerChannel = None
    std: PerChannel = None
    quantization: Quantization = field(default_factory=Quantization)


@dataclass(frozen=True)
class QuantizedModel:
    """A model that is ready for code generation, and what happened on the way."""

    graph: Graph
    noise: tuple[LayerNoise, ...]
    cut: tuple[Verdict, ...]  # the host-only tail
    feeds: tuple[tuple[str, ...], ...]  # for each output, the source's outputs that come from it
    samples: int
    preprocessing: Preprocessing | None
    normalization: str | None  # the model's own, which now lies in the first layer
    files: tuple[Path, ...]

    def worst_layers(self, count: int = 5) -> list[LayerNoise]:
        """The layers that lose most by themselves."""
        return sorted(self.noise, key=lambda layer: layer.own_snr)[:count]

    def output_snr(self, index: int) -> float:
        return next(x.snr for x in self.noise if x.output == self.graph.outputs[index])


@dataclass(frozen=True)
class Compilation:
    """A NEF, with each model's quantisation and code, by model id."""

    nef: bytes = field(repr=False)
    models: Mapping[int, QuantizedModel] = field(repr=False)
    code: Mapping[int, codegen.ModelReport]
    dram_bytes: int

    def save(self, path: PathLike) -> None:
        """Write the NEF atomically, and never over a file that it was made from."""
        write_atomically(path, self.nef, [x for model in self.models.values() for x in model.files])


def compile_model(
    source: Source,
    calibration: CalibrationData,
    options: CompileOptions | None = None,
    *,
    model_id: int = DEFAULT_MODEL_ID,
    target: str = "KL520",
    preference: str = "performance",
    progress: Progress | None = None,
) -> Compilation:
    """Compile an ONNX, TFLite or built model.

    `calibration` is a folder of pictures, or stacked float inputs as an array or a .npy file.
    """
    jobs = {model_id: (source, calibration, options)}
    return compile_models(jobs, target=target, preference=preference, progress=progress)


def compile_models(
    jobs: Mapping[int, tuple[Source, CalibrationData, CompileOptions | None]],
    *,
    target: str = "KL520",
    preference: str = "performance",
    progress: Progress | None = None,
) -> Compilation:
    """Compile several models, given by model id, into one NEF."""
    if find_chip(target) is not KL520:
        raise UnsupportedError(f"the compiler writes code for the KL520 only, not the {target}")
    if preference not in codegen.PREFERENCES:
        choices = ", ".join(codegen.PREFERENCES)
        raise InputError(f"unknown preference {preference!r}; choose from {choices}")
    if not jobs or not all(0 <= key < 1 << 31 for key in jobs):
        raise InputError(f"expected models with ids from 0 to 2**31 - 1, got {list(jobs)}")
    models = {
        key: _quantize(source, data, options or CompileOptions(), progress or silent)
        for key, (source, data, options) in jobs.items()
    }
    graphs = {key: model.graph for key, model in models.items()}
    compiled = codegen.generate(graphs, preference, progress=progress)
    code = {report.id: report for report in compiled.reports}
    return Compilation(compiled.nef, models, code, compiled.dram_bytes)


def _quantize(
    source: Source, data: CalibrationData, options: CompileOptions, progress: Progress
) -> QuantizedModel:
    progress("Importing", 0, 1)
    network = read_for_chip(source, options.input_shapes, options.end_at)
    trimmed = trim(network)
    progress("Importing", 1, 1)
    if calibration.holds_pictures(data):
        options = _with_pixel_scaling(options, network.pixel_scaling or trimmed.pixel_scaling())
    graph, preprocessing, normalization = trimmed.graph, options.preprocessing, None
    shape = graph.values[graph.inputs[0]].shape
    if options.mean is not None or options.std is not None:
        preprocessing = preprocessing or Preprocessing()
        normalization = Normalization.of(options.mean, options.std, shape[1], preprocessing)
        graph = normalization.prepended(graph)
    if calibration.holds_pictures(data):
        preprocessing = preprocessing or Preprocessing()
        pixels.input_radix(preprocessing)
        samples = calibration.picture_samples(data, shape, preprocessing, progress)
    else:
        samples = _array_samples(data, trimmed)
        samples = samples.then(normalization.to_device) if normalization else samples
    radix = pixels.input_radix(preprocessing) if preprocessing else None
    folded = graph if radix is None else pixels.with_normalization_folded(graph, radix)
    fixed = quantize_graph(folded, samples, None, options.quantization, radix, progress)
    noise = measure_noise(graph, fixed, calibration.evenly(samples, NOISE_SAMPLES), progress)
    text, files = normalization.text if normalization else None, (*network.files, *samples.files)
    model = QuantizedModel(
        fixed, tuple(noise), trimmed.cut, trimmed.feeds, len(samples), preprocessing, text, files
    )
    _warn_if_poor(model)
    return model


def _with_pixel_scaling(
    options: CompileOptions, scaling: tuple[float, float] | None
) -> CompileOptions:
    """Follow what the file says about its input, unless the caller has said something else."""
    device = options.preprocessing or Preprocessing()
    chosen = device.normalize != Preprocessing.normalize
    if scaling is None or chosen or options.mean is not None or options.std is not None:
        return options
    for normalize in ("kneron", "tensorflow"):
        if np.allclose(scaling, (128, 2 ** pixels.RADIX[normalize]), rtol=0.01):
            return replace(options, preprocessing=replace(device, normalize=normalize))
    return replace(options, mean=scaling[0], std=scaling[1])


def _array_samples(data: CalibrationData, trimmed: Trimmed) -> Samples:
    """Arrays may have the layout of the source's input, or that of the chip's."""
    own = trimmed.head.values[trimmed.head.inputs[0]]
    chip = trimmed.graph.values[trimmed.graph.inputs[0]]
    array, _ = calibration.stacked(data)
    if calibration.fits(array, chip.shape) and not calibration.fits(array, own.shape):
        return calibration.array_samples(data, replace(chip, dtype="float32"))
    return calibration.array_samples(data, own).then(trimmed.convert)


def _warn_if_poor(model: QuantizedModel) -> None:
    snr, index = min((model.output_snr(i), i) for i in range(len(model.graph.outputs)))
    if snr < POOR_SNR:
        warn(
            f"output {index} keeps a signal-to-noise ratio of only {snr} dB; layer "
            f"{model.worst_layers(1)[0].name} loses most. Check that the calibration data is "
            "normalised as in training"
        )
