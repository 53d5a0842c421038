"""Small KL730 and KL630 models, written register by register.

Each operation also keeps a function for its result, written from the chips' formulas with nothing
from the simulator.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.npu_sim.isa import StreamBuilder, instruction_set
from kneron_mdl.parser import Tensor, new_model

DEPTHWISE, RGBA, CONV1, DENSE, SCALE, ADD = 5, 6, 7, 9, 15, 16


def shift(v, n):
    n = np.broadcast_to(n, v.shape).astype(np.int64)
    return np.where(n > 0, (v + (1 << (n - 1).clip(0))) >> n.clip(0), v << (-n).clip(0))


def saturate(v, bits):
    return v.clip(-(1 << bits - 1), (1 << bits - 1) - 1)


def packed(numbers, bits):
    whole = sum((int(n) & (1 << bits) - 1) << bits * i for i, n in enumerate(numbers))
    return whole.to_bytes(2 * bits, "little")


def record(kind, mode, fields=b"", body=b""):
    return struct.pack("<BBH12s", kind, mode, len(body) // 16, fields) + body


@dataclass(frozen=True)
class Stored:
    """A tensor in on-chip memory, and its (C, H, W) values as a function of the model's input."""

    start: int
    shape: tuple
    value: Callable
    size: int = 1
    steps: tuple = ()  # to the next group, row and column

    @property
    def groups(self):
        return -(-self.shape[0] // 16)

    def transposed(self):
        """The same entries with rows and columns exchanged."""
        (c, h, w), (group, row, column) = self.shape, self.steps
        value = lambda x: self.value(x).swapaxes(1, 2)  # noqa: E731
        return replace(self, shape=(c, w, h), value=value, steps=(group, column, row))


class Net:
    """`tweak(stream, name)` may change registers just before each command."""

    def __init__(self, target, size=(6, 8), seed=0, tweak=None):
        self.chip, self.stream, self.weights = find_chip(target), StreamBuilder(target), b""
        self.random, self.tweak = np.random.default_rng(seed), tweak
        self.isa = instruction_set(target)
        self.entries = self.chip.nmem_bytes // 16
        self.free = self.entries - 40  # so that tensors run past the end
        self.outputs, self.expected, self.output_bytes = [], [], 0
        rows, columns = size
        self.picture = Tensor("image", (1, 3, *size), "4W4C8B", (7,), (1.0,))
        self.input = replace(self.new((16, rows, columns // 4), None), shape=(4, *size))
        self.transfer("RDMA", 2, 0, self.input, (1, rows, columns // 4))

    def new(self, shape, value, size=1):
        _, rows, columns = shape
        steps = (rows * columns * size, columns * size, size)
        tensor = Stored(self.free % self.entries, shape, value, size, steps)
        self.free += tensor.groups * steps[0]
        return tensor

    def command(self, name, **arguments):
        if self.tweak:
            self.tweak(self.stream, name)
        self.stream.command(name, **arguments)
        self.stream.sync()

    def fetch(self, *records):
        data = b"".join(records)
        self.stream.set("GETW0", sa=len(self.weights))
        self.stream.set("GETW1", len=len(data))
        self.command("GETW")
        self.weights += data
        return len(data)

    def view(self, stem, names, tensor, groups, rows, columns, row_step=1):
        count, depth, step, group_step = (f"{stem}{name}" for name in names)
        self.stream.set(count, row_num=rows, col_num=columns)
        self.stream.set(depth, size=tensor.size, chg_num=groups)
        self.stream.set(step, row_offset=tensor.steps[1] * row_step, col_offset=tensor.steps[2])
        self.stream.set(group_step, chg_offset=tensor.steps[0])

    def start(self, register, tensor, row=0, column=0):
        at = tensor.start + row * tensor.steps[1] + column * tensor.steps[2]
        self.stream.set(register, se=at % self.entries)

    def transfer(self, unit, bank, address, tensor, grid):
        side, field = ("SRC", "sa") if unit == "RDMA" else ("DST", "da")
        length = grid[2] * 16 * tensor.size
        self.stream.set(f"{unit}{bank}_{side}0", **{field: address})
        self.stream.set(f"{unit}{bank}_{side}1", pitch_l=length)
        self.stream.set(f"{unit}{bank}_{side}2", pitch_c=length * grid[1])
        self.stream.set(f"{unit}{bank}_{side}3", len=length)
        self.stream.set(f"{unit}{bank}_BLK0", ch=grid[0])
        self.stream.set(f"{unit}{bank}_BLK1", line=grid[1])
        self.start(f"NMEM_{unit}0", tensor)
        self.view(f"NMEM_{unit}", "1234", tensor, *grid)
        self.command(unit, bank=bank)
        return length * grid[0] * grid[1]

    def finish(self, channels, wide, relu=False, clamp=None, fine=(-4, 0)):
        """The PCONV record of each group, and the function from sums to stored values."""
        bits, integers = self.chip.bias_bits, self.random.integers
        bias = integers(-(1 << bits - 8), 1 << bits - 8, channels)
        fine, gain = integers(*fine, channels), integers(-2, 1, channels)
        records = [
            record(0x1F, 0, b"", packed(gain[g], 4) + packed(fine[g], 4) + packed(bias[g], bits))
            for g in np.arange(channels).reshape(-1, 16)
        ]
        self.stream.set("RELU", post_relu_mode=int(clamp is not None))
        self.stream.set("RELU6", clamp=clamp or 0)

        def apply(sums):
            v = sums + (bias << 24 - bits)[:, None, None]
            v = saturate(shift(saturate(v, 24), fine[:, None, None]), 24)
            v = v.clip(0, 256 * clamp if clamp else None) if relu else v
            v = saturate(shift(v, gain[:, None, None]), 24)
            return saturate(shift(v, 8), 16) & ~1 if wide else saturate(shift(v, 16), 8)

        return records, apply

    def bands(self, rows):
        """Each core with its first row and its number of rows."""
        parts = np.array_split(np.arange(rows), min(self.chip.npu_cores, rows))
        return [(core, int(part[0]), len(part)) for core, part in enumerate(parts)]

    def masks(self, result):
        cores = (1 << len(self.bands(result.shape[1]))) - 1
        return record(0x0F, 0x3F, bytes([cores])) + record(0x1F, 0x3F, bytes([cores]))

    def run_conv(self, mode, sources, result, groups, at=(0, 0), width=1, stride=1, **flags):
        """One command. `at` is where the first tap lies for the first result."""
        x, (_, height, columns) = sources[0], sources[0].shape
        stream, bands, taps = (
            self.stream,
            self.bands(result.shape[1]),
            3 if mode == DEPTHWISE else 1,
        )
        extent = (result.shape[2] - 1) * stride + width
        left, right = max(-at[1], 0), max(at[1] + extent - columns, 0)
        first, used = max(at[1], 0), extent - left - right
        for core, row, count in bands:
            stem = f"NMEM_FM{core}_"
            under = (row + np.arange(count))[:, None] * stride + at[0] + np.arange(taps)
            top, bottom = int((under[:, 0] < 0).sum()), int((under[:, -1] >= height).sum())
            span = (count - 1) * stride + 3 if mode == DEPTHWISE else count
            entries = columns // 4 if mode == RGBA else used
            pointers = [(x, tap) for tap in range(3)] if taps > 1 else [(s, 0) for s in sources]
            for letter, (source, tap) in zip("ABC", pointers, strict=False):
                start = under[min(top if tap == 0 else 0, count - 1), tap]
                self.start(f"{stem}{letter}0", source, start, 0 if mode == RGBA else first)
                if letter != "C":
                    names = ("0", "1", letter + "1", letter + "2")
                    self.view(stem, names, source, x.groups, count, entries, stride)
            stream.set(stem + "2", row_s=stride)
            stream.set(
                f"FMAP{core}", row=span - top - bottom, col=columns if mode == RGBA else used
            )
            stream.set(f"FMCROP{core}", **({"st": first, "out": used} if mode == RGBA else {}))
            stream.set(f"CPAD{core}", t=top, b=bottom, l=left, r=right)
            self.view(f"NMEM_ST{core}_", "1234", result, groups, count, result.shape[2])
            stream.set(f"NMEM_ST{core}_5", ch_wen=0xFFFF)
        stream.set("FMAP", ch=x.shape[0])
        stream.set("NEXT", ch=16 * groups)
        stream.set("TRIM", mode=1)
        stream.set("PCONV", trim=stride - 1, post_relu=flags.pop("relu", 0))
        flags = {"full_ch": 1, "16b": mode == ADD, "acc": mode == DENSE} | flags
        stream.set("CONV", mode=mode, core_en=2 ** len(bands) - 1, oformat=result.size - 1, **flags)
        self.command("CONV")

    def aim(self, result):
        for core, row, _ in self.bands(result.shape[1]):
            self.start(f"NMEM_ST{core}_0", result, row)

    def conv(
        self,
        x,
        channels,
        kernel=1,
        stride=1,
        wide=False,
        joined=True,
        mode=CONV1,
        sum_shifts=(0, -2, -4),
        **finish,
    ):
        """A kernel is a pass for each tap, or each row for the picture, looped over the groups."""
        mode, pad = RGBA if x is self.input else mode, kernel // 2
        weights = self.random.integers(-20, 21, (channels, x.shape[0], kernel, kernel))
        weights[:, 3:] *= mode != RGBA
        shifts = self.random.choice(sum_shifts, channels)
        biases, apply = self.finish(channels, wide, **finish)
        size = [(n + 2 * pad - kernel) // stride + 1 for n in x.shape[1:]]
        taps = [(i, j) for i in range(kernel) for j in range(1 if mode == RGBA else kernel)]

        def value(picture):
            source = np.pad(picture, ((0, 1), (0, 0), (0, 0))) if mode == RGBA else x.value(picture)
            padded, total = np.pad(source, ((0, 0), (pad, pad), (pad, pad))), 0
            for i, j in taps:
                sums = 0
                for k in range(3) if mode == RGBA else [j]:
                    seen = padded[:, i::stride, k::stride][:, : size[0], : size[1]]
                    sums = sums + np.einsum("oc,chw->ohw", weights[:, :, i, k], seen)
                total = saturate(total + shift(sums, shifts[:, None, None]), 24)
            return apply(total)

        result = self.new((channels, *size), value, 1 + wide)
        records = [self.masks(result)]
        for bias, own in zip(biases, np.arange(channels).reshape(-1, 16), strict=True):
            fields = packed(shifts[own], 5)
            for i, j in taps:
                row = weights[own, :, i].astype(np.int8)
                blocks = [row[:, at : at + 16, j].tobytes() for at in range(0, x.shape[0], 16)]
                if mode == RGBA:
                    records.append(record(0x0F, mode, fields, bytes(16) + row[..., ::-1].tobytes()))
                elif joined:
                    records.append(record(0x0F, mode | 0x80, fields, b"".join(blocks)))
                else:
                    records += [record(0x0F, mode, fields, bytes(16) + each) for each in blocks]
            records += [bias, record(0xFF, 0)]
        self.fetch(*records)
        self.aim(result)
        relu = finish.get("relu", False)
        if kernel == 1:
            self.run_conv(mode, [x], result, result.groups, stride=stride, relu=relu)
            return result
        self.stream.set("R1", reg=result.steps[0])
        self.stream.command("DO")
        for number, (i, j) in enumerate(taps):
            series = {"ch_resume": number > 0, "full_ch": number == len(taps) - 1, "relu": relu}
            width = 3 if mode == RGBA else 1
            self.run_conv(mode, [x], result, 1, (i - pad, j - pad), width, stride, **series)
        for core, _, _ in self.bands(size[0]):
            number = self.isa.numbers[f"NMEM_ST{core}_0"]
            for name in ("LOAD", "ADD", "STORE"):
                self.stream.command(name, register=number)
        self.stream.command("LOOP", repeats=result.groups - 1)
        return result

    def depthwise(self, x, stride=1, **finish):
        weights = self.random.integers(-40, 41, (x.shape[0], 3, 3))
        biases, apply = self.finish(x.shape[0], False, **finish)
        size = [(n - 1) // stride + 1 for n in x.shape[1:]]

        def value(picture):
            padded = np.pad(x.value(picture), ((0, 0), (1, 1), (1, 1)))
            taps = (
                weights[:, i, j, None, None]
                * padded[:, i::stride, j::stride][:, : size[0], : size[1]]
                for i, j in np.ndindex(3, 3)
            )
            return apply(saturate(sum(taps) << 4, 24))

        result = self.new((x.shape[0], *size), value)
        stored = weights[:, :, ::-1].swapaxes(1, 2).astype(np.int8).reshape(-1, 16 * 9)
        records = (record(0x0F, 5, packed([-4] * 16, 5), bytes(16) + w.tobytes()) for w in stored)
        self.fetch(self.masks(result), *records, *biases)
        self.aim(result)
        relu = finish.get("relu", False)
        self.run_conv(DEPTHWISE, [x], result, x.groups, (-1, -1), 3, stride, relu=relu)
        return result

    def scale(self, x, wide=False, again=False, alike=False):
        """`again` runs it once more with refetched records, and `alike` treats all channels so."""
        factors = self.random.integers(60, 127, 1 if alike else x.shape[0]) + np.zeros(
            x.shape[0], int
        )
        unit = record(
            0x1F, 0, b"", bytes(8) + packed([-1] * 16, 4) + bytes(2 * self.chip.bias_bits)
        )

        def value(picture):
            v = saturate(factors[:, None, None] * x.value(picture) << 9, 24)
            return saturate(shift(v, 8), 16) & ~1 if wide else saturate(shift(v, 16), 8)

        result = self.new(x.shape, value, 1 + wide)
        rows = factors.astype(np.int8).reshape(-1, 16)
        records = (record(0x0F, 0x8F, packed([-8] * 16, 5), row.tobytes()) + unit for row in rows)
        fetched = self.fetch(self.masks(result), *records)
        self.aim(result)
        self.run_conv(SCALE, [x], result, x.groups)
        if again:
            self.stream.set("GETW2", rptr=fetched)
            self.command("GETW", refetch=1)
            self.run_conv(SCALE, [x], result, x.groups)
        return result

    def add(self, a, b):
        shifts = self.random.integers(0, 3, (2, a.shape[0]))
        biases, apply = self.finish(a.shape[0], False, fine=(-1, 0))

        def value(picture):
            terms = (
                shift(128 * x.value(picture), n[:, None, None])
                for x, n in zip((a, b), shifts, strict=True)
            )
            return apply(saturate(sum(terms), 24))

        result = self.new(a.shape, value)
        fields = (
            packed(shifts[0, g], 3) + packed(shifts[1, g], 3)
            for g in np.arange(a.shape[0]).reshape(-1, 16)
        )
        self.fetch(self.masks(result), *(record(0x0F, ADD, f, bytes(48)) for f in fields), *biases)
        self.aim(result)
        self.run_conv(ADD, [a, b], result, a.groups)
        return result

    def pfunc(self, mode, x, result, starts=4, lanes=0xFFFF, grid=None, oformat=None):
        for stem, tensor, turns in (("NMEM_PI", x, 4), ("NMEM_PO", result, starts)):
            groups, rows, columns = (
                grid if grid and tensor is result else (tensor.groups, *tensor.shape[1:])
            )
            self.view(stem, "0123", tensor, groups, 0, columns, turns)
            self.stream.set(stem + "4", total_row=rows)
            for row, letter in enumerate("ABCD"):
                self.start(stem + letter, tensor, row)
        self.stream.set("NMEM_PO5", ch_wen=lanes)
        self.stream.set("PFMAP0", row=x.shape[1], col=x.shape[2])
        self.stream.set("PFMAP1", ch=x.shape[0])
        self.stream.set("PFUNC", mode=mode, iformat=x.size - 1, oformat=oformat or result.size - 1)
        self.command("PFUNC")
        return result

    def max_pool(self, x):
        c, h, w = x.shape
        value = lambda p: x.value(p).reshape(c, h // 2, 2, w // 2, 2).max(axis=(2, 4))  # noqa: E731
        self.stream.set("POOL", op=0, mode=2)
        return self.pfunc(0, x, self.new((c, h // 2, w // 2), value, x.size), starts=2)

    def copy(self, x):
        """As 8-bit values."""
        self.stream.set("FCON", ch_sel=2)
        value = lambda p: saturate(shift(x.value(p), 8 * (x.size - 1)), 8)  # noqa: E731
        return self.pfunc(1, x, self.new(x.shape, value))

    def zero_from(self, x, channel):
        """Clear the last group's channels from this one on, in place."""
        last = replace(x, start=x.start + (x.groups - 1) * x.steps[0], shape=(16, *x.shape[1:]))
        self.pfunc(2, last, last, lanes=0xFFFF >> channel % 16 << channel % 16)
        kept = (np.arange(x.shape[0]) < channel)[:, None, None]
        return replace(x, value=lambda picture: x.value(picture) * kept)

    def average(self, x):
        down, up = self.random.integers(4, 7, x.shape[0]), self.random.integers(0, 2, x.shape[0])
        groups = np.arange(x.shape[0]).reshape(-1, 16)
        self.fetch(
            *(record(0x2F, 0, packed(down[g], 4) + packed(up[g], 2), bytes(16)) for g in groups)
        )
        self.stream.set("POOL", op=2, mode=12, gap_mul=10700)

        def value(picture):
            total = x.value(picture).sum(axis=(1, 2), keepdims=True)
            return saturate(shift(10700 * total, (21 + down - up)[:, None, None]), 8)

        return self.pfunc(0, x, self.new((x.shape[0], 1, 1), value))

    def flatten(self, x, channels):
        """The first channels, of one group, in (C, H, W) order; only the KL730 can do this."""
        pixels = x.shape[1] * x.shape[2]
        result = self.new(
            (channels * pixels, 1, 1), lambda p: x.value(p)[:channels].reshape(-1, 1, 1)
        )
        for stem, tensor, byte_step, line_step in (("R", x, 16, 1), ("W", result, 1, pixels)):
            numbers = [pixels, byte_step, 1, 0, pixels, channels, line_step, *[1, 0] * 4, 1]
            for index, number in enumerate([*numbers, 16 * tensor.start]):
                _, fields = self.isa.register(f"NMEM_FT{stem}{index}")
                self.stream.set(fields.owner, **dict.fromkeys(fields.spans, number))
        self.stream.set("PFUNC", mode=3)
        self.command("PFUNC")
        return result

    def output(self, x, channels=None):
        """In 16W1C8B if `channels` says how many; otherwise as it is."""
        (c, h, w), layout, grid = x.shape, "1W16C8BHL" if x.size > 1 else "1W16C8B", None
        stored = x
        if channels:
            c, layout, grid = channels, "16W1C8B", (channels, h, -(-w // 16))
            stored = self.new((16 * c, *grid[1:]), None)
            self.stream.set("FCON")
            self.pfunc(1, replace(x, shape=(c, h, w)), stored, grid=grid, oformat=2)
        self.output_bytes += self.transfer(
            "WDMA", 1, self.output_bytes, stored, grid or (x.groups, h, w)
        )
        self.outputs.append(Tensor(f"out_{len(self.outputs)}", (1, c, h, w), layout, (4,), (1.5,)))
        self.expected.append(lambda picture: x.value(picture)[None, :c])

    def commands(self):
        self.stream.command("INTR", code=0x81)
        return self.stream.to_bytes()

    def model(self):
        return new_model(
            self.chip.name, self.commands(), self.weights, [self.picture], self.outputs
        )

    def results(self, picture):
        return [value(picture[0].astype(np.int64)) for value in self.expected]


def residual(net):
    stem = net.conv(net.input, 32, 3, relu=True)
    branch = net.conv(net.depthwise(net.scale(stem, again=True)), 32, wide=True, joined=False)
    net.output(net.add(branch, net.scale(net.zero_from(stem, 24), wide=True)), 20)


def strided(net):
    x = net.depthwise(net.conv(net.input, 16, 3, 2, relu=True, clamp=0x1000), 2, relu=True)
    net.output(net.conv(x, 32, 3))


def pooled(net):
    x = net.conv(net.conv(net.input, 16, 3), 32, 3, 1, wide=True)
    net.output(net.copy(net.max_pool(x)))
    net.output(net.conv(net.average(x), 16, mode=DENSE), 10)
    net.output(x)


def transposed(net):
    x = net.copy(net.conv(net.input, 16, 3).transposed())
    net.output(net.conv(net.depthwise(x), 16, stride=2), 16)


def flattened(net):
    x = net.conv(net.input, 16, 3, 2)
    net.output(net.conv(net.flatten(x, 4), 16, mode=DENSE), 5)
    net.output(net.scale(net.flatten(x, 8), alike=True))
    net.output(net.scale(net.flatten(x, 8)))


NETWORKS = {f.__name__: f for f in (residual, strided, pooled, transposed, flattened)}


def build(name, target="KL730", **options):
    net = Net(target, **options)
    NETWORKS[name](net)
    return net
