"""One piece of work for a session."""

import math
import numbers
import time
from dataclasses import dataclass
from typing import Any

from kneron_mdl.core.errors import InputError
from kneron_mdl.npu_sim.simulator import NO_PROBE, Probe, Steps


@dataclass(frozen=True)
class Timing:
    """The durations of one run, in seconds."""

    queued: float  # from the call until the run began
    device: float  # computing; a board that does not report it counts the transfers too
    total: float  # from the call until the result was ready


class Job:
    """`work` runs in the scheduler. `deliver` then hands its result over, unless it was cancelled.

    Only `deliver` may touch the caller's arrays, so a job that did not succeed leaves them alone.
    """

    probe: Probe = NO_PROBE
    timing: Timing | None = None
    started = 0.0
    device_seconds = 0.0

    def __init__(self, priority: int = 0, timeout: float | None = None) -> None:
        self.called = time.perf_counter()
        if type(priority) is not int and not isinstance(priority, numbers.Integral):
            raise InputError(f"priority must be a whole number, not {priority!r}")
        self.priority = int(priority)
        self.timeout = check_timeout(timeout)

    def seconds_left(self) -> float | None:
        if self.timeout is None:
            return None
        return max(self.called + self.timeout - time.perf_counter(), 0.0)

    def work(self) -> Steps[Any]:
        raise NotImplementedError

    def deliver(self, value: Any, /) -> Any:
        return value


def check_timeout(seconds: float | None, name: str = "timeout") -> float | None:
    """`seconds` as a float that any wait accepts, or None for no limit."""
    if seconds is None:
        return None
    if not isinstance(seconds, numbers.Real) or math.isnan(seconds) or float(seconds) < 0:
        raise InputError(f"{name} must be a number of seconds from 0, or None, not {seconds!r}")
    return float(seconds) if float(seconds) < 1e6 else None
