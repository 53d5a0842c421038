"""A compiled model as a source of the compiler, which moves it to another chip.

The chips round their sums at different places, so the model goes back to float and is calibrated
anew. It keeps its input's radix, so that the device's pre-processing stays as it was.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kneron_mdl import parser
from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.export import export_onnx
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.data.description import ModelDescription, read_description
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.dram_formats.preprocessing import RADIX
from kneron_mdl.graph import Graph
from kneron_mdl.parser.recognise import is_source_model


@dataclass(frozen=True)
class CompiledSource:
    """One model of a NEF, with what its description says."""

    model: parser.Model
    description: ModelDescription | None = None
    files: tuple[Path, ...] = ()

    @property
    def radix(self) -> int | None:
        """Of its input; None unless that is a byte with the scale 1, as on the targets."""
        tensor = self.model.inputs[0]
        return tensor.radix[0] if (tensor.layout, tensor.scale) == ("4W4C8B", (1.0,)) else None

    @property
    def preprocessing(self) -> Preprocessing:
        """How pictures become its inputs, unless the caller knows better."""
        if self.description and self.description.preprocessing:
            return self.description.preprocessing
        is_wide = self.radix == RADIX["tensorflow"]
        return Preprocessing(normalize="tensorflow") if is_wide else Preprocessing()

    def network(self) -> onnx.ModelProto:
        """The float network. It does not state a scaling of pixels, since `radix` does."""
        network = export_onnx(self.model, "plain")
        del network.metadata_props[:]
        return network

    def description_for(self, graph: Graph) -> ModelDescription | None:
        """Its description, if the graph has the same input and outputs."""
        old = [tensor.shape for tensor in (*self.model.inputs, *self.model.outputs)]
        new = [graph.values[name].shape for name in (*graph.inputs, *graph.outputs)]
        return self.description if old == new else None


def compiled_sources(source: Any) -> list[CompiledSource]:
    """The models of a compiled file. None for anything else, which the importers then judge."""
    if isinstance(source, CompiledSource | parser.Model):
        return [source if isinstance(source, CompiledSource) else CompiledSource(source)]
    if is_source_model(source):
        return []
    is_path = isinstance(source, str | os.PathLike)
    try:
        models = parser.load(source).models
    except Error:
        if is_path and Path(source).suffix.lower() == ".nef":
            raise
        return []
    files = (Path(source),) if is_path else ()
    return [CompiledSource(model, read_description(source, model.id), files) for model in models]


def compiled_source(source: Any) -> CompiledSource | None:
    """The one model of a compiled file; None for a source model."""
    found = compiled_sources(source)
    if found[1:]:
        ids = ", ".join(str(each.model.id) for each in found)
        raise InputError(f"the file has the models {ids}; give one, as km.load(FILE).model(ID)")
    return found[0] if found else None
