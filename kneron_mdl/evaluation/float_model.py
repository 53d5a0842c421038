"""The float network that a compiled model is compared with."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kneron_mdl._support.files import PathLike
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.data.arrays import fits, same_but_for_ones
from kneron_mdl.data.description import ModelDescription
from kneron_mdl.dram_formats import Preprocessing, dequantize
from kneron_mdl.dram_formats.preprocessing import input_radix
from kneron_mdl.graph import Concat, Graph, Operator, Value
from kneron_mdl.parser.model import Model
from kneron_mdl.parser.storage import read_file
from kneron_mdl.postprocess.classes import is_vector
from kneron_mdl.runtime.session import Session
from kneron_mdl.runtime.tensor_info import TensorInfo

if TYPE_CHECKING:
    from kneron_mdl.compiler.importing.network import Network
    from kneron_mdl.compiler.trimming import Trimmed

_LAYOUT_CHANGES = ([0, 3, 1, 2], [0, 2, 3, 1])


@dataclass(frozen=True)
class Original:
    """An ONNX or TFLite file. With a mean or a std it takes `(pixel - mean) / std`."""

    data: bytes = field(repr=False)
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    path: Path | None = field(default=None, repr=False)  # if its weights lie in other files
    weights_digest: str = ""  # of those
    bgr: bool = False


def read_original(
    path: PathLike | None, mean: Sequence[float] | None, std: Sequence[float] | None, bgr: bool
) -> Original | None:
    """The model to compare against, if there is one."""
    if path is None:
        if mean is not None or std is not None or bgr:
            raise InputError("mean, std and bgr describe the float model; give it with --against")
        return None
    from kneron_mdl.compiler.partitioning.source import weight_files

    data, path = read_file(Path(path)), Path(path).absolute()
    if not (files := weight_files(data, path.parent)):
        return Original(bytes(data), mean, std, bgr=bgr)
    digests = b"".join(hashlib.sha256(read_file(file)).digest() for file in files)
    return Original(bytes(data), mean, std, path, hashlib.sha256(digests).hexdigest(), bgr)


def cut_as_compiled(original: Original, compiled: Model, description: ModelDescription) -> Original:
    """The part of a source model that our compiler has put into a NEF, where that is not all of it.

    A model that is no such source comes back as it is.
    """
    from kneron_mdl.compiler.export import to_onnx
    from kneron_mdl.compiler.importing import read_for_chip

    shapes, ends = description.input_shapes, description.end_at
    try:
        network = read_for_chip(original.path or original.data, shapes, ends, compiled.target)
        trimmed = _trimmed_like(compiled, network)
    except Error:
        return original
    if trimmed is None or (_is_comparable(network.graph, trimmed) and not (shapes or ends)):
        return original
    data = to_onnx(trimmed.graph).SerializeToString()
    return replace(original, data=data, path=None, weights_digest="")


def _trimmed_like(compiled: Model, network: "Network") -> "Trimmed | None":
    """The cut that gives the compiled model's shapes.

    Calibration decides which Concats at the end are left to the tail, so the shapes have to tell.
    """
    from kneron_mdl.compiler.trimming import trim

    wanted = [x.shape for x in (*compiled.inputs, *compiled.outputs)]
    uneven: set[str] = set()
    while True:
        trimmed = trim(network, uneven)
        graph = trimmed.graph
        if [x.shape for x in _edges(graph)] == wanted:
            return trimmed
        pairs = zip(graph.outputs, compiled.outputs, strict=False)
        other = next((name for name, x in pairs if graph.values[name].shape != x.shape), None)
        if other is None or other in uneven:
            return None
        if not any(isinstance(x, Concat) and other in x.outputs for x in graph.layers):
            return None
        uneven.add(other)


def _is_comparable(source: Graph, trimmed: "Trimmed") -> bool:
    """Whether the source differs by no more than scoring undoes: NHWC, and a vector's softmax."""
    whole, part = _edges(source), _edges(trimmed.graph)
    for graph in (trimmed.head, trimmed.tail):
        for layer in graph.layers:
            if isinstance(layer, Operator) and layer.op_type in ("Softmax", "Transpose"):
                changes_layout = list(layer.attributes.get("perm", ())) in _LAYOUT_CHANGES
                if not (changes_layout or is_vector(graph.values[layer.outputs[0]].shape)):
                    return False
    return (
        all(verdict.op_type.lower() == "softmax" for verdict in trimmed.cut)
        and (len(whole[0].shape), whole[0].dtype) == (4, "float32")
        and len(whole) == len(part)
        and all(_same_data(a.shape, b.shape) for a, b in zip(whole, part, strict=True))
    )


def _edges(graph: Graph) -> list[Value]:
    return [graph.values[name] for name in (*graph.inputs, *graph.outputs)]


class FloatModel:
    """Runs on the host, taking and giving arrays in the compiled model's shapes and order."""

    def __init__(self, original: Original, compiled: Model, preprocessing: Preprocessing) -> None:
        self._session = Session(original.path or original.data, device="cpu", threads=1)
        if self._session.model is not None:
            raise InputError("the model to compare against must be ONNX or TFLite, not compiled")
        self._compiled, self._input = compiled, compiled.inputs[0]
        self._normalization, self._bgr = None, original.bgr
        if original.mean is not None or original.std is not None:
            from kneron_mdl.compiler.pixels import Normalization

            self._input = replace(self._input, radix=(input_radix(preprocessing),), scale=(1.0,))
            channels = self._input.shape[1]
            self._normalization = Normalization.of(
                original.mean, original.std, channels, preprocessing
            )
        shape = compiled.inputs[0].shape
        inputs = self._session.inputs
        if len(inputs) != 1:
            raise InputError(f"the float model has {len(inputs)} inputs, the compiled one has 1")
        self._channels_last = inputs[0].layout == "NHWC" and fits(_nhwc(shape), inputs[0].shape)
        if not self._channels_last and not fits(shape, inputs[0].shape):
            raise InputError(f"the float model takes {inputs[0].shape}, the compiled one {shape}")
        self._order = self._pair_outputs(self._run(np.zeros(shape, np.float32)))

    def close(self) -> None:
        """Close the session."""
        self._session.close()

    def run(self, q: np.ndarray) -> list[np.ndarray]:
        """The real outputs for the integers that the chip is given."""
        x = dequantize(q, self._input)
        if self._bgr:
            from kneron_mdl.compiler.pixels import swap_red_and_blue

            x = swap_red_and_blue(x)
        arrays = self._run(self._normalization.to_model(x) if self._normalization else x)
        return [
            self._as_compiled(arrays[index], self._session.outputs[index].layout, tensor.shape)
            for index, tensor in zip(self._order, self._compiled.outputs, strict=True)
        ]

    def _run(self, x: np.ndarray) -> list[np.ndarray]:
        return self._session.run(x.transpose(0, 2, 3, 1) if self._channels_last else x)

    def _pair_outputs(self, arrays: list[np.ndarray]) -> list[int]:
        """The vendor's compiler reorders outputs, so they are paired by name, or else by shape."""
        free: list[TensorInfo] = list(self._session.outputs)
        order = []
        for tensor in self._compiled.outputs:
            alike = [info for info in free if _same_data(arrays[info.index].shape, tensor.shape)]
            if not alike:
                shapes = ", ".join(str(array.shape) for array in arrays)
                raise InputError(
                    f"no output of the float model ({shapes}) matches the compiled {tensor.shape}"
                )
            match = next((info for info in alike if info.name == tensor.name), alike[0])
            free.remove(match)
            order.append(match.index)
        return order

    def _as_compiled(
        self, array: np.ndarray, layout: str | None, shape: tuple[int, ...]
    ) -> np.ndarray:
        if array.shape == _nhwc(shape) and (layout == "NHWC" or array.shape != shape):
            return array.transpose(0, 3, 1, 2)
        return array.reshape(shape)


def _nhwc(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1])


def _same_data(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return found == _nhwc(shape) or same_but_for_ones(found, shape)
