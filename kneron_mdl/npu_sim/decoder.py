"""What the chips' decoders share: the walk over a stream, and the notes taken on the way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph import Conv, Dense, FixedFinish, MaxPool, Pass
from kneron_mdl.graph.layers import Pads
from kneron_mdl.graph.shapes import window_counts
from kneron_mdl.npu_sim.isa import Command, execution_order
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import ENTRY, Compute, Shape, Step, Stop
from kneron_mdl.parser.model import Model

# Far above what fits into on-chip memory, even where stride or pooling shrinks the result.
_MAX_SUMS = 1 << 25


@dataclass(frozen=True)
class Use:
    """A place where a stream uses a feature: the layer's position and the command's offset."""

    layer: int
    offset: int


class LayerOutline(NamedTuple):
    """What a layer's commands say about it, even where their meaning is not known."""

    kind: str
    inputs: int  # channels
    outputs: int
    offset: int  # of its first command
    stages: tuple[str, ...] = ()


class Setup:
    """What commands share that differ only in their addresses and weights, as a layer's tiles do.

    Whatever follows from the other registers is checked and worked out for the first of them.
    """

    def __init__(self) -> None:
        self.notes: list[tuple[dict[str, list[Use]], str]] = []
        self.shapes: dict[int, tuple[Shape, Shape]] = {}  # of each core's sums and result


@dataclass
class DecodedStream:
    """A decoded stream. Its steps are complete only if no feature is `missing`."""

    steps: list[Step] = field(default_factory=list)
    missing: dict[str, list[Use]] = field(default_factory=dict)
    unconfirmed: dict[str, list[Use]] = field(default_factory=dict)
    inferred: set[str] = field(default_factory=set)  # those of `unconfirmed` that no file shows
    outline: list[LayerOutline] = field(default_factory=list)  # by `Use.layer`, on some chips


class Decoder(ABC):
    """Turns commands into steps. After an unknown feature it only looks for further ones.

    Each chip's folder has a module `decoder`, which names its subclass `DECODER`.
    """

    evidence: ClassVar[str]  # how the chip's results are known: "board" or "spec"
    open_rules: ClassVar[tuple[str, ...]]  # the fields of `Rules` that bear on them
    works_in_bands = True  # its tiles are whole rows; otherwise lifting follows each element

    def __init__(self, model: Model, rules: Rules) -> None:
        self.model = model
        self.rules = rules
        self.decoded = DecodedStream()
        self.layer = 0
        self.command: Command
        self._partial: dict[int, Shape | None] = {}  # by core
        self.setup: Setup  # of the latest command that went through `check_setup`
        self._setups: dict[Hashable, Setup] = {}
        self._noted: list[tuple[dict[str, list[Use]], str]] = []

    @abstractmethod
    def check(self, command: Command) -> None:
        """Note every field value whose meaning is unknown."""

    @abstractmethod
    def translate(self, command: Command) -> Step | None:
        """The step for a command that `check` has passed."""

    @abstractmethod
    def ends_model(self, command: Command, following: Command | None) -> bool:
        """Whether this interrupt is the end, rather than a stop for a knot."""

    @abstractmethod
    def ends_layer(self, command: Command) -> bool: ...

    def decode(self, earlier: DecodedStream | None = None) -> DecodedStream:
        """The model's stream, after the steps of its `earlier` cores."""
        self.decoded = earlier or self.decoded
        first_step = len(self.decoded.steps)
        commands = execution_order(self.model.target, self.model.commands)
        following = next(commands, None)
        while following:
            self.command, following = following, next(commands, None)
            if self.command.name == "?":
                self.unknown(self.command.isa.describe_unknown(self.command.arguments["bits"]))
            elif self.command.name in ("DO", "LOOP"):
                self.unknown("nested loops, or loops of another form")
            elif self.command.name == "INTR":
                if self.ends_model(self.command, following):
                    self._check_stops(self.decoded.steps[first_step:])
                    return self.decoded
                self.unconfirmed("a stop for a CPU knot")
                self.decoded.steps.append(Stop(self.command.offset))
                if following and following.name == "SYNC":
                    following = next(commands, None)
            elif self.command.name == "SYNC":
                self.unknown("waiting for the CPU without a stop", self.command.arguments["wfc"])
            else:
                self._decode_work(self.command)
        if not self.decoded.missing:
            raise FormatError(f"model {self.model.id}: the commands stop without an end command")
        return self.decoded

    def _decode_work(self, command: Command) -> None:
        self.check(command)
        if not self.decoded.missing and (step := self.translate(command)):
            self.decoded.steps.append(step)
        self.layer += self.ends_layer(command)

    def _check_stops(self, steps: list[Step]) -> None:
        stops = sum(isinstance(step, Stop) for step in steps)
        knots = len(self.model.cpu_knots)
        if stops < knots:
            self.unknown(f"{knots} CPU knots sharing {stops} stops of the NPU")
        elif stops > knots and not self.decoded.missing:
            raise self.damaged(f"the stream stops {stops} times for {knots} CPU knots")

    def check_setup(self, key: Hashable, check: Callable[["Decoder", Command], None]) -> None:
        """Run `check` for the first command with this key; the others get the same notes."""
        if setup := self._setups.get(key):
            for notes, what in setup.notes:
                self._note(notes, what)
        else:
            setup = self._setups[key] = Setup()
            self._noted.clear()
            check(self, self.command)
            setup.notes += self._noted
        self.setup = setup

    def unknown(self, feature: str, when: object = True) -> None:
        if when:
            self._note(self.decoded.missing, feature)

    def unconfirmed(self, behaviour: str, when: object = True) -> None:
        if when:
            self._note(self.decoded.unconfirmed, behaviour)

    def inferred(self, mode: str, when: object = True) -> None:
        """Note a mode that no real file uses. It runs, with a warning."""
        if when:
            self.unconfirmed(mode)
            self.decoded.inferred.add(mode)

    def _note(self, notes: dict[str, list[Use]], what: str) -> None:
        self._noted.append((notes, what))
        uses = notes.setdefault(what, [])
        if not uses or uses[-1].layer != self.layer:
            uses.append(Use(self.layer, self.command.offset))

    def expect_zero(self, fields: Iterable[str]) -> None:
        for name in fields:
            if value := self.command[name]:
                self.unknown(f"{name} = {value}")

    def expect(self, name: str, *known: int, names: Mapping[int, str] | None = None) -> bool:
        """Whether a field has a known value. `names` says what the others are called."""
        value = self.command[name]
        if value not in known:
            meaning = f" ({names[value]})" if names and value in names else ""
            self.unknown(f"{name} = {value}{meaning}")
        return value in known

    def check_alignment(self, address: int) -> None:
        self.unknown("a buffer whose address is no multiple of 16", address % ENTRY)

    @property
    def place(self) -> str:
        return f"model {self.model.id}, {self.command.name} at {self.command.offset:#x}"

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self.place}: {problem}")

    def naming_the_place(self) -> "_NamingThePlace":
        """Put the command in front of the message of damage that is found meanwhile."""
        return _NamingThePlace(self)

    def weight_range(self, start: int, size: int) -> np.ndarray:
        """Bytes of the weights, counted from their start."""
        if start < 0 or start + size > len(self.model.weights):
            raise self.damaged(
                f"it fetches bytes {start:#x} to {start + size:#x} of the weights, "
                f"which end at {len(self.model.weights):#x}"
            )
        return np.frombuffer(self.model.weights, np.uint8)[start : start + size]

    def result_shape(self, step: Compute) -> Shape:
        """The shape that a step stores, after checking that its stages fit each other."""
        return self._shapes(step)[1]

    def setup_result_shape(self, step: Compute) -> Shape:
        """The same for a step of `setup`."""
        if shapes := self.setup.shapes.get(step.core):
            self._pass_on_sums(step, shapes[0])
        else:
            shapes = self.setup.shapes[step.core] = self._shapes(step)
        return shapes[1]

    def _pass_on_sums(self, step: Compute, sums: Shape) -> None:
        if step.resumes and (left := self._partial.get(step.core)) != sums:
            raise self.damaged(f"it resumes sums of shape {sums}, but {left} were left")
        if step.unit == "CONV":
            self._partial[step.core] = None if step.finishes else sums

    def _shapes(self, step: Compute) -> tuple[Shape, Shape]:
        layer, finish = step.layer, step.finish
        channels, size = len(finish.bias), _cut(step.operands[0].shape[1:], step.crop)
        if step.resample:
            size = len(step.resample.rows), len(step.resample.columns)
        if isinstance(layer, Conv):
            size = window_counts(size, layer.kernel, layer.strides, layer.pads)
        sums = (channels, size[0], size[1])
        if min(sums) < 1 or channels * size[0] * size[1] > _MAX_SUMS:
            raise self.damaged(f"its sums would have the shape {sums}")
        self._pass_on_sums(step, sums)
        size = _cut(size, step.keep)
        if step.pool:
            size = window_counts(size, step.pool.kernel, step.pool.strides, step.pool.pads)
        if min(size) < 1:
            raise self.damaged(f"nothing is left of its sums of shape {sums}")
        if finish.global_sum or isinstance(layer, Dense):
            return sums, (channels, 1, 1)
        return sums, (channels, size[0], size[1])


class _NamingThePlace:
    """Entered for most commands, where `contextmanager` would take four times as long."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, FormatError):
            raise self._decoder.damaged(str(error)) from None


def _cut(size: tuple[int, ...], cuts: tuple[slice, slice]) -> tuple[int, ...]:
    return len(range(size[0])[cuts[0]]), len(range(size[1])[cuts[1]])


@lru_cache(maxsize=64)
def copy_layer(channels: int, bits: int = 8) -> Pass:
    """A layer that leaves values of that many bits as they are. It is shared, so read-only."""
    finish = replace(FixedFinish.neutral(channels), bits=bits)
    finish.bias.flags.writeable = False
    return Pass("", (), (), finish)


def max_pool(size: int, stride: int, pads: Pads, rules: Rules) -> MaxPool:
    """A square max pool, whose padding follows `rules`."""
    zero = rules.pool_padding == "zero"
    return MaxPool("", (), (), (size, size), (stride, stride), pads, zero_padding=zero)


def pads_of(command: Command, prefix: str) -> Pads:
    """The padding in the fields `t`, `l`, `b` and `r` behind a prefix."""
    top, left, bottom, right = command.read(_pad_fields(prefix))
    return top, left, bottom, right


@cache
def _pad_fields(prefix: str) -> tuple[str, ...]:
    return tuple(prefix + side for side in "tlbr")
