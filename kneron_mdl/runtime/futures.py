"""The future of a run."""

import concurrent.futures
from collections.abc import Generator
from typing import Any

from kneron_mdl.core.errors import CancelledError
from kneron_mdl.runtime.jobs import Timing


class _Cancelled(CancelledError, concurrent.futures.CancelledError):
    """Is caught both as ours and as the standard library's."""


class RunFuture(concurrent.futures.Future[Any]):
    """A standard future that can also be awaited, and be cancelled even after its run has begun."""

    timing: Timing | None = None  # set once there is a result

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        except concurrent.futures.CancelledError:
            raise _Cancelled("the run was cancelled") from None

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
