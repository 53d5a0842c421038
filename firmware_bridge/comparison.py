"""Where two sets of tensors differ, and by how much."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.files import PathLike
from kneron_mdl.core.errors import InputError

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class TensorDifference:
    """One pair of tensors. `problem` says why their values could not be compared."""

    name: str
    size: int = 0
    differing: int = 0
    largest: float = 0.0
    mean: float = 0.0  # of the absolute differences, over all elements
    first_index: tuple[int, ...] | None = None
    first_values: tuple[float, float] | None = None
    problem: str | None = None

    @property
    def equal(self) -> bool:
        """Whether they could be compared, and no value differs."""
        return not self.differing and self.problem is None


def compare_tensors(
    first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray], tolerance: float = 0.0
) -> list[TensorDifference]:
    """One entry for each name, in order. Differences up to `tolerance` are not counted."""
    return [
        _compare(name, first[name], second[name], tolerance)
        if name in first and name in second
        else TensorDifference(name, problem=f"only in the {'first' if name in first else 'second'}")
        for name in {**first, **second}
    ]


def _compare(name: str, a: np.ndarray, b: np.ndarray, tolerance: float) -> TensorDifference:
    if a.shape != b.shape:
        return TensorDifference(name, problem=f"the shapes are {a.shape} and {b.shape}")
    if (a.dtype.kind == "f") != (b.dtype.kind == "f"):
        problem = f"one is {a.dtype} and one {b.dtype}; save both with --raw, or neither"
        return TensorDifference(name, problem=problem)
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    differing, largest, total, first = 0, 0.0, 0.0, None
    for start in range(0, a.size, _BLOCK_ELEMENTS):
        block = slice(start, start + _BLOCK_ELEMENTS)
        gaps = _gaps(flat_a[block], flat_b[block])
        wrong = np.flatnonzero(gaps > tolerance)
        if first is None and wrong.size:
            first = start + int(wrong[0])
        differing += wrong.size
        largest, total = max(largest, float(gaps.max())), total + float(gaps.sum())
    mean = total / max(a.size, 1)
    if first is None:
        return TensorDifference(name, a.size, 0, largest, mean)
    index = tuple(map(int, np.unravel_index(first, a.shape)))
    values = flat_a[first].item(), flat_b[first].item()
    return TensorDifference(name, a.size, differing, largest, mean, index, values)


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Absolute differences. NaN equals NaN, and is infinitely far from any number."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(a.astype(np.float64) - b)
    if a.dtype.kind != "f":
        return np.where(a == b, 0.0, np.maximum(gaps, 1.0))  # float64 blurs large integers
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def read_result(path: PathLike) -> dict[str, np.ndarray]:
    """A .npy file, or every one in a folder and its subfolders, in the order of their numbers."""
    path = Path(path)
    if not path.is_dir():
        return {"output_0": dram_formats.read_array(path)}
    files = {
        file.relative_to(path).with_suffix("").as_posix(): file for file in path.rglob("*.npy")
    }
    if not files:
        raise InputError(f"the folder {path} holds no .npy files; `run --out` writes them")
    return {name: dram_formats.read_array(files[name]) for name in sorted(files, key=_by_numbers)}


def _by_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
