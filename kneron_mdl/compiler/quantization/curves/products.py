"""A product as a difference of two squares: `4ab = (a + b)**2 - (a - b)**2`."""

import numpy as np

from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.quantization.curves.walking import CalibratedWalk, Knowledge, pointwise
from kneron_mdl.compiler.quantization.statistics import Statistics
from kneron_mdl.graph import FloatFinish, Graph, Layer, Operator, Pass, Resample

_LEAST_DEVIATION = 1 / 16  # of the mean; a smaller unit would make huge squares that cancel


class SquaringWalk(CalibratedWalk):
    """Replaces each product with curves. `origins` has the product for each curve's result."""

    def __init__(self, source: Graph, known: Knowledge) -> None:
        super().__init__(source, known)
        self.origins: dict[str, Product] = {}

    def visit(self, layer: Layer) -> str:
        if not isinstance(layer, Product):
            return self.add(layer)
        self.charged, statistics = layer.outputs[0], self.known.statistics
        (a, b), channels = layer.inputs, self.shape(layer.inputs[0])[1]
        # The squares err least when both terms vary alike.
        balance = np.sqrt(_unit(statistics[b]) / _unit(statistics[a]))
        b, mean = self._on_the_plane(layer)
        offsets, parts, differences = mean / (2 * balance), self.chunks(channels, 2), []
        for part in parts:
            operands = [self.channel_range(a, part, f"{layer.name}/part"), b]
            first, second = np.diag(balance[part] / 2), 0.5 / balance[part, None]
            if self.shape(b)[1] > 1:
                operands[1] = self.channel_range(b, part, f"{layer.name}/part")
                second = np.diagflat(second)
            both = self.joined(operands, f"{layer.name}/operands")
            matrix = np.block([[first, second], [first, -second]])
            mix = pointwise(matrix, np.r_[offsets[part], -offsets[part]])
            terms = self.add(self.named(mix, f"{layer.name}/terms", both))
            square = Curve(
                "", (), (), "square", "x", (Operator("", ("x", "x"), ("y",), "Mul"),), {}
            )
            squares = self.add(self.named(square, f"{layer.name}/squares", terms))
            self.origins[squares] = layer
            ones = np.eye(len(first))
            differences.append(pointwise(np.hstack([ones, -ones]), None, squares))
        return self.add_in_chunks(layer, parts, differences)

    def _on_the_plane(self, layer: Product) -> tuple[str, np.ndarray]:
        """The second operand with the first one's rows and columns, and what was taken off it."""
        b, plane = layer.inputs[1], self.shape(layer.inputs[0])[2:]
        if self.shape(b)[2:] == plane:
            return b, np.zeros(1)
        # While it is small, centring it is cheap; a gate often varies little about its mean.
        seen = self.known.statistics[b]
        mean = seen.mean.astype(np.float32)
        centring = Pass("", (), (), FloatFinish(bias=-mean))
        centred = self.add(self.named(centring, f"{layer.name}/centred", b))
        self.known.statistics[centred] = seen.shifted(-mean)
        rows, columns = (
            np.arange(size) % own for size, own in zip(plane, self.shape(b)[2:], strict=True)
        )
        spread = Resample("", (), (), rows, columns)
        return self.add(self.named(spread, f"{layer.name}/spread", centred)), mean


def _unit(seen: Statistics) -> np.ndarray:
    unit = np.maximum(seen.deviation, _LEAST_DEVIATION * np.abs(seen.mean))
    return np.where(unit > 0, unit, unit.max() * 1e-3 or 1)
