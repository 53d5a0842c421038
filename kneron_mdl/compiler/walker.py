"""The one way in which the compiler rebuilds a graph: layer by layer, through a list of rules."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kneron_mdl.compiler._names import Names
from kneron_mdl.graph import Graph, Layer, Operator, Value, infer_value

# A rule looks at one layer and answers with one of:
#   None     it does not apply;
#   a layer  to run in its place, which is offered to all the rules again;
#   a name   of a value that holds the layer's result. Later layers read that one instead. After
#            `return walk.add(other)`, `other` stands as it is and no rule sees it.
Rule = Callable[[Layer, "Walk"], Layer | str | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """The graph after the first rule that applies has had its way with each layer."""
    return Walk(graph, rules).run()


def pruned(graph: Graph, outputs: Iterable[str] | None = None) -> Graph:
    """The graph without the layers, values and constants that `outputs` do not need."""
    outputs = graph.outputs if outputs is None else tuple(outputs)
    needed, layers = {*outputs, *graph.inputs}, []
    for layer in reversed(graph.layers):
        if needed.intersection(filter(None, layer.outputs)):
            needed.update(layer.inputs, layer.outputs)
            layers.append(layer)
    return replace(
        graph,
        outputs=outputs,
        layers=tuple(reversed(layers)),
        values={name: value for name, value in graph.values.items() if name in needed},
        constants={name: array for name, array in graph.constants.items() if name in needed},
    )


class Walk:
    """The new graph as far as it is built. Old values keep their names."""

    def __init__(self, source: Graph, rules: Sequence[Rule] = ()) -> None:
        self.source = source
        self.values = dict(source.values)
        self.names = Names.beside(source)
        self._rules = rules
        self._layers: dict[Layer, None] = {}
        self._makers: dict[str, Layer] = {}
        self._aliases: dict[str, str] = {}
        self._unchanged = set(source.layers)
        self._readers: defaultdict[str, list[Layer]] = defaultdict(list)
        for layer in source.layers:
            for name in layer.inputs:
                self._readers[name].append(layer)

    def run(self) -> Graph:
        """Visit every layer of the source, and return the new graph."""
        for layer in self.source.layers:
            if not self._aliases.keys().isdisjoint(layer.inputs):
                layer = replace(layer, inputs=tuple(self._aliases.get(x, x) for x in layer.inputs))
            self.visit(layer)
        return self.graph()

    def graph(self, outputs: Iterable[str] | None = None) -> Graph:
        """What has been added so far, as far as the outputs need it."""
        return pruned(replace(self.source, layers=tuple(self._layers), values=self.values), outputs)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of an old or a new value."""
        return self.values[name].shape

    def maker(self, name: str) -> Layer | None:
        """The layer of the new graph that makes a value; None for an input or a constant."""
        return self._makers.get(name)

    def readers(self, name: str) -> Sequence[Layer]:
        """The layers of the source that read a value, once for each operand that it is."""
        return self._readers[name]

    def has_one_reader(self, name: str) -> bool:
        """Whether one operand of one layer is the only use of a value."""
        return len(self._readers[name]) == 1 and name not in self.source.outputs

    def visit(self, layer: Layer) -> str:
        """Offer a layer to the rules, and add what comes of it. Returns its result's name."""
        answers = (rule(layer, self) for rule in self._rules)
        answer = next((answer for answer in answers if answer is not None), None)
        if answer is None:
            return self.add(layer)
        if isinstance(answer, Layer):
            return self.visit(answer)
        result = layer.outputs[0]
        if answer != result:
            if result in self.source.outputs:  # an output must keep its name
                return self.add(layer)
            self._aliases[result] = answer
            self._readers[answer] = [
                *(x for x in self._readers[answer] if result not in x.outputs),
                *self._readers[result],
            ]
        return answer

    def add(self, layer: Layer, value: Value | None = None) -> str:
        """Add a layer as it is, and return its result's name. A new operator needs a `value`."""
        result = layer.outputs[0]
        if value is None and layer not in self._unchanged and not isinstance(layer, Operator):
            value = infer_value(layer, [self.values[name] for name in layer.inputs])
        if value is not None:
            old = self.source.values.get(result, value)
            self.values[result] = replace(value, scale=old.scale, radix=old.radix)
        self._layers[layer] = None
        self._makers.update(dict.fromkeys(layer.outputs, layer))
        return result

    def named(self, layer: Layer, name: str, *inputs: str) -> Layer:
        """The layer reading `inputs`, under a fresh name, which is also that of its result."""
        name = self.names.fresh(name)
        return replace(layer, name=name, inputs=inputs, outputs=(name,))

    def insert(self, layer: Layer, name: str, *inputs: str) -> str:
        """Visit an extra layer under a fresh name, and return its result's name."""
        return self.visit(self.named(layer, name, *inputs))


def in_place_of(original: Layer, layer: Layer, *inputs: str) -> Layer:
    """The layer reading `inputs`, with the name and the result of `original`."""
    return replace(layer, name=original.name, inputs=inputs, outputs=original.outputs[:1])
