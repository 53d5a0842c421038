"""Fixed-point networks whose numbers the KL520 can hold: a builder, and a hypothesis strategy."""

import dataclasses
import math

import numpy as np
from hypothesis import strategies as st

from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    FloatFinish,
    GlobalSum,
    MaxPool,
    Multiplier,
    Operator,
    Pass,
    Slice,
    Value,
    build_graph,
    infer_value,
)

ACTIVATIONS = (None, "relu", "relu6", "leaky", "parametric", "headroom")
# For a net right shift of the sums: the sum_shift that goes with a sum_gain of 0 to 3.
_SHIFTS = np.array([-4, 0, 1, 2, 4, 8])


class Network:
    """Adds layers with random numbers, scaled so that results spread over the int8 range."""

    strides = (1, 2, (1, 2), (4, 2))
    pools = ((2, 2), (3, 2), (2, 1), (3, 1), (5, 1), (4, 4), (5, 2), (1, 2))  # sizes and strides

    def __init__(self, shape, seed=0):
        self.rng = np.random.default_rng(seed)
        self.values = {"x": Value((1, *shape), "int8", (1.0,), (7,))}
        self.layers = []

    def shape(self, name):
        return self.values[name].shape[1:]

    def graph(self, *outputs):
        return build_graph({"x": self.values["x"]}, self.layers, outputs, self.values)

    def put(self, kind, inputs, *fields, value=None, **named):
        name = f"{kind.__name__.lower()}{len(self.layers)}"
        layer = kind(name, tuple(inputs), (name,), *fields, **named)
        self.values[name] = value or infer_value(layer, [self.values[n] for n in inputs])
        self.layers.append(layer)
        return name

    def each(self, channels, low, high):
        return self.rng.integers(low, high, channels, np.int32, endpoint=True)

    def stages(self, finish, activation=None, scale=False):
        channels = len(finish.bias)
        fields = {}
        if scale:
            shifts = self.rng.choice(np.array([13, 14, 15, 16, 17], np.int32), channels)
            factors = np.minimum(self.each(channels, 4000, 11000) << shifts - 13, 32767)
            fields["scale"] = Multiplier(factors, shifts)
        if activation:
            fields["gain"] = gain = self.each(channels, 0, 3 if activation == "headroom" else 1)
            fields["high"] = 32767 >> gain
        if activation in ("relu", "relu6"):
            fields["low"] = np.zeros(channels, np.int32)
        if activation == "relu6":
            fields["high"] = np.minimum(fields["high"], self.each(1, 8000, 20000))
        if activation in ("leaky", "parametric"):
            slopes = np.resize(
                self.each(1 if activation == "leaky" else channels, -2000, 6000), channels
            )
            fields["slope"] = Multiplier(slopes, np.full(channels, 13, np.int32))
        return dataclasses.replace(finish, **fields)

    def _weighted(self, source, layer, shape, stages):
        """Fit a float layer to the chip, and give it integers."""
        weights = self.rng.integers(-128, 127, shape, np.int8, endpoint=True)
        layer = codegen.fit_layer(
            dataclasses.replace(layer, weights=weights), (1, *self.shape(source))
        )
        channels = len(weights)
        wanted = round(math.log2(74 * 40 * math.sqrt(weights[0].size) / 8192))
        shifts = _SHIFTS[
            np.minimum(np.searchsorted(_SHIFTS, wanted + self.each(channels, 0, 1)), 5)
        ]
        gains = np.clip(shifts - wanted, 0, 5).astype(np.int32)
        bias = self.each(channels, -3000, 3000)
        finish = FixedFinish(shifts.astype(np.int32), gains, bias, np.zeros(channels, np.int32))
        if isinstance(layer, Dense):
            total = average(channels, 1)
            finish = dataclasses.replace(finish, bias=bias // layer.part_count, global_sum=total)
        fields = {**vars(layer), "finish": stages(finish, isinstance(layer, Dense))}
        for name in ("name", "inputs", "outputs"):
            del fields[name]
        return self.put(type(layer), [source], **fields)

    def conv(
        self, source, outputs, kernel=3, stride=1, pads=None, groups=1, activation="relu", **more
    ):
        kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
        strides = (stride, stride) if isinstance(stride, int) else stride
        pads = pads or (kernel[0] // 2, kernel[1] // 2) * 2
        layer = Conv("", (), (), None, FloatFinish(), strides, tuple(pads), groups)
        scale = more.pop("scale", False)

        def stages(finish, _):
            return dataclasses.replace(self.stages(finish, activation, scale), **more)

        return self._weighted(
            source, layer, (outputs, self.shape(source)[0] // groups, *kernel), stages
        )

    def depthwise(self, source, *arguments, **named):
        channels = self.shape(source)[0]
        return self.conv(source, channels, *arguments, groups=channels, **named)

    def dense(self, source, outputs, activation=None):
        def stages(finish, is_dense):
            return dataclasses.replace(finish, bits=16) if activation and is_dense else finish

        layer = Dense("", (), (), None, FloatFinish())
        result = self._weighted(source, layer, (outputs, math.prod(self.shape(source))), stages)
        return self.rescale(result, activation, scale=False) if activation else result

    def rescale(self, source, activation=None, scale=True, **more):
        finish = self.stages(FixedFinish.neutral(self.shape(source)[0]), activation, scale)
        return self.put(Pass, [source], dataclasses.replace(finish, **more))

    def add(self, first, second, activation=None, scale=False):
        finish = self.stages(FixedFinish.neutral(self.shape(first)[0]), activation, scale)
        return self.put(Add, [first, second], finish, saturate=True)

    def average(self, source, activation=None):
        channels, rows, columns = self.shape(source)
        total = average(channels, rows * columns)
        return self.rescale(source, activation, scale=False, global_sum=total)

    def pool(self, source, size=2, stride=2, pads=(0, 0, 0, 0), zero_padding=False):
        return self.put(MaxPool, [source], (size, size), (stride, stride), pads, zero_padding)

    def concat(self, *parts):
        return self.put(Concat, parts)

    def slice(self, source, start, stop):
        return self.put(Slice, [source], start, stop)

    def upsample(self, source, ratio=2):
        channels, rows, columns = self.shape(source)
        value = Value((1, channels, ratio * rows, ratio * columns), "int8")
        return self.put(Operator, [source], "Upsample", {"mode": "nearest"}, value=value)


def average(channels, count):
    shift = min(14 + (count - 1).bit_length(), 23)
    factor = np.full(channels, round(2**shift / count), np.int32)
    return GlobalSum(
        np.zeros(channels, np.int32), Multiplier(factor, np.full(channels, shift, np.int32))
    )


def resnet(depths, bottleneck, size=224, classes=1000, head=True, network=Network):
    """As the vendor's compiler has it: the shortcut is rescaled, and each add has a scale."""
    net = network((3, size, size))
    x = net.pool(net.conv("x", 64, 7, 2), 3, 2, (1, 1, 1, 1))
    for level, depth in enumerate(depths):
        width = 64 << level
        outputs = 4 * width if bottleneck else width
        for block in range(depth):
            stride = 2 if level and not block else 1
            if bottleneck:
                y = net.conv(net.conv(x, width, 1), width, 3, stride)
                y = net.conv(y, outputs, 1, activation=None)
            else:
                y = net.conv(net.conv(x, width, 3, stride), width, activation=None)
            if net.shape(y) == net.shape(x):
                shortcut = net.rescale(x)
            else:
                shortcut = net.conv(x, outputs, 1, stride, activation=None)
            x = net.add(y, shortcut, "relu", scale=True)
    return net.graph(net.dense(net.average(x), classes) if head else x)


def tiny_yolo(size=416, width=16):
    net = Network((3, size, size))
    x = "x"
    for level in range(5):
        route = net.conv(x, width << level, activation="leaky")
        x = net.pool(route)
    x = net.pool(net.conv(x, 32 * width, activation="leaky"), 2, 1, (0, 0, 1, 1))
    x = net.conv(net.conv(x, 64 * width, activation="leaky"), 16 * width, 1, activation="leaky")
    coarse = net.conv(net.conv(x, 32 * width, activation="leaky"), 255, 1, activation=None)
    x = net.concat(net.upsample(net.conv(x, 8 * width, 1, activation="leaky")), route)
    fine = net.conv(net.conv(x, 16 * width, activation="leaky"), 255, 1, activation=None)
    return net.graph(coarse, fine)


KINDS = ("pointwise", "conv", "any conv", "depthwise", "grouped", "dense", "add", "residual")
KINDS += ("pass", "average", "pool", "conv and pool", "concat", "slice", "upsample")
_CHANNELS = (1, 2, 3, 5, 8, 9, 12, 16, 17, 24, 33, 64, 70)


class _Drawing:
    def __init__(self, draw, net):
        self.draw, self.net = draw, net

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def narrow_values(self):
        return [name for name, value in self.net.values.items() if value.dtype == "int8"]

    def partner(self, source, axes):
        shape = self.net.shape(source)[axes]
        return self.pick(*(n for n in self.narrow_values() if self.net.shape(n)[axes] == shape))

    def window(self, source):
        kernel = self.pick(3, 5, 7, 2, None)
        kernel = (kernel,) * 2 if kernel else tuple(self.draw(st.integers(1, 7)) for _ in "yx")
        pads = [self.pick(size // 2, 0, size - 1) for size in kernel * 2]
        for axis, size in enumerate(self.net.shape(source)[1:]):
            pads[axis + 2] = max(pads[axis + 2], kernel[axis] - size - pads[axis])
        return {"kernel": kernel, "stride": self.pick(*self.net.strides), "pads": pads}

    def pool(self, source):
        size, stride = self.pick(*self.net.pools)
        pads = tuple(self.pick(0, size // 2) for _ in range(4))
        if min(self.net.shape(source)[1:]) < size:
            return source
        return self.net.pool(source, size, stride, pads, self.pick(False, True))

    def layer(self, source, kind):
        net, activation, outputs = self.net, self.pick(*ACTIVATIONS), self.pick(*_CHANNELS)
        channels, rows, columns = net.shape(source)
        stages = {"activation": activation, "scale": self.pick(False, False, True)}
        if kind in ("pointwise", "conv"):
            return net.conv(source, outputs, 3 if kind == "conv" else 1, self.pick(1, 2), **stages)
        if kind == "any conv":
            return net.conv(source, outputs, **self.window(source), **stages)
        if kind == "depthwise":
            return net.depthwise(source, **self.window(source), **stages)
        if kind == "grouped":
            groups = self.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
            return net.conv(source, groups * self.pick(1, 2, 3), self.pick(1, 3), groups=groups)
        if kind == "dense" and 4 * -(-channels // 64) * rows * columns <= 8191:
            return net.dense(source, outputs, activation)
        if kind == "add":
            return net.add(source, self.partner(source, slice(None)), **stages)
        if kind == "residual":
            branch = net.conv(net.conv(source, outputs), channels, self.pick(1, 3), activation=None)
            return net.add(branch, self.pick(net.rescale, str)(source), **stages)
        if kind == "average":
            return net.average(source, self.pick(None, activation))
        if kind == "pool":
            return self.pool(source)
        if kind == "conv and pool" and min(rows, columns) > 1:
            return net.conv(net.pool(net.conv(source, outputs, activation=activation)), outputs)
        if kind == "concat":
            others = [self.partner(source, slice(1, None)) for _ in range(self.pick(1, 2))]
            return net.concat(*others, source)
        if kind == "slice":
            start = self.draw(st.integers(0, channels - 1))
            return net.slice(source, start, self.draw(st.integers(start + 1, channels)))
        if kind == "upsample" and rows * columns < 1500:
            return net.upsample(source, self.pick(2, 2, 3))
        return net.rescale(source, **stages, bias=net.each(channels, 0, 900) * self.pick(0, 0, 1))


@st.composite
def chip_graphs(draw, kinds=KINDS, max_layers=6, max_rows=45, max_columns=67, network=Network):
    """Branching graphs of odd sizes, with one to three outputs."""
    shape = [draw(st.integers(1, most)) for most in (4, max_rows, max_columns)]
    net = network(shape, draw(st.integers(0, 2**32 - 1)))
    drawing, last = _Drawing(draw, net), "x"
    outputs = []
    for _ in range(draw(st.integers(1, max_layers))):
        if drawing.pick(False, False, False, False, True) and len(outputs) < 2:
            outputs.append(last)
            last = drawing.pick(*drawing.narrow_values())
        last = drawing.layer(last, drawing.pick(*kinds))
    return net.graph(*outputs, last)
