"""A source model once it is partitioned and compiled: plain data, which the cache can hold."""

from dataclasses import dataclass

from kneron_mdl.graph import Graph
from kneron_mdl.runtime.tensor_info import TensorInfo


@dataclass(frozen=True)
class Step:
    """One layer, for the plan. `reason` says why it is not on its first choice of device."""

    name: str
    op_type: str
    reason: str = ""
    is_knot: bool = False


@dataclass(frozen=True)
class Stage:
    """One region: float layers on the CPU; elsewhere a NEF, or else fixed-point layers."""

    device: str
    steps: tuple[Step, ...]
    graph: Graph  # only the names of the inputs and outputs where there is a `nef`
    nef: bytes | None = None
    lifted: Graph | None = None  # of the NEF: lifting would be most of the time of a cache hit


@dataclass(frozen=True)
class Build:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    stages: tuple[Stage, ...]
    edges: Graph  # without layers: the names, and any outputs that are constants
