"""Rewrites a float graph so that each layer has one fixed-point counterpart on the chip."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.fusion import is_linear
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets import NumberFormat, Target
from kneron_mdl.compiler.walker import Walk, in_place_of, rewrite
from kneron_mdl.compiler.weights import with_finish, with_scale_folded
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph import Add, Conv, Dense, FloatFinish, Graph, Layer, Pass, SummingLayer


def prepare(
    graph: Graph, target: Target, free_edges: Collection[str] = ()
) -> tuple[Graph, dict[str, str]]:
    """The rewritten graph, and for each copy that was added the value that it repeats.

    Afterwards a Pass only rescales or averages, an Add only activates, and no finish scales.
    """

    def group_sums(layer: Layer, walk: Walk) -> str:
        layer = with_scale_folded(layer) if isinstance(layer, Conv | Dense) else layer
        return walk.add(target.fit(layer, walk.shape(layer.inputs[0])))

    add_alone, as_depthwise = partial(_add_alone, target), partial(_pass_as_depthwise, target)
    graph = rewrite(graph, _average_alone, add_alone, as_depthwise, group_sums)
    walk = _Rescaling(graph, target, set(graph.inputs).difference(free_edges), free_edges)
    return walk.run(), walk.repeats


def with_copied_operands(
    graph: Graph, target: Target, names: set[str]
) -> tuple[Graph, dict[str, str]]:
    """A prepared graph whose adds read these values through copies with factors of their own."""
    walk = _Rescaling(graph, target, names, graph.outputs)
    return walk.run(), walk.repeats


def is_average(layer: Layer) -> bool:
    """Whether a float layer ends in a global average."""
    finish = float_finish(layer)
    return finish is not None and finish.global_average


def is_rigid(layer: Layer, numbers: NumberFormat) -> bool:
    """Whether a layer's result cannot take the factors of another value.

    A global average has one multiplier for all channels. Without a clamp, the range is the limit.
    """
    finish = float_finish(layer)
    saturates = finish is not None and finish.high is not None and not numbers.clamps
    return saturates or is_average(layer)


def require_npu(graph: Graph, target: Target) -> None:
    """Raise unless the graph is float and lies wholly on the chip."""
    for layer, verdict in zip(graph.layers, target.check(graph), strict=True):
        if verdict.place == "host":
            raise UnsupportedError(
                f"node {verdict.name} ({verdict.op_type}) cannot run on the {target.name}: "
                f"{verdict.reason}"
            )
        if isinstance(layer, SummingLayer) and not float_finish(layer):
            raise InputError(f"layer {layer.name} is in fixed point already")
        if constants := graph.constants.keys() & set(layer.inputs):
            raise UnsupportedError(f"layer {layer.name} reads the constant {min(constants)!r}")
    made = {name for layer in graph.layers for name in layer.outputs}
    for name in graph.outputs:
        if name not in made:
            raise UnsupportedError(f"the output {name!r} is not made by any layer")


def _is_affine(finish: FloatFinish) -> bool:
    return finish.scale is not None or finish.bias is not None


def _average_alone(layer: Layer, walk: Walk) -> Layer | None:
    """A global average shares its layer with nothing but a positive scale."""
    finish = float_finish(layer)
    if finish is None or not finish.global_average:
        return None
    rest = replace(finish, global_average=False)
    only_scales = finish.bias is None and (finish.scale is None or finish.scale.min() > 0)
    if isinstance(layer, Pass) and only_scales and is_linear(rest):
        return None
    return _split(layer, rest, FloatFinish(global_average=True), walk)


def _add_alone(target: Target, layer: Layer, walk: Walk) -> Layer | None:
    finish = float_finish(layer)
    if (
        isinstance(layer, Add)
        and finish
        and (_is_affine(finish) or is_rigid(layer, target.numbers))
    ):
        return _split(layer, FloatFinish(), finish, walk)
    return None


def _split(layer: Layer, first: FloatFinish, rest: FloatFinish, walk: Walk) -> Pass:
    """Add the layer with the first finish, and return a Pass that does the rest."""
    sums = (walk.names.fresh(f"{layer.name}/sums"),)
    second = Pass(walk.names.fresh(layer.name), sums, layer.outputs, rest)
    walk.visit(replace(with_finish(layer, first), outputs=sums))
    return second


def _pass_as_depthwise(target: Target, layer: Layer, walk: Walk) -> Layer | None:
    finish = float_finish(layer)
    if not isinstance(layer, Pass) or finish is None or finish.global_average:
        return None
    if not _is_affine(finish) and is_linear(finish) and target.numbers.rescale_shifts:
        return None
    ones = depthwise(np.ones((1, 1)), walk.shape(layer.inputs[0])[1])
    return in_place_of(layer, with_finish(ones, finish), *layer.inputs)


class _Rescaling(Walk):
    """Adds a rescale where an Add or an output needs a factor that its operand cannot take.

    That is so for the `rigid` values, such as inputs, whose factor is a power of two, and for the
    results of layers that are `is_rigid`.
    """

    def __init__(
        self, source: Graph, target: Target, rigid: set[str], free_edges: Collection[str]
    ) -> None:
        super().__init__(source)
        self.repeats: dict[str, str] = {}
        self._target, self._rigid = target, set(rigid)
        self._outputs = set(source.outputs).difference(free_edges)

    def visit(self, layer: Layer) -> str:
        result = layer.outputs[0]
        if isinstance(layer, Add):
            layer = replace(layer, inputs=tuple(map(self._operand, layer.inputs)))
        inherits = float_finish(layer) is None and not self._rigid.isdisjoint(layer.inputs)
        if inherits or is_rigid(layer, self._target.numbers):
            if result in self._outputs and (inherits or is_average(layer)):
                copy = self.add(replace(layer, outputs=(self._copy(result),)))
                return self._rescale(copy, result)
            self._rigid.add(result)
        return self.add(layer)

    def _operand(self, name: str) -> str:
        """Where an Add cannot rescale, its result's factor would spread to all that it reads."""
        maker = self.maker(name)
        finish = maker and float_finish(maker)
        is_private = finish and self.has_one_reader(name)
        if name not in self._rigid and (self._target.numbers.rescale_shifts or is_private):
            return name
        return self._rescale(name, self._copy(name))

    def _copy(self, name: str) -> str:
        other = self.names.fresh(f"{name}/copy")
        self.values[other], self.repeats[other] = self.values[name], name
        return other

    def _rescale(self, source: str, result: str) -> str:
        name = self.names.fresh(f"{result}/rescale")
        layer: Layer = Pass(name, (source,), (result,), FloatFinish())
        layer = _pass_as_depthwise(self._target, layer, self) or layer
        return self.add(self._target.fit(layer, self.shape(source)))
