"""The passes that make one tile: what their weights say, and where their kernel reads."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Conv, FixedFinish, Layer, MaxPool, Pass
from kneron_mdl.graph.shapes import window_counts
from kneron_mdl.npu_sim.lifting.channels import channel_arrays, outline, per_channel
from kneron_mdl.npu_sim.lifting.grids import Tap
from kneron_mdl.npu_sim.lifting.nodes import NotLiftable, same
from kneron_mdl.npu_sim.lifting.operands import NOWHERE, find_kernel
from kneron_mdl.npu_sim.steps import Compute

_UNPADDED = (0, 0, 0, 0)


class Passes:
    """What the steps of a series have in common with those of other tiles."""

    def __init__(self, steps: Sequence[Compute]) -> None:
        self.layers = _layers(steps)
        last = self.layers[-1]
        self.kernel, self.strides = (1, 1), (1, 1)
        if isinstance(last, Conv | MaxPool):
            self.kernel, self.strides = last.kernel, last.strides
        self.keeps_channels = not isinstance(last, Conv) or last.is_depthwise
        # Whether each input channel affects the result, and each (pass, row, column) of the kernel.
        self.weighted: np.ndarray = np.ones(steps[0].operands[0].shape[0], bool)
        self.used_taps = np.ones((1, *self.kernel), bool)
        if isinstance(last, Conv):
            weights = np.array([each.weights for each in self.layers if isinstance(each, Conv)])
            is_used = np.asarray(weights.any(axis=2 if last.is_depthwise else 1))
            self.weighted = np.asarray(is_used.any(axis=(0, 2, 3)))
            self.used_taps = np.asarray(is_used.any(axis=1))


def identities(layers: Sequence[Layer], groups: int) -> tuple[Hashable, list[Hashable]]:
    """Keys for what the passes do: one for all channels, and one for each of that many groups."""
    earlier = [layer.weights for layer in layers[:-1] if isinstance(layer, Conv)]
    arrays = [array.tobytes() for array in (*earlier, *channel_arrays(layers[-1]))]
    shared = outline(layers[-1]), *(getattr(layer, "block_channels", None) for layer in layers)
    if groups == 1 or not arrays:  # a pool has none
        return shared, [tuple(arrays)] * groups
    pieces = (np.frombuffer(data, (np.void, len(data) // groups)).tolist() for data in arrays)
    return shared, list(zip(*pieces, strict=True))


def only_copies(step: Compute) -> bool:
    """Whether a step's layer leaves every value as it is."""
    if not isinstance(step.layer, Pass):
        return False
    bits = 16 if step.operands[0].packing.dtype == "int16" else 8
    return same(step.finish, replace(FixedFinish.neutral(len(step.finish.bias)), bits=bits))


def picked(layer: Layer, channels: np.ndarray) -> Layer:
    """The layer that makes only these of a layer's channels."""
    own: Layer = per_channel([layer], lambda arrays: arrays[0][channels])
    return replace(own, groups=len(channels)) if isinstance(own, Conv) and own.groups > 1 else own


def _layers(steps: Sequence[Compute]) -> list[Layer]:
    """The layer of each pass. The last, which the others add to, is without its tile's padding."""
    last = steps[-1]
    if last.pool:
        if not only_copies(last):
            raise NotLiftable("one command both computes and pools")
        return [last.pool]
    if steps[1:] and len({_pass_kind(step) for step in steps}) > 1:
        raise NotLiftable("the passes of one layer differ in their kind or shift")
    final = last.layer
    if isinstance(final, Conv) and any(final.pads):
        final = replace(final, pads=_UNPADDED)
    return [*(step.layer for step in steps[:-1]), final]


def _pass_kind(step: Compute) -> Hashable:
    layer = step.layer
    if not isinstance(layer, Conv):
        raise NotLiftable("a layer other than a convolution has several passes")
    form = layer.weights.shape, layer.strides, layer.groups, layer.block_channels
    return form, step.finish.sum_shift.tobytes()


class Reading(NamedTuple):
    """How a series reads its operand."""

    taps: tuple[Tap, ...]
    places: np.ndarray  # the position of each result, core by core
    sizes: Sequence[tuple[int, ...]]  # each core's rows and columns of results
    padding: np.ndarray  # the positions that were read as zeros


class Readings:
    """Works out each distinct reading once: most tiles are earlier ones, moved."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[int, Reading]] = {}

    def find(
        self,
        places: np.ndarray,
        planes: Sequence[tuple[int, ...]],
        passes: Passes,
        keep: tuple[slice, slice],
    ) -> Reading:
        """From the positions in the operands of all passes and cores, whose sizes are `planes`."""
        origin = places.item(places.argmax())
        pattern = np.where(places == NOWHERE, NOWHERE, origin - places).tobytes()
        cuts = [(cut.start, cut.stop, cut.step) for cut in keep]
        kernel = passes.kernel, passes.strides, len(passes.layers), passes.used_taps.tobytes()
        key = pattern, kernel, *planes, *cuts
        if (known := self._known.get(key)) is None:
            known = self._known[key] = origin, _reading(places, planes, passes, keep)
        first_origin, (taps, results, sizes, padding) = known
        shift = origin - first_origin
        if shift < 0 and results.min() + shift + min(tap.offset for tap in taps) < 0:
            return _reading(places, planes, passes, keep)  # which checks the results' positions
        return Reading(taps, results + shift, sizes, padding + shift)


def _reading(
    places: np.ndarray, planes: Sequence[tuple[int, ...]], passes: Passes, keep: tuple[slice, slice]
) -> Reading:
    (rows, columns), step, count = passes.strides, places.itemsize, len(passes.layers)
    under, start = [], 0
    for height, width in planes:
        size = window_counts((height, width), passes.kernel, passes.strides, _UNPADDED)
        strides = (width * step, step, rows * width * step, columns * step)
        windows = np.ndarray((*passes.kernel, *size), places.dtype, places, start * step, strides)
        under.append(windows[:, :, keep[0], keep[1]])
        start += height * width
    by_place = np.concatenate([each.reshape(*passes.kernel, -1) for each in under], axis=2)
    by_tap = by_place.reshape(*passes.kernel, count, -1).transpose(2, 0, 1, 3)
    is_used = by_tap.max(axis=-1) != NOWHERE
    if (is_used & passes.used_taps).any():
        is_used &= passes.used_taps
    read_at = by_tap[is_used]
    offsets, results = find_kernel(read_at)
    used = zip(np.argwhere(is_used).tolist(), offsets, strict=True)
    return Reading(
        tuple(Tap(number, row, column, by) for (number, row, column), by in used),
        results,
        [each.shape[2:] for each in under[: len(under) // count]],
        (results + np.array(offsets)[:, None])[read_at == NOWHERE],
    )
