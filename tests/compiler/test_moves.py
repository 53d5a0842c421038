"""Any chain of moves between two layers is imported as the same function, on the chip or not."""

import math

import numpy as np
import pytest

from kneron_mdl import compiler
from kneron_mdl.compiler.targets import TARGETS
from tests.compiler.networks import Net, assert_same_function, run_onnx
from tests.compiler.random_networks import number, pick


def shape_of(net):
    return run_onnx(net.model(), np.zeros(net.shape, np.float32))[0].shape[1:]


def reshape(net, shape, rank=None):
    sizes, rest = [1], math.prod(shape)
    for _ in range((rank or number(net, 3, 5)) - 2):
        sizes.append(pick(net, *(n for n in range(1, rest + 1) if rest % n == 0)))
        rest //= sizes[-1]
    net.op("Reshape", [*sizes, rest])


def transpose(net, shape):
    net.op("Transpose", perm=[0, *(1 + net.random.permutation(len(shape) - 1)).tolist()])


def along_an_axis(net, shape):
    axis = number(net, 1, len(shape) - 1)
    size, kind = shape[axis], pick(net, "Slice", "Gather", "Concat", "Tile", "Mul", "Pad")
    on_axis = np.arange(len(shape)) == axis
    if kind == "Slice":
        net.op(kind, [number(net, 0, size // 2)], [size], [axis], [number(net, 1, 2)])
    elif kind == "Gather":
        net.op(kind, net.random.permutation(size), axis=axis)
    elif kind == "Concat":
        net.op(kind, net.last, x=net.op(pick(net, "Identity", "Relu")), axis=axis)
    elif kind == "Tile":
        net.op(kind, 1 + on_axis)
    elif kind == "Mul":
        net.op(kind, net.random.normal(size=np.where(on_axis, size, 1)))
    else:
        net.op(kind, np.tile(on_axis, 2).astype(np.int64))


def moves(seed):
    net = Net((1, 3, 4, 6), seed=seed)
    net.conv(3, pick(net, 1, 4, 6), kernel=pick(net, 1, (4, 1), (4, 6)), pads=[0] * 4)
    for _ in range(number(net, 1, 4)):
        pick(net, reshape, transpose, along_an_axis, along_an_axis)(net, shape_of(net))
    if len(shape_of(net)) != 4:
        reshape(net, shape_of(net), 4)
    _, channels, _, columns = shape_of(net)
    if number(net, 0, 2):
        net.conv(channels, 2)
    else:
        net.op("MatMul", net.weights(2, columns).T)
    return net


@pytest.mark.parametrize("seed", range(60))
def test_the_function_stays(seed):
    net = moves(seed)
    graph = compiler.import_model(net.model(), target=pick(net, *TARGETS))
    assert_same_function(net.model(), graph, net.samples(1))
