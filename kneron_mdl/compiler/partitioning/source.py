"""A source model at one set of input shapes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.partitioning.build import HOST, BuildOptions, SourceTensor, SourceTensors
from kneron_mdl.core.errors import FormatError
from kneron_mdl.cpu_ops.registry import is_custom
from kneron_mdl.graph import Graph
from kneron_mdl.parser.storage import read_file

if TYPE_CHECKING:
    from kneron_mdl.compiler.importing.network import Network


@dataclass(frozen=True, eq=False)
class SourceModel:
    """It is imported on first need, which a hit in the cache never has."""

    source: Any
    options: BuildOptions
    shapes: Any = None
    path: Path | None = None  # the file that `source` holds the bytes of
    weight_files: tuple[Path, ...] | None = None  # None if the model refers to no other file

    @classmethod
    def open(cls, source: Any, options: BuildOptions, shapes: Any = None) -> "SourceModel":
        """A file is read now, since it may have changed or gone when a later build needs it."""
        if not isinstance(source, str | os.PathLike):
            return cls(source, options, shapes)
        path = Path(source).absolute()
        data = read_file(Path(source))
        return cls(data, options, shapes, path, weight_files(data, path.parent))

    @cached_property
    def network(self) -> "Network":
        """The imported model, in which whatever is placed on the host stays an operator."""
        from kneron_mdl.compiler.importing import read_network

        options = self.options
        picks = options.placement or options.devices[0] == HOST or custom_operators()
        source = self.path if self.path and self.weight_files is not None else self.source
        try:
            keeps_on_host = self._keeps_on_host if picks else None
            return read_network(source, self.shapes, keeps_on_host, target=options.target)
        except FormatError as error:
            if self.path is None or source is self.path:
                raise
            raise FormatError(f"{self.path}: {error}") from error

    def resized(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> "SourceModel":
        """Inputs whose shape has open sizes stay as the model declares them."""
        pairs = zip(names, map(tuple, shapes), strict=True)
        return replace(self, shapes={name: shape for name, shape in pairs if -1 not in shape})

    def unprepared_tensors(self) -> SourceTensors:
        """Like `tensors`, but sizes that are still to be chosen are -1 instead of an error."""
        from kneron_mdl.compiler.partitioning.open_sizes import declared_tensors

        chosen = self.shapes or {}
        declared = declared_tensors(self.source, chosen) if isinstance(chosen, Mapping) else None
        return declared or self.tensors()

    def content(self) -> Iterator[Any]:
        """Plain data that differs whenever the model does."""
        source = self.source
        if isinstance(source, bytes | bytearray | memoryview):
            yield memoryview(source)
            yield from map(read_file, self.weight_files or ())
        elif hasattr(source, "SerializeToString"):
            yield source.SerializeToString()
        else:
            yield self.network.graph

    def identity(self) -> Iterator[Any]:
        """Like `content`, but the same in every version of kneron_mdl."""
        for part in self.content():
            if isinstance(part, Graph):  # its classes gain fields
                yield [(x.name, x.inputs, getattr(x, "weights", None)) for x in part.layers]
            else:
                yield part

    def tensors(self) -> SourceTensors:
        """The inputs and the outputs, in the model's own layouts."""
        graph, last = self.network.graph, self.network.channels_last
        return _describe(graph, graph.inputs, last), _describe(graph, graph.outputs, last)

    def _keeps_on_host(self, name: str, op_type: str) -> bool:
        return is_custom(op_type) or self.options.devices_for(name, op_type)[0] == HOST


def weight_files(data: memoryview, folder: Path) -> tuple[Path, ...] | None:
    """The files in `folder` that hold an ONNX model's weights; None if it names no other file."""
    if not re.search(b"\n\x08location", data):  # the key with which ONNX points to another file
        return None
    from kneron_mdl.compiler.importing.onnx_reader import external_files, parse_onnx

    model = parse_onnx(data.tobytes())
    return None if model is None else tuple(sorted(external_files(model, folder)))


def custom_operators() -> list[str]:
    """The names that the user has registered with `cpu_ops`."""
    return [name for name in cpu_ops.operator_names() if is_custom(name)]


def _describe(
    graph: Graph, names: Sequence[str], channels_last: frozenset[str]
) -> tuple[SourceTensor, ...]:
    infos = []
    for name in names:
        value = graph.values[name]
        layout = "NHWC" if name in channels_last else "NCHW"
        shape = tuple(map(int, value.shape))
        infos.append(SourceTensor(name, shape, value.dtype, layout if len(shape) == 4 else None))
    return tuple(infos)
