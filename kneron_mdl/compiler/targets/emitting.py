"""From planned chains to a model: what does not depend on the chip's commands."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from kneron_mdl import parser
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.planning import plan
from kneron_mdl.compiler.planning.ops import AnyOp, PlannedTensor
from kneron_mdl.compiler.planning.tiling import Chain, ChainDraft
from kneron_mdl.core.chips import Chip
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Graph

_MAX_SEGMENT_BYTES = 1 << 28


def model_space(chip: Chip) -> int:
    """The bytes of device memory that the firmware's default map has for models."""
    first, end = chip.dram or (0, 1 << 32)
    return end - first


@dataclass(frozen=True)
class InferredUse:
    """A layer, and a form in its commands that the vendor's streams do not prove."""

    layer: str
    form: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.form}"


@dataclass(frozen=True)
class ModelReport:
    """Sizes in bytes, and the DRAM traffic of one inference."""

    id: int
    read_bytes: int
    written_bytes: int
    weight_traffic_bytes: int
    work_bytes: int
    weight_bytes: int
    command_bytes: int
    inferred: tuple[InferredUse, ...]

    @property
    def traffic_bytes(self) -> int:
        """All that one inference moves between DRAM and the NPU."""
        return self.read_bytes + self.written_bytes + self.weight_traffic_bytes


@dataclass(frozen=True)
class Lowered(Generic[AnyOp]):
    """The operations in the order in which they run, and the graph that they amount to."""

    graph: Graph
    ops: tuple[AnyOp, ...]
    input: PlannedTensor[Any]
    outputs: tuple[PlannedTensor[Any], ...]


class Emitter(ABC, Generic[AnyOp]):
    """Writes chains in turn, against the placeholder addresses, and counts what they move."""

    draft: type[ChainDraft[AnyOp]]

    def __init__(self, lowered: Lowered[AnyOp], preference: str) -> None:
        self.lowered = lowered
        self.weights = bytearray()
        self.read_bytes = self.written_bytes = self.fetched_bytes = 0
        self.chains, self.work = plan(lowered.ops, self.draft, preference)
        self._inferred: dict[InferredUse, None] = {}
        chip = self.draft.chip.name
        self._inputs = parser.lay_out([self.described(lowered.input, "4W4C8B")], chip, "input")
        self._outputs = parser.lay_out(map(self.described, lowered.outputs), chip, "output")
        addresses = (tensor.address for tensor in self._inputs + self._outputs)
        self.edges = dict(zip((lowered.input, *lowered.outputs), addresses, strict=True))

    @abstractmethod
    def add(self, chain: Chain[AnyOp]) -> None:
        """Write the commands and the weights of the next chain."""

    @abstractmethod
    def end(self) -> tuple[bytes, Sequence[parser.Knot]]:
        """The whole command stream, and the CPU knots that it stops for."""

    def note(self, op: AnyOp, *forms: str) -> None:
        """Report forms in an operation's commands that no real stream has."""
        self._inferred |= dict.fromkeys(InferredUse(op.name, form) for form in forms)

    def described(
        self, tensor: PlannedTensor[Any], layout: str = "16W1C8B", address: int = 0
    ) -> parser.Tensor:
        """A tensor as setup.bin has it."""
        value = self.lowered.graph.values[tensor.name]
        radix, scale = value.radix[:1] or (0,), value.scale[:1] or (1.0,)
        return parser.Tensor(tensor.name, value.shape, layout, radix, scale, address)

    def build(self, model_id: int, progress: Progress) -> tuple[parser.Model, ModelReport]:
        """Write all chains, and return the model with the report on it."""
        weight_bytes = sum(op.weight_bytes for op in self.lowered.ops)
        if max(self.work.size, weight_bytes) >= _MAX_SEGMENT_BYTES:
            raise UnsupportedError(
                f"model {model_id} needs over 256 MiB for its weights or its tensors"
            )
        for done, chain in enumerate(self.chains, 1):
            self.add(chain)
            progress("Generating code", done, len(self.chains))
        commands, knots = self.end()
        contents = (self.draft.chip.name, commands, self.weights, self._inputs, self._outputs)
        model = parser.new_model(
            *contents, model_id=model_id, work_size=self.work.size, cpu_knots=knots
        )
        traffic = (self.read_bytes, self.written_bytes, self.fetched_bytes)
        sizes = (self.work.size, len(self.weights), len(commands))
        return model, ModelReport(model_id, *traffic, *sizes, tuple(self._inferred))
