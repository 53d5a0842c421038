"""Cutting a native step into tasks, for the caches and for the threads."""

from kneron_mdl.native.plan import MAX_CHUNK, Step, StepKind

TASKS_PER_THREAD = 6  # enough for a thread that started late to be relieved of some
PIXEL_MULTIPLE = 28  # whole tiles of every instruction set
ROW_TASK_BYTES = 8192


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def divide_work(step: Step, lanes: int, threads: int) -> Step:
    """The step with its `chunk` of pixels and its `span` of channel vectors set."""
    result = step.result
    vectors = _divide_up(result.channels, lanes)
    wanted = 1 if threads == 1 else threads * TASKS_PER_THREAD
    if step.kind in (StepKind.COPY, StepKind.MAX_POOL):
        row_bytes = result.columns * result.channels * result.element_bytes
        rows = max(_divide_up(result.rows, wanted), ROW_TASK_BYTES // row_bytes)
        return step._replace(chunk=min(rows, result.rows) * result.columns, span=vectors)
    pixels = result.rows * result.columns
    chunks = _divide_up(pixels, MAX_CHUNK)
    multiple = 7 if lanes != 8 and pixels < 1000 else PIXEL_MULTIPLE
    chunk = _divide_up(_divide_up(pixels, chunks), multiple) * multiple
    spans = _divide_up(wanted, _divide_up(pixels, chunk))
    return step._replace(chunk=chunk, span=2 * _divide_up(vectors, 2 * spans))
