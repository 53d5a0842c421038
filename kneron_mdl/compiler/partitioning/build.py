"""A source model once it is partitioned and compiled: plain data, which the cache can hold."""

from dataclasses import dataclass

from kneron_mdl.graph import Graph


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
    graph: Graph  # only the names of the inputs and outputs where there is a `nef`
    nef: bytes | None = None
    lifted: Graph | None = None  # of the NEF: lifting would be most of the time of a cache hit


@dataclass(frozen=True)
class Build:
    """A whole model: its stages, in running order."""

    inputs: tuple[SourceTensor, ...]
    outputs: tuple[SourceTensor, ...]
    stages: tuple[Stage, ...]
    edges: Graph  # without layers: the names, and any outputs that are constants
