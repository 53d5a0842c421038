"""The fast engines, and the runner that takes a fixed-point `Graph` through them."""

from kneron_mdl import native
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.engines.base import Engine
from kneron_mdl.engines.probe import NO_PROBE, Probe
from kneron_mdl.engines.runner import Runner
from kneron_mdl.graph import Graph
from kneron_mdl.native.library import instruction_set

__all__ = [
    "NO_PROBE",
    "Engine",
    "Probe",
    "Runner",
    "available_engines",
    "describe_engines",
    "open_engine",
]


def open_engine(graph: Graph, name: str = "auto", threads: int | None = None) -> Runner:
    """An engine for a fixed-point graph, knots included. `auto` is the fastest one installed."""
    if name == "auto":
        name = available_engines()[0]
    if name == "native":
        from kneron_mdl.engines.native_engine import NativeEngine

        instruction_set()  # raises if the library cannot serve
        return Runner(graph, NativeEngine, threads)
    if name == "numpy":
        from kneron_mdl.engines.numpy_engine import NumpyEngine

        return Runner(graph, NumpyEngine, threads)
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
