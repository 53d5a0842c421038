"""A ResNet as a TFLite file, written with LiteRT's own schema, and LiteRT's results for a file."""

from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from _networks import ResNet
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


class _Writer:
    def __init__(self) -> None:
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, shape: tuple[int, ...] = (), data: np.ndarray | None = None) -> int:
        tensor = schema.TensorT(shape=list(shape), name=f"t{len(self.graph.tensors)}")
        if data is not None:
            tensor.type = schema.TensorType.INT32 if data.dtype == np.int32 else tensor.type
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add(self, kind: str, options: Any, *inputs: int | np.ndarray) -> int:
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)
        )
        operator = schema.OperatorT(opcodeIndex=len(self.graph.operators), builtinOptions=options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        operator.inputs = [x if isinstance(x, int) else self.tensor(x.shape, x) for x in inputs]
        operator.outputs = [self.tensor()]
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def pad(self, x: int, size: int) -> int:
        amounts = np.array([[0, 0], [size, size], [size, size], [0, 0]], np.int32)
        return self.add("PAD", schema.PadOptionsT(), x, amounts) if size else x

    def conv(self, x: int, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool) -> int:
        conv = fuse_conv_bn_eval(conv, norm).requires_grad_(False)
        options = schema.Conv2DOptionsT(schema.Padding.VALID, *conv.stride, int(relu))
        weights = conv.weight.numpy().transpose(0, 2, 3, 1)
        return self.add(
            "CONV_2D", options, self.pad(x, conv.padding[0]), weights, conv.bias.numpy()
        )


def write_resnet(network: ResNet, path: Path) -> Path:
    writer = _Writer()
    writer.graph.inputs = [writer.tensor((1, 224, 224, 3))]
    x = writer.conv(writer.graph.inputs[0], network.conv1, network.bn1, True)
    x = writer.add(
        "MAX_POOL_2D", schema.Pool2DOptionsT(schema.Padding.VALID, 2, 2, 3, 3), writer.pad(x, 1)
    )
    for block in (*network.layer1, *network.layer2, *network.layer3, *network.layer4):
        y = x
        for n in range(1, block.depth + 1):
            y = writer.conv(
                y, getattr(block, f"conv{n}"), getattr(block, f"bn{n}"), n < block.depth
            )
        x = writer.conv(x, *block.downsample, False) if block.downsample else x
        x = writer.add("ADD", schema.AddOptionsT(schema.ActivationFunctionType.RELU), x, y)
    x = writer.add("MEAN", schema.ReducerOptionsT(), x, np.array([1, 2], np.int32))
    head = (parameter.detach().numpy() for parameter in network.fc.parameters())
    writer.graph.outputs = [
        writer.add("FULLY_CONNECTED", schema.FullyConnectedOptionsT(), x, *head)
    ]
    builder = flatbuffers.Builder(1 << 26)
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def run_litert(path: Path, inputs: np.ndarray) -> np.ndarray:
    """The first output for each of the stacked channels-last inputs."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    results = []
    for x in inputs:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x[None])
        interpreter.invoke()
        results.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return np.concatenate(results)
