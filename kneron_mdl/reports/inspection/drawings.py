"""The page's SVG drawings. They hold numbers only, never text from the file."""

import heapq
import math
from collections.abc import Sequence

ROW_HEIGHT = 28  # of the layer table, which the graph stands beside
_LANE_WIDTH = 16


def histogram_svg(counts: Sequence[int], width: int, height: int) -> str:
    """Bars of square-root height, so that a peak at zero does not flatten the rest."""
    tallest = math.sqrt(max(counts)) or 1
    outline = "".join(
        f"V{100 - 100 * math.sqrt(count) / tallest:.0f}H{index + 1}"
        for index, count in enumerate(counts)
    )
    return (
        f'<svg class="histogram" width="{width}" height="{height}" role="img" '
        f'aria-label="Histogram of weights" viewBox="0 0 {len(counts)} 100" '
        f'preserveAspectRatio="none"><path d="M0 100{outline}V100Z"/></svg>'
    )


def graph_svg(sources: Sequence[Sequence[int]], kinds: Sequence[str]) -> str:
    """One node a row, joined to the earlier rows `sources[row]`. `kinds` are CSS classes.

    A node's lane stays taken until its last reader, so no edge runs through another node.
    """
    lanes = _lanes(sources)
    edges, nodes = [], []
    for row, lane in enumerate(lanes):
        x, y = _centre(lane, row)
        for source in sources[row]:
            from_x, from_y = _centre(lanes[source], source)
            bend, middle = y - ROW_HEIGHT, y - ROW_HEIGHT // 2
            edges.append(f"M{from_x} {from_y}V{bend}C{from_x} {middle} {x} {middle} {x} {y}")
        nodes.append(f'<circle class="{kinds[row]}" cx="{x}" cy="{y}" r="5"/>')
    width = _LANE_WIDTH * (max(lanes, default=0) + 2)
    return (
        f'<svg class="graph" width="{width}" height="{ROW_HEIGHT * (len(lanes) + 1)}" role="img" '
        f'aria-label="Layer graph"><path d="{"".join(edges)}"/>{"".join(nodes)}</svg>'
    )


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
