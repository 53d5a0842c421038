"""The fast engines, which run one NPU segment as a fixed-point `Graph`."""

from kneron_mdl import native
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.engines.base import Engine
from kneron_mdl.graph import Graph
from kneron_mdl.native.library import instruction_set

__all__ = ["Engine", "available_engines", "describe_engines", "open_engine"]


def open_engine(graph: Graph, name: str = "auto", threads: int | None = None) -> Engine:
    """An engine for a graph without operators. `auto` is the fastest one installed."""
    if name == "auto":
        name = available_engines()[0]
    if name == "native":
        from kneron_mdl.engines.native_engine import NativeEngine

        return NativeEngine(graph, threads)
    if name == "numpy":
        from kneron_mdl.engines.numpy_engine import NumpyEngine

        return NumpyEngine(graph, threads)
    raise InputError(f"unknown engine {name!r}; choose auto, numpy or native")


def available_engines() -> tuple[str, ...]:
    """The names that `open_engine` can serve here, fastest first."""
    return ("native", "numpy") if native.available() else ("numpy",)


def describe_engines() -> str:
    """One line that says which engine `auto` uses."""
    try:
        return f"engine: native ({instruction_set().name})"
    except UnsupportedError as error:
        return f"engine: numpy ({error})"
