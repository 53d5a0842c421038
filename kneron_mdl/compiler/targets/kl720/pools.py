"""Max pools of any window: from the 2x2 pool of real streams, or from the chip's other pools."""

from dataclasses import replace

from kneron_mdl.compiler.targets.kernels import exact_pads, result_size
from kneron_mdl.compiler.targets.kl720.resampling import padded_copy, repeated
from kneron_mdl.compiler.targets.kl720.support import MAX_PAD
from kneron_mdl.compiler.targets.restating import Restating
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Layer, MaxPool
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.kl720.sizes import POOL_MODES


def own_pool(layer: Layer, walk: Restating) -> Layer | str | None:
    """A square pool as one of the chip's, after as many 3x3 ones with stride 1 as it takes."""
    if not isinstance(layer, MaxPool) or layer.kernel == walk.chw(layer.inputs[0])[1:]:
        return None
    size, step, shape = layer.kernel[0], layer.strides[0], walk.chw(layer.inputs[0])
    square = (layer.kernel, layer.strides) == ((size, size), (step, step))
    last = (size if size < 2 else 2 + size % 2, step)
    top, left, bottom, right = exact_pads(layer, result_size(layer, shape), shape[1:])
    pads = (top, left, max(bottom, 0), max(right, 0))
    crops = min(top, left) < 0 or min(bottom, right) <= -step
    if not square or last not in POOL_MODES or crops or max(pads) >= size:
        return None
    source = walk.planar(layer.inputs[0])
    zeros = layer.zero_padding or source in walk.never_negative
    layer = replace(layer, inputs=(source,), pads=pads, zero_padding=zeros)
    if size <= 3:
        return walk.add(layer)
    top, left, bottom, right = (min(pad, 2) for pad in pads)
    first = replace(layer, kernel=(3, 3), strides=(1, 1), pads=(top, left, bottom, right))
    source = walk.add(walk.named(first, f"{layer.name}/3x3", source))
    rest = (pads[0] - top, pads[1] - left, pads[2] - bottom, pads[3] - right)
    return replace(layer, inputs=(source,), kernel=(size - 2, size - 2), pads=rest)


def composed_pool(layer: MaxPool, walk: Restating) -> Layer | str:
    """Along each axis, a 2x2 pool halves an even window that has an even stride.

    On doubled samples, less the first, it shortens any window by one; with the first it changes
    nothing, which serves an axis that is done.
    """
    source = walk.planar(layer.inputs[0])
    counts = result_size(layer, walk.chw(source))
    source = _padded_for_pool(layer, walk, source, exact_pads(layer, counts, walk.chw(source)[1:]))
    # For a single window any stride will do, and one that stays even halves it to the end.
    axes = [
        (kernel, stride if count > 1 else 1 << kernel.bit_length())
        for kernel, stride, count in zip(layer.kernel, layer.strides, counts, strict=True)
    ]
    while max(kernel for kernel, _ in axes) > 1:
        halves = [kernel % 2 == stride % 2 == 0 for kernel, stride in axes]
        source = repeated(walk, source, 2 - halves[0], 2 - halves[1], layer.name)
        skips = [
            int(kernel > 1 and not half) for (kernel, _), half in zip(axes, halves, strict=True)
        ]
        axes = [
            (kernel // 2, stride // 2) if half else (kernel - skip, stride)
            for (kernel, stride), half, skip in zip(axes, halves, skips, strict=True)
        ]
        wanted = [
            (count - 1) * stride + kernel
            for (kernel, stride), count in zip(axes, counts, strict=True)
        ]
        pool = MaxPool("", (), (), (2, 2), (2, 2), (-skips[0], -skips[1], 0, 0))
        pads = exact_pads(pool, wanted, walk.chw(source)[1:])
        if min(pads) < -1 or any(skips):
            source = walk.insert(padded_copy(walk, source, pads), f"{layer.name}/cropped", source)
        pool = replace(pool, pads=(0, 0, 0, 0))
        if list(counts) == wanted and max(kernel for kernel, _ in axes) == 1:
            return walk.add(in_place_of(layer, pool, source))
        source = walk.add(walk.named(pool, f"{layer.name}/pooled", source))
    pick = replace(padded_copy(walk, source), strides=(axes[0][1], axes[1][1]))
    return in_place_of(
        layer, replace(pick, pads=exact_pads(pick, counts, walk.chw(source)[1:])), source
    )


def _padded_for_pool(layer: MaxPool, walk: Restating, source: str, pads: Pads) -> str:
    """The source with its padding, and cropped at the top and on the left."""
    while max(pads) > MAX_PAD:
        top, left, bottom, right = (min(pad, MAX_PAD) for pad in pads)
        source = _padded_for_pool(layer, walk, source, (top, left, bottom, right))
        pads = (pads[0] - top, pads[1] - left, pads[2] - bottom, pads[3] - right)
    top, left, bottom, right = (max(pad, 0) for pad in pads)
    outer = (top, left, bottom, right)
    if any(outer) and not layer.zero_padding and source not in walk.never_negative:
        source, outer = walk.padded_with_lowest(source, outer, layer.name), (0, 0, 0, 0)
    pads = (outer[0] + min(pads[0], 0), outer[1] + min(pads[1], 0), outer[2], outer[3])
    return (
        walk.insert(padded_copy(walk, source, pads), f"{layer.name}/padded", source)
        if any(pads)
        else source
    )
