"""`kneron_inference` on ONNX, quantised and NEF files."""

import functools
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import __name__ as OUR_NAME
from kneron_mdl import parser
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.guard import file_identity
from kneron_mdl._support.notices import warn
from kneron_mdl.compiler._onnx import onnx, open_session
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.data.arrays import same_but_for_ones
from kneron_mdl.data.description import ModelDescription, description_path
from kneron_mdl.dram_formats import dequantize, quantize
from kneron_mdl.graph import Value
from kneron_mdl.runtime.session import Session
from kneron_mdl.vendor_api.ktc.arrays import as_input
from kneron_mdl.vendor_api.ktc.bie import read_bie
from kneron_mdl.vendor_api.ktc.nef_files import read_nef
from kneron_mdl.vendor_api.ktc.onnx_models import declared_inputs, load_onnx
from kneron_mdl.vendor_api.ktc.options import check_options
from kneron_mdl.vendor_api.ktc.paths import input_path

_Outputs = list[tuple[str, np.ndarray]]  # each with its name


def kneron_inference(
    pre_results: Sequence[Any],
    input_names: Sequence[str] | None = None,
    nef_file: PathLike | None = "",
    onnx_file: PathLike | None = "",
    bie_file: PathLike | None = "",
    model_id: int | None = None,
    data_type: str = "float",
    reordering: Sequence[str | int] | None = None,
    platform: int | str | None = None,
    radix: int | None = None,
    **options: Any,
) -> list[np.ndarray]:
    """The outputs for one array an input, from the first of the NEF, ONNX and .bie that is named.

    They have the ONNX model's shapes; pictures given with channels last get such outputs. With
    `data_type="fixed"` they are the chip's integers. The file's own radix always holds.
    """
    check_options("kneron_inference", options)
    if data_type not in ("float", "fixed"):
        raise InputError(f"data_type is 'float' or 'fixed', not {data_type!r}")
    files = {"nef": nef_file, "onnx": onnx_file, "bie": bie_file}
    named = [(kind, file) for kind, file in files.items() if file]
    if not named:
        raise InputError("kneron_inference needs a nef_file, an onnx_file or a bie_file")
    kind, path = named[0][0], input_path(named[0][1])
    model = _open(kind, path, (file_identity(path), path.stat().st_size), model_id)
    given = [pre_results] if isinstance(pre_results, np.ndarray) else pre_results
    pairs = zip(_in_order(given, input_names, list(model.inputs)), model.inputs, strict=True)
    fitted = [as_input(x, model.inputs[name], name) for x, name in pairs]
    arrays = [each.array for each in fitted]
    if isinstance(model, _CompiledModel):
        model.check(platform, radix)
        outputs = model.run_fixed(arrays) if data_type == "fixed" else model.run(arrays)
    else:
        outputs = model.run(arrays)
    results = [_pick(outputs, key) for key in reordering or range(len(outputs))]
    if any(each.was_channels_last for each in fitted):
        return [x.transpose(0, 2, 3, 1) if x.ndim == 4 else x for x in results]
    return results


class _OnnxModel:
    """Runs in float, on ONNX Runtime alone."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.inputs = declared_inputs(model)
        try:
            self._session = open_session(model)
        except Exception as error:  # its errors share no base class
            raise UnsupportedError(f"ONNX Runtime cannot load the model: {error}") from error

    def run(self, arrays: Sequence[np.ndarray]) -> _Outputs:
        try:
            results = self._session.run(None, dict(zip(self.inputs, arrays, strict=True)))
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run these inputs: {error}") from error
        return list(zip((each.name for each in self._session.get_outputs()), results, strict=True))


class _CompiledModel:
    """Runs on the simulator, between the parts of the source model that the compiler cut off."""

    def __init__(self, model: parser.Model, description: ModelDescription) -> None:
        self._model, self._session = model, Session(model)
        self._head, self._tail = (
            _OnnxModel(onnx.load_from_string(part)) if part else None
            for part in (description.head, description.tail)
        )
        self._output_names = description.outputs or self._session.outputs.names
        own_inputs = {info.name: Value(info.shape) for info in self._session.inputs}
        self.inputs = self._head.inputs if self._head else own_inputs

    def check(self, platform: int | str | None, radix: int | None) -> None:
        chip, (own_radix, *_) = self._model.target, self._model.inputs[0].radix
        if platform is not None and find_chip(str(platform)).name != chip:
            raise InputError(f"the file is for the {chip}, but platform is {platform}")
        if radix not in (None, own_radix):
            warn(f"radix={radix} is not honoured: the model takes {own_radix}; leave it out")

    def run_fixed(self, arrays: Sequence[np.ndarray]) -> _Outputs:
        if self._head:
            arrays = [x for _, x in self._head.run(arrays)]
        pairs = zip(arrays, self._model.inputs, strict=True)
        stored = [quantize(x.reshape(tensor.shape), tensor) for x, tensor in pairs]
        return list(zip(self._output_names, self._session.run_raw(stored), strict=True))

    def run(self, arrays: Sequence[np.ndarray]) -> _Outputs:
        pairs = zip(self.run_fixed(arrays), self._model.outputs, strict=True)
        outputs = [(name, dequantize(q, tensor), tensor) for (name, q), tensor in pairs]
        if self._tail:
            return self._tail.run([x for _, x, _ in outputs])
        return [(name, _in_onnx_shape(x, tensor)) for name, x, tensor in outputs]


@functools.lru_cache(maxsize=4)
def _open(
    kind: str, path: Path, stamp: Hashable, model_id: int | None
) -> _OnnxModel | _CompiledModel:
    """Scripts call once for each picture, so a file stays open until its `stamp` changes."""
    if kind == "onnx":
        return _OnnxModel(load_onnx(path))
    if kind == "bie":
        quantized = read_bie(path)
        return _CompiledModel(parser.load(quantized.nef).model(), quantized.description)
    data, descriptions = read_nef(path)
    nef = parser.load(data)
    model = nef.model(model_id)
    if model.id not in descriptions and OUR_NAME in nef.header.compiler_version:
        warn(
            f"{description_path(path)} is missing, so the outputs are the chip's, which may lack "
            "the ONNX model's last nodes and shapes; copy that file along with the NEF"
        )
    return _CompiledModel(model, descriptions.get(model.id, ModelDescription()))


def _in_onnx_shape(x: np.ndarray, tensor: parser.Tensor) -> np.ndarray:
    """The vendor's newer files give a shape without the axes of size 1 that the chip adds."""
    shape = tensor.onnx_shape
    return x.reshape(shape) if shape and same_but_for_ones(shape, x.shape) else x


def _in_order(
    arrays: Sequence[Any], given: Sequence[str] | None, names: Sequence[str]
) -> Sequence[Any]:
    if len(arrays) != len(names):
        raise InputError(f"the model has the inputs {list(names)}, but got {len(arrays)} array(s)")
    if not given or len(names) == 1:  # older NEFs name no input
        return arrays
    if sorted(given) != sorted(names):
        raise InputError(f"input_names is {list(given)}, but the model has {list(names)}")
    return [arrays[list(given).index(name)] for name in names]


def _pick(outputs: _Outputs, key: str | int) -> np.ndarray:
    for index, (name, x) in enumerate(outputs):
        if key in (name, index):
            return x
    raise InputError(f"reordering names {key!r}, but the outputs are {[x for x, _ in outputs]}")
