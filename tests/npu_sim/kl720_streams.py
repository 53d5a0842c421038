"""Small KL720 models assembled by hand, with their expected results from plain formulas."""

import struct

import numpy as np

import kneron_mdl as km
from kneron_mdl.npu_sim import assemble
from kneron_mdl.parser import PLACEHOLDERS, Knot, Tensor, build_nef, new_model
from tests.npu_sim.formulas import correlate, rnd, sat8, sat16

SPIRAL = [0, 1, 4, 3, 2, 5, 8, 7, 6]  # the taps in the order of their bytes, counted by rows
POOL_RECORD = b"\xff\xff\x02\x22" + bytes(12)


def record(mode, body=b"", *, shift=0, bias=0, fine=0, slope=0, exp=4, gain=0, gap=14):
    body = bytes(body) + bytes(-len(body) % 16)
    fields = (mode, 4, 1, len(body) // 16, slope, gain << 4 | exp, gap, bias, fine, shift)
    return b"\xff\xff" + struct.pack("<4BhBBxxhbb", *fields) + body


def taps(kernel, channels):
    flat = np.pad(kernel.reshape(-1, 9), ((0, channels - len(kernel)), (0, 0)))
    return flat[:, SPIRAL].tobytes()


def batched(mode, matrix, width, **numbers):
    matrix = np.pad(matrix, ((0, -len(matrix) % 8), (0, -matrix.shape[1] % width)))
    bodies = matrix.reshape(len(matrix) // 8, 8, -1, width).swapaxes(1, 2).reshape(-1, width)
    return b"".join(record(mode, body.tobytes(), **numbers) for body in bodies)


def _block(streams, unused=(0, 0)):
    """Header words and data words for three streams of bits."""
    words = [
        (number, int(bits[at : at + 256].ljust(256, "0"), 2))
        for number, bits in enumerate(streams)
        for at in range(0, len(bits), 256)
    ]
    out, header, room = [], 1 << 254 | unused[0] << 238 | unused[1] << 222, 110
    while True:
        listed, words = words[:room], words[room:]
        tags = [number for number, _ in listed] + [3] * (room - len(listed))
        out += [header | sum(t << 2 * (room - 1 - i) for i, t in enumerate(tags))]
        out += [word for _, word in listed]
        if len(listed) < room:
            return b"".join(word.to_bytes(32, "little") for word in out)
        header, room = 0, 127


def compress(plain):
    """The code table and one data block. The codes: 0 is no value, 10 all values, else escape."""
    items = [f"1000{0:08b}"] * 128 + [f"1001{255:08b}"] * 64 + [f"0111{0:08b}"] * 64
    rows = ["".join(items[at : at + 21]).ljust(256, "0") for at in range(0, 256, 21)]
    pieces = np.frombuffer(plain, ">u2").reshape(-1, 8)
    masks = np.packbits(pieces != 0).tolist()
    codes = [{0: "0", 255: "10"}.get(mask, f"11111111{mask:08b}") for mask in masks]
    streams = [
        "".join(f"{v:016b}" for v in pieces[pieces != 0]),
        *("".join(codes[i::2]) for i in (0, 1)),
    ]
    return _block(["", "".join(rows), ""]), _block(streams, [-len(s) % 256 for s in streams[1:]])


def view(name, x, w, s=1, offset_s=0, h=32, y=0):
    return f"""
        CONF NMEM_{name}0 offset_x={x} offset_y={y}
        CONF NMEM_{name}1 w={w} h={h}
        CONF NMEM_{name}2 s={s} offset_s={offset_s}
    """


def transfer(unit, bank, address, x, w, lines):
    stem, field = (f"RDMA{bank}_SRC", "sa") if unit == "RDMA" else (f"WDMA{bank}_DST", "da")
    return f"""{view(unit, x, w)}
        CONF {stem}0 {field}={address}
        CONF {stem}1 pitch_l={16 * w}
        CONF {stem}3 len={16 * w}
        CONF {unit}{bank}_BLK0 ch=1
        CONF {unit}{bank}_BLK1 line={lines}
        {unit} bank={bank}
    """


def conv(
    mode, shape, outputs, rows, *, pad=0, line=0, stages="en=1", flags="", start="CONV last=1"
):
    return f"""
        CONF FMAP0 row={shape[1]} col={shape[2]}
        CONF FMAP1 ch={shape[0]}
        CONF FMAP2 line={line}
        CONF ZPAD t={pad} l={pad} b={pad} r={pad}
        CONF NEXT0 ch_end={outputs - 1}
        CONF NEXT2 line_cg={rows}
        CONF PCONV {stages}
        CONF CONV mode={mode} full_ch=1 {flags}
        {start}
    """


def pfunc(mode, shape, rows):
    return f"""
        CONF PFMAP0 row={shape[1]} col={shape[2]}
        CONF PFMOUT row_out={shape[1]} col_out={shape[2]}
        CONF PFMAP1 ch={shape[0]}
        CONF PNEXT2 line_cg={rows}
        CONF POOL mode=2
        CONF PFUNC mode={mode} oformat={2 if mode == 1 else 0}
        PFUNC last=1
    """


def tensor(shape, layout, radix=4, **more):
    return Tensor("", (1, *shape), layout, (radix,), (1.0,), **more)


def load(listing, weights, inputs, outputs, **more):
    commands = assemble(listing + "INTR code=0x81", "KL720")
    built = new_model("KL720", commands, weights, inputs, outputs, **more)
    return km.load(build_nef([built])).models[0]


def every_mode(edit=lambda listing: listing):
    """Compressed weights, a loop, all five units, a grouped convolution, add and dense."""
    rng = np.random.default_rng(3)
    k6, k1, k7, k5, k9 = (
        rng.integers(-100, 100, shape).astype(np.int8)
        for shape in ((32, 3, 3, 3), (32, 16, 3, 3), (24, 32), (24, 1, 3, 3), (10, 24))
    )
    leaky = {"shift": 4, "bias": 70, "fine": -2, "slope": 0x6666, "exp": 6, "gain": 1}
    plain = b"".join(
        [
            *(record(6, taps(k, 4), **leaky) for k in k6),
            POOL_RECORD * 32,
            *(record(1, taps(k, 16), shift=4, fine=-1) for k in (*k1[16:], *k1[:16])),
            record(15, [100]) * 32 + record(15, [120]) * 32 + record(16, shift=1) * 32,
            batched(7, k7, 16, shift=4, bias=-30, fine=-4),
            *(record(5, taps(k, 1), gap=0x1E) for k in k5),
            batched(9, k9, 128, shift=-14, bias=11, gap=13),
        ]
    )
    table, block = compress(plain)
    loop = "CONV\nDO\nINC NEXT0 ch_start=4 ch_end=4\nCONV inc=1\nLOOP repeats=6"
    listing = f"""
        CONF GETW flush=1 decompress=1
        CONF GETW1 len={len(table)}
        GETW
        CONF GETW decompress=1
        CONF GETW0 sa={len(table)}
        CONF GETW1 len={len(block)}
        GETW
        {transfer("RDMA", 2, 0, 2046, 3, 12)}
        {view("FM", 2046, 3)} {view("ST", 10, 7)}
        CONF RELU mode=1
        {conv(6, (3, 12, 12), 4, 12, pad=1, stages="en=1 relu=1", start=loop)}
        {view("PI", 10, 7)} {view("PO", 30, 6)} {pfunc(5, (32, 12, 12), 6)}
        {view("FM", 30, 6)} {view("ST", 40, 6)}
        {conv(1, (16, 6, 6), 16, 6, pad=1, line=6)} {transfer("WDMA", 0, 576, 40, 6, 6)}
        {conv(1, (16, 6, 6), 16, 6, pad=1)} {transfer("WDMA", 0, 0, 40, 6, 6)}
        {transfer("RDMA", 0, 0, 50, 6, 12)}
        {view("ST", 60, 12, 2, 0)} {conv(15, (32, 6, 6), 32, 6)}
        {view("FM", 50, 6)} {view("ST", 60, 12, 2, 1)} {conv(15, (32, 6, 6), 32, 6)}
        {view("FM", 60, 12)} {view("ST", 80, 6)} {conv(16, (32, 6, 6), 32, 6)}
        {view("FM", 80, 6, 2)} CONF NMEM_FM2 s=2 l=1
        {view("ST", 90, 3)} {conv(7, (32, 3, 3), 24, 3)}
        {view("PI", 90, 3)} {view("PO", 100, 1)} {pfunc(1, (24, 3, 3), 3)}
        {transfer("WDMA", 1, 0, 100, 1, 72)}
        {view("FM", 90, 3)} {view("ST", 110, 1)}
        CONF TRIM w=1 hm=1
        CONF GAP mul=16000
        {conv(5, (24, 3, 3), 24, 1, pad=1, stages="en=1 trim=1 gap=1", flags="vstride2=1")}
        {view("FM", 110, 1)} {view("ST", 120, 1)}
        {conv(9, (16, 8, 1), 16, 1, stages="en=1 gap=1", flags="pformat=1 acc=1")}
        {view("PI", 120, 1)} {view("PO", 130, 1)} {pfunc(1, (10, 1, 1), 1)}
        {transfer("WDMA", 1, 1152, 130, 1, 10)}
    """

    def expected(x):
        v = sat16(rnd(sat16(rnd(correlate(x, k6, 1), 4)) + 70, -2))
        x = sat8(rnd(sat16(np.where(v < 0, rnd(v * 0x6666, 18), v) * 2), 8))
        x = x.reshape(32, 6, 2, 6, 2).max(axis=(2, 4))
        v = np.concatenate([correlate(x[g : g + 16], k1[g : g + 16], 1) for g in (0, 16)])
        y = sat8(rnd(sat16(sat16(rnd(v, 4)) * 2), 8))
        x = sat8(rnd(sat16(128 * (rnd(100 * x, 8) + rnd(120 * y, 8))), 8))[:, ::2, ::2]
        a, b = (rnd(correlate(x[g : g + 16], k7[:, g : g + 16, None, None]), 4) for g in (0, 16))
        first = sat8(rnd(sat16((sat16(sat16(a) + b) - 30) * 16), 8))
        v = np.concatenate([correlate(first[c : c + 1], k5[c : c + 1], 1) for c in range(24)])
        x = sat8(rnd(sat16(rnd(rnd(sat16(v)[:, ::2, ::2].sum(axis=(1, 2)), 2) * 16000, 14)), 8))
        rows = np.pad(k9 * x, ((0, 0), (0, 104))).reshape(10, 8, 16).sum(axis=2)
        v = sat16(rnd(sat16(sat16(rnd(rows, 2)) + 11).sum(axis=1) * 16000, 13))
        return [first, sat8(rnd(v, 8)).reshape(10, 1, 1)]

    inputs = [tensor((3, 12, 12), "4W4C8B", 8)]
    outputs = [tensor((24, 3, 3), "16W1C8B"), tensor((10, 1, 1), "16W1C8B")]
    return load(edit(listing), table + block, inputs, outputs, work_size=1152), expected


def with_knots():
    """Two inputs, a constant, a refetch, and two CPU knots that pass floats to each other."""
    constant = np.random.default_rng(4).integers(-50, 50, (2, 3, 16)).astype(np.int8)
    shape, work = (16, 2, 3), PLACEHOLDERS["work"]
    stop = "SYNC\nINTR code=0x20 queue=2\n"

    def at(offset, layout="1W16C8B", **more):
        return tensor(shape, layout, address=work + offset, **more)

    def scaled(bank, address, turn):
        return f"""{transfer("RDMA", bank, address, 0, 3, 2)} {view("FM", 0, 3)}
            {view("ST", 10, 6, 2, turn)} {conv(15, shape, 16, 2)}"""

    listing = f"""
        CONF GETW1 len=512
        GETW
        {scaled(2, 0, 0)}
        CONF GETW2 rptr=512
        GETW refetch=1
        {scaled(0, 0, 1)}
        CONF GETW0 sa=512
        CONF GETW1 len=256
        GETW
        {view("FM", 10, 6)} {view("ST", 20, 3)} {conv(16, shape, 16, 2)}
        {transfer("WDMA", 0, 96, 20, 3, 2)} {stop} {stop}
        {transfer("RDMA", 0, 576, 0, 3, 2)}
        {view("PI", 0, 3)} {view("PO", 30, 1)} {pfunc(1, shape, 2)}
        {transfer("WDMA", 1, 0, 30, 1, 32)}
    """
    inputs = [tensor(shape, "1W16C8B", address=PLACEHOLDERS["input"] + 96 * i) for i in (0, 1)]
    knots = [
        Knot("product", "Mul", 848377185, (at(96), inputs[1]), (at(192, "RAW_FLOAT"),)),
        Knot("difference", "Sub", 2344374577, (at(192, "RAW_FLOAT"), at(0)), (at(576),)),
    ]

    def expected(a, b):
        c = constant.transpose(2, 0, 1).astype(np.int64)
        return [sat8(np.rint((rnd(100 * a, 8) + rnd(100 * c, 8)) * b / 16 - c))]

    weights = record(15, [100]) * 16 + record(16) * 16
    more = {"cpu_knots": knots, "constants": [at(0, data=memoryview(constant.tobytes()))]}
    return load(listing, weights, inputs, [tensor(shape, "16W1C8B")], **more), expected
