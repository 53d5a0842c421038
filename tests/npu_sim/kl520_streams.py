"""Small KL520 models assembled by hand, with their expected results from plain formulas."""

import numpy as np

import kneron_mdl as km
from kneron_mdl.npu_sim.isa import StreamBuilder
from kneron_mdl.npu_sim.kl520.records import pack_records
from kneron_mdl.parser import PLACEHOLDERS, Tensor, build_nef, new_model
from tests.npu_sim.formulas import correlate, rnd, sat8, sat16


def up(value, unit):
    return -(-value // unit)


class Stream(StreamBuilder):
    def __init__(self):
        super().__init__("KL520")
        self.weights = b""

    def view(self, name, bank, w, h, strips=1):
        self.set(f"NMEM_{name}0", config=bank)
        self.set(f"NMEM_{name}1", w=w, h=h)
        self.set(f"NMEM_{name}2", l=strips)

    def transfer(self, unit, register_set, address, bank, w, h, strips):
        stem = f"{unit}{register_set}"
        side = f"{stem}_SRC" if unit == "RDMA" else f"{stem}_DST"
        self.set(side + "0", **{"sa" if unit == "RDMA" else "da": address})
        self.set(side + "1", pitch=16 * w * strips)
        self.set(side + "2", len=16 * w * strips)
        self.set(stem + "_BLK", line=h - 1)
        self.view(unit, bank, w, h, strips)
        self.command(unit, bank=register_set)

    def fetch(self, records):
        self.set("GETW0", sa=PLACEHOLDERS["weights"] + len(self.weights))
        self.set("GETW1", len=len(records))
        self.command("GETW")
        self.weights += records

    def shapes(self, inputs, rows, columns, outputs, first=0, format=8):
        self.set("FMAP0", row=rows, col=columns)
        self.set("FMAP1", ch=inputs)
        self.set("NEXT0", ch_start=first, ch_end=first + outputs - 1)
        self.set("NEXT1", format=format)

    def model(self, input_shape, output_shape, **more):
        self.sync()
        self.command("INTR", code=0x81)
        inputs = [Tensor("", (1, *input_shape), "4W4C8B", (7,), (1.0,))]
        outputs = [Tensor("", (1, *output_shape), "16W1C8B", (3,), (1.0,))]
        built = new_model("KL520", self.to_bytes(), self.weights, inputs, outputs, **more)
        return km.load(build_nef([built])).models[0]


def large_kernel_in_bands(rows=11, columns=18, bands=((0, 4, 2), (4, 11, 1))):
    """A padded 5x5 kernel and leaky ReLU. A band is (first row, end row, channels at a time)."""
    rng = np.random.default_rng(1)
    kernel = np.zeros((4, 3, 6, 6), np.int8)
    kernel[:, :, :5, :5] = rng.integers(-128, 128, (4, 3, 5, 5))
    kernel[2, :, 4] = 0  # by itself this channel would look like a smaller kernel
    bias, w = np.array([300, -700, 0, 90]), up(columns, 16)
    tiles = [kernel[:, :, i : i + 3, j : j + 3] for i in (0, 3) for j in (0, 3)]
    s = Stream()
    for first_row, end_row, chunk in bands:
        top, bottom = max(first_row - 2, 0), min(end_row + 2, rows)
        height, count = bottom - top, end_row - first_row
        s.transfer("RDMA", 2, top * w * 64, 1, 4, height, w)
        s.view("FM", 1, 4, height, w)
        s.view("ST", 2, w, 4 * count)
        s.set("TRIM", ho=3, wo=3)
        s.set("TRIM0", hc=3 + count, wc=3 + columns)
        s.set("RELU", mode=1)
        for first in range(0, 4, chunk):
            s.shapes(4, height, columns, chunk, first)
            s.set("NEXT2", line=first * count)
            for number, tile in enumerate(tiles):
                own, last, (i, j) = slice(first, first + chunk), number == 3, divmod(number, 2)
                numbers = {"sum_code": 4, "bias": bias[own], "slope": 1024, "relu_gain": 1}
                s.fetch(pack_records(10, chunk, tile[own], **numbers))
                above, below = 2 - first_row + top, 2 + end_row - bottom
                s.set("ZPAD", t=above + 3 - 3 * i, b=below + 3 * i, l=5 - 3 * j, r=2 + 3 * j)
                s.set(
                    "CONV", mode=10, en=1, pformat=1, ps_och=1, ch_resume=number > 0, full_ch=last
                )
                s.set("STORE", en=last)
                s.set("PCONV", en=last, relu=last, order=2 * last)
                s.command("CONV")
        s.transfer("WDMA", 0, PLACEHOLDERS["output"] + first_row * w * 64, 2, w, count, 4)

    def expected(x):
        padded, v = np.pad(x, ((0, 0), (2, 3), (2, 3))), 0
        for number, tile in enumerate(tiles):
            i, j = (3 * n for n in divmod(number, 2))
            v = sat16(v + rnd(correlate(padded[:, i : i + rows + 2, j : j + columns + 2], tile), 2))
        v = sat16(v + bias[:, None, None])
        return [sat8(rnd(np.clip(np.where(v < 0, rnd(v * 1024, 13), v), -16384, 16383) * 2, 8))]

    return s.model((3, rows, columns), (4, rows, columns)), expected


def every_mode():
    """RGBA, 3x3 with pooling, depthwise, add, reformat, 1x1 to 16 bits, global pooling, dense."""
    rng = np.random.default_rng(2)
    k10, k0, k6, k2, k8 = (
        rng.integers(-100, 100, shape).astype(np.int8)
        for shape in ((10, 3, 3, 3), (6, 10, 3, 3), (6, 1, 3, 3), (70, 6, 1, 1), (5, 70))
    )
    s = Stream()

    def conv(mode, records=None, *, pad=0, **stages):
        if records:
            s.fetch(records)
        s.set("ZPAD", t=pad, l=pad, b=pad, r=pad)
        flags = {"en": mode < 19, "pformat": 2 if mode in (15, 19) else 1, "ch_resume": mode == 15}
        s.set("CONV", mode=mode, full_ch=1, **flags)
        s.set("PCONV", en=bool(records), **stages)
        s.command("CONV")

    s.set("STORE", en=1)
    s.transfer("RDMA", 2, 0, 1, 4, 13, 1)
    s.view("FM", 1, 4, 13), s.view("ST", 2, 4, 14), s.shapes(4, 13, 13, 10, format=9)
    s.set("TRIM", w=1, hm=2), s.set("RELU", mode=3), s.set("RELU6", clamp=9000)
    conv(10, pack_records(10, 10, k10, sum_code=4, bias=500, relu_gain=1), pad=1, relu=1, order=2)
    s.view("FM", 2, 4, 14), s.view("ST", 1, 1, 18), s.shapes(16, 7, 7, 6)
    s.set("TRIM"), s.set("RELU", mode=0), s.set("POOL", stride=1)
    conv(0, pack_records(0, 6, k0, sum_code=5, sum_gain=3), pad=1, relu=1, pool=1, order=2)
    s.view("FM", 1, 1, 18), s.view("ST", 2, 1, 18), s.shapes(6, 3, 3, 6)
    conv(6, pack_records(6, 6, k6, bias=-99), pad=1)
    s.view("PS", 2, 1, 18), s.view("ST", 1, 1, 18), s.set("BN", mode=1)
    conv(15, pack_records(15, 6, bn_scale=20000), bn=1)
    s.view("PS", 1, 1, 18), s.view("ST", 2, 3, 12), s.shapes(6, 3, 3, 6, format=10)
    conv(19)
    s.view("FM", 2, 3, 12), s.view("ST", 1, 1, 210), s.shapes(64, 3, 3, 70, format=0)
    conv(2, pack_records(2, 70, k2))
    s.view("PS", 1, 1, 210), s.view("ST", 2, 1, 8), s.shapes(70, 3, 3, 70, format=10)
    s.set("POOL", mode=3), s.set("GAP", mul=29127, shift=5)
    conv(20, pack_records(20, 70), pool=1, order=4)
    s.view("FM", 2, 1, 8), s.view("ST", 1, 1, 5), s.shapes(1, 8, 16, 5)
    s.set("GAP", mul=16384, shift=9)
    conv(8, pack_records(8, 5, k8[:, :, None, None], sum_code=3, bias=40), pool=1, order=4)
    s.transfer("WDMA", 0, PLACEHOLDERS["output"], 1, 1, 1, 5)

    def expected(x):
        v = sat16(sat16(rnd(correlate(x, k10, 1), 2)) + 500)[:, ::2, ::2]
        x = sat8(rnd(np.clip(v, 0, 9000) * 2, 8))
        v = sat16(rnd(correlate(x[:8], k0[:, :8], 1), 4))
        v = np.maximum(sat16(sat16(v + rnd(correlate(x[8:], k0[:, 8:], 1), 4)) * 8), 0)
        x = sat8(rnd(v[:, :6, :6].reshape(6, 3, 2, 3, 2).max(axis=(2, 4)), 8))
        v = np.concatenate([correlate(x[c : c + 1], k6[c : c + 1], 1) for c in range(6)])
        v = sat8(x + sat8(rnd(sat16(sat16(v) - 99), 8))) * 256
        v = sat16(correlate(sat8(rnd(rnd(v * 20000, 15), 8)), k2))
        x = sat8(rnd(sat16(rnd(v.sum(axis=(1, 2)) * 29127, 18)), 8))
        products = np.pad(k8 * x, ((0, 0), (0, 58))).reshape(5, 8, 16)
        v = sat16(sat16(rnd(products.sum(axis=2), 1)) + 40).sum(axis=1)
        return [sat8(rnd(sat16(v), 8)).reshape(5, 1, 1)]

    return s.model((3, 13, 13), (5, 1, 1)), expected
