"""The networks whose times the vendor has published, with random weights."""

from collections.abc import Callable

import numpy as np

from kneron_mdl import graph as g

# Milliseconds on the NPU alone, from the vendor's own estimator: the appendix "Hardware
# Performance" of its document centre, and kneron/Model_Zoo.
PUBLISHED = {
    "KL520": {
        **{"MobileNetV1": 17.6, "MobileNetV2": 18.46, "ResNet-18": 48.9, "ResNet-50": 144.4},
        **{"Tiny YOLOv3": 45.85, "YOLOv3": 692.7},
    },
    "KL720": {
        **{"MobileNetV1": 2.311, "MobileNetV2": 1.463, "ResNet-18": 7.07, "ResNet-50": 18.21},
        **{"Tiny YOLOv3": 6.441, "YOLOv3": 97.72, "RegNetX-400MF": 2.19},
    },
}


class _Network:
    def __init__(self, size: int, slope: float = 0.0) -> None:
        self._random, self._slope = np.random.default_rng(0), slope
        self.values = {"x": g.Value((1, 3, size, size))}
        self._layers: list[g.Layer] = []

    def graph(self, *outputs: str) -> g.Graph:
        return g.build_graph({"x": self.values["x"]}, self._layers, outputs)

    def put(self, kind: type[g.Layer], inputs: tuple[str, ...], *fields: object) -> str:
        name = f"{kind.__name__}{len(self._layers)}"
        self._layers.append(kind(name, inputs, (name,), *fields))
        self.values[name] = g.infer_value(self._layers[-1], [self.values[x] for x in inputs])
        return name

    def channels(self, x: str) -> int:
        return self.values[x].shape[1]

    def finish(self, channels: int, active: bool) -> g.FloatFinish:
        slope = np.full(channels, self._slope, np.float32)
        if not active:
            return g.FloatFinish()
        return g.FloatFinish(slope=slope) if self._slope else g.FloatFinish(low=slope)

    def weights(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32) / np.float32(
            np.prod(shape[1:]) ** 0.5
        )

    def conv(
        self, x: str, out: int, size: int, stride: int = 1, groups: int = 1, active: bool = True
    ) -> str:
        weights = self.weights(out, self.channels(x) // groups, size, size)
        window = (stride, stride), (size // 2,) * 4
        return self.put(g.Conv, (x,), weights, self.finish(out, active), *window, groups)

    def depthwise(self, x: str, stride: int) -> str:
        return self.conv(x, self.channels(x), 3, stride, self.channels(x))

    def add(self, a: str, b: str, active: bool = False) -> str:
        return self.put(g.Add, (a, b), self.finish(self.channels(a), active))

    def pool(self, x: str, size: int = 2, stride: int = 2, pads: tuple = (0, 0, 0, 0)) -> str:
        return self.put(g.MaxPool, (x,), (size, size), (stride, stride), pads)

    def join_upsampled(self, x: str, route: str) -> str:
        twice = np.arange(2 * self.values[x].shape[2]) // 2
        return self.put(g.Concat, (self.put(g.Resample, (x,), twice, twice), route))

    def classifier(self, x: str) -> g.Graph:
        means = self.put(g.Pass, (x,), g.FloatFinish(global_average=True))
        weights = self.weights(1000, self.channels(x))
        return self.graph(self.put(g.Dense, (means,), weights, g.FloatFinish()))


def _mobilenet_v1() -> g.Graph:
    net = _Network(224)
    x = net.conv("x", 32, 3, 2)
    for out, count, stride in ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)):
        for index in range(count):
            x = net.conv(net.depthwise(x, 1 if index else stride), out, 1)
    return net.classifier(x)


def _mobilenet_v2() -> g.Graph:
    net = _Network(224)
    x = net.conv(net.depthwise(net.conv("x", 32, 3, 2), 1), 16, 1, active=False)
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for out, count, stride in stages:
        for index in range(count):
            y = net.depthwise(net.conv(x, 6 * net.channels(x), 1), 1 if index else stride)
            y = net.conv(y, out, 1, active=False)
            x = net.add(x, y) if index else y
    return net.classifier(net.conv(x, 1280, 1))


def _resnet(depths: tuple[int, ...], bottleneck: bool) -> g.Graph:
    net = _Network(224)
    x = net.pool(net.conv("x", 64, 7, 2), 3, 2, (1, 1, 1, 1))
    for level, depth in enumerate(depths):
        width = 64 << level
        for index in range(depth):
            stride = 2 if level and not index else 1
            if bottleneck:
                y = net.conv(net.conv(x, width, 1), width, 3, stride)
                y = net.conv(y, 4 * width, 1, active=False)
            else:
                y = net.conv(net.conv(x, width, 3, stride), width, 3, active=False)
            if net.values[x].shape != net.values[y].shape:
                x = net.conv(x, net.channels(y), 1, stride, active=False)
            x = net.add(y, x, active=True)
    return net.classifier(x)


def _tiny_yolo() -> g.Graph:
    net, x = _Network(416, slope=0.1), "x"
    for level in range(5):
        route = net.conv(x, 16 << level, 3)
        x = net.pool(route)
    x = net.conv(net.conv(net.pool(net.conv(x, 512, 3), 2, 1, (0, 0, 1, 1)), 1024, 3), 256, 1)
    finer = net.join_upsampled(net.conv(x, 128, 1), route)
    heads = net.conv(x, 512, 3), net.conv(finer, 256, 3)
    return net.graph(*(net.conv(head, 255, 1, active=False) for head in heads))


def _yolo() -> g.Graph:
    net, routes, outputs = _Network(416, slope=0.1), [], []
    x = net.conv("x", 32, 3)
    for width, depth in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        x = net.conv(x, width, 3, 2)
        for _ in range(depth):
            x = net.add(x, net.conv(net.conv(x, width // 2, 1), width, 3))
        routes.append(x)
    for level, width in enumerate((512, 256, 128)):
        if level:
            x = net.join_upsampled(net.conv(x, width, 1), routes[-1 - level])
        for _ in range(2):
            x = net.conv(net.conv(x, width, 1), 2 * width, 3)
        x = net.conv(x, width, 1)
        outputs.append(net.conv(net.conv(x, 2 * width, 3), 255, 1, active=False))
    return net.graph(*outputs)


NETWORKS: dict[str, Callable[[], g.Graph]] = {
    "MobileNetV1": _mobilenet_v1,
    "MobileNetV2": _mobilenet_v2,
    "ResNet-18": lambda: _resnet((2, 2, 2, 2), bottleneck=False),
    "ResNet-50": lambda: _resnet((3, 4, 6, 3), bottleneck=True),
    "Tiny YOLOv3": _tiny_yolo,
    "YOLOv3": _yolo,
}
