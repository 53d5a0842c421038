"""Applies rewrites to the layers that a target refuses, until it accepts all the pieces."""

import inspect
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from kneron_mdl.compiler.float_layers import Curve
from kneron_mdl.compiler.support import NotOnNpu, Verdict, in_tail, lacking
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import Walk
from kneron_mdl.graph import Graph, Layer, Operator

# Of one layer. A 31x31 depthwise kernel has 110; each level also takes a few frames of the stack.
MAX_PIECES, _MAX_DEPTH = 1000, 100
_FEW_PIECES = 200  # where there are other ways to try


@dataclass(frozen=True)
class Rewrite:
    """A way to state some kinds of layer in others.

    The rule returns the layer that makes the result, after inserting any that it reads, or the
    layer itself if that is left to the quantiser. It returns None if it does not apply, and raises
    `NotOnNpu` if it knows that no other rule does.
    """

    name: str
    kinds: tuple[type[Layer], ...]
    rule: Callable[[Any, "Fitting"], Layer | None]
    exact: bool = True
    in_tail: bool = False  # cheap enough to be used where the host could do the work

    @property
    def summary(self) -> str:
        """The first line of the rule's docstring, which `check` and the manual show."""
        line = (inspect.getdoc(self.rule) or self.name).splitlines()[0]
        return line[0].lower() + line[1:].rstrip(".")


class Fitting(Walk):
    """Rebuilds a float graph for a target. A layer that no rewrite saves stays as it is.

    `tail` has the layers after the last trained one.
    """

    def __init__(
        self,
        source: Graph,
        target: Target,
        rewrites: Sequence[Rewrite],
        tail: Container[Layer] = (),
    ) -> None:
        super().__init__(source)
        self.target = target
        self.verdicts: dict[Layer, Verdict] = {}  # for each layer of the source
        self.origins: dict[str, Layer] = {}  # by the name of a piece, the whole layer
        self.approximations: dict[Layer, str] = {}  # what is off, where that is known already
        self._rewrites, self._tail = rewrites, tail
        self._used: list[Rewrite] = []
        self._pieces: list[Layer] = []
        self._depth = 0

    def run(self) -> Graph:
        for layer in self.source.layers:
            self._whole = layer
            self.verdicts[layer] = self._fit(layer)
        return self.graph()

    def refusal(self, layer: Layer) -> str | None:
        """Why the target cannot run a layer that reads values of the new graph."""
        if isinstance(layer, Curve):
            return lacking(layer.label)
        result = layer.infer([self.values[name] for name in layer.inputs]).shape
        shapes = [self.shape(name) for name in layer.inputs]
        return self.target.refusal(layer, shapes, result) or self.target.average_refusal(
            layer, shapes
        )

    def manages(self, x: str, build: Callable[["Fitting"], object]) -> bool:
        """Whether what `build` inserts after a value takes few layers on the target. Adds none."""
        trial = Fitting(Graph((x,), (), (), {x: self.values[x]}), self.target, self._rewrites)
        trial._whole = self._whole
        try:
            build(trial)
        except NotOnNpu:
            return False
        return len(trial._pieces) <= _FEW_PIECES

    def approximated(self, how: str) -> None:
        """Note in what way the pieces of the current layer differ from it."""
        self.approximations[self._whole] = how

    def visit(self, layer: Layer) -> str:
        """Add a layer, or its pieces. Raises `NotOnNpu` if the target cannot run those."""
        if reason := self.refusal(layer):
            if len(self._pieces) > MAX_PIECES or self._depth > _MAX_DEPTH:
                raise NotOnNpu("it would take too many layers on the chip")
            self._depth += 1
            other = self._rewritten(layer, reason)
            result = None if other is layer else self.visit(other)
            self._depth -= 1
            if result:
                return result
        else:
            self._pieces.append(layer)
        return self.add(layer)

    def _rewritten(self, layer: Layer, reason: str) -> Layer:
        is_float = self.values[layer.inputs[0]].dtype == "float32"
        for rewrite in self._rewrites if is_float else ():
            if type(layer) not in rewrite.kinds:
                continue
            if self._whole in self._tail and not rewrite.in_tail:
                reason = in_tail("operation")
                continue
            self._used.append(rewrite)
            if other := rewrite.rule(layer, self):
                return other
            self._used.pop()
        raise NotOnNpu(reason)

    def _fit(self, layer: Layer) -> Verdict:
        if isinstance(layer, Operator):
            self.add(layer)
            return self.target.judge(layer, self.source)
        self._used, self._pieces, self._depth = [], [], 0
        try:
            self.visit(layer)
        except NotOnNpu as reason:
            self.add(layer)
            return Verdict(layer.name, layer.kind, "host", str(reason))
        self.origins.update({piece.name: layer for piece in self._pieces})
        methods = dict(map(self.target.method, self._pieces))  # the last one for each place
        place = "knot" if "knot" in methods else "npu"
        text = self._used[0].summary if self._used else methods[place]
        if layer in self.approximations:
            text += f"; {self.approximations[layer]}"
        return Verdict(layer.name, layer.kind, place, text)
