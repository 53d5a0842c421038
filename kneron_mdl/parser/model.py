"""One compiled model, described in the same way for every file generation."""

from collections.abc import Iterable, Iterator, Mapping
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

    @property
    def is_outside_dram(self) -> bool:
        """Whether it is a constant of a KNE, which is read where the file has it."""
        return self.segment == "constants"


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
    """A step of a model: "NPU", "CPU", "LOOP" or "NPU_CPU"."""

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
    cores: tuple[Core, ...] = ()  # KNE only, in file order; `commands` are the first to run
    spare_bytes: int = 0  # undeclared memory after the work buffer, which old models may use
    obstacles: tuple[str, ...] = ()  # why it can be listed but not run; see `require_runnable`
    core_order: tuple[int, ...] = ()  # the positions in `cores`, in the order that they run
    run_value: int = 0  # what a KNE says that the driver starts the NPU with
    # The buffer that a KNE puts behind each bank, such as ("RDMA", 2): "input".
    dma_banks: Mapping[tuple[str, int], str] = field(default_factory=dict)

    @property
    def schedule(self) -> tuple[Core, ...]:
        """The steps of a run, in order. A model without `cores` is one stream and its knots."""
        if self.cores:
            return tuple(self.cores[at] for at in self.core_order or range(len(self.cores)))
        return (Core(0, "NPU", (), self.commands, self.weights, self.cpu_knots),)


def all_cores(cores: Iterable[Core]) -> Iterator[Core]:
    """The cores in file order, each followed by those nested in it."""
    for core in cores:
        yield core
        yield from all_cores(core.cores)
