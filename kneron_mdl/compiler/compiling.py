"""The compile pipeline, from a trained model and calibration data to a NEF.

`compile_models` runs all of it. Fine-tuning stops after `quantize_model`, and a `Session`, which
imports and partitions a model itself, enters at `quantize`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.importing import Source, read_for_chip
from kneron_mdl.compiler.importing.network import Network
from kneron_mdl.compiler.importing.tracer import Shapes
from kneron_mdl.compiler.moving import CompiledSource, compiled_source
from kneron_mdl.compiler.pixels import (
    Normalization,
    PerChannel,
    swap_red_and_blue,
    with_normalization_folded,
    with_red_and_blue_swapped,
)
from kneron_mdl.compiler.quantization.curves.choosing import Approximation
from kneron_mdl.compiler.quantization.graphs import quantize
from kneron_mdl.compiler.quantization.noise import (
    LayerNoise,
    advice,
    measure_noise,
    noise_samples,
    poor_result,
)
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.quantization.outputs import uneven_concats
from kneron_mdl.compiler.support import NodeRefused, Verdict
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.compiler.targets.base import check_preference
from kneron_mdl.compiler.targets.emitting import ModelReport
from kneron_mdl.compiler.trimming import Trimmed, trim
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.data.calibration import Calibration, CalibrationData, Samples
from kneron_mdl.data.description import ModelDescription, write_described
from kneron_mdl.data.input_checks import check_calibration
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.dram_formats.preprocessing import RADIX, input_radix
from kneron_mdl.graph import Graph
from kneron_mdl.parser import Model

DEFAULT_MODEL_ID = 32768  # above the numbers of the vendor's own models


@dataclass(frozen=True)
class CompileOptions:
    """Everything about one model but its weights and its calibration data."""

    input_shapes: Shapes = None
    end_at: Sequence[str] = ()  # tensors or nodes of the source that become the outputs
    preprocessing: Preprocessing | None = None  # None: the default for pictures, none for arrays
    mean: PerChannel = None
    std: PerChannel = None
    quantization: Quantization = field(default_factory=Quantization)
    bgr: bool = False  # the model takes blue first, as do `mean`, `std` and calibration arrays
    split_outputs: bool = False  # leave a last Concat of very uneven parts to the tail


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
    float_graph: Graph  # what was quantised
    description: ModelDescription
    tail_problem: str | None = None  # why there is no tail
    approximations: tuple[Approximation, ...] = ()  # curves and products
    inexact: tuple[Verdict, ...] = ()  # other nodes that the chip only imitates
    limits: Mapping[str, np.ndarray] = field(default_factory=dict)  # of ReLU6s and ramps, by value

    def tail(self) -> bytes:
        """An ONNX model from the NEF's outputs, as `Session.run` gives them, to the source's."""
        if self.description.tail is None:
            raise InputError(f"{self.tail_problem}; export the model at that size, or use --end-at")
        return self.description.tail

    def worst_layers(self, count: int = 5) -> list[LayerNoise]:
        """The layers that lose most by themselves."""
        return sorted(self.noise, key=lambda layer: layer.own_snr)[:count]

    def output_snr(self, index: int) -> float:
        """The signal-to-noise ratio of an output against the float model, in decibels."""
        return self.output_noise(index).snr

    def output_noise(self, index: int) -> LayerNoise:
        """All ratios of the layer that makes an output."""
        return next(x for x in self.noise if x.output == self.graph.outputs[index])


@dataclass(frozen=True)
class Compilation:
    """A NEF, with each model's quantisation and code, by model id."""

    nef: bytes = field(repr=False)
    models: Mapping[int, QuantizedModel] = field(repr=False)
    code: Mapping[int, ModelReport]
    dram_bytes: int
    target: str = DEFAULT_TARGET

    def save(self, path: PathLike) -> None:
        """Write the NEF and its description, never over a file that they were made from."""
        descriptions = {key: model.description for key, model in self.models.items()}
        inputs = [x for model in self.models.values() for x in model.files]
        write_described(path, self.nef, descriptions, inputs)


@dataclass(frozen=True)
class ModelCheck:
    """Where each node of a model runs, and what `compile_model` would do with the model."""

    verdicts: tuple[Verdict, ...]
    cut: tuple[Verdict, ...]  # the host-only tail
    problem: str | None  # why the model does not compile; None if it does


def compile_model(
    source: Source | Model,
    calibration: CalibrationData,
    options: CompileOptions | None = None,
    *,
    model_id: int = DEFAULT_MODEL_ID,
    target: str | Target = DEFAULT_TARGET,
    preference: str = "performance",
    progress: Progress | None = None,
) -> Compilation:
    """Compile an ONNX, TFLite or built model, or move a compiled one to `target`, as `model_id`.

    `calibration` is a folder of pictures, or stacked float inputs as an array or a .npy file.
    """
    jobs = {model_id: (source, calibration, options)}
    return compile_models(jobs, target=target, preference=preference, progress=progress)


def compile_models(
    jobs: Mapping[
        int, tuple[Source | Model | CompiledSource, CalibrationData, CompileOptions | None]
    ],
    *,
    target: str | Target = DEFAULT_TARGET,
    preference: str = "performance",
    progress: Progress | None = None,
) -> Compilation:
    """Compile several models, given by model id, into one NEF."""
    target = find_target(target)
    check_preference(preference)
    if not jobs or not all(0 < key < 1 << 31 for key in jobs):
        hint = "; the firmware returns no results for the id 0" if 0 in jobs else ""
        raise InputError(f"expected models with ids from 1 to 2**31 - 1, got {list(jobs)}{hint}")
    models = {key: quantize_model(*job, target, progress or silent) for key, job in jobs.items()}
    graphs = {key: model.graph for key, model in models.items()}
    compiled = target.generate(graphs, preference, progress=progress)
    code = {report.id: report for report in compiled.reports}
    return Compilation(compiled.nef, models, code, compiled.dram_bytes, target.name)


def check_model(
    source: Source, options: CompileOptions | None = None, *, target: str | Target = DEFAULT_TARGET
) -> ModelCheck:
    """Say where each node of a model can run, and whether the model compiles as a whole.

    To be sure of the latter, it compiles the model with made-up ranges and drops the result.
    """
    options, target = options or CompileOptions(), find_target(target)
    source = old.network() if (old := compiled_source(source)) else source
    network = read_for_chip(source, options.input_shapes, options.end_at, target)
    try:
        trimmed = trim(network)
        graph = with_device_input(trimmed.graph, options, target)[0]
        ranges = dict.fromkeys(graph.values, (-1.0, 1.0))
        fixed = quantize(graph, target, ranges, Quantization()).graph
        target.generate({DEFAULT_MODEL_ID: fixed})
    except UnsupportedError as error:
        problem = error.problem if isinstance(error, NodeRefused) else str(error)
        return ModelCheck(network.verdicts, (), problem)
    return ModelCheck(network.verdicts, trimmed.cut, None)


def quantize_model(
    source: Source | Model | CompiledSource,
    calibration: CalibrationData | Calibration,
    options: CompileOptions | None,
    target: Target,
    progress: Progress = silent,
) -> QuantizedModel:
    """Every step before code generation: import, trim, calibrate, quantise, measure the noise."""
    options, data = options or CompileOptions(), Calibration.of(calibration)
    old = compiled_source(source)
    if old is None:
        return _quantized(cast(Source, source), data, options, target, progress)
    if options.bgr or options.mean is not None or options.std is not None:
        raise InputError("a compiled model has its mean, std and order of colours built in")
    if data.holds_pictures:
        options = replace(options, preprocessing=options.preprocessing or old.preprocessing)
    model = _quantized(old.network(), data, options, target, progress, old.radix)
    description = old.description_for(model.graph) or model.description
    description = replace(
        description, preprocessing=model.preprocessing or description.preprocessing
    )
    return replace(model, files=(*old.files, *model.files), description=description)


def _quantized(
    source: Source,
    data: Calibration,
    options: CompileOptions,
    target: Target,
    progress: Progress,
    radix: int | None = None,
) -> QuantizedModel:
    """`radix` is the input's, whatever the pre-processing and the data suggest."""
    progress("Importing", 0, 1)
    network = read_for_chip(source, options.input_shapes, options.end_at, target)
    trimmed = trim(network)
    if network.tail_problem:
        warn(f"the outputs are those before the tail; {network.tail_problem}")
    progress("Importing", 1, 1)
    if data.holds_pictures:
        options = _with_pixel_scaling(options, network.pixel_scaling or trimmed.pixel_scaling())
        options = replace(options, preprocessing=options.preprocessing or Preprocessing())
    mean, std = (
        None if x is None else tuple(map(float, np.ravel(x))) for x in (options.mean, options.std)
    )
    graph, preprocessing, normalization = with_device_input(trimmed.graph, options, target)
    if data.holds_pictures and preprocessing:
        shape = graph.values[graph.inputs[0]].shape
        samples = data.pictures(shape, preprocessing, target.name, progress)
        if radix is not None:  # the same bytes stand for other values
            factor = np.float32(2.0 ** (input_radix(preprocessing) - radix))
            samples = samples.then(lambda x: x * factor)
    else:
        samples = _array_samples(data, trimmed)
        samples = samples.then(swap_red_and_blue) if options.bgr else samples
        samples = samples.then(normalization.to_device) if normalization else samples
        if preprocessing:
            check_calibration(samples, preprocessing, strict=normalization is None)
    if uneven := uneven_concats(graph, samples):
        apart = trim(network, uneven)
        if len(apart.graph.outputs) != len(graph.outputs):
            _warn_of_uneven_parts(max(uneven), options.split_outputs)
            if options.split_outputs:
                trimmed, graph = apart, with_device_input(apart.graph, options, target)[0]
    radix = input_radix(preprocessing) if preprocessing and radix is None else radix
    folded = graph if radix is None else with_normalization_folded(graph, radix)
    quantized = quantize(folded, target, samples, options.quantization, radix, progress)
    tail = None if network.tail_problem else to_onnx(trimmed.tail).SerializeToString()
    head = to_onnx(trimmed.head).SerializeToString() if trimmed.head.layers else None
    model = QuantizedModel(
        graph=quantized.graph,
        noise=tuple(measure_noise(graph, quantized.graph, noise_samples(samples), progress)),
        cut=trimmed.cut,
        feeds=trimmed.feeds,
        samples=len(samples),
        preprocessing=preprocessing,
        normalization=normalization.text if normalization else None,
        files=(*network.files, *data.files),
        float_graph=graph,
        description=ModelDescription(
            preprocessing,
            mean,
            std,
            options.bgr,
            trimmed.graph.outputs,
            tail,
            head,
            tuple(options.end_at),
            {
                x: network.graph.values[x].shape
                for x in network.graph.inputs
                if options.input_shapes
            },
        ),
        tail_problem=network.tail_problem,
        approximations=tuple(_named_as_in(network, x) for x in quantized.approximations),
        inexact=network.approximations,
        limits=quantized.limits(),
    )
    _warn_if_poor(model)
    return model


def with_device_input(
    graph: Graph, options: CompileOptions, target: Target
) -> tuple[Graph, Preprocessing | None, Normalization | None]:
    """The graph with `mean`, `std` and `bgr` built in, so that it takes the device's values."""
    if options.bgr:
        graph = with_red_and_blue_swapped(graph, target)
    if options.mean is None and options.std is None:
        return graph, options.preprocessing, None
    preprocessing = options.preprocessing or Preprocessing()
    channels = graph.values[graph.inputs[0]].shape[1]
    normalization = Normalization.of(options.mean, options.std, channels, preprocessing)
    if options.bgr:
        scale, bias = normalization.scale[::-1].copy(), normalization.bias[::-1].copy()
        normalization = replace(normalization, scale=scale, bias=bias)
    return normalization.prepended(graph, target), preprocessing, normalization


def _named_as_in(network: Network, approximation: Approximation) -> Approximation:
    node = network.origins.get(approximation.name)
    return replace(approximation, name=node.name) if node else approximation


def _with_pixel_scaling(
    options: CompileOptions, scaling: tuple[float, float] | None
) -> CompileOptions:
    """Follow what the file says about its input, unless the caller has said something else."""
    device = options.preprocessing or Preprocessing()
    chosen = device.normalize != Preprocessing.normalize
    if scaling is None or chosen or options.mean is not None or options.std is not None:
        return options
    for normalize in ("kneron", "tensorflow"):
        if np.allclose(scaling, (128, 2 ** RADIX[normalize]), rtol=0.01):
            return replace(options, preprocessing=replace(device, normalize=normalize))
    return replace(options, mean=scaling[0], std=scaling[1])


def _array_samples(data: Calibration, trimmed: Trimmed) -> Samples[np.ndarray]:
    """Arrays may have the layout of the source's input, or that of the chip's."""
    own = trimmed.head.values[trimmed.head.inputs[0]]
    chip = trimmed.graph.values[trimmed.graph.inputs[0]]
    if data.fits(chip.shape) and not data.fits(own.shape):
        return data.array(chip.shape)
    return data.array(own.shape, own.dtype).then(trimmed.convert)


def _warn_of_uneven_parts(name: str, is_split: bool) -> None:
    outcome = (
        "each is an output with a scale of its own; the tail joins them"
        if is_split
        else "the smaller keeps under ten steps; --tail, or split_outputs, gives each its own scale"
    )
    warn(f"{name!r} joins tensors of very different sizes, so {outcome}")


def _warn_if_poor(model: QuantizedModel) -> None:
    outputs = [model.output_noise(index) for index in range(len(model.graph.outputs))]
    for index, output in sorted(enumerate(outputs), key=lambda item: item[1].snr):
        if loss := poor_result(output.snr, output.varying_snr):
            warn(f"output {index} {loss}; {advice(model.noise)}")
            return
