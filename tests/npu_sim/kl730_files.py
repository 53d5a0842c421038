"""The networks of `kl730_streams` in the files that the vendor's compiler writes."""

import struct

from kneron_mdl import dram_formats, parser
from kneron_mdl.core.chips import KL730
from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.parser import Tensor
from tests.npu_sim.kl730_streams import Net
from tests.parser.samples import kne_bytes

INPUT, OUTPUT, WORK = 1, 2, 3


def tensor_fields(tensor, location, start=0):
    scale = {"scale": struct.pack("<f", tensor.scale[0]), "scale_count": 1, "scale_type": 9}
    return {
        "name": tensor.name,
        "format": KL730.format_number(tensor.layout),
        "shape": list(tensor.shape),
        "stride_aligned": list(dram_formats.layouts.place(tensor, "KL730").strides),
        "quantization": {"radix": list(tensor.radix), **scale},
        "ch_dim": 1,
        "location": location,
        "start_addr": start,
    }


def npu_core(number, net, after=()):
    return {
        "header": {"id": number, "dependency": list(after), "type": 0},
        "eu_params": {"NPUEUParams": {"cmd": net.commands(), "weight": net.weights}},
    }


def kne_file(inputs, outputs, cores, sizes):
    starts = [0x1000 + sum(sizes[:index]) for index in range(len(sizes))]
    buffers = [
        {"buffer": location, "start_addr": start, "len": size}
        for location, start, size in zip((INPUT, OUTPUT, WORK), starts, sizes, strict=True)
    ]
    header = {"id": 1, "inputs": inputs, "outputs": outputs, "buffer_info": buffers}
    return parser.nef_bytes(parser.load(kne_bytes({"header": header, "cores": cores})))


def nef(net):
    """A KNE for the KL730, and a FlatBuffers setup.bin for the KL630."""
    if not net.chip.uses_kne:
        return parser.build_nef([net.model()])
    outputs, end = [], 0
    for tensor in net.outputs:
        outputs.append(tensor_fields(tensor, OUTPUT, end))
        end += dram_formats.packed_size(tensor, "KL730")
    sizes = (dram_formats.packed_size(net.picture, "KL730"), end, 0)
    return kne_file([tensor_fields(net.picture, INPUT)], outputs, [npu_core(0, net)], sizes)


def three_cores():
    """NPU, a CPU core that negates, and NPU again, stored last first. Also gives the formula."""
    first, second = Net("KL730"), Net("KL730", seed=1)
    features, grid = first.conv(first.input, 16, 3), (1, 6, 8)
    size = first.transfer("WDMA", 0, 0, features, grid)
    negated = second.new(features.shape, lambda x: (-features.value(x)).clip(max=127))
    second.transfer("RDMA", 0, size, negated, grid)
    second.output(second.depthwise(negated))
    between = Tensor("between", (1, *features.shape), "1W16C8B", (0,), (1.0,))
    negate = {
        "name": "negate",
        "opcode_index": operator_code("Neg"),
        "inputs": [tensor_fields(between, WORK)],
        "outputs": [tensor_fields(between, WORK, size)],
        "input_order": [0],
    }
    cpu = {
        "header": {"id": 1, "dependency": [0], "type": 1},
        "eu_params": {"CPUEUParams": {"operators": [negate]}},
    }
    ends = [tensor_fields(first.picture, INPUT)], [tensor_fields(second.outputs[0], OUTPUT)]
    cores = [npu_core(2, second, after=[1]), cpu, npu_core(0, first)]
    return kne_file(*ends, cores, (192, size, 2 * size)), second.results
