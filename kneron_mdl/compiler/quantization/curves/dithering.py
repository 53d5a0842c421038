"""More than 8 bits for the few channels whose rounding does most harm.

Such a channel is made `n` times, with offsets of a step over `n`. The mean of the rounded copies,
which its readers take, has steps that are `n` times finer.
"""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.quantization.curves.walking import CalibratedWalk, Knowledge
from kneron_mdl.compiler.targets.kernels import ungrouped
from kneron_mdl.compiler.weights import own_finish
from kneron_mdl.graph import Conv, Graph, Layer

_MAX_COPIES = 4


class DitheringWalk(CalibratedWalk):
    """Copies each channel until its rounding adds no more than `enough` noise, where that pays."""

    def __init__(self, source: Graph, known: Knowledge, enough: float) -> None:
        super().__init__(source, known)
        self._enough = enough
        self._copies: dict[str, tuple[str, np.ndarray]] = {}

    def visit(self, layer: Layer) -> str:
        if not isinstance(layer, Conv):
            return self.add(layer)
        if layer.inputs[0] in self._copies:
            self.charged = layer.inputs[0]
            self.refund(layer)
            source, counts = self._copies[layer.inputs[0]]
            layer = replace(_reading_copies(layer, counts), inputs=(source,))
        name = self.add(layer)
        counts = np.ceil(np.sqrt(self.known.rounding_noise(name) / self._enough))
        counts = counts.clip(1, _MAX_COPIES).astype(int)
        if counts.max() > 1 and self._pays(layer, counts):
            self.charged = name
            self.refund(layer)
            copies = self.names.fresh(f"{name}/copies")
            self.add(replace(_making_copies(layer, counts), outputs=(copies,)))
            self._copies[name] = copies, counts
            self.known.statistics[copies] = self.known.statistics[name].of_channels(
                _originals(counts)
            )
            self.known.dither[copies] = np.hstack([(np.arange(n) + 0.5) / n - 0.5 for n in counts])
        return name

    def _pays(self, layer: Conv, counts: np.ndarray) -> bool:
        name = layer.outputs[0]
        readers = [x for x in self.readers(name) if isinstance(x, Conv)]
        if len(readers) < len(self.readers(name)) or name in self.source.outputs:
            return False
        shape = (1, int(counts.sum()), *self.shape(name)[2:])
        extra = self.seconds(_making_copies(layer, counts))
        extra += sum(self.seconds(_reading_copies(x, counts), shape) for x in readers)
        extra -= sum(map(self.seconds, (layer, *readers)))
        return self.known.pays(extra, self.known.rounding_noise(name) @ (1 - 1 / counts**2))


def _originals(counts: np.ndarray) -> np.ndarray:
    """For each copy, its channel."""
    return np.repeat(np.arange(len(counts)), counts)


def _making_copies(layer: Conv, counts: np.ndarray) -> Conv:
    layer, channel = ungrouped(layer), _originals(counts)
    steps = {key: x[channel] for key, x in vars(layer.finish).items() if isinstance(x, np.ndarray)}
    finish = replace(own_finish(layer), **steps)
    return replace(layer, weights=layer.weights[channel], finish=finish)


def _reading_copies(layer: Conv, counts: np.ndarray) -> Conv:
    layer = ungrouped(layer)
    shares = (layer.weights / counts[:, None, None]).astype(np.float32)
    return replace(layer, weights=shares.repeat(counts, axis=1))
