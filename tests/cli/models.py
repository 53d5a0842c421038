"""Small KL520 models whose answers can be told from the picture, and their float originals."""

import functools

import numpy as np
from PIL import Image

from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.graph import (
    Conv,
    FixedFinish,
    GlobalSum,
    MaxPool,
    Multiplier,
    Pass,
    Value,
    build_graph,
    infer_value,
)

COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "cyan": (0, 255, 255),
    "magenta": (255, 0, 255),
    "yellow": (255, 255, 0),
}
SIDE, CELL = 32, 8
CLASS_WEIGHTS = np.where(np.array(list(COLOURS.values())) > 0, 64, -64).astype(np.int8)
_CELL_WEIGHTS = np.array([(0, 0, 0)] * 4 + [(127, 127, 0), (127, -127, 0), (-127, 127, 0)])
_CELL_BIAS = np.array([8, 8, 0, 0, 64, 0, 0])
_OUTPUT_RADIX = 4  # with the input's radix 8, a stored weight stands for weight / 16


def _conv(source, weights, bias):
    zeros = np.zeros(len(weights), np.int32)
    finish = FixedFinish(zeros, zeros, np.array(bias, np.int32) * 256, zeros)
    weights = np.array(weights, np.int8)[:, :, None, None]
    return Conv("conv", (source,), ("conv",), weights, finish, block_channels=64)


def _compile(layers, radix=8):
    values = {"x": Value((1, 3, SIDE, SIDE), "int8", (1.0,), (radix,))}
    for layer in layers:
        shape = infer_value(layer, [values[name] for name in layer.inputs]).shape
        values[layer.name] = Value(shape, "int8", (1.0,), (_OUTPUT_RADIX,))
    graph = build_graph({"x": values["x"]}, layers, [layers[-1].name], values)
    return codegen.generate({7: graph}).nef


@functools.cache
def colour_classifier(input_radix=8):
    """Says which of COLOURS a picture is closest to."""
    zeros = np.zeros(len(COLOURS), np.int32)
    mean = GlobalSum(zeros, Multiplier(zeros + 2**23 // SIDE**2, zeros + 23))
    finish = FixedFinish(zeros, zeros, zeros, zeros, global_sum=mean)
    layers = [_conv("x", CLASS_WEIGHTS, zeros), Pass("mean", ("conv",), ("mean",), finish)]
    return _compile(layers, input_radix)


@functools.cache
def cell_detector():
    """A YOLOX head that finds each red (class 0) or green (1) cell of a grid, on black."""
    layers = [_conv("x", _CELL_WEIGHTS, _CELL_BIAS)]
    for level in range(3):
        name = f"pool{level}"
        layers.append(MaxPool(name, (layers[-1].name,), (name,), (2, 2), (2, 2)))
    return _compile(layers)


def _float_model(weights, bias, last_node, output_shape, channels_last=False):
    import onnx

    make, real = onnx.helper, onnx.TensorProto.FLOAT
    constants = {"w": weights[:, :, None, None] / 16, "b": bias / 16}
    operator, attributes = last_node
    nodes = [
        make.make_node(
            "Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2] if channels_last else range(4)
        ),
        make.make_node("Conv", ["planes", "w", "b"], ["conv"]),
        make.make_node(operator, ["conv"], ["y"], **attributes),
    ]
    shape = [1, SIDE, SIDE, 3] if channels_last else [1, 3, SIDE, SIDE]
    graph = make.make_graph(
        nodes,
        "colours",
        [make.make_tensor_value_info("x", real, shape)],
        [make.make_tensor_value_info("y", real, output_shape)],
        [onnx.numpy_helper.from_array(a.astype(np.float32), name) for name, a in constants.items()],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()


def float_classifier(weights=CLASS_WEIGHTS, channels_last=False):
    mean = "ReduceMean", {"axes": [2, 3], "keepdims": 0}
    return _float_model(weights, np.zeros(len(weights)), mean, [1, len(weights)], channels_last)


def float_detector(bias=_CELL_BIAS):
    pool = "MaxPool", {"kernel_shape": [CELL] * 2, "strides": [CELL] * 2}
    return _float_model(_CELL_WEIGHTS, np.array(bias), pool, [1, 7, SIDE // CELL, SIDE // CELL])


def save_colour(path, colour, size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, COLOURS.get(colour, colour)).save(path)
    return path


def save_cells(path, cells, zoom=2):
    """A black picture with the cells {(column, row): colour}."""
    pixels = np.zeros((SIDE // CELL, SIDE // CELL, 3), np.uint8)
    for (column, row), colour in cells.items():
        pixels[row, column] = COLOURS[colour]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.repeat(CELL * zoom, 0).repeat(CELL * zoom, 1)).save(path)
    return path
