"""Random ONNX networks. Each step adds nodes to a network whose last result is (1, c, h, w)."""

import numpy as np

from tests.compiler.networks import Net, run_onnx

MOST_ELEMENTS = 6000


def pick(net, *choices):
    return choices[net.random.integers(len(choices))]


def number(net, least, most):
    return int(net.random.integers(least, most + 1))


def curve(net, c, h, w):
    net.op(pick(net, "Sigmoid", "Tanh", "HardSwish", "Gelu", "Mish", "Elu", "Softplus"))


def silu(net, c, h, w):
    net.op("Mul", net.last, x=net.op("Sigmoid"))


def steep_prelu(net, c, h, w):
    net.op("PRelu", net.random.uniform(-6, 6, (c, 1, 1)))


def squeeze_and_excite(net, c, h, w):
    x = net.last
    net.conv(c, c, 1, x=net.op("GlobalAveragePool"))
    net.op("Mul", x, x=net.op(pick(net, "Sigmoid", "HardSigmoid")))


def two_tensors(net, c, h, w):
    net.op(pick(net, "Mul", "Max", "Min", "Sub"), net.last, x=net.conv(c, pick(net, c, 1), 1))


def upsample(net, c, h, w):
    mode = pick(net, "half_pixel", "asymmetric")
    scales = [1.0, 1, number(net, 1, 3), number(net, 2, 4)]
    net.op("Resize", "", scales, mode="linear", coordinate_transformation_mode=mode)


def transposed(net, c, h, w):
    strides = [number(net, 1, 3), number(net, 1, 4)]
    kernel = [stride + number(net, 0, 3) for stride in strides]
    pads = [number(net, 0, (size - 1) // 2) for size in kernel * 2]
    net.op("ConvTranspose", net.weights(c, number(net, 2, 6), *kernel), strides=strides, pads=pads)


def depth_to_space(net, c, h, w):
    size = number(net, 2, 3)
    net.conv(c, 2 * size * size, 1)
    net.op("DepthToSpace", blocksize=size, mode=pick(net, "DCR", "CRD"))


def space_to_depth(net, c, h, w):
    size = number(net, 2, 3)
    net.op("Pad", [0, 0, 0, 0, 0, 0, -h % size, -w % size])
    net.op("SpaceToDepth", blocksize=size)


def large_kernel(net, c, h, w):
    kernel, strides = ([number(net, 1, most) for _ in range(2)] for most in (13, 3))
    net.conv(c, c, kernel, strides=strides, group=pick(net, 1, c))


def dilated(net, c, h, w):
    dilations = [number(net, 1, 8), number(net, 2, 8)]
    net.conv(c, c, 3, dilations=dilations, pads=dilations * 2, group=pick(net, 1, c))


def pool(net, c, h, w):
    kernel = [number(net, 1, min(size, 4)) for size in (h, w)]
    strides = [number(net, 1, 3) for _ in kernel]
    pads = [number(net, 0, (size - 1) // 2) for size in kernel * 2]
    net.op(pick(net, "MaxPool", "AveragePool"), kernel_shape=kernel, strides=strides, pads=pads)


def crop(net, c, h, w):
    starts, ends = [number(net, 0, size // 3) for size in (h, w)], [h - h // 4, w]
    net.op("Slice", starts, ends, [2, 3], [number(net, 1, 3), number(net, 1, 2)])


def border(net, c, h, w):
    top, left, bottom, right = (number(net, 0, min(size - 1, 2)) for size in (h, w, h, w))
    net.op("Pad", [0, 0, top, left, 0, 0, bottom, right], mode=pick(net, "reflect", "edge"))


def shuffle(net, c, h, w):
    groups = pick(net, *(n for n in range(1, c + 1) if c % n == 0))
    net.op("Transpose", x=net.op("Reshape", [groups, -1, h * w]), perm=[1, 0, 2])
    net.op("Gather", net.random.permutation(c), x=net.op("Reshape", [1, c, h, w]), axis=1)


STEPS = (
    *(curve, silu, steep_prelu, squeeze_and_excite, two_tensors, upsample, transposed),
    *(depth_to_space, space_to_depth, large_kernel, dilated, pool, crop, border, shuffle),
)


def random_network(seed):
    """Three steps between convolutions. Fifteen seeds in a row begin with each step once."""
    channels, rows, columns = np.random.default_rng(seed).integers((1, 6, 6), (5, 15, 15)).tolist()
    net = Net((1, channels, rows, columns), opset=20, seed=seed)
    net.conv(channels, number(net, 3, 9))
    for step in (STEPS[seed % len(STEPS)], pick(net, *STEPS), pick(net, *STEPS)):
        shape = result_shape(net)
        if np.prod(shape) <= MOST_ELEMENTS:
            step(net, *shape)
    net.conv(result_shape(net)[0], 4, 1)
    return net


def result_shape(net):
    return run_onnx(net.model(), np.zeros(net.shape, np.float32))[0].shape[2:]
