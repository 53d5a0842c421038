"""How the inputs of a dense layer lie on the KL520, which decides how its sums are grouped.

The layer reads plain entries of 16 bytes, and has a weight for every byte. Real streams give it
chnl8, which comes in runs of 64 channels. An input with few channels and long rows, such as a
vector laid out as a picture, is far smaller in seq8, where an entry is 16 columns of a channel.
"""

from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.compiler.targets.kernels import REQUANTISE
from kneron_mdl.compiler.targets.kl520.geometry import ENTRY_BYTES, MAX_SIDE, Format, layout_of
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Dense
from kneron_mdl.npu_sim.steps import Shape, ceil_div

DENSE_BLOCK = 16  # entries
_RUN = 64  # channels
_PICTURE_CHANNELS = 4
_WORTH_SEQ8 = 16384  # bytes of weights; for less, the form of the real streams is kept


@dataclass(frozen=True)
class DenseInput:
    """A tensor in one of the two formats in which a dense layer can read it."""

    shape: Shape
    format: Format = Format.CHNL8

    @classmethod
    def cheapest(cls, shape: Shape, outputs: int) -> "DenseInput":
        """For a new layer. A wider tensor might need a convolution to bring it into seq8."""
        usual, by_rows = cls(shape), cls(shape, Format.SEQ8)
        saved = (usual.entries - by_rows.entries) * ENTRY_BYTES * outputs
        if usual.entries > MAX_SIDE:
            return by_rows if saved > 0 else usual
        return by_rows if shape[0] <= _PICTURE_CHANNELS and saved > _WORTH_SEQ8 else usual

    @classmethod
    def of(cls, layer: Dense, shape: Shape) -> "DenseInput":
        """The one whose entries are the parts of a fixed-point layer."""
        for source in (cls(shape), cls(shape, Format.SEQ8)):
            if layer.part_count == source.entries and _same_groups(layer.parts, source.parts()):
                return source
        raise UnsupportedError(
            f"its parts are not the chip's {cls(shape).entries} entries; {REQUANTISE}"
        )

    @property
    def entries(self) -> int:
        return self.shape[1] * layout_of(self.format, self.shape, True).row_bytes // ENTRY_BYTES

    @property
    def is_column(self) -> bool:
        """Whether it is loaded as one column, as the order of its entries is otherwise unknown."""
        columns = self.shape[2]
        return self.format == Format.SEQ8 or (columns > 1 and self.entries > DENSE_BLOCK * columns)

    def places(self) -> np.ndarray:
        """For each input, the number of its byte in the entries."""
        channels, rows, columns = self.shape
        channel, y, x = np.ogrid[:channels, :rows, :columns]
        if self.format == Format.SEQ8:
            row = ceil_div(columns, ENTRY_BYTES) * ENTRY_BYTES
            return ((y * channels + channel) * row + x).ravel()
        group, quarter = channel // _RUN, channel // ENTRY_BYTES % 4
        if self.is_column:
            entry = ((4 * y + quarter) * ceil_div(channels, _RUN) + group) * columns + x
        else:
            entry = x * (self.entries // columns) + 4 * (group * rows + y) + quarter
        return (entry * ENTRY_BYTES + channel % ENTRY_BYTES).ravel()

    def parts(self) -> np.ndarray:
        """For each input, the number of its entry."""
        return (self.places() // ENTRY_BYTES).astype(np.int32)

    def dealt(self, layer: Dense) -> Dense:
        """The layer with its inputs dealt into these entries."""
        return replace(layer, parts=self.parts(), part_count=self.entries)


def _same_groups(given: np.ndarray | None, parts: np.ndarray) -> bool:
    given = np.zeros_like(parts) if given is None else given
    pairs = np.unique(given.astype(np.int64) * (int(parts.max()) + 1) + parts)
    return len(pairs) == len(np.unique(given)) == len(np.unique(parts))
