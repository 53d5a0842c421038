"""The vendor's ResNet-50 stream, which comes without weights, as a model that can be decoded."""

import dataclasses
import struct

from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.kl520 import records
from kneron_mdl.parser import Knot, Model, Segment, Tensor

WORK_BYTES = 2838528  # `dram_size` in the listing of its setup.bin
_WORK, _WEIGHTS = 0x60000000, 0x3500000
_OUTPUT = _WORK + WORK_BYTES


def stream(corpus):
    return (corpus / "kl520_resnet50_listing" / "command.bin").read_bytes()


def traffic(commands):
    """Bytes read, written, and fetched as weights, counted from a KL520 stream's registers."""
    moved = dict.fromkeys(("RDMA", "WDMA", "GETW"), 0)
    for command in execution_order("KL520", commands):
        if command.name == "GETW" and not command.arguments["refetch"]:
            moved["GETW"] += command["GETW1.len"]
        elif command.name in ("RDMA", "WDMA"):
            unit = f"{command.name}{command.arguments['bank']}"
            length = command[f"{unit}_SRC2" if command.name == "RDMA" else f"{unit}_DST2"]
            moved[command.name] += length * (command[f"{unit}_BLK"] + 1)
    return tuple(moved.values())


def _blank_weights(commands):
    weights, at = bytearray(25590816), 0
    for command in execution_order("KL520", commands):
        if command.name == "GETW":
            at = command["GETW0"] - _WEIGHTS
        elif command.name == "CONV" and (command["CONV.en"] or command["PCONV.en"]):
            mode = command["CONV.mode"]
            inputs = command["FMAP1.ch"]
            if mode == records.DENSE:
                inputs = command["FMAP0.row"] * command["FMAP0.col"]
            header = bytearray(records.pack_records(mode, 1))
            struct.pack_into("<H", header, 14, records.block_count(mode, inputs) << 5 | mode)
            record = header.ljust(records.record_size(mode, inputs), b"\1")
            count = command["NEXT0.ch_end"] - command["NEXT0.ch_start"] + 1
            weights[at : at + count * len(record)] = record * count
            at += count * len(record)
    return weights


def _runnable(commands):
    """Move the output next to the work buffer, and give adds the older compilers' `pformat`."""
    words = list(struct.unpack(f"<{len(commands) // 4}I", commands))
    mode = 0
    for index, word in enumerate(words):
        mode = word & 0xFF if word >> 16 == 0x806A else mode
        if word >> 16 == 0x806B and mode in (records.ADD, records.PASS8):
            words[index] = word & ~3 | 2
        elif word == 0x80370080:
            words[index - 1 : index + 1] = 0x80360000 | _OUTPUT & 0xFFFF, 0x80370000 | _OUTPUT >> 16
    return struct.pack(f"<{len(words)}I", *words)


def model(corpus):
    commands = _runnable(stream(corpus))
    weights = _blank_weights(commands)
    features = Tensor("", (1, 2048, 7, 7), "16W1C8B", (0,), (1.0,), _WORK, 0x38000)
    means = dataclasses.replace(
        features, shape=(1, 2048, 1, 1), address=_WORK + 0x38000, size=32768
    )
    output = dataclasses.replace(features, shape=(1, 2, 1, 1), address=_OUTPUT, size=32)
    picture = Tensor("", (1, 3, 224, 224), "4W4C8B", (8,), (1.0,), _OUTPUT + 32, 200704)
    segments = {
        "work": Segment(_WORK, WORK_BYTES),
        "output": Segment(output.address, output.size),
        "input": Segment(picture.address, picture.size),
        "commands": Segment(picture.address + picture.size, len(commands)),
        "weights": Segment(_WEIGHTS, len(weights)),
    }
    knot = Knot("", "GlobalAveragePool", 1000, (features,), (means,), op_type=1000)
    return Model(
        100,
        "KL520",
        (picture,),
        (output,),
        segments,
        memoryview(commands),
        memoryview(weights),
        (knot,),
    )
