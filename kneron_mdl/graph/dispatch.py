"""Choosing a back end's routine by the kind of layer."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph.layers import Layer

Result = TypeVar("Result")
Routine = TypeVar("Routine", bound=Callable[..., Any])


class LayerTable(Generic[Result]):
    """One routine for each kind of layer. Calling the table calls the routine for its layer.

    The class must match exactly: a subclass may mean something else than its base.
    """

    def __init__(self, back_end: str) -> None:
        self._back_end = back_end  # as in "the ONNX exporter"
        self._routines: dict[type[Layer], Callable[..., Result]] = {}

    def register(self, *kinds: type[Layer]) -> Callable[[Routine], Routine]:
        """A decorator for a routine that takes a layer of these kinds first."""

        def add(routine: Routine) -> Routine:
            self._routines.update(dict.fromkeys(kinds, routine))
            return routine

        return add

    def __contains__(self, layer: Layer) -> bool:
        return type(layer) in self._routines

    def __call__(self, layer: Layer, *arguments: Any, **keywords: Any) -> Result:
        if layer not in self:
            raise UnsupportedError(
                f"layer {layer.name!r}: {self._back_end} does not know layers of the kind "
                f"{type(layer).__name__}"
            )
        return self._routines[type(layer)](layer, *arguments, **keywords)
