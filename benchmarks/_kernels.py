"""The hot kernels alone, in multiply-accumulates a cycle."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from _timing import best_times

from kneron_mdl.engines import Engine
from kneron_mdl.graph import (
    Conv,
    FixedFinish,
    Graph,
    Pass,
    Value,
    build_graph,
    multiply_accumulates,
)
from kneron_mdl.native.library import instruction_sets

# A multiplication takes three cycles on every x86 processor with AVX2, and each waits for the last.
CLOCK_SOURCE = """
long chain(long x) { for (int i = 0; i < 100000; i++) { x *= x; __asm__("" : "+r"(x)); } return x; }
"""
CLOCK_CYCLES = 300_000

# Weights' shape, groups, block of channels, rows and columns, and whether the input is signed.
LAYERS = {
    "3x3, rounded after 8 channels": ((128, 128, 3, 3), 1, 8, 28, False),
    "3x3, rounded after 16 channels": ((128, 128, 3, 3), 1, 16, 28, False),
    "1x1, rounded after 64 channels": ((128, 512, 1, 1), 1, 64, 28, False),
    "1x1, rounded after 16 channels": ((128, 512, 1, 1), 1, 16, 28, False),
    "1x1 from 96 signed channels": ((576, 96, 1, 1), 1, 64, 14, True),
    "3x3 depthwise": ((384, 1, 3, 3), 384, None, 28, False),
    "5x5 depthwise": ((384, 1, 5, 5), 384, None, 28, False),
}


def _clock() -> Callable[[], object]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clock.so")
        command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-xc", "-", "-o", path]
        subprocess.run(command, input=CLOCK_SOURCE, text=True, check=True)
        library = ctypes.CDLL(path)
    return lambda: library.chain(3)


def _graph(
    shape: tuple[int, ...], groups: int, block: int | None, size: int, signed: bool
) -> Graph:
    """A layer with bell-shaped weights, after one that only tells the engine its input's range."""
    weights = np.random.default_rng(0).normal(0, 25, shape).clip(-127, 127).astype(np.int8)
    before, finish = FixedFinish.neutral(shape[1] * groups), FixedFinish.neutral(shape[0])
    finish = replace(finish, sum_shift=finish.bias + 4, low=finish.bias)
    pads = (shape[2] // 2,) * 4
    layers = [
        Pass("a", ("x",), ("a",), before if signed else replace(before, low=before.bias)),
        Conv("y", ("a",), ("y",), weights, finish, (1, 1), pads, groups, block),
        Pass("z", ("y",), ("z",), finish),
    ]
    return build_graph({"x": Value((1, shape[1] * groups, size, size), "int8")}, layers, ["y", "z"])


def print_kernels(names: list[str], open_native: Callable[[Graph, str], Engine]) -> None:
    """Padding, rounding and storing are included."""
    clock = _clock()
    print(f"| Multiply-accumulates a cycle | {' | '.join(names)} |\n|{'---|' * (1 + len(names))}")
    for title, settings in LAYERS.items():
        graph, rates = _graph(*settings), []
        x = np.random.default_rng(0).integers(-128, 128, graph.values["x"].shape, np.int8)
        for name in names:
            seconds = open_native(graph, name).profile([x], repeats=40)[1]
            cycles = seconds / best_times({"clock": clock})["clock"] * CLOCK_CYCLES
            rates.append(f"{multiply_accumulates(graph, graph.layers[1]) / cycles:.0f}")
        print(f"| {title} | {' | '.join(rates)} |")
    # Two multipliers take four products a lane. Without VNNI, every fifth instruction only widens.
    sets = [instruction_sets()[name] for name in names]
    limits = [8 * each.lanes * (4 / 5 if each.saturating_bytes else 1) for each in sets]
    print(f"| The limit of two multipliers | {' | '.join(f'{x:.0f}' for x in limits)} |\n")
