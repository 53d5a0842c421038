"""Small files of every generation, made by the project's own writers."""

import struct
import zlib
from dataclasses import replace
from functools import cache

from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.core import kne_schema
from kneron_mdl.core.errors import Error
from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.npu_sim.isa import StreamBuilder
from kneron_mdl.parser import (
    Constant,
    Knot,
    Tensor,
    build_nef,
    kne,
    lay_out,
    load,
    nef_bytes,
    new_model,
)
from kneron_mdl.parser.fields import encode, version_fields
from kneron_mdl.parser.fw_info import parse_fw_info
from tests.compiler.targets.kl520.networks import Network

WEIGHTS = bytes(range(64))


def tensor(shape, layout="16W1C8B", name="", radix=(4,), scale=(1.25,), **more):
    return Tensor(name, shape, layout, radix, scale, **more)


def picture(name=""):
    return tensor((1, 3, 6, 10), "4W4C8B", name, (8,), (1.0,))


def idle_commands(target, stops=0):
    """A stream that does no work: it only stops for the knots, and ends."""
    stream = StreamBuilder(target)
    for _ in range(stops):
        stream.command("INTR", code=0x81)
        stream.sync(wfc=1)
    stream.command("INTR", code=0x81)
    return stream.to_bytes()


def legacy_model(target="KL520", model_id=1, knot=False, weights=WEIGHTS, **more):
    small, large = lay_out([tensor((1, 2, 3, 5)), tensor((1, 2, 6, 10))], target, "work")
    knots = [Knot("", "Upsample", 0, (small,), (large,), {"mode": "nearest"})] if knot else []
    outputs = [tensor((1, 2, 6, 10)), tensor((1, 7, 1, 1), radix=(-1,), scale=(0.875,))]
    commands = idle_commands("KL520", len(knots))
    return new_model(
        target, commands, weights, [picture()], outputs, model_id=model_id, cpu_knots=knots, **more
    )


def flat_model(target="KL720", model_id=2, name="net", output_name="scores"):
    first, second, third = lay_out(
        [tensor((1, 3, 2, 5), name=label) for label in "abc"], target, "work"
    )
    gain = Constant("gain", (1, 3, 1, 1), "float32", memoryview(struct.pack("<3f", 0.5, -1, 2)))
    pool = {"kernel_shape": (1, 1), "strides": (1, 1), "ceil_mode": 1}
    knots = [
        Knot("scale", "Mul", 0, (first,), (second,), weights=(gain,)),
        Knot("pool", "MaxPool", 0, (second,), (third,), pool),
        Knot("soft", "Softmax", 0, (third,), (first,), {"axis": 1}),
    ]
    outputs = [
        tensor((1, 5, 1, 1), name=output_name, onnx_shape=(1, 5)),
        tensor((1, 2, 1, 2), "1W16C8B", "map", (5, -1), (1.0, 1.5)),
    ]
    offsets = tensor((1, 3, 1, 5), name="offsets", data=memoryview(bytes(range(48))))
    return new_model(
        target,
        bytes(16),
        WEIGHTS,
        [picture("image")],
        outputs,
        model_id=model_id,
        cpu_knots=knots,
        constants=[offsets],
        name=name,
    )


def kne_tensor(name, location, start=0, **more):
    quantization = {"radix": [3], "scale": struct.pack("<2f", 1, 2), "scale_count": 2}
    fields = {"name": name, "format": 4, "shape": [1, 2, 5], "stride_aligned": [32, 16, 1]}
    fields |= {"quantization": quantization | {"scale_type": 9}, "ch_dim": 1}
    return fields | {"location": location, "start_addr": start} | more


def kne_model(model_id, work_bytes=32, **header):
    source, middle, result = kne_tensor("in", 1), kne_tensor("mid", 3), kne_tensor("out", 2)
    softmax = {
        "name": "soft",
        "opcode_index": operator_code("LogSoftmax"),
        "builtin_options": {"LogSoftmaxOptions": {"axis": 1}},
        "inputs": [middle],
        "outputs": [result],
        "input_order": [0],
    }
    npu = {
        "header": {"id": 1, "inputs": [source, kne_tensor("offsets", 5)], "type": 0},
        "eu_params": {"NPUEUParams": {"cmd": bytes(range(16)), "weight": WEIGHTS}},
    }
    loop = {
        "header": {"id": 0, "type": 2},
        "exe_unit": [npu],
        "eu_params": {"LoopEUParams": {"max_trip_count": 3}},
    }
    cpu = {
        "header": {"id": 2, "dependency": [0], "type": 1},
        "eu_params": {"CPUEUParams": {"operators": [softmax]}},
    }
    buffers = [{"buffer": 1, "len": 32}, {"buffer": 2, "len": 32}, {"buffer": 3, "len": work_bytes}]
    own = {"id": model_id, "inputs": [source], "outputs": [result], "buffer_info": buffers}
    own["schema_version"] = version_fields((3, 0, 17))
    return {"header": own | header, "cores": [loop, cpu], "const_input": bytes(range(32))}


def kne_bytes(*models, version=(3, 0, 17), target=1):
    header = {"target": target, "compiler_version": "test"}
    header["schema_version"] = version_fields(version)
    header["buffer_info"] = models[0]["header"]["buffer_info"]
    fields = {"magic": kne_schema.MAGIC, "header": header, "models": list(models)}
    return bytes(encode(fields, kne.SCHEMA, kne.union_tables(version), 64))


@cache
def files():
    """One file of each kind, by name."""
    kl520 = build_nef([legacy_model(knot=True), legacy_model(model_id=9)])
    flat = build_nef([flat_model()])
    loose_kne = kne_bytes(kne_model(401), kne_model(402))
    return {
        "kl520.nef": kl520,
        "kl720.nef": build_nef([legacy_model("KL720")]),
        "kl720_flat.nef": flat,
        "kl630.nef": build_nef([flat_model("KL630")]),
        "kl730.nef": nef_bytes(load(loose_kne)),
        "kl730.kne": loose_kne,
        "legacy.setup.bin": bytes(load(kl520).models[0].setup),
        "flat.setup.bin": bytes(load(flat).models[0].setup),
        "fw_info.bin": bytes(load(kl520).fw_info),
    }


def branching_graph(seed=0, swap=False):
    """A residual block, a knot, and two outputs that look alike."""
    net = Network((3, 12, 12), seed)
    stem = net.conv("x", 8)
    block = net.add(stem, net.depthwise(stem))
    wide = net.upsample(block)
    heads = [net.conv(wide, 4), net.conv(wide, 4)]
    return net.graph(*(heads[::-1] if swap else heads))


@cache
def compiled(model_id=1, seed=0, swap=False):
    return codegen.generate({model_id: branching_graph(seed, swap)}).nef


def with_checksums_repaired(data):
    """The data with every CRC made right again, as far as they can still be found."""
    data = bytearray(data)
    try:
        nef = load(bytes(data), verify=False)
    except Error:
        nef = None
    if nef and nef.fw_info and nef.all_models:
        info, image = parse_fw_info(nef.fw_info), nef.all_models
        crcs = [zlib.crc32(image), *(zlib.crc32(image[a:b]) for a, b in info.spans(len(image)))]
        if info.own_checksum is not None:
            head = bytes(nef.fw_info[: -4 * len(crcs) - 4]) + struct.pack(f"<{len(crcs)}I", *crcs)
            start = nef.fw_info_offset
            data[start : start + len(nef.fw_info)] = head + struct.pack("<I", zlib.crc32(head))
    if nef and nef.kind == "NEF" and nef.header.crc:
        old, new = (struct.pack("<I", crc) for crc in (nef.header.crc, zlib.crc32(nef.all_models)))
        data = data.replace(old, new)
    if len(data) > 4 and (nef is None or nef.kind == "NEF"):
        data[-4:] = struct.pack("<I", zlib.crc32(data[:-4]))
    return bytes(data)


def with_word(data, offset, value):
    """A NEF with one word changed and its checksums right."""
    changed = bytearray(data)
    struct.pack_into("<I", changed, offset, value)
    return with_checksums_repaired(changed)


def record_offset(data, field_number, model=0):
    return load(data).fw_info_offset + 4 + 56 * model + 4 * field_number


def setup_offset(data, word=0):
    nef = load(data)
    segments = nef.models[0].segments
    return (
        nef.all_models_offset + segments["setup"].address - segments["commands"].address + 4 * word
    )


def unplaced(model):
    """What a model means, without where it lies."""

    def strip(tensors):
        return [replace(each, address=each.address - start(each)) for each in tensors]

    def start(each):
        return model.segments[each.segment].address if each.segment in model.segments else 0

    knots = [
        replace(knot, inputs=strip(knot.inputs), outputs=strip(knot.outputs))
        for knot in model.cpu_knots
    ]
    return strip(model.inputs), strip(model.outputs), strip(model.constants), knots, model.weights
