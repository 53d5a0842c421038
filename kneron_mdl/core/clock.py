"""Milliseconds on either Python. Compare readings only through `elapsed_ms`: they may wrap."""

import time

if hasattr(time, "ticks_ms"):
    now_ms = time.ticks_ms
    elapsed_ms = time.ticks_diff  # type: ignore[attr-defined]
else:

    def now_ms() -> float:
        return time.monotonic() * 1000

    def elapsed_ms(later: float, earlier: float) -> float:
        return later - earlier
