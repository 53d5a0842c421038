"""The tensors of an ONNX model that cannot be imported yet, because its sizes are open."""

from collections.abc import Mapping, Sequence
from typing import Any

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.importing.onnx_reader import parse_onnx
from kneron_mdl.compiler.partitioning.build import SourceTensor, SourceTensors
from kneron_mdl.data.arrays import looks_channels_last


def declared_tensors(source: Any, chosen: Mapping[str, Sequence[int]]) -> SourceTensors | None:
    """What the model declares, with the `chosen` shapes. None unless an input is still open."""
    if isinstance(source, bytes | bytearray | memoryview):
        source = parse_onnx(bytes(source))
    if not isinstance(source, onnx.ModelProto):
        return None
    weights = {each.name for each in source.graph.initializer}
    inputs = _describe([each for each in source.graph.input if each.name not in weights], chosen)
    if not any(-1 in info.shape[1:] for info in inputs):  # an open batch size just becomes 1
        return None
    return inputs, _describe(source.graph.output, {})


def _describe(
    values: Sequence[Any], chosen: Mapping[str, Sequence[int]]
) -> tuple[SourceTensor, ...]:
    infos = []
    for value in values:
        declared = value.type.tensor_type
        sizes = [size.dim_value if size.dim_value > 0 else -1 for size in declared.shape.dim]
        shape = tuple(chosen.get(value.name, sizes))
        layout = None
        if len(sizes) == 4:
            layout = "NHWC" if looks_channels_last(sizes) else "NCHW"
        infos.append(SourceTensor(value.name, shape, _dtype(declared.elem_type), layout))
    return tuple(infos)


def _dtype(element_type: int) -> str:
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type) if known else None
    return dtype.name if dtype is not None and dtype.kind in "biu" else "float32"
