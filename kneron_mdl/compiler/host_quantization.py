"""Standard quantised ONNX, for running on the host."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl._support.files import PathLike, refuse_overwrite, write_atomically
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.compiling import CompileOptions
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.importing import Source, read_network
from kneron_mdl.compiler.importing.network import Network
from kneron_mdl.compiler.importing.onnx_reader import parse_onnx
from kneron_mdl.compiler.pixels import Normalization, swap_red_and_blue
from kneron_mdl.compiler.quantization.options import HOST_MODES
from kneron_mdl.compiler.targets import DEFAULT_TARGET
from kneron_mdl.core.errors import Error, InputError, UnsupportedError
from kneron_mdl.data.calibration import Calibration, CalibrationData, Samples
from kneron_mdl.dram_formats import Preprocessing

# The first opsets whose DequantizeLinear takes these widths, channel by channel.
_OPSET_FOR_8_BITS, _OPSET_FOR_16_BITS = 13, 21


def quantize_onnx(
    source: Source,
    mode: str,
    calibration: CalibrationData | None = None,
    options: CompileOptions | None = None,
    *,
    output: PathLike | None = None,
    progress: Progress | None = None,
) -> onnx.ModelProto:
    """The model with QuantizeLinear and DequantizeLinear nodes, written to `output` if given.

    "u8-asym" and "i16-sym" quantise weights and activations, and need calibration data.
    "wo-i8-sym" and "wo-i16-sym" quantise the weights only. Inputs and outputs stay as they are.
    """
    if mode not in HOST_MODES:
        raise InputError(f"unknown mode {mode!r}; choose from {', '.join(HOST_MODES)}")
    if calibration is None and not mode.startswith("wo"):
        raise InputError(f"{mode} quantises activations, so it needs calibration data")
    options, progress = options or CompileOptions(), progress or silent
    network = read_network(source, options.input_shapes, outputs=options.end_at)
    files, samples = list(network.files), None
    if calibration is not None and not mode.startswith("wo"):
        data = Calibration.of(calibration)
        samples = _samples(network, data, options, progress)
        files += data.files
    if output is not None:
        refuse_overwrite(output, files)
    with tempfile.TemporaryDirectory() as folder, _tool_errors():
        model = _float_model(source, network, options, Path(folder))
        opset = _OPSET_FOR_16_BITS if "16" in mode else _OPSET_FOR_8_BITS
        if _opset(model) < opset:
            model = onnx.version_converter.convert_version(model, opset)
            needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            model.ir_version = max(model.ir_version, needed)
        if samples is None:
            _quantize_weights(model, np.int16 if "16" in mode else np.int8)
        else:
            model = _quantize_all(model, mode, samples, options, Path(folder), progress)
    if output is not None:
        write_atomically(output, model.SerializeToString(), files)
    return model


@contextmanager
def _tool_errors() -> Iterator[None]:
    """ONNX Runtime's tools log advice to the root logger, and raise errors of many types."""

    def drop(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in record.pathname

    logging.root.addFilter(drop)
    try:
        yield
    except (Error, OSError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot quantise this model: {error}") from error
    finally:
        logging.root.removeFilter(drop)


def _opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _samples(
    network: Network, data: Calibration, options: CompileOptions, progress: Progress
) -> Samples[np.ndarray]:
    graph = network.graph
    if len(graph.inputs) != 1:
        raise UnsupportedError(
            f"calibration feeds one input, and the model has {len(graph.inputs)}"
        )
    value = graph.values[graph.inputs[0]]
    if not data.holds_pictures:
        return data.array(value.shape, value.dtype)
    last = graph.inputs[0] in network.channels_last
    shape = (1, value.shape[3], *value.shape[1:3]) if last else value.shape
    preprocessing = options.preprocessing or Preprocessing()
    samples = data.pictures(shape, preprocessing, DEFAULT_TARGET, progress)
    samples = samples.then(swap_red_and_blue) if options.bgr else samples
    if options.mean is not None or options.std is not None:
        step = Normalization.of(options.mean, options.std, shape[1], preprocessing)
        samples = samples.then(step.to_model)
    return samples.then(lambda x: (x.transpose(0, 2, 3, 1) if last else x).astype(value.dtype))


def _float_model(
    source: Source, network: Network, options: CompileOptions, folder: Path
) -> onnx.ModelProto:
    """With batch norms and constants folded. An open batch size survives where it can."""
    data = network.files[0].read_bytes() if network.files else source
    original = parse_onnx(data) if isinstance(data, bytes) else source
    changed = options.input_shapes or options.end_at
    if (
        not isinstance(original, onnx.ModelProto)
        or changed
        or not _is_plain_with_open_batch(original)
    ):
        return to_onnx(network.graph)
    onnxruntime = require("onnxruntime", "compile")
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(folder / "folded.onnx")
    if network.files:
        onnx.load_external_data_for_model(original, str(network.files[0].parent))
    onnxruntime.InferenceSession(original.SerializeToString(), settings, ["CPUExecutionProvider"])
    model = onnx.load(folder / "folded.onnx")
    used = {"", *(node.domain for node in model.graph.node)}
    for entry in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(entry)
    return model


def _is_plain_with_open_batch(model: onnx.ModelProto) -> bool:
    types = [x.type.tensor_type for x in model.graph.input]
    is_open = any(x.shape.dim and not x.shape.dim[0].HasField("dim_value") for x in types)
    half = any(x.elem_type == onnx.TensorProto.FLOAT16 for x in types)
    return is_open and not half and all(x.op_type != "DequantizeLinear" for x in model.graph.node)


def _quantize_weights(model: onnx.ModelProto, dtype: Any) -> None:
    """Store the weights of convolutions and products with one symmetric scale an output channel."""
    graph = model.graph
    floats = {x.name: x for x in graph.initializer if x.data_type == onnx.TensorProto.FLOAT}
    names = Names(
        [*(x.name for x in graph.initializer), *(x for n in graph.node for x in n.output)]
    )
    restorers = []
    for node in graph.node:
        axis = _output_axis(node)
        if axis is None or node.input[1] not in floats or len(floats[node.input[1]].dims) < 2:
            continue
        tensor = floats.pop(node.input[1])
        weights = onnx.numpy_helper.to_array(tensor)
        axis %= weights.ndim
        others = tuple(other for other in range(weights.ndim) if other != axis)
        scale = np.abs(weights).max(axis=others, keepdims=True) / np.float32(np.iinfo(dtype).max)
        scale[scale == 0] = 1
        inputs = [names.fresh(f"{tensor.name}/{part}") for part in ("quantized", "scale")]
        restorers.append(
            onnx.helper.make_node("DequantizeLinear", inputs, [tensor.name], axis=axis)
        )
        graph.initializer.append(onnx.numpy_helper.from_array(scale.ravel(), inputs[1]))
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(np.rint(weights / scale).astype(dtype), inputs[0])
        )
    restored = {node.output[0] for node in restorers}
    for listed in [x for x in graph.input if x.name in restored]:
        graph.input.remove(listed)
    for node in restorers:
        graph.node.insert(0, node)


def _output_axis(node: onnx.NodeProto) -> int | None:
    if node.op_type == "Gemm":
        return 0 if any(x.name == "transB" and x.i for x in node.attribute) else 1
    return {"Conv": 0, "ConvTranspose": 1, "MatMul": -1}.get(node.op_type)


class _Feeder:
    """ONNX Runtime's calibration data reader."""

    def __init__(self, name: str, samples: Sequence[np.ndarray], progress: Progress) -> None:
        self.name, self.samples, self.progress, self.done = name, samples, progress, 0

    def get_next(self) -> dict[str, np.ndarray] | None:
        self.progress("Calibrating", self.done, len(self.samples))
        if self.done == len(self.samples):
            return None
        self.done += 1
        return {self.name: np.ascontiguousarray(self.samples[self.done - 1])}


def _quantize_all(
    model: onnx.ModelProto,
    mode: str,
    samples: Samples[np.ndarray],
    options: CompileOptions,
    folder: Path,
    progress: Progress,
) -> onnx.ModelProto:
    tools = require("onnxruntime.quantization", "compile")
    kind = tools.QuantType.QUInt8 if mode == "u8-asym" else tools.QuantType.QInt16
    symmetric = mode == "i16-sym"
    weights = {x.name for x in model.graph.initializer}
    name = next(x.name for x in model.graph.input if x.name not in weights)
    onnx.save(model, folder / "float.onnx")
    tools.quantize_static(
        folder / "float.onnx",
        folder / "quantized.onnx",
        _Feeder(name, samples, progress),
        quant_format=tools.QuantFormat.QDQ,
        per_channel=True,
        activation_type=kind,
        weight_type=kind,
        extra_options={
            "ActivationSymmetric": symmetric,
            "WeightSymmetric": symmetric,
            "QuantizeBias": mode == "u8-asym",  # with two 16-bit scales it would overflow int32
        },
    )
    return onnx.load(folder / "quantized.onnx")
