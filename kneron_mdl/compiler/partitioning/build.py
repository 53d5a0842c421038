"""A partitioned and compiled source model, and its options: plain data for the cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.targets import DEFAULT_TARGET, TARGETS
from kneron_mdl.graph import Graph


class Device(NamedTuple):
    """Somewhere that a region can run."""

    name: str
    chip: str | None = None  # None if any chip will do
    is_board: bool = False  # it holds one region, as a NEF


HOST = Device("cpu")


@dataclass(frozen=True)
class BuildOptions:
    """With the model and its calibration data, these are the key of a cached build."""

    devices: tuple[Device, ...]  # in order of preference; the host always comes last
    placement: Mapping[str, Device] = field(default_factory=dict)  # by node name or operator type
    host_fallback: bool = True
    preference: str = "performance"
    quantization: Quantization = field(default_factory=Quantization)

    @property
    def target(self) -> str:
        """The chip to compile for: that of the first device that names one."""
        chips = (device.chip for device in (*self.devices, *self.placement.values()))
        return next((chip for chip in chips if chip in TARGETS), DEFAULT_TARGET)

    def devices_for(self, *keys: str) -> tuple[Device, ...]:
        """The devices for a node in order of preference, given its name and then its types."""
        placed = [self.placement[key] for key in keys if key in self.placement]
        return (*placed[:1], *self.devices)

    def chip_refusal(self, device: Device) -> str | None:
        """Why the device's chip cannot take a region; None if it can."""
        if device.chip in (None, self.target):
            return None
        if device.chip in TARGETS:
            return f"this model is compiled for the {self.target}"
        return f"source models compile only for the {' and the '.join(TARGETS)}"


@dataclass(frozen=True)
class SourceTensor:
    """An input or output as the source model has it. An unknown dimension is -1."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str | None  # "NCHW" or "NHWC" for four dimensions


SourceTensors = tuple[tuple[SourceTensor, ...], tuple[SourceTensor, ...]]  # inputs, outputs


@dataclass(frozen=True)
class StageLayer:
    """One layer, for the plan. `reason` says why it is not on its first choice of device."""

    name: str
    op_type: str
    reason: str = ""
    is_knot: bool = False


@dataclass(frozen=True)
class Stage:
    """One region: float layers on the CPU; elsewhere a NEF, or else fixed-point layers."""

    device: str
    layers: tuple[StageLayer, ...]
    # With a `nef`, only the names of the inputs and outputs, and the values of those outputs that
    # have a scale for each channel, which the NEF cannot state.
    graph: Graph
    nef: bytes | None = None
    lifted: Graph | None = None  # of the NEF: lifting would be most of the time of a cache hit


@dataclass(frozen=True)
class Build:
    """A whole model: its stages, in running order."""

    inputs: tuple[SourceTensor, ...]
    outputs: tuple[SourceTensor, ...]
    stages: tuple[Stage, ...]
    edges: Graph  # without layers: the names, and any outputs that are constants
    warning: str | None = None  # for everyone who opens it
