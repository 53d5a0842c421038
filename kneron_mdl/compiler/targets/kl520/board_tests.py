"""What a KL520 board can settle: first the forms of real streams, then the inferred ones."""

from collections.abc import Iterator

from kneron_mdl.compiler.targets.board_tests import BoardTest, Sketch


def board_tests() -> Iterator[BoardTest]:
    """In an order in which each relies only on those before it."""
    net = Sketch(3, 12, 20)
    yield BoardTest("one 3x3 convolution with ReLU", net.graph(net.conv("x", 8)))

    net = Sketch(3, 12, 20)
    x = net.pool(net.conv(net.conv("x", 24, activation="leaky"), 16), 2, 2)
    x = net.add(x, net.conv(net.conv(x, 16, groups=16), 16, 1, activation=None))
    outputs = [x, net.dense(net.average(x), 10)]
    yield BoardTest("the layers of the vendor's classifiers", net.graph(*outputs))

    net = Sketch(3, 70, 59)
    x = net.conv(net.conv(net.conv("x", 16), 8), 2, 1, activation=None)
    yield BoardTest("bands of rows, 59 columns wide", net.graph(x), preference="compile-time")

    net = Sketch(3, 12, 12)
    x = net.conv("x", 16)
    outputs = [
        net.conv(x, 4, 5),
        net.conv(x, 4, (1, 7), (1, 2), pad=4),
        net.conv(x, 16, 5, groups=16),
    ]
    yield BoardTest("5x5 and 1x7 kernels", net.graph(*outputs, net.conv("x", 4, (3, 7), pad=2)))

    net = Sketch(3, 12, 12)
    x = net.conv("x", 8)
    outputs = [net.pool(x, 2, 1, (0, 0, 1, 1)), net.pool(x, 3, 2, (1, 1, 1, 1))]
    signed = net.pool(net.conv(x, 4, activation=None), 3, 1, (1, 1, 1, 1))
    yield BoardTest("padded pools, and pools with stride 1", net.graph(*outputs, signed))

    net = Sketch(3, 8, 20)
    x = net.concat(net.conv("x", 5), net.conv("x", 12))
    yield BoardTest("concat and slice", net.graph(net.conv(net.slice(x, 3, 14), 4), x))

    net = Sketch(3, 14, 14)
    x = net.conv("x", 16)
    outputs = [net.dense(x, 24), net.dense(net.conv(x, 5, stride=(2, 4)), 24)]
    yield BoardTest("dense layers on feature maps", net.graph(*outputs, net.dense("x", 24)))

    net = Sketch(3, 2, 300)
    yield BoardTest("300 columns", net.graph(net.conv(net.conv("x", 8), 4)))

    net = Sketch(3, 64, 4)
    yield BoardTest("a global average of 64 rows", net.graph(net.average(net.conv("x", 32))))

    net = Sketch(3, 2, 2)
    x = net.conv(net.conv("x", 8), 2112, 1)
    yield BoardTest("2112 channels", net.graph(x, net.conv(x, 8, 1)))

    net = Sketch(3, 6, 10)
    x = net.conv(net.doubled(net.conv("x", 8)), 4)
    yield BoardTest("upsampling by the firmware's knot", net.graph(x))
