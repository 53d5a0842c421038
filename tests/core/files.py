"""Small files of every generation. They can be parsed; their commands are filler."""

import struct
from dataclasses import replace

from kneron_mdl import parser
from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.parser import Constant, Header, Knot, Tensor, fields, flat_setup, kne

FILLER = bytes(32)


def tensor(shape, layout="16W1C8B", name="", radix=(3,), scale=(1.25,), work=None, **more):
    address = 0 if work is None else parser.PLACEHOLDERS["work"] + work
    return Tensor(name, shape, layout, radix, scale, address, **more)


def model(target, model_id, **more):
    inputs = [tensor((1, 3, 2, 5), "4W4C8B", radix=(7,), scale=(1.0,))]
    outputs = [tensor((1, 2, 4, 6)), tensor((1, 7, 1, 1), radix=(-1,))]
    name = f"net{model_id}"
    return parser.new_model(
        target, FILLER, FILLER, inputs, outputs, model_id=model_id, name=name, **more
    )


def kl520_model():
    ends = (tensor((1, 2, 2, 3), work=0),), (tensor((1, 2, 4, 6), work=64),)
    return model("KL520", 7, cpu_knots=[Knot("", "Upsample", 0, *ends, op_type=100)])


def flatbuffers_model():
    per_channel = tensor((1, 2, 2, 3), "8W1C16B", "a", (1, 2), (0.5, 1.5), work=0)
    ends = (per_channel,), (tensor((1, 2, 2, 3), "RAW_FLOAT", "b", work=64),)
    gain = Constant("gain", (2, 1, 1), "float32", memoryview(struct.pack("<2f", 0.5, -2)))
    pool = {"kernel_shape": (1, 1), "auto_pad": "NOTSET", "ceil_mode": 1}
    knots = [
        Knot("scale", "Mul", operator_code("Mul"), *ends, weights=(gain,)),
        Knot("pool", "MaxPool", operator_code("MaxPool"), *ends, pool),
        Knot("leak", "LeakyRelu", operator_code("LeakyRelu"), *ends, {"alpha": 0.1}),
    ]
    constant = tensor((1, 20, 1, 2), name="offsets", data=memoryview(bytes(range(160)) * 2))
    return model("KL720", 9, cpu_knots=knots, constants=[constant])


def keyed_setup():
    """A loose setup.bin with absolute addresses and a key."""
    loaded = parser.load(parser.build_nef([flatbuffers_model()])).models[0]
    stored = flat_setup.setup_fields(loaded.setup)
    stored["header"] |= {"addressing_mode": 1, "encrypt_info": {"mode": 3, "key": b"key"}}
    return fields.encode(stored, flat_setup.SCHEMA, flat_setup.union_table)


def kne_tensor(name, location, shape, strides, number=4, **quantization):
    usual = {"radix": (3,), "scale": struct.pack("<f", 1.5), "scale_count": 1, "scale_type": 9}
    return {
        **{"name": name, "format": number, "shape": shape, "stride_aligned": strides},
        **{"location": location, "start_addr": 16, "ch_dim": 1},
        "quantization": usual | quantization,
    }


def kne_fields():
    version = fields.version_fields((3, 0, 17))
    source = kne_tensor("in", 1, (1, 18, 2), (32, 1, 16), number=8, radix=tuple(range(18)))
    scales = {"scale": struct.pack("<2h", 3, 5), "scale_count": 2, "scale_type": 2}
    result = kne_tensor("out", 2, (1, 2, 1, 1, 3), (32, 16, 16, 16, 1), **scales)
    constant = kne_tensor("k", 5, (1, 4), (16, 1), scale=b"\xc0\x3f", scale_type=10)
    operator = {
        "name": "soft",
        "opcode_index": operator_code("LogSoftmax"),
        "builtin_options": {"LogSoftmaxOptions": {"axis": -1}},
        "inputs": [source, constant],
        "outputs": [result],
        "weights": [{"name": "w", "shape": (2,), "type": 2, "values": b"\1\0\2\0"}],
    }
    cpu = {
        "header": {"inputs": [constant]},
        "eu_params": {"CPUEUParams": {"operators": [operator]}},
    }
    npu = {"header": {"type": 3}, "eu_params": {"NPUEUParams": {"cmd": FILLER}}, "exe_unit": [cpu]}
    buffers = [{"buffer": number, "start_addr": 256 * number, "len": 256} for number in (1, 2, 3)]
    header = {"inputs": [source], "outputs": [result], "buffer_info": buffers}
    models = [
        {"header": header | {"id": 40, "schema_version": version}},
        {"header": header | {"id": 41}, "cores": [npu], "const_input": bytes(range(32))},
    ]
    return {"header": {"target": 1, "schema_version": version}, "models": models}


def encode_kne(stored):
    return bytes(fields.encode(stored, kne.SCHEMA, kne.union_tables((3, 0, 17))))


def all_files():
    bound = Header(encryption_mode=2, kn_number=5)
    return {
        "kl520.nef": parser.build_nef([kl520_model(), model("KL520", 3)]),
        "kl720_legacy.nef": parser.build_nef([model("KL720", 5)], generation="legacy"),
        "kl720_flatbuffers.nef": parser.build_nef([flatbuffers_model()]),
        "bound.nef": parser.build_nef([replace(model("KL720", 6), name="")], bound),
        "kl730.kne": encode_kne(kne_fields()),
        "kl730.nef": parser.nef_bytes(parser.load(encode_kne(kne_fields()))),
        "kl520.setup.bin": parser.load(parser.build_nef([kl520_model()])).models[0].setup,
        "keyed.setup.bin": keyed_setup(),
    }
