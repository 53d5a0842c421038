"""Cutting a native step into tasks, for the caches and for the threads."""

from kneron_mdl.native.library import KernelSet
from kneron_mdl.native.plan import WHOLE_ROWS, KernelStep, StepKind, most_pixels

TASKS_PER_THREAD = 12  # enough for a thread that started late to be relieved of some
ROW_TASK_BYTES = 4096  # a smaller copy takes less time than claiming it


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def divide_work(step: KernelStep, kernels: KernelSet, threads: int) -> KernelStep:
    """The step with its `chunk` of pixels and its `span` of channel vectors set."""
    result = step.result
    vectors = _divide_up(result.channels, kernels.lanes)
    wanted = 1 if threads == 1 or step.kind == StepKind.GATHER else threads * TASKS_PER_THREAD
    if step.kind in WHOLE_ROWS:
        row_bytes = result.columns * result.channels * result.element_bytes
        rows = max(_divide_up(result.rows, wanted), ROW_TASK_BYTES // row_bytes)
        return step._replace(chunk=min(rows, result.rows) * result.columns, span=vectors)
    most = most_pixels(step.kind)
    if vectors >= 4 and step.kind not in (StepKind.CONV, StepKind.LOOK_UP):
        most //= 2  # four tiles, not two, must stay in the first cache
    chunk = _chunk(step, kernels.tile_pixels if step.kind == StepKind.CONV else 1, most, threads)
    chunks = _divide_up(result.rows * result.columns, chunk)

    def longest_share(span: int) -> int:
        return _divide_up(chunks * _divide_up(vectors, span), threads) * span

    unit = 2 if step.kind == StepKind.CONV else 4  # vectors that a kernel takes at a time
    in_units = unit * _divide_up(vectors, unit * _divide_up(wanted, chunks))
    evenly = _divide_up(vectors, threads) if chunks == 1 else in_units
    return step._replace(chunk=chunk, span=min(in_units, evenly, key=longest_share))


def _chunk(step: KernelStep, tile: int, most: int, threads: int) -> int:
    """Whole tiles, in chunks of one size, and as many for each thread if there are several."""
    tiles = _divide_up(step.result.rows * step.result.columns, tile)
    chunks = _divide_up(tiles, most // tile)
    if chunks > threads:
        chunks = _divide_up(chunks, threads) * threads
    return _divide_up(tiles, chunks) * tile
