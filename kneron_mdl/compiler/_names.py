"""Names for the layers and values that the compiler adds."""

from collections.abc import Iterable

from kneron_mdl.graph import Graph


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    @classmethod
    def beside(cls, graph: Graph) -> "Names":
        return cls([*graph.values, *graph.constants, *(layer.name for layer in graph.layers)])

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 1
        return name
