"""A legal graph as the chip sees it: operations in modes, on tensors in formats."""

from dataclasses import dataclass, field
from functools import cached_property

from kneron_mdl.compiler.targets.kl520 import geometry
from kneron_mdl.compiler.targets.kl520.geometry import BANK_COLUMNS, Layout, Shape, View, pass_count
from kneron_mdl.compiler.targets.kl520.support import dense_lines, dense_needs_column
from kneron_mdl.graph import Conv, FixedFinish, Layer, MaxPool
from kneron_mdl.graph.layers import Pads
from kneron_mdl.npu_sim.kl520.records import CONV1, CONV3, DENSE, DEPTHWISE, record_size

# Beside the modes of the CONV command: work for the CPU, and a concat or slice, which is no work.
KNOT, WINDOW = -1, -2
_GROUP_SIZES = (16, 8, 4, 2, 1)

Rows = tuple[int, int]  # the first, and the one after the last


@dataclass(eq=False)
class Tensor:
    """A value in one format."""

    name: str
    shape: Shape
    layout: Layout
    readers: int = 0
    never_negative: bool = False
    pinned: bool = False  # needs a buffer of its own even if every reader finds it on the chip
    is_edge: bool = False  # that buffer is the model's input, or among its outputs
    sinks: list[tuple["Tensor", int]] = field(default_factory=list)  # concats, and channels there
    parts: tuple["Tensor", ...] = ()  # of a concat
    parent: "Tensor | None" = None  # of a slice, or of a concat within a larger one
    first_channel: int = 0  # within the parent

    @property
    def rows(self) -> int:
        return self.shape[1]

    @cached_property
    def row_bytes(self) -> int:
        return self.layout.row_bytes

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def owner(self) -> "Tensor":
        """The tensor in whose buffer this one lies."""
        return self.parent or self

    @property
    def sources(self) -> tuple["Tensor", ...]:
        """The results that must be there before this can be read."""
        return self.parts or self.owner.parts or (self.owner,)


@dataclass(eq=False)
class Op:
    """One CONV command, or all the passes of a large kernel."""

    name: str
    mode: int
    layer: Layer | None  # None for a change of format
    inputs: tuple[Tensor, ...]
    output: Tensor
    pool: MaxPool | None = None  # the layer itself, or a 2x2 pool that follows it in one command

    @cached_property
    def finish(self) -> FixedFinish | None:
        return getattr(self.layer, "finish", None)

    @cached_property
    def is_global(self) -> bool:
        """Whether it needs its whole input at once."""
        return self.mode == KNOT or bool(self.finish and self.finish.global_sum)

    @cached_property
    def reads_column(self) -> bool:
        """Whether it loads its input from DRAM as a single column of entries."""
        return self.mode == DENSE and dense_needs_column(self.inputs[0].shape)

    @cached_property
    def kernel(self) -> tuple[int, ...]:
        return self.layer.weights.shape[2:] if isinstance(self.layer, Conv) else (1, 1)

    @cached_property
    def passes(self) -> tuple[int, int]:
        """Along the rows and along the columns."""
        return pass_count(self.kernel[0]), pass_count(self.kernel[1])

    @cached_property
    def in_passes(self) -> bool:
        return self.passes != (1, 1)

    @cached_property
    def window(self) -> tuple[int, int, int]:
        """How the result's rows follow from the input's: kernel, stride and top padding."""
        layer = self.layer
        if isinstance(layer, MaxPool):
            return layer.kernel[0], layer.strides[0], layer.pads[0]
        if not isinstance(layer, Conv):
            return 1, 1, 0
        if self.pool:
            return layer.weights.shape[2] + 1, 2, layer.pads[0]
        return layer.weights.shape[2], layer.strides[0], layer.pads[0]

    @cached_property
    def record_inputs(self) -> int:
        """The input channels of a record, or its bytes in a dense layer."""
        shape = self.inputs[0].shape
        if self.mode == DENSE:
            return geometry.ENTRY_BYTES * dense_lines(shape) * shape[2]
        return 1 if self.mode == DEPTHWISE else shape[0]

    @cached_property
    def weight_bytes(self) -> int:
        if self.layer is None or self.mode < 0:
            return 0
        count = self.output.shape[0] * self.passes[0] * self.passes[1]
        return count * record_size(self.mode, self.record_inputs)

    def band_pads(self, rows: Rows) -> Pads:
        """The layer's padding for the band that makes these rows."""
        if not isinstance(self.layer, Conv | MaxPool):
            return 0, 0, 0, 0
        kernel, stride, top = self.window
        below = (rows[1] - 1) * stride - top + kernel - self.inputs[0].rows
        return max(top - rows[0] * stride, 0), self.layer.pads[1], max(below, 0), self.layer.pads[3]

    def input_view(self, rows: int) -> View:
        source = self.inputs[0]
        if self.reads_column:
            return View(1, source.size // geometry.ENTRY_BYTES)
        return source.layout.compute_view(rows)

    def scratch(self, input_rows: int, rows: Rows, group: int = 1) -> View | None:
        """The area for the partial sums of a band, with `group` output channels at a time."""
        if not isinstance(self.layer, Conv):
            return None
        top, left, bottom, right = self.band_pads(rows)
        height = input_rows + top + bottom + 3 * (self.passes[0] - 1)
        width = self.inputs[0].shape[2] + left + right + 3 * (self.passes[1] - 1)
        return geometry.scratch_view(height, width, 8 if self.mode in (CONV3, CONV1) else 16, group)

    @cached_property
    def group_sizes(self) -> tuple[int, ...]:
        """How many output channels may share the scratch area, the largest number first."""
        channels = self.output.shape[0]
        if not self.in_passes:
            return (1,)
        if self.mode == DEPTHWISE:
            return (channels,)
        return tuple(dict.fromkeys(min(size, channels) for size in _GROUP_SIZES))

    def fits(self, input_rows: int, rows: Rows, group: int) -> bool:
        """Whether one band fits into the banks and into the register fields."""
        made = rows[1] - rows[0]
        if input_rows < 1 or (input_rows > geometry.SEEN_ROWS and not self.is_global):
            return False
        last_group = (self.output.shape[0] - 1) // group * group
        if self.in_passes and last_group * made > geometry.MAX_LINE_OFFSET:
            return False
        scratch = self.scratch(input_rows, rows, group)
        result = self.output.layout.compute_view(made).columns + (scratch.columns if scratch else 0)
        return max(result, self.input_view(input_rows).columns) <= BANK_COLUMNS
