"""Small generated models, each of which asks a board about one part of the code generator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FloatFinish,
    Graph,
    Layer,
    MaxPool,
    Pass,
    Resample,
    Slice,
    Value,
    build_graph,
    infer_value,
)
from kneron_mdl.parser import Model

_SLOPE = 0.1


@dataclass(frozen=True)
class BoardTest:
    """One question to a board. What `compile` writes by default relies on those `needed`."""

    subject: str
    graph: Graph  # in float, or in fixed point
    needed: bool = True
    preference: str = "performance"
    changed: Callable[[Model], Model] | None = None  # into a mode that the generator never writes


class Sketch:
    """A float network with seeded random weights, on the input `x`."""

    def __init__(self, channels: int, rows: int, columns: int) -> None:
        self._random = np.random.default_rng(0)
        self._values = {"x": Value((1, channels, rows, columns))}
        self._layers: list[Layer] = []

    def graph(self, *outputs: str) -> Graph:
        """The network with these outputs."""
        return build_graph({"x": self._values["x"]}, self._layers, outputs)

    def conv(
        self,
        x: str,
        outputs: int,
        kernel: int | tuple[int, int] = 3,
        stride: int | tuple[int, int] = 1,
        *,
        groups: int = 1,
        pad: int | None = None,
        activation: str | None = "relu",
    ) -> str:
        """Unless `pad` is given, it keeps the size. `activation` may also be "leaky"."""
        rows, columns = np.broadcast_to(kernel, 2).tolist()
        weights = self._weights(outputs, self._values[x].shape[1] // groups, rows, columns)
        pads = (rows // 2, columns // 2) * 2 if pad is None else (pad,) * 4
        strides = tuple(np.broadcast_to(stride, 2).tolist())
        return self._put(
            Conv, [x], weights, self._finish(outputs, activation), strides, pads, groups
        )

    def dense(self, x: str, outputs: int) -> str:
        """Without an activation."""
        weights = self._weights(outputs, int(np.prod(self._values[x].shape)))
        return self._put(Dense, [x], weights, self._finish(outputs, None))

    def add(self, a: str, b: str) -> str:
        """With a ReLU."""
        return self._put(Add, [a, b], FloatFinish(low=np.zeros(self._values[a].shape[1], "f4")))

    def average(self, x: str) -> str:
        """Over all rows and columns."""
        return self._put(Pass, [x], FloatFinish(global_average=True))

    def pool(self, x: str, size: int, stride: int, pads: tuple[int, ...] = (0, 0, 0, 0)) -> str:
        """The maximum of each square."""
        return self._put(MaxPool, [x], (size, size), (stride, stride), pads)

    def doubled(self, x: str) -> str:
        """Nearest upsampling by 2."""
        return self._put(Resample, [x], *(np.arange(2 * n) // 2 for n in self._values[x].shape[2:]))

    def concat(self, *parts: str) -> str:
        """Along the channels."""
        return self._put(Concat, list(parts))

    def slice(self, x: str, start: int, stop: int) -> str:
        """Of the channels."""
        return self._put(Slice, [x], start, stop)

    def _weights(self, *shape: int) -> np.ndarray:
        return self._random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    def _finish(self, channels: int, activation: str | None) -> FloatFinish:
        return FloatFinish(
            bias=self._random.uniform(-0.1, 0.2, channels).astype(np.float32),
            slope=np.full(channels, _SLOPE, np.float32) if activation == "leaky" else None,
            low=np.zeros(channels, np.float32) if activation == "relu" else None,
        )

    def _put(self, kind: Callable[..., Layer], inputs: list[str], *fields: Any) -> str:
        name = f"layer_{len(self._layers)}"
        self._layers.append(kind(name, tuple(inputs), (name,), *fields))
        self._values[name] = infer_value(self._layers[-1], [self._values[x] for x in inputs])
        return name
