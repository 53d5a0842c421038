"""One compiled model, described in the same way for every file generation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Segment:
    """A range of device memory."""

    address: int
    size: int


@dataclass(frozen=True)
class Tensor:
    """A tensor in device memory. A stored `q` stands for `q / (scale * 2**radix)`."""

    name: str
    shape: tuple[int, ...]  # as the NPU sees it: (N, C, H, W) everywhere but in a KNE
    layout: str
    radix: tuple[int, ...]  # one entry, or one for each index of `quantized_axis`
    scale: tuple[float, ...]
    address: int = 0  # absolute, whatever the file's addressing mode
    size: int = 0  # bytes, padding included
    index: int = 0
    quantized_axis: int = 1
    strides: tuple[int, ...] | None = None  # in slots; only a KNE stores them
    data: memoryview | None = field(default=None, repr=False)  # a constant's bytes


@dataclass(frozen=True)
class Constant:
    """A constant operand of a knot: little-endian, row-major elements of a numpy type name."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    data: memoryview = field(repr=False)


@dataclass(frozen=True)
class Knot:
    """A step that runs on the CPU while the NPU waits."""

    name: str
    operator: str
    opcode: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    weights: tuple[Constant, ...] = ()
    op_type: int | None = None  # the number in a legacy setup.bin


@dataclass(frozen=True)
class Model:
    """One compiled network. Its byte fields are views of the file, not copies."""

    id: int
    target: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    segments: Mapping[str, Segment]  # input, output, work, commands, weights, setup
    commands: memoryview = field(repr=False)
    weights: memoryview = field(repr=False)
    cpu_knots: tuple[Knot, ...] = ()
    constants: tuple[Tensor, ...] = ()
    encrypted: bool = False
    name: str = ""
    version: int = 0
