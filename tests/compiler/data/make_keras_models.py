"""Writes the files of this folder: real exports of small Keras models, with random weights.

It needs tensorflow and tf2onnx. expected.npz holds the inputs, and what TensorFlow Lite's own
interpreter makes of them.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

FOLDER = Path(__file__).parent
SHAPE = (16, 20, 3)


def network():
    """Everything in it runs on the chip, but for the softmax."""
    picture = layers.Input(SHAPE)
    x = layers.ZeroPadding2D(((0, 1), (0, 1)))(layers.Rescaling(2, -1)(picture))
    x = layers.ReLU(6)(layers.BatchNormalization(momentum=0)(layers.Conv2D(8, 3, 2)(x)))
    x = x + layers.Conv2D(8, 1)(layers.DepthwiseConv2D(3, padding="same", activation="relu6")(x))
    small = layers.MaxPooling2D(3, 2, "same")(x)
    small = layers.SeparableConv2D(6, 5, padding="same", depth_multiplier=2)(small)
    x = layers.Concatenate()([layers.UpSampling2D()(layers.LeakyReLU(0.1)(small)), x])
    x = layers.Conv2D(8, 3, padding="same", dilation_rate=2, activation="relu")(x)
    x = layers.AveragePooling2D(2)(layers.BatchNormalization(momentum=0)(x))
    grid = layers.PReLU(keras.initializers.Constant(0.2), shared_axes=[1, 2])(
        layers.Conv2D(6, 1)(x)
    )
    vector = layers.Dense(12, activation="relu")(layers.Flatten()(grid))
    vector = layers.Concatenate()([vector, layers.GlobalAveragePooling2D()(grid)])
    return keras.Model(picture, [layers.Dense(5, activation="softmax")(vector), grid])


def miscellany(x):
    """Operations that mostly stay on the host."""
    kernels = np.random.default_rng(1).normal(size=(3, 3, 4, 3)).astype(np.float32)
    small = tf.nn.avg_pool2d(x, 3, 4, "SAME")
    first, second = tf.split(small, [1, 2], axis=3)
    return [
        tf.nn.conv2d_transpose(small, kernels, (1, 8, 10, 4), 2),
        tf.image.resize(small, (7, 9)),
        tf.compat.v1.image.resize_bilinear(small, (6, 7), align_corners=True),
        tf.image.resize(small, (7, 11), "nearest"),
        tf.compat.v1.image.resize_nearest_neighbor(small, (7, 8), align_corners=True),
        small[0, ::-1, tf.newaxis, 1:-1:2, ...],
        small[..., 1],
        tf.pad(small, [[0, 0], [1, 2], [2, 0], [0, 0]], "SYMMETRIC"),
        tf.pad(small, [[0, 0], [1, 0], [0, 1], [0, 0]], constant_values=0.5),
        tf.stack(tf.unstack(small, axis=3)[::-1], axis=1),
        tf.sigmoid(first) * tf.tanh(second) / tf.exp(first) - tf.math.rsqrt(first + 1),
        tf.math.squared_difference(*tf.split(small, 2, axis=1)),
        tf.nn.depth_to_space(tf.nn.space_to_depth(x[:, :4, :4], 2)[..., 4:], 2),
        tf.cast(tf.argmax(small, 3), tf.float32) + tf.reduce_max(small, 3) * tf.reduce_sum(small),
        tf.matmul(small, small, transpose_b=True),
        tf.nn.l2_normalize(tf.transpose(small, [0, 2, 1, 3]), -1),
    ]


def expected(content, inputs):
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    (source,), runs = interpreter.get_input_details(), []
    scale, zero = source["quantization"]
    for x in inputs:
        stored = np.rint(x / scale + zero) if scale else x
        interpreter.set_tensor(source["index"], stored[None].astype(source["dtype"]))
        interpreter.invoke()
        runs.append([real(interpreter, output) for output in interpreter.get_output_details()])
    return [np.stack(results) for results in zip(*runs, strict=True)]


def real(interpreter, output):
    scale, zero = output["quantization"]
    return (interpreter.get_tensor(output["index"]).astype(np.float32) - zero) * (scale or 1)


def converted(saved, kind, inputs):
    converter = tf.lite.TFLiteConverter.from_saved_model(saved)
    if kind != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if kind == "int8":
        converter.representative_dataset = lambda: ([x[None]] for x in inputs)
        converter.inference_input_type = converter.inference_output_type = tf.uint8
    return converter.convert()


def main():
    keras.utils.set_random_seed(0)
    pixels = np.random.default_rng(0).integers(0, 256, (12, *SHAPE), np.uint8)
    inputs, model = pixels / np.float32(255), network()
    model(inputs, training=True)
    with tempfile.TemporaryDirectory() as saved:
        model.export(saved, verbose=False)
        files = {kind: converted(saved, kind, inputs) for kind in ("float", "float16", "int8")}
    traced = tf.function(miscellany).get_concrete_function(tf.TensorSpec((1, *SHAPE)))
    files["miscellany"] = tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()
    arrays = {"pixels": pixels}
    for name, content in files.items():
        (FOLDER / f"{name}.tflite").write_bytes(content)
        results = expected(content, inputs[:3])
        arrays.update({f"{name}_{index}": array for index, array in enumerate(results)})
    np.savez_compressed(FOLDER / "expected.npz", **arrays)
    signature = [tf.TensorSpec((None, *SHAPE), name="picture")]
    function = tf.function(lambda x: model(x), input_signature=signature)
    tf2onnx.convert.from_function(function, signature, output_path=str(FOLDER / "keras.onnx"))


if __name__ == "__main__":
    main()
