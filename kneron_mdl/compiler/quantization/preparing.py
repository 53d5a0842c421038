"""Rewrites a float graph so that each layer has one fixed-point counterpart on the chip."""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.fusion import is_linear
from kneron_mdl.compiler.support import check_graph, float_finish
from kneron_mdl.compiler.targets.kl520 import fit_layer
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph import Add, Conv, Dense, FloatFinish, Graph, Layer, Pass, Value, infer_value


def prepare(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """The rewritten graph, and for each copy that was added the value that it repeats.

    Afterwards a Pass only rescales or averages, an Add only activates, and no finish scales.
    """
    _require_npu(graph)
    names, values = Names.beside(graph), dict(graph.values)
    layers = []
    for layer in graph.layers:
        for piece in _pieces(layer, values, names):
            layers.append(fit_layer(piece, values[piece.inputs[0]].shape))
    return _with_rescales(replace(graph, layers=tuple(layers), values=values), names)


def is_average(layer: Layer) -> bool:
    finish = float_finish(layer)
    return finish is not None and finish.global_average


def _require_npu(graph: Graph) -> None:
    for layer, verdict in zip(graph.layers, check_graph(graph), strict=True):
        if verdict.place == "host":
            raise UnsupportedError(
                f"node {verdict.name} ({verdict.op_type}) cannot run on the KL520: {verdict.reason}"
            )
        if isinstance(layer, Conv | Dense | Add | Pass) and not float_finish(layer):
            raise InputError(f"layer {layer.name} is in fixed point already")
        if constants := graph.constants.keys() & set(layer.inputs):
            raise UnsupportedError(f"layer {layer.name} reads the constant {min(constants)!r}")
    made = {name for layer in graph.layers for name in layer.outputs}
    for name in graph.outputs:
        if name not in made:
            raise UnsupportedError(f"the output {name!r} is not made by any layer")


def _pieces(layer: Layer, values: dict[str, Value], names: Names) -> list[Layer]:
    finish = float_finish(layer)
    if finish is None or not isinstance(layer, Conv | Dense | Add | Pass):
        return [layer]
    affine = finish.scale is not None or finish.bias is not None
    if finish.global_average:
        rest = replace(finish, global_average=False)
        scales = finish.bias is None and (finish.scale is None or finish.scale.min() > 0)
        if isinstance(layer, Pass) and scales and is_linear(rest):
            return [layer]
        return _split(replace(layer, finish=rest), FloatFinish(global_average=True), values, names)
    if isinstance(layer, Add):
        return (
            _split(replace(layer, finish=FloatFinish()), finish, values, names)
            if affine
            else [layer]
        )
    if isinstance(layer, Pass):
        if not affine and is_linear(finish):
            return [layer]
        channels = values[layer.inputs[0]].shape[1]
        ones = np.ones((channels, 1, 1, 1), np.float32)
        layer = Conv(layer.name, layer.inputs, layer.outputs, ones, finish, groups=channels)
    if finish.scale is None:
        return [layer]
    weights = layer.weights * finish.scale.reshape(-1, *[1] * (layer.weights.ndim - 1))
    return [replace(layer, weights=weights, finish=replace(finish, scale=None))]


def _split(first: Layer, rest: FloatFinish, values: dict[str, Value], names: Names) -> list[Layer]:
    between = names.fresh(f"{first.name}/sums")
    values[between] = infer_value(first, [values[name] for name in first.inputs])
    second = Pass(names.fresh(first.name), (between,), first.outputs, rest)
    return [
        *_pieces(replace(first, outputs=(between,)), values, names),
        *_pieces(second, values, names),
    ]


def _with_rescales(graph: Graph, names: Names) -> tuple[Graph, dict[str, str]]:
    """Add a rescale where an Add or an output needs a factor that its operand cannot take.

    That is so for the inputs, whose factor is a power of two, and for global averages, which have
    one multiplier for all channels.
    """
    rigid, values = set(graph.inputs), dict(graph.values)
    repeats: dict[str, str] = {}
    layers: list[Layer] = []

    def copy(name: str) -> str:
        other = names.fresh(f"{name}/copy")
        values[other], repeats[other] = values[name], name
        return other

    def rescale(source: str, result: str) -> str:
        layers.append(Pass(names.fresh(f"{result}/rescale"), (source,), (result,), FloatFinish()))
        return result

    for layer in graph.layers:
        if isinstance(layer, Add):
            operands = tuple(rescale(x, copy(x)) if x in rigid else x for x in layer.inputs)
            layer = replace(layer, inputs=operands)
        result = layer.outputs[0]
        inherits = float_finish(layer) is None and not rigid.isdisjoint(layer.inputs)
        if (inherits or is_average(layer)) and result in graph.outputs:
            layers.append(replace(layer, outputs=(copy(result),)))
            rescale(layers[-1].outputs[0], result)
            continue
        if inherits or is_average(layer):
            rigid.add(result)
        layers.append(layer)
    return replace(graph, layers=tuple(layers), values=values), repeats
