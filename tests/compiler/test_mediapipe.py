"""MediaPipe's custom operations, on inputs for which the result is plain to see."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import kneron_mdl as km
from kneron_mdl.compiler import Builder

WINDOWS = np.array([1, 3, 2, 3, 2, 0], "<i4").view(np.uint8)  # of 2 rows and 3 columns


def packed(**options):
    return {"custom_options": np.frombuffer(flexbuffers.Dumps(options), np.uint8)}


def run(builder, inputs, outputs, *arrays):
    builder.identify_inputs_and_outputs(inputs, outputs)
    with km.Session(builder.finish(), device="cpu") as session:
        return session.run(*(np.asarray(array, np.float32) for array in arrays))


def test_unpooling_puts_each_maximum_back():
    builder = Builder()
    x, largest, places = (
        builder.add_operand((1, 2, 6, 1)),
        builder.add_operand(),
        builder.add_operand(),
    )
    builder.add_operation(
        "tflite.MaxPoolingWithArgmax2D", [x], [largest, places], custom_options=WINDOWS
    )
    back = builder.apply("tflite.MaxUnpooling2D", largest, places, custom_options=WINDOWS)
    picture = np.reshape([[1, 2, 7, -4, -5, -6], [4, 5, 6, -3, -1, -2]], (1, 2, 6, 1))
    results = run(builder, [x], [largest, places, back], picture)
    expected = [7, -1], [2.1, 4.1], [0, 0, 7, 0, 0, 0, 0, 0, 0, 0, -1, 0]
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got.ravel(), wanted, rtol=1e-6)


def test_a_crop_follows_the_landmarks():
    """They span columns 2 to 4 and rows 1 to 5, and the line from the first points downwards."""
    builder = Builder()
    marks, picture = builder.add_operand((1, 3, 3)), builder.add_operand((1, 5, 6, 1))
    size = {"output_width": 4, "output_height": 2}
    options = packed(
        subset_idxs=[0, 1, 2, 2],
        left_rotation_idx=0,
        right_rotation_idx=1,
        scale_x=1.0,
        scale_y=1.0,
        **size,
    )
    matrix = builder.apply("tflite.Landmarks2TransformMatrix", marks, **options)
    crop = builder.apply("tflite.TransformTensorBilinear", picture, matrix, **packed(**size))
    corners = builder.apply("tflite.TransformLandmarks", np.float32([[[0, 0], [4, 2]]]), matrix)
    pixels = np.arange(30).reshape(1, 5, 6, 1)
    points = [[[2, 1, 9], [2, 5, 9], [4, 3, 9]]]
    got, ends = run(builder, [marks, picture], [crop, corners], points, pixels)
    np.testing.assert_allclose(got[0], np.rot90(pixels[0, 1:5, 2:4]), atol=1e-4)
    np.testing.assert_allclose(ends, [[[4, 1], [2, 5]]], atol=1e-5)


def test_an_older_version_is_refused():
    builder = Builder()
    marks = builder.add_operand((1, 3, 3))
    matrix = builder.apply("tflite.Landmarks2TransformMatrix", marks, **packed(subset=[0, 1]))
    with pytest.raises(km.UnsupportedError, match="only version 2"):
        run(builder, [marks], [matrix])
