"""One small KL720 stream for each mode that no real file uses, and for each composed form.

A case writes commands into a `Stream`, and returns the expected result from plain formulas.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.npu_sim.formulas import correlate, rnd, sat8, sat16
from tests.npu_sim.kl720_streams import POOL_RECORD, batched, load, record, taps, tensor, view

CASES = {}
IDENTITY = record(15, [64], fine=-2)


def case(*inferred, kinds=None, arguments=((),)):
    """`inferred` is what the model must be said to rely on, and `kinds` the layers it lifts to."""

    def add(function):
        for each in arguments:
            name = " ".join([function.__name__, *map(str, each)])
            CASES[name] = (function, each, inferred, kinds)
        return function

    return add


@dataclass(frozen=True)
class OnChip:
    """A tensor in the layout 1W16C8B, or with a `span` of 2 in 1W16C8BHL."""

    x: int
    w: int
    shape: tuple
    span: int = 1

    @property
    def groups(self):
        return -(-self.shape[0] // 16)

    def view(self, name, s=1, offset_s=0, y=0):
        return view(name, self.x, self.w, s, offset_s, self.groups * self.shape[1], y)


class Stream:
    def __init__(self):
        self.listing, self.weights, self.free = "", b"", 0
        self.rng = np.random.default_rng(1)

    def kernel(self, *shape):
        return self.rng.integers(-60, 60, shape).astype(np.int8)

    def new(self, shape, span=1):
        """Room for a tensor, whose lines are folded after four entries."""
        placed = OnChip(self.free, 4, tuple(shape), span)
        self.free += 4 * -(-placed.groups * shape[1] * -(-shape[2] * span // 4) // 32)
        return placed

    def start(self, shape, span=1):
        """The model's input, as an array and on the chip."""
        self.input = tensor(shape, "1W16C8B" if span == 1 else "1W16C8BHL")
        dtype = np.int8 if span == 1 else np.int16
        self.x = self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        return self.x.astype(np.int64) & -span, self.move("RDMA", 2, 0, self.new(shape, span))

    def dma(self, unit, bank, address, planes, lines, length, pitches, mode=0):
        outside, inside = ("SRC", "DST") if unit == "RDMA" else ("DST", "SRC")
        stem = f"CONF {unit}{bank}_"
        self.listing += f"""
            {stem}{outside}0 {outside[0].lower()}a={address}
            {stem}{outside}1 pitch_l={pitches[1]}
            {stem}{outside}2 pitch_c={pitches[0]}
            {stem}{outside}3 len={length}
            {stem}{inside} {inside[0].lower()}m={mode}
            {stem}BLK0 ch={planes} line_c={lines}
            {stem}BLK1 line={lines}
            {unit} bank={bank}
        """

    def move(self, unit, bank, address, t, pitches=None):
        length = 16 * t.shape[2] * t.span
        self.listing += t.view(unit)
        pitches = pitches or (length * t.shape[1], length)
        self.dma(unit, bank, address, t.groups, t.shape[1], length, pitches)
        return t

    def conv(self, mode, source, result, records=b"", *, more="", stages="en=1", flags="", **at):
        """`more` overrides registers; `at` may hold the views, the channels and the flag `inc`."""
        first, count = at.get("channels", (0, result.shape[0]))
        self.weights += records
        self.listing += f"""
            {at.get("read") or source.view("FM")} {at.get("write") or result.view("ST")}
            CONF FMAP0 row={source.shape[1]} col={source.shape[2]}
            CONF FMAP1 ch={source.shape[0]}
            CONF FMAP2 line=0
            CONF FMCROP row_st=0
            CONF FMOUT row_out=0
            CONF ZPAD t=0
            CONF NZPAD v=0
            CONF NEXT0 ch_start={first} ch_end={first + count - 1}
            CONF NEXT1 line=0
            CONF NEXT2 line_cg={result.shape[1]}
            CONF PCONV {stages}
            CONF CONV mode={mode} oformat={result.span - 1} {flags or "full_ch=1"}
            {more}
            CONV inc={at.get("inc", 0)}
        """
        return result

    def pfunc(self, mode, source, result, more="", formats=None):
        formats = formats or (source.span - 1, result.span - 1)
        self.weights += POOL_RECORD * source.shape[0] * (mode != 1)
        self.listing += f"""
            {source.view("PI")} {result.view("PO")}
            CONF PFMAP0 row={source.shape[1]} col={source.shape[2]}
            CONF PFMAP1 ch={source.shape[0]}
            CONF PFMAP2 line=0
            CONF PFMCROP row_st=0
            CONF PFMOUT row_out=0
            CONF PZPAD t=0
            CONF PNEXT0 ch_start=0
            CONF PNEXT1 line=0
            CONF PNEXT2 line_cg={result.shape[1]}
            CONF PFUNC mode={mode} iformat={formats[0]} oformat={formats[1]}
            {more}
            PFUNC last=1
        """
        return result

    def double(self, t, address):
        """Nearest upsampling by 2 into the work buffer, from the modes that real files use."""
        channels, rows, columns = t.shape
        wide, row = self.new((channels, rows, 2 * columns)), 32 * columns
        for turn in (0, 1):
            self.conv(15, t, wide, IDENTITY * channels, write=wide.view("ST", 2, turn))
        for turn in (0, 1):
            self.conv(0, wide, wide, record(0) * channels, stages="en=0")
            self.move("WDMA", 0, address + turn * row, wide, (2 * rows * row, 2 * row))

    def part(self, address, whole, rows, columns):
        """Load some rows and columns of a tensor of the shape `whole` from the work buffer."""
        pitch = 16 * whole[2]
        start = address + rows.start * pitch + 16 * columns.start
        placed = self.new((whole[0], len(rows), len(columns)))
        return self.move("RDMA", 0, start, placed, (pitch * whole[1], pitch))

    def end(self, t, shape=None, layout=None):
        if t:
            self.move("WDMA", 1, 0, t)
        layout = layout or ("1W16C8BHL" if t and t.span == 2 else "1W16C8B")
        self.output = tensor(shape or t.shape, layout)

    def model(self):
        weights = self.weights or bytes(16)
        fetch = f"CONF GETW1 len={len(self.weights)}\nGETW\n"
        return load(fetch + self.listing, weights, [self.input], [self.output], work_size=1 << 17)


def pool(x, size, stride, pads=(0, 0), fill=0):
    padded = np.pad(x, ((0, 0), pads, pads), constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


WINDOWS = [(4, 6, 2, 1), (5, 2, 2, 2), (6, 7, 3, 1), (7, 8, 3, 2), (8, 5, 3, 3)]
WINDOWS += [(0, number + 1, *window[2:]) for number, window in enumerate(WINDOWS)]
POOLS = [(window, index % 3, -128, 1) for index, window in enumerate(WINDOWS)]
POOLS += [
    (WINDOWS[8], operation, fill, span)
    for operation in range(3)
    for fill in (0, -32768, 32767, 51)
    for span in (1, 2)
]


@case("the padding of a pool", arguments=POOLS)
def pools(s, window, operation, fill, span):
    x, t = s.start((32, 7, 9), span)
    mode, pool_mode, size, stride = window
    windows = pool(x, size, stride, (1, 1), sat8(fill) if span == 1 else fill & ~1)
    average = (2 * windows.sum((3, 4)) + size**2) // (2 * size**2)
    y = (windows.max((3, 4)), windows.min((3, 4)), average)[operation] & -span
    more = f"""CONF POOL op={operation} mode={pool_mode}
        CONF PZPAD t=1 l=1 b=1 r=1
        CONF NZPAD v={fill & 0xFFFF}"""
    s.end(s.pfunc(mode, t, s.new(y.shape, span), more))
    return y


@case("the 3x3 maximum with stride 2")
def cropped_pool(s):
    x, t = s.start((16, 9, 9))
    more = "CONF POOL mode=8\nCONF PFMCROP row_st=1 col_st=2\nCONF PFMOUT row_out=7 col_out=5"
    s.end(s.pfunc(7, t, s.new((16, 3, 2)), more))
    return pool(x[:, 1:8, 2:7], 3, 2).max((3, 4))


@case("ReLU6", kinds="Conv")
def relu6(s):
    x, t = s.start((16, 3, 5))
    more = "CONF RELU mode=3\nCONF RELU6 clamp=6000"
    s.end(
        s.conv(
            15, t, s.new(t.shape), record(15, [90], gain=2) * 16, more=more, stages="en=1 relu=1"
        )
    )
    return rnd(np.clip(90 * x, 0, 6000) * 4, 8)


@case("PReLU", kinds="Pass")
def prelu(s):
    x, t = s.start((16, 3, 5))
    slopes = np.arange(-8, 8) * 4000
    records = b"".join(record(0, slope=slope, exp=7) for slope in slopes)
    s.end(s.conv(0, t, s.new(t.shape), records, more="CONF RELU mode=2", stages="en=1 relu=1"))
    return rnd(np.where(x < 0, rnd(256 * x * slopes[:, None, None], 17), 256 * x), 8)


@case("an activation after a global sum")
def sum_then_relu(s):
    x, t = s.start((32, 3, 3))
    more, stages = "CONF GAP mul=3000", "en=1 relu=1 gap=1"
    s.end(s.conv(0, t, s.new((32, 1, 1)), record(0, gain=1) * 32, more=more, stages=stages))
    mean = sat16(rnd(256 * x.sum((1, 2), keepdims=True) * 3000, 14))
    return sat8(rnd(sat16(2 * np.maximum(mean, 0)), 8))


@case("CONV.mode = ", arguments=[(2, 8), (3, 4), (4, 2)])
def groups_of_two_outputs(s, mode, inputs):
    """A command for each output of the groups, then one for each channel to restore the order."""
    x, t = s.start((16 * inputs, 4, 5))
    k, result = s.kernel(32, inputs, 3, 3), s.new((32, 4, 5))
    for turn in (0, 1):
        records = b"".join(record(mode, taps(own, inputs), shift=1) for own in k[turn::2])
        half = s.conv(mode, t, s.new((16, 4, 5)), records, more="CONF ZPAD t=1 l=1 b=1 r=1")
        for own in range(16):
            to = 2 * own + turn
            more = f"""CONF PFMAP1 ch=1
                CONF PFMAP2 ch_st={own}
                CONF PNEXT0 ch_start={to}
                CONF PNEXT1 line={to // 16 * 4}"""
            s.pfunc(1, half, result, more)
    s.end(result)
    sums = [correlate(x[c // 2 * inputs :][:inputs], k[c : c + 1], 1) for c in range(32)]
    return sat8(rnd(sat16(rnd(np.concatenate(sums), 1)), 8))


def depthwise(s, x, t):
    k = s.kernel(t.shape[0], 1, 3, 3)
    records = b"".join(record(5, taps(own, 1)) for own in k)
    s.end(s.conv(5, t, s.new(t.shape), records, more="CONF ZPAD t=1 l=1 b=1 r=1"))
    sums = [correlate(x[c : c + 1], k[c : c + 1], 1) for c in range(len(k))]
    return sat8(rnd(sat16(np.concatenate(sums)), 8))


@case("CONV.mode = 8", kinds="Resample Conv", arguments=[(0,), (1,)])
def zero_fill(s, short):
    x, t = s.start((32, 3, 4))
    spaced = np.zeros((32, 6 - short, 8 - short), np.int64)
    spaced[:, ::2, ::2] = x
    return depthwise(s, spaced, s.conv(8, t, s.new(spaced.shape), record(8, bytes(20)) * 32))


@case("CONV.mode = 13", "CONV.mode = 14", kinds="Resample Conv", arguments=[(2,), (3,)])
def nearest(s, factor):
    x, t = s.start((32, 4, 3))
    more = f"""CONF US near=1 near_left=1
        CONF HUS out={3 * factor}
        CONF HUS_PHASE delta={-(-32768 // factor)}"""
    wide = s.conv(13, t, s.new((32, 4, 3 * factor)), record(13) * 32, more=more)
    result = s.new((32, 4 * factor, 3 * factor))
    for row in range(4):
        more = f"""CONF VUS line={factor}
            CONF FMCROP row_st={row}
            CONF FMOUT row_out={min(2, 4 - row)}
            CONF NEXT1 line={row * factor}"""
        s.conv(14, wide, result, record(14, bytes(16)) * 32, more=more)
    return depthwise(s, x.repeat(factor, 1).repeat(factor, 2), result)


@case("16-bit data", kinds="Conv Conv Add")
def wide_add(s):
    x, t = s.start((16, 3, 5))
    both, result = s.new((16, 3, 10), 2), s.new((16, 3, 5), 2)
    for turn, factor in enumerate((77, -35)):
        s.conv(15, t, both, record(15, [factor & 255]) * 16, write=both.view("ST", 2, turn))
    flags, read = "full_ch=1 16b=1", both.view("FM")
    s.conv(16, result, result, record(16, fine=-1, bias=3) * 16, flags=flags, read=read)
    columns = s.new((16, 48, 1))  # a line for each row of each channel
    s.pfunc(1, result, columns, "CONF PNEXT2 line_cg=3", formats=(1, 3))
    s.end(columns, (16, 3, 5), "8W1C16B")
    return sat16(((77 * x & ~1) + (-35 * x & ~1) + 3) * 2) & ~1


@case("16-bit data")
def wide_padded_copy(s):
    x, t = s.start((16, 3, 5), 2)
    flags, more = "full_ch=1 16b=1", "CONF ZPAD t=1 r=2"
    s.end(s.conv(0, t, s.new((16, 4, 7)), record(0) * 16, flags=flags, more=more))
    return sat8(rnd(np.pad(x, ((0, 0), (1, 0), (0, 2))), 8))


@case("16-bit data", kinds="Pass BytewiseConv")
def wide_convolution(s):
    """Four commands for each of two passes, and for each output channel."""
    x, t = s.start((32, 4, 6), 2)
    k, result, total = s.kernel(2, 4, 3, 32, 3, 3), s.new((3, 4, 1), 2), 0
    for channel in range(3):
        for number in range(8):
            start, (high, half) = 3 * (number // 4), divmod(number % 4, 2)
            shift, own = (8, 4, 4, 0)[number % 4] + 2, k[number // 4, number % 4, channel]
            records = b"".join(record(1, taps(part, 16), shift=shift) for part in np.split(own, 2))
            more = f"CONF FMCROP col_st={start}\nCONF FMOUT col_out=3\nCONF ZPAD t=1 b=1"
            flags = f"full_ch={int(number == 7)} ch_resume={int(number > 0)}"
            at = {"read": t.view("FM", 2, high), "channels": (channel, 1)}
            s.conv(1, t, result, records, more=more, flags=flags, **at)
            if not channel:
                plane = np.pad(x >> 8 if high else x >> 1 & 127, ((0, 0), (1, 1), (0, 0)))
                for group in (slice(16), slice(16, 32)):
                    kernels = k[number // 4, 2 * high + half, :, group]
                    sums = correlate(plane[group, :, start : start + 3], kernels)
                    total = sat16(total + rnd(sums, shift))
    s.end(result)
    return total & ~1


@case("a copy within DRAM", kinds="Conv Concat", arguments=[(16,), (20,)])
def concatenation(s, first):
    x, t = s.start((first, 3, 4))
    k, group, lane = s.kernel(24, first), 192, first % 16
    s.move("WDMA", 0, 0, s.conv(7, t, s.new((24, 3, 4)), batched(7, k, 16, shift=1)))
    second = (first + 24 - 1) // 16 - 1
    copies = [(2, 0, 0, t.groups, 16), (0, 0, group + lane, 2, 16 - lane)]
    copies += [(0, 16 - lane, 2 * group, second, lane)] if lane else []
    s.listing += "CONF DMAFT en=1\n"
    for bank, source, target, groups, length in copies:
        s.dma("RDMA", bank, source, groups, 12, length, (group, 16), mode=2)
        s.dma("WDMA", 1, target, groups, 12, length, (group, 16), mode=3)
    s.end(None, (first + 24, 3, 4))
    sums = [
        rnd(correlate(x[g : g + 16], k[:, g : g + 16, None, None]), 1) for g in range(0, first, 16)
    ]
    return np.concatenate([x, sat8(rnd(sat16(sum(sums)), 8))])


@case("a PFUNC that starts within a group", kinds="Slice")
def channel_slice(s):
    x, t = s.start((48, 2, 3))
    s.end(s.pfunc(1, t, s.new((20, 2, 3)), "CONF PFMAP1 ch=20\nCONF PFMAP2 ch_st=21 line=2"))
    return x[21:41]


@case(kinds="Slice Conv")
def odd_rows_and_columns_of_a_later_group(s):
    """The folds lie `h` strips apart, and `l` doubles FMAP2.line."""
    x, t = s.start((32, 6, 9))
    read = t.view("FM", y=1) + "CONF NMEM_FM2 s=2 l=1 offset_s=1\n"
    half = replace(t, shape=(16, 3, 4))
    s.end(s.conv(15, half, s.new(half.shape), IDENTITY * 16, read=read, more="CONF FMAP2 line=3"))
    return x[16:, 1::2, 1::2]


@case(arguments=[(1, 2), (2, 2), (3, 3), (4, 4), (0, 1)], kinds="Conv")
def strides(s, hm, down):
    x, t = s.start((16, 9, 7))
    y = x[:, ::down, ::3]
    flags, more = f"full_ch=1 vstride2={int(down == 2)}", f"CONF TRIM w=2 hm={hm}"
    s.end(
        s.conv(15, t, s.new(y.shape), IDENTITY * 16, stages="en=1 trim=1", flags=flags, more=more)
    )
    return y


@case(kinds="Conv")
def inc_goes_on_from_the_first_command(s):
    """The result starts at line 0, although its channels are numbered from 16."""
    x, t = s.start((16, 2, 3))
    k, result = s.kernel(32, 16), s.new((32, 2, 3))
    for first in range(0, 32, 8):
        at = {"channels": (16 + first, 8), "inc": int(first > 0)}
        s.conv(7, t, result, batched(7, k[first : first + 8], 16), **at)
    s.end(result)
    return sat8(rnd(sat16(correlate(x, k[:, :, None, None])), 8))


@case(kinds="Conv Conv")
def stale_channels_pass_through_a_depthwise_layer(s):
    x, t = s.start((16, 3, 4))
    k = s.kernel(24, 16)
    made = s.conv(7, t, s.new((24, 3, 4)), batched(7, k, 16))
    x = sat8(rnd(sat16(correlate(x, k[:, :, None, None])), 8))
    y = depthwise(s, np.pad(x, ((0, 8), (0, 0), (0, 0))), replace(made, shape=(32, 3, 4)))
    s.end(None, (24, 3, 4))
    return y[:24]


@case(kinds="Resample Conv")
def interleaved_copies_read_in_bands(s):
    x, t = s.start((16, 5, 3))
    s.double(t, 0)
    k = s.kernel(16, 1, 3, 3)
    for first, stop in ((0, 4), (4, 7), (7, 10)):
        band = s.part(0, (16, 10, 6), range(max(first - 1, 0), min(stop + 1, 10)), range(6))
        more = f"CONF ZPAD t={int(first == 0)} l=1 b={int(stop == 10)} r=1"
        records = b"".join(record(5, taps(own, 1)) for own in k)
        s.move(
            "WDMA", 1, 96 * first, s.conv(5, band, s.new((16, stop - first, 6)), records, more=more)
        )
    s.end(None, (16, 10, 6))
    x = x.repeat(2, 1).repeat(2, 2)
    sums = [correlate(x[c : c + 1], k[c : c + 1], 1) for c in range(16)]
    return sat8(rnd(sat16(np.concatenate(sums)), 8))


@case(kinds="MaxPool", arguments=[(-128,), (0,)])
def pool_3x3_from_2x2(s, fill):
    x, t = s.start((16, 6, 8))
    border = s.new((16, 8, 10))
    s.move("WDMA", 0, 0, s.conv(15, border, border, record(15, [0], bias=256 * fill) * 16))
    s.move("WDMA", 0, 176, t, (0, 160))
    s.double(s.part(0, border.shape, range(8), range(10)), 2048)
    inner = s.part(2048, (16, 16, 20), range(1, 15), range(1, 19))
    once = s.pfunc(5, inner, s.new((16, 7, 9)), "CONF POOL mode=2")
    s.end(s.pfunc(5, once, s.new((16, 3, 4))))
    return pool(x, 3, 2, (1, 1), fill).max((3, 4))


@case(kinds="Rearrange Conv")
def dense_as_1x1(s):
    x, t = s.start((16, 2, 3))
    s.move("WDMA", 0, 0, t)
    k, flat = s.kernel(16, 96), x.transpose(1, 2, 0).reshape(6, 16)
    s.end(
        s.conv(
            7,
            s.move("RDMA", 0, 0, s.new((96, 1, 1))),
            s.new((16, 1, 1)),
            batched(7, k, 16, shift=1),
        )
    )
    total = 0
    for group, entry in enumerate(flat):
        total = sat16(total + rnd(k[:, 16 * group :][:, :16] @ entry, 1))
    return sat8(rnd(total, 8)).reshape(16, 1, 1)
