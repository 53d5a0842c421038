"""One compiled model, described in the same way for every file generation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Segment:
    """A range of device memory."""

    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size

    def overlaps(self, other: "Segment") -> bool:
        return max(self.address, other.address) < min(self.end, other.end)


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
    segment: str = ""  # the key in `Model.segments` of the buffer that holds it, if known
    onnx_shape: tuple[int, ...] | None = None  # in the source network; None if not stored
    onnx_to_npu_axes: tuple[int, ...] | None = None
    scale_type: str = "float32"  # how a KNE stores `scale`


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
    options_type: str = ""  # the table that `options` came from, such as "SoftmaxOptions"
    operand_order: tuple[str, ...] = ()  # KNE: "input" or "weight" for each ONNX operand
    direct_fp: bool = False


@dataclass(frozen=True)
class Core:
    """A step of a KNE model: "NPU", "CPU", "LOOP" or "NPU_CPU"."""

    id: int
    kind: str
    dependencies: tuple[int, ...]
    commands: memoryview = field(repr=False)
    weights: memoryview = field(repr=False)
    knots: tuple[Knot, ...] = ()
    cores: tuple["Core", ...] = ()
    max_trip_count: int = 0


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
    generation: str = "legacy"  # of the description: "legacy", "flatbuffers" or "kne"
    addressing: str = "absolute"  # or "relative", as the file stores it
    encryption: str = "none"  # or "efuse", "customer key", "unknown"
    version_text: str = ""  # the NEF's label; "" if it has none
    schema_version: tuple[int, ...] | None = None  # None if not stored in full
    file_schema_version: tuple[int, ...] = (0, 0, 0)  # a second number, of unknown meaning
    setup: memoryview = field(default=memoryview(b""), repr=False)
    cores: tuple[Core, ...] = ()  # KNE only; `commands` and `weights` are the first NPU core's
    spare_bytes: int = 0  # undeclared memory after the work buffer, which old models may use
    obstacles: tuple[str, ...] = ()  # why it can be listed but not run; see `require_runnable`
