"""Applies rewrites to the layers that a target refuses, until it accepts all the pieces."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kneron_mdl.compiler.support import NotOnNpu, Verdict, is_upsample
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import Walk
from kneron_mdl.graph import Graph, Layer, Operator


@dataclass(frozen=True)
class Rewrite:
    """A way to state one kind of layer in others.

    The rule returns the layer that makes the result, after inserting any that it reads. It returns
    None if it does not apply, and raises `NotOnNpu` if it knows that no other rule does.
    """

    name: str
    kind: type[Layer]
    rule: Callable[[Any, "Fitting"], Layer | None]

    @property
    def summary(self) -> str:
        """The first line of the rule's docstring, which `check` and the manual show."""
        line = (inspect.getdoc(self.rule) or self.name).splitlines()[0]
        return line[0].lower() + line[1:].rstrip(".")


class Fitting(Walk):
    """Rebuilds a float graph for a target. A layer that no rewrite saves stays as it is."""

    def __init__(self, source: Graph, target: Target, rewrites: Sequence[Rewrite]) -> None:
        super().__init__(source)
        self.target = target
        self.verdicts: dict[Layer, Verdict] = {}  # for each layer of the source
        self.origins: dict[str, Layer] = {}  # by the name of a piece, the whole layer
        self._rewrites = rewrites
        self._used: list[Rewrite] = []
        self._pieces: list[Layer] = []

    def run(self) -> Graph:
        for layer in self.source.layers:
            self.verdicts[layer] = self._fit(layer)
        return self.graph()

    def refusal(self, layer: Layer) -> str | None:
        """Why the target cannot run a layer that reads values of the new graph."""
        operands = [self.values[name] for name in layer.inputs]
        result = self.values[layer.outputs[0]] if is_upsample(layer) else layer.infer(operands)
        return self.target.refusal(layer, [x.shape for x in operands], result.shape)

    def visit(self, layer: Layer) -> str:
        """Add a layer, or its pieces. Raises `NotOnNpu` if the target cannot run those."""
        reason = self.refusal(layer)
        if reason is None:
            self._pieces.append(layer)
            return self.add(layer)
        for rewrite in self._rewrites:
            if type(layer) is rewrite.kind:
                self._used.append(rewrite)
                if other := rewrite.rule(layer, self):
                    return self.visit(other)
                self._used.pop()
        raise NotOnNpu(reason)

    def _fit(self, layer: Layer) -> Verdict:
        if isinstance(layer, Operator):
            self.add(layer)
            return self.target.judge(layer, self.source)
        self._used, self._pieces = [], []
        try:
            self.visit(layer)
        except NotOnNpu as reason:
            self.add(layer)
            return Verdict(layer.name, layer.kind, "host", str(reason))
        self.origins.update({piece.name: layer for piece in self._pieces})
        methods = dict(map(self.target.method, self._pieces))  # the last one for each place
        place = "knot" if "knot" in methods else "npu"
        text = self._used[0].summary if self._used else methods[place]
        return Verdict(layer.name, layer.kind, place, text)
