"""The device's bilinear resize, as one table of taps for the rows and one for the columns.

A table is int32 of shape (2, outputs): a source index, and the weight of the sample after it in
1/4096. A device that works in tiles cuts each direction separately, so its tiles fit too.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.dram_formats.frames import expand_rgb565

ONE = 4096
_TILE_PIXELS, _TILE_ROWS, _TILE_COLUMNS = 65536, 511, 256  # the firmware's limits


@dataclass(frozen=True)
class Geometry:
    """Which part of a picture lands where in a model's input. Sizes are (width, height)."""

    picture_size: tuple[int, int]
    crop: tuple[int, int, int, int]  # x, y, width, height in the picture
    input_size: tuple[int, int]
    resized_size: tuple[int, int]
    offset: tuple[int, int]  # the padding on the left and on top

    def to_picture(self, points: np.ndarray) -> np.ndarray:
        """Map rows of (x, y, x, y, ...) from input pixels to picture pixels."""
        pairs = np.asarray(points, np.float64).reshape(-1, 2)
        scale = np.divide(self.crop[2:], self.resized_size)
        return ((pairs - self.offset) * scale + self.crop[:2]).reshape(np.shape(points))


class Taps(NamedTuple):
    """Where each output row and column reads the picture."""

    rows: np.ndarray
    columns: np.ndarray
    caveat: str | None = None  # why a board may give other pixels


def keep_proportions(source: tuple[int, int], model: tuple[int, int]) -> tuple[int, int]:
    """The largest size within `model`, rounded through float32 as the firmware does."""
    across, down = _float32(model[0] / source[0]), _float32(model[1] / source[1])
    if across < down:
        return model[0], min(max(int(_float32(across * source[1] + 0.5)), 1), model[1])
    return min(max(int(_float32(down * source[0] + 0.5)), 1), model[0]), model[1]


@lru_cache(maxsize=64)
def plan_taps(geometry: Geometry, resize: str, tiled: bool, column_multiple: int) -> Taps:
    """With `tiled`, each tile reads a multiple of `column_multiple` columns."""
    x, y, width, height = geometry.crop
    resized_width, resized_height = geometry.resized_size
    row_tiles, column_tiles = [(y, height, resized_height)], [(x, width, resized_width)]
    caveat = None
    if tiled and resize != "none":
        rows, columns = (
            _row_tiles(geometry, resize),
            _column_tiles(geometry, resize, column_multiple),
        )
        if all(min(source, output) >= 2 for _, source, output in rows + columns):
            row_tiles, column_tiles = rows, columns
        else:
            column_tiles = [(x, width - width % column_multiple or width, resized_width)]
            caveat = "the device's tiling is not known for these sizes, so one tile was used"
    elif min(width, height, resized_width, resized_height) < 2 and resize != "none":
        caveat = "the device's resize is not known for a single row or column"

    row_taps = np.hstack([_row_taps(*tile, tiled) for tile in row_tiles])
    outside = (row_taps[0] == y + height - 1) & (row_taps[1] > 0)
    if outside.any():
        row_taps[1, outside] = 0
        caveat = caveat or "the device reads one row below the picture at these sizes"
    column_taps = np.hstack([_taps(left, size, _step(n, size)) for left, n, size in column_tiles])
    return Taps(row_taps, column_taps, caveat)


def resample(source: np.ndarray, taps: Taps, masks: tuple[int, int, int]) -> np.ndarray:
    """Resize uint8 (H, W, 3 or 4) pixels, ANDed with `masks`, or (H, W) RGB565 words.

    The result is uint8 (3, rows, columns). Rows are resized first and truncated to bytes.
    """
    (row, row_weight), (column, column_weight) = taps.rows, taps.columns
    needed, position = np.unique(np.concatenate([row, row + 1]), return_inverse=True)
    lines = source[np.minimum(needed, len(source) - 1)]
    left, right = (_planes(lines.take(column + i, axis=1, mode="clip"), masks) for i in (0, 1))
    narrow = _blend(left, right, column_weight)
    upper, lower = (narrow.take(index, axis=1) for index in position.reshape(2, -1))
    return _blend(upper, lower, row_weight[:, None]).astype(np.uint8)


def _planes(pixels: np.ndarray, masks: tuple[int, int, int]) -> np.ndarray:
    if pixels.ndim == 2:
        return np.array(expand_rgb565(pixels), np.int32)
    planes = pixels.transpose(2, 0, 1)[:3].astype(np.int32, order="C")
    planes &= np.array(masks, np.int32)[:, None, None]
    return planes


def _blend(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`(first * (4096 - weight) + second * weight) >> 12`, in the memory of `second`."""
    second -= first
    second *= weight
    second >>= 12
    second += first
    return second


def _float32(value: float) -> float:
    return float(np.float32(value))


def _step(source: int, output: int) -> int:
    return (source - 1) * ONE // max(output - 1, 1)


def _taps(start: int, output: int, step: int) -> np.ndarray:
    position = np.arange(output, dtype=np.int64) * step
    first = np.maximum(position - 1, 0) >> 12
    return np.array([start + first, position - ONE * first], np.int32)


def _row_taps(start: int, source: int, output: int, shorten_step: bool) -> np.ndarray:
    step = _step(source, output)
    if shorten_step and step not in (0, ONE) and step * (output - 1) % ONE == 0:
        step -= 1
    taps = _taps(start, output, step)
    if step != ONE:
        taps[0] += taps[1] == ONE  # an exact hit takes the row after it
    return taps


def _cut(total: int, limit: int, before: int, after: int, last: int | None) -> list[int]:
    """The sizes of the tiles in one direction, without their padding."""
    whole, rest = divmod(max(total - (last or 0), 0), limit)
    sizes = [limit] * whole + [size for size in (rest, last and min(last, total)) if size]
    sizes[0] -= before
    sizes[-1] -= after
    return sizes


def _row_tiles(geometry: Geometry, resize: str) -> list[tuple[int, int, int]]:
    """(first source row, source rows, output rows) of each tile."""
    _, y, _, height = geometry.crop
    total, resized, before = geometry.input_size[1], geometry.resized_size[1], geometry.offset[1]
    after = total - resized - before
    limit = max(min(_TILE_PIXELS // geometry.input_size[0], _TILE_ROWS), 1)
    last = None
    if resize != "stretch" and total % limit < after + 4:
        last = limit if resize == "corner" else after + 4
    tiles, done = [], 0
    for size in _cut(total, limit, before, after, last):
        tiles.append((y + height * done // resized, height * size // resized, size))
        done += size
    return tiles


def _column_tiles(geometry: Geometry, resize: str, multiple: int) -> list[tuple[int, int, int]]:
    x, _, width, _ = geometry.crop
    total, resized, before = geometry.input_size[0], geometry.resized_size[0], geometry.offset[0]
    after = total - resized - before
    last = None
    if resize != "stretch" and 0 < total % _TILE_COLUMNS < after + 4:
        last = _TILE_COLUMNS if resize == "corner" else -(-(after + 4) // 4) * 4
    tiles = []
    for size in _cut(total, _TILE_COLUMNS, before, after, last):
        source = width * size // resized // multiple * multiple
        tiles.append((x, source, size))
        x += source
    return tiles
