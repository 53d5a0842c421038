"""What the compiler needs to know about a chip, and what code generation gives back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kneron_mdl import parser
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.planning import PREFERENCES
from kneron_mdl.compiler.support import HostOperator, Verdict, float_finish, is_upsample, lacking
from kneron_mdl.compiler.targets.board_tests import BoardTest
from kneron_mdl.compiler.targets.emitting import Emitter, ModelReport, model_space
from kneron_mdl.compiler.targets.restating import MAX_INPUT_CHANNELS
from kneron_mdl.core.chips import Chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Graph, Layer, Operator
from kneron_mdl.npu_sim.steps import Shape


@dataclass(frozen=True)
class NumberFormat:
    """The values that the quantiser may give to the fields of a `FixedFinish`."""

    sum_shifts: tuple[int, ...]
    max_sum_gain: int  # of the left shift that follows the last block
    bias_before_gain: bool  # that shift is a negative `bias_shift`, and `sum_gain` is 0
    max_gain: int  # of the left shift that follows an activation
    slope_shift: int  # a slope is an int16 over this power of two
    rescale_shifts: tuple[int, ...]  # of `scale`; none if the chip has no such step
    max_average_shift: int | None  # of `global_sum`; None if the chip has no such step
    clamps: bool  # whether there is `high`, one for a layer; otherwise only saturation limits
    add_saturates: bool  # `Add.saturate`
    total_shifts: tuple[int, ...] = (0,)  # of a global sum before its multiplier, ascending


@dataclass(frozen=True)
class Compiled:
    """A NEF. `dram_bytes` is all the device memory that it needs, buffers included."""

    nef: bytes
    reports: tuple[ModelReport, ...]
    dram_bytes: int


def check_preference(preference: str) -> None:
    """Raise unless the planner knows this preference."""
    if preference not in PREFERENCES:
        raise InputError(f"unknown preference {preference!r}; choose from {', '.join(PREFERENCES)}")


class Target(ABC):
    """A chip as the compiler's passes see it. They ask this, and never test a chip's name."""

    chip: Chip
    numbers: NumberFormat
    max_kernel: int  # rows or columns of a convolution
    max_pad: int  # of a convolution
    strides: tuple[int, ...]  # of a convolution
    max_average: int  # the values of one channel in a global average
    max_channels: int  # of any tensor
    max_input_channels = MAX_INPUT_CHANNELS

    def __init__(self, inferred_modes: bool = False) -> None:
        """`inferred_modes` allows modes that no real stream has, where they are quicker."""
        self.inferred_modes = inferred_modes

    @property
    def name(self) -> str:
        """The chip's name, for messages and file headers."""
        return self.chip.name

    @abstractmethod
    def refusal(
        self, layer: Layer, sources: Sequence[tuple[int, ...]], result: tuple[int, ...]
    ) -> str | None:
        """Why the chip cannot run a layer with these input and output shapes; None if it can."""

    @abstractmethod
    def method(self, layer: Layer) -> tuple[str, str]:
        """Where ("npu" or "knot") and how a layer runs that `refusal` has let through."""

    @abstractmethod
    def fit(self, layer: Layer, input_shape: Sequence[int]) -> Layer:
        """A float layer with the chip's blocks, passes and parts, ready to be quantised.

        The chip rounds a sum after each block, so this grouping is part of the layer's value.
        """

    @abstractmethod
    def dense_cost(self, shape: Shape) -> tuple[int, ...]:
        """What a large dense layer on a picture of this shape costs, as a key to sort by."""

    @abstractmethod
    def emitter(self, graph: Graph, preference: str) -> Emitter[Any]:
        """A fixed-point graph, lowered and planned, and ready to be written."""

    @abstractmethod
    def board_tests(self) -> Iterator[BoardTest]:
        """Small models that together have every inferred form, the plainest first."""

    def generate(
        self,
        graphs: Mapping[int, Graph],
        preference: str = "performance",
        *,
        version: int = 0,
        progress: Progress | None = None,
    ) -> Compiled:
        """Compile fixed-point graphs, given by model id, into one NEF.

        `preference` is "performance" (least time on the chip), "memory" (least device memory) or
        "compile-time". It never changes a result.
        """
        check_preference(preference)
        built = [
            self.emitter(graph, preference).build(key, progress or silent)
            for key, graph in graphs.items()
        ]
        nef = parser.build_nef([replace(model, version=version) for model, _ in built])
        models, space = parser.load(nef, verify=False).models, model_space(self.chip)
        needed = models[-1].segments["setup"].end - min(x.segments["input"].address for x in models)
        if needed > space:
            warn(
                f"the file needs {needed / 2**20:.1f} MiB of device memory, and the {self.name} "
                f"firmware's default memory map has {space // 2**20} MiB for models; it "
                "runs in the simulator, but a board needs firmware with a larger model space"
                + ("" if preference == "memory" else "; --preference memory may save enough")
            )
        for model, _ in built:
            if 0 < self.chip.max_tensors < len(model.inputs) + len(model.outputs):
                warn(
                    f"model {model.id} has {len(model.outputs)} outputs, and the {self.name} "
                    f"firmware takes {self.chip.max_tensors} inputs and outputs together; it runs "
                    "in the simulator, but for a board join some outputs with a Concat"
                )
        return Compiled(nef, tuple(report for _, report in built), needed)

    def takes_inputs(self, graph: Graph) -> bool:
        """Whether a NEF for this chip can describe the graph's inputs."""
        shapes = [graph.values[name].shape for name in graph.inputs]
        return len(shapes) == 1 and shapes[0][1] <= self.max_input_channels

    def picture_shape(self, count: int) -> Shape:
        """The picture as which a vector of `count` values costs a dense layer the least."""
        shapes = (
            (channels, rows, count // channels // rows)
            for channels in range(1, self.max_input_channels + 1)
            for rows in range(1, count // channels + 1)
            if count % (channels * rows) == 0
        )
        return min(shapes, key=lambda shape: (self.dense_cost(shape), max(shape), shape[1]))

    def average_refusal(self, layer: Layer, sources: Sequence[tuple[int, ...]]) -> str | None:
        """Why a source model's global average must go in stages.

        No part of `refusal`, so that a compiled model with a longer one can be fine-tuned.
        """
        finish = float_finish(layer)
        count = math.prod(layer.result_shape(sources)[1:]) if finish and finish.pools else 0
        if count > self.max_average:
            return f"it averages {count} values; the NPU's limit is {self.max_average}"
        return None

    def judge(self, layer: Layer, graph: Graph) -> Verdict:
        """Where one layer of a graph runs on this chip, and why."""
        op_type = layer.kind
        if isinstance(layer, Curve | Product):
            return Verdict(layer.name, op_type, "npu", "ramps, which the quantiser fits")
        if isinstance(layer, HostOperator):
            return Verdict(layer.name, op_type, "host", layer.reason)
        if isinstance(layer, Operator) and not is_upsample(layer):
            return Verdict(layer.name, op_type, "host", lacking(op_type))
        sources = [graph.values[name].shape for name in layer.inputs]
        if reason := self.refusal(layer, sources, graph.values[layer.outputs[0]].shape):
            return Verdict(layer.name, op_type, "host", reason)
        return Verdict(layer.name, op_type, *self.method(layer))

    def check(self, graph: Graph) -> list[Verdict]:
        """One verdict for each layer."""
        return [self.judge(layer, graph) for layer in graph.layers]
