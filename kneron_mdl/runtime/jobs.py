"""One piece of work for a session."""

import math
import numbers
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from kneron_mdl.core.errors import CancelledError, DeadlineError, InputError
from kneron_mdl.engines import Probe

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_FOREVER_SECONDS = 1e6  # longer waits overflow on some systems


@dataclass(frozen=True)
class Timing:
    """The durations of one run, in seconds."""

    queued: float  # from the call until the run began
    device: float  # computing; a board that does not report it counts the transfers too
    total: float  # from the call until the result was ready


class Job(Probe, ABC):
    """`work` runs in the job's turn. `deliver` then hands its result over, if it is still wanted.

    Only `deliver` may write the caller's arrays, so a job that did not succeed leaves them alone.
    """

    timing: Timing | None = None
    future: "Future[Any] | None" = None
    is_abandoned = False
    started = 0.0
    device_seconds = 0.0

    def __init__(self, priority: int = 0, timeout: float | None = None) -> None:
        self.called = time.perf_counter()
        if not isinstance(priority, int | numbers.Integral):
            raise InputError(f"priority must be a whole number, not {priority!r}")
        self.priority = int(priority)
        self.timeout = check_timeout(timeout)

    @abstractmethod
    def work(self) -> Any:
        """Compute the result, calling `checkpoint` wherever the work may be dropped."""

    def deliver(self, value: Any, /) -> Any:
        """What the caller gets for the value of `work`."""
        return value

    def seconds_left(self) -> float | None:
        """Until the deadline, and never below 0; None if there is none."""
        if self.timeout is None:
            return None
        return max(self.called + self.timeout - time.perf_counter(), 0.0)

    def on_device(self, compute: Callable[..., T], *arguments: Any) -> T:
        """Call `compute`, and count its time as the device's."""
        began = time.perf_counter()
        result = compute(*arguments)
        self.device_seconds += time.perf_counter() - began
        return result

    def checkpoint(self) -> None:
        """Raise if the result is no longer wanted."""
        if self.seconds_left() == 0:
            raise self.deadline_error()
        if self.is_abandoned:
            raise CancelledError("the run was cancelled")

    def deadline_error(self) -> DeadlineError:
        """The error for a job that is overdue."""
        return DeadlineError(f"the run did not end within its timeout of {self.timeout:g} s")


def check_timeout(seconds: float | None, name: str = "timeout") -> float | None:
    """`seconds` as a float that any wait accepts, or None for no limit."""
    if seconds is None:
        return None
    if not isinstance(seconds, numbers.Real) or math.isnan(seconds) or float(seconds) < 0:
        raise InputError(f"{name} must be a number of seconds from 0, or None, not {seconds!r}")
    return float(seconds) if float(seconds) < _FOREVER_SECONDS else None
