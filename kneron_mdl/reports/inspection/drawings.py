"""The geometry of the page's drawings."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

ROW_HEIGHT = 28  # of the layer table, which the graph stands beside
_LANE_WIDTH = 16


class GraphDrawing(NamedTuple):
    width: int
    height: int
    centres: list[tuple[int, int]]
    edges: str  # an SVG path


def histogram_path(counts: Sequence[int]) -> str:
    """Bars of square-root height, so that a peak at zero does not flatten the rest."""
    tallest = math.sqrt(max(counts)) or 1
    outline = "".join(
        f"V{100 - 100 * math.sqrt(count) / tallest:.0f}H{index + 1}"
        for index, count in enumerate(counts)
    )
    return f"M0 100{outline}V100Z"


def draw_graph(sources: Sequence[Sequence[int]]) -> GraphDrawing:
    """One node a row, joined to the earlier rows `sources[row]`.

    A node's lane stays taken until its last reader, so no edge runs through another node.
    """
    lanes = _lanes(sources)
    centres = [_centre(lane, row) for row, lane in enumerate(lanes)]
    edges = []
    for (x, y), read in zip(centres, sources, strict=True):
        bend, middle = y - ROW_HEIGHT, y - ROW_HEIGHT // 2
        for from_x, from_y in (centres[source] for source in read):
            edges.append(f"M{from_x} {from_y}V{bend}C{from_x} {middle} {x} {middle} {x} {y}")
    width = _LANE_WIDTH * (max(lanes, default=0) + 2)
    return GraphDrawing(width, ROW_HEIGHT * (len(lanes) + 1), centres, "".join(edges))


def _centre(lane: int, row: int) -> tuple[int, int]:
    return _LANE_WIDTH * (lane + 1), ROW_HEIGHT * (row + 1) + ROW_HEIGHT // 2


def _lanes(sources: Sequence[Sequence[int]]) -> list[int]:
    last_reader = {source: row for row, read in enumerate(sources) for source in read}
    free = list(range(len(sources)))
    lanes: list[int] = []
    for row, read in enumerate(sources):
        for source in set(read):
            if last_reader[source] == row:
                heapq.heappush(free, lanes[source])
        lanes.append(heapq.heappop(free) if row in last_reader else free[0])
    return lanes
