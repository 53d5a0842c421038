"""The operations of TFLite that work on rows and columns, for which ONNX has channels first."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kneron_mdl.compiler.importing.tracer import Tracer
from kneron_mdl.compiler.importing.translating import (
    Options,
    Translation,
    constant,
    int64s,
    ints,
)


def channels_first(t: Tracer, op_type: str, x: str, *more: Any, **attributes: Any) -> str:
    result = t.apply(op_type, t.apply("Transpose", x, perm=[0, 3, 1, 2]), *more, **attributes)
    return t.apply("Transpose", result, perm=[0, 2, 3, 1])


def _window(t: Tracer, x: str, kernel: Sequence[int], options: Options) -> dict[str, Any]:
    strides, pads = list(options.get("strides", (1, 1))), options.get("padding", "valid")
    if pads == "same":
        sizes, dilations = t.values[x].shape[1:3], options.get("dilations", (1, 1))
        totals = [
            max((-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
            for size, stride, taps, dilation in zip(sizes, strides, kernel, dilations, strict=True)
        ]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    pads = [0] * 4 if pads == "valid" else [int(pad) for pad in pads]
    return {"kernel_shape": list(kernel), "strides": strides, "pads": pads}


def _conv(order: tuple[int, ...]) -> Translation:
    def translate(t: Tracer, x: Sequence[str], options: Options) -> str:
        weights = np.ascontiguousarray(constant(t, x[1]).transpose(order))
        window = _window(t, x[0], weights.shape[2:], options)
        window["dilations"] = list(options.get("dilations", (1, 1)))
        groups = max(t.values[x[0]].shape[3] // weights.shape[1], 1)
        return channels_first(t, "Conv", x[0], weights, *x[2:3], group=groups, **window)

    return translate


def transpose_conv(t: Tracer, x: Sequence[str], options: Options) -> str:
    weights = np.ascontiguousarray(constant(t, x[1]).transpose(3, 0, 1, 2))
    strides, sizes = list(options.get("strides", (1, 1))), t.values[x[2]].shape[1:3]
    full = [(sizes[i] - 1) * strides[i] + weights.shape[2 + i] for i in (0, 1)]
    excess = [length - wanted for length, wanted in zip(full, ints(t, x[0])[1:3], strict=True)]
    cut = [max(amount, 0) for amount in excess]
    window = {
        "pads": [amount // 2 for amount in cut] + [amount - amount // 2 for amount in cut],
        "output_padding": [max(-amount, 0) for amount in excess],
    }
    return channels_first(t, "ConvTranspose", x[2], weights, *x[3:4], strides=strides, **window)


def pool(op_type: str, t: Tracer, x: Sequence[str], options: Options) -> str:
    return channels_first(t, op_type, x[0], **_window(t, x[0], options["kernel"], options))


def _resize(mode: str) -> Translation:
    def translate(t: Tracer, x: Sequence[str], options: Options) -> str:
        batch, _, _, channels = t.values[x[0]].shape
        sizes = int64s([batch, channels, *(options.get("size") or ints(t, x[1]))])
        transform, rounding = "asymmetric", "floor"
        if options.get("align_corners"):
            transform, rounding = "align_corners", "round_prefer_ceil"
        elif options.get("half_pixel_centers"):
            transform, rounding = "half_pixel", "round_prefer_ceil"
        how = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        return channels_first(t, "Resize", x[0], "", "", sizes, mode=mode, **how)

    return translate


def _blocks(op_type: str) -> Translation:
    return lambda t, x, o: channels_first(t, op_type, x[0], blocksize=o["block_size"])


TRANSLATIONS: dict[str, Translation] = {
    "CONV_2D": _conv((0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": _conv((3, 0, 1, 2)),
    "TRANSPOSE_CONV": transpose_conv,
    "MAX_POOL_2D": partial(pool, "MaxPool"),
    "AVERAGE_POOL_2D": partial(pool, "AveragePool"),
    "RESIZE_NEAREST_NEIGHBOR": _resize("nearest"),
    "RESIZE_BILINEAR": _resize("linear"),
    "DEPTH_TO_SPACE": _blocks("DepthToSpace"),
    "SPACE_TO_DEPTH": _blocks("SpaceToDepth"),
}
