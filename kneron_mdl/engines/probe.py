"""The hooks through which a run is watched or abandoned."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from kneron_mdl.engines.base import Engine
from kneron_mdl.graph import Layer


class Probe:
    """Watches a run. This one sees nothing; a subclass times it or keeps its tensors."""

    wants_knots = False  # whether each knot must run by itself, between the segments

    def checkpoint(self) -> None:
        """Is called wherever the run may be abandoned, which an exception from here does."""

    def run_segment(self, engine: Engine, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Run layers that are one call of a fast engine."""
        return engine.run(inputs)

    def span(self, name: str, kind: str) -> AbstractContextManager[object]:
        """Surrounds a part of the run that is not a fast engine's."""
        return nullcontext()

    def operator(self, layer: Layer) -> AbstractContextManager[object]:
        """Surrounds one layer that runs by its plain meaning, such as a CPU knot."""
        return nullcontext()

    def saw(self, values: Mapping[str, np.ndarray]) -> None:
        """Is given the tensors that such a part made."""


NO_PROBE = Probe()
