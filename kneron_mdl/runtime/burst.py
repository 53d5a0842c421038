"""Many runs in a row on one set of output arrays."""

from collections.abc import Callable
from typing import Any

from kneron_mdl.core.errors import InputError, StateError
from kneron_mdl.runtime.backends import Arrays


class Burst:
    """Each `run` overwrites and returns the arrays of the first. It belongs to one thread."""

    def __init__(self, run: Callable[..., Arrays]) -> None:
        self._run: Callable[..., Arrays] | None = run
        self._outputs: Arrays | None = None

    def run(self, /, *inputs: Any, **options: Any) -> Arrays:
        """Takes what `Session.run` takes, but for `out`. Every batch must be of one size."""
        if self._run is None:
            raise StateError("the burst has ended")
        if "out" in options:
            raise InputError("a burst has its own output arrays; for `out` use the session's run")
        self._outputs = self._run(*inputs, out=self._outputs, **options)
        return list(self._outputs)

    def close(self) -> None:
        """Let go of the arrays. The session stays open."""
        self._run = self._outputs = None

    def __enter__(self) -> "Burst":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
