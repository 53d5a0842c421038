"""MediaPipe's custom operations, as ONNX operators. Landmark operations are those of version 2."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl.compiler.importing import window_operations as windows
from kneron_mdl.compiler.importing.tracer import Tracer
from kneron_mdl.compiler.importing.translating import Options, Translation, cast, int64s
from kneron_mdl.core.errors import UnsupportedError

_SAME = 1  # of TfLitePadding


def _numbers(options: Options, count: int) -> list[int]:
    """The older operations store a C struct of TFLite: the padding, then columns before rows."""
    return np.frombuffer(options["custom_options"], "<i4", count).tolist()


def _named(t: Tracer, options: Options, key_of_version_2: str) -> dict[str, Any]:
    from flatbuffers import flexbuffers  # type: ignore[import-untyped]

    named = flexbuffers.Loads(options["custom_options"].tobytes())
    if key_of_version_2 not in named or "mode" in named:
        raise UnsupportedError(f"{t.node}: only version 2 of this operation is known")
    return named


def _floats(numbers: Any) -> np.ndarray:
    return np.array(numbers, np.float32)


def _transpose_conv_bias(t: Tracer, x: Sequence[str], options: Options) -> str:
    padding, across, down = _numbers(options, 3)
    (batch, *sizes, _), (channels, *kernel, _) = t.values[x[0]].shape, t.values[x[1]].shape
    extra = (down, across) if padding == _SAME else kernel
    rows, columns = (np.subtract(sizes, 1) * (down, across) + extra).tolist()
    shape = t.set_constant(t.names.fresh("shape"), int64s([batch, rows, columns, channels]))
    return windows.transpose_conv(t, [shape, x[1], x[0], x[2]], {"strides": (down, across)})


def _block(t: Tracer, options: Options) -> tuple[int, int]:
    _, across, down, columns, rows, activation = _numbers(options, 6)
    if (down, across) != (rows, columns) or activation:
        raise UnsupportedError(
            f"{t.node}: only windows side by side, without activation, are known"
        )
    return rows, columns


def _max_pool_with_places(t: Tracer, x: Sequence[str], options: Options) -> list[str]:
    """A maximum's place within its window is a float, with a tenth added."""
    (down, across), (batch, rows, columns, channels) = _block(t, options), t.values[x[0]].shape
    counts = (batch, rows // down, columns // across)
    blocks = t.apply("Reshape", x[0], int64s([*counts[:2], down, counts[2], across, channels]))
    blocks = t.apply("Transpose", blocks, perm=[0, 1, 3, 5, 2, 4])
    blocks = t.apply("Reshape", blocks, int64s([*counts, channels, -1]))
    places = cast(t, t.apply("ArgMax", blocks, axis=-1, keepdims=0), "float32")
    window = {"kernel": (down, across), "strides": (down, across)}
    return [windows.pool("MaxPool", t, x, window), t.apply("Add", places, _floats(0.1))]


def _max_unpool(t: Tracer, x: Sequence[str], options: Options) -> str:
    (down, across), (batch, rows, columns, channels) = _block(t, options), t.values[x[0]].shape
    values, places = (t.apply("Unsqueeze", name, int64s([2, 4])) for name in x)
    own = np.arange(down * across).reshape(down, 1, across, 1)
    blocks = t.apply("Where", t.apply("Equal", cast(t, places, "int64"), own), values, _floats(0))
    return t.apply("Reshape", blocks, int64s([batch, rows * down, columns * across, channels]))


def _crop_matrix(t: Tracer, x: Sequence[str], options: Options) -> str:
    """From a crop's pixels to the picture's: the turned box around some of the landmarks."""
    named = _named(t, options, "subset_idxs")
    size = _floats([named["output_width"], named["output_height"]])
    points = t.apply("Gather", t.apply("Reshape", x[0], int64s([-1, 3])), int64s([0, 1]), axis=1)
    points = t.apply("Mul", points, _floats(named.get("multiplier", 1)))
    left, right, subset = (
        t.apply("Gather", points, int64s(named[key]))
        for key in ("left_rotation_idx", "right_rotation_idx", "subset_idxs")
    )
    line, angle = t.apply("Sub", right, left), named.get("target_rotation_radians", 0)
    # The crop's axes, as rows: the line's direction turned back by the angle, and its normal.
    turns = [
        [[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]]
        for a in (angle, angle - math.pi / 2)
    ]
    axes = t.apply("MatMul", t.apply("Div", line, t.apply("ReduceL2", line)), _floats(turns))
    along = t.apply("MatMul", subset, t.apply("Transpose", axes))
    low, high = (t.apply(kind, along, axes=[0]) for kind in ("ReduceMin", "ReduceMax"))
    extent = t.apply(
        "Mul", t.apply("Sub", high, low), _floats([named["scale_x"], named["scale_y"]])
    )
    corner = t.apply("Mul", t.apply("Sub", t.apply("Add", low, high), extent), _floats(0.5))
    steps = t.apply("Mul", t.apply("Transpose", t.apply("Div", extent, size)), axes)
    columns = t.apply("Concat", steps, _floats([[0, 0]]), t.apply("MatMul", corner, axes), axis=0)
    rows = t.apply("Concat", t.apply("Transpose", columns), _floats(np.eye(4)[2:]), axis=0)
    return t.apply("Reshape", rows, int64s([1, 4, 4]))


def _transformed(t: Tracer, points: str | np.ndarray, matrix: str) -> str:
    """Points of (x, y) through a 4x4 matrix."""
    columns = t.apply("Transpose", t.apply("Reshape", matrix, int64s([4, 4])))
    columns = t.apply("Gather", columns, int64s([0, 1]), axis=1)
    linear, shift = (t.apply("Gather", columns, int64s(rows)) for rows in ([0, 1], [3]))
    return t.apply("Add", t.apply("MatMul", points, linear), shift)


def _transform_landmarks(t: Tracer, x: Sequence[str], options: Options) -> str:
    length = t.values[x[0]].shape[-1]
    if "custom_options" in options or length not in (2, 3):
        raise UnsupportedError(f"{t.node}: only version 2 of this operation is known")
    plane, depth = (t.apply("Gather", x[0], int64s(i), axis=-1) for i in ([0, 1], [length - 1]))
    moved = _transformed(t, plane, x[1])
    return moved if length == 2 else t.apply("Concat", moved, depth, axis=-1)


def _transform_tensor(t: Tracer, x: Sequence[str], options: Options) -> str:
    """Bilinear samples at the centres of a crop's pixels, and zero beyond the outermost ones."""
    named, (_, rows, columns, _) = _named(t, options, "output_width"), t.values[x[0]].shape
    centres = np.indices((named["output_height"], named["output_width"]))[::-1] + 0.5
    places = _transformed(t, _floats(centres.transpose(1, 2, 0)[None]), x[1])
    size = _floats([columns, rows])
    grid = t.apply("Div", t.apply("Sub", places, size / 2), (size - 1) / 2)
    samples = windows.channels_first(t, "GridSample", x[0], grid, align_corners=1)
    reach = t.apply("ReduceMax", t.apply("Abs", grid), axes=[-1])
    return t.apply("Where", t.apply("Greater", reach, _floats(1)), _floats(0), samples)


TRANSLATIONS: dict[str, Translation] = {
    "Convolution2DTransposeBias": _transpose_conv_bias,
    "MaxPoolingWithArgmax2D": _max_pool_with_places,
    "MaxUnpooling2D": _max_unpool,
    "Landmarks2TransformMatrix": _crop_matrix,
    "TransformLandmarks": _transform_landmarks,
    "TransformTensorBilinear": _transform_tensor,
}
