"""The raw output tensors that firmware returns: a table of nodes, then their bytes."""

import struct

from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.core.kdp import word, words

KL520_LAYOUT = 8  # the only one for outputs there
_KL720_RECORD = "<12Iif"
_KL720_RECORD_BYTES = 56


class Node:
    """One output. `layout` is the chip's number for it, and a sample is worth
    `sample / (scale * 2**radix)`."""

    def __init__(
        self,
        index: int,
        shape: "tuple[int, int, int]",
        layout: int,
        radix: int,
        scale: float,
        data: bytes,
    ) -> None:
        self.index = index
        self.shape = shape  # channels, height, width
        self.layout = layout
        self.radix = radix
        self.scale = scale
        self.data = data


def _kl720_slots(generation: int) -> int:
    return 10 if generation == 1 else 40


def table_bytes(chip: str, generation: int, count: int) -> int:
    """Where the data starts. `generation` is 1 for KDP and 2 for KDP2."""
    if chip == "KL520":
        return 4 + count * (20 if generation == 1 else 24)
    return 8 + _kl720_slots(generation) * _KL720_RECORD_BYTES


def parse(data: bytes, chip: str, generation: int) -> "list[Node]":
    """The nodes of a raw output, in the order of its table."""
    count = word(data, 0 if chip == "KL520" else 1)
    start = table_bytes(chip, generation, count)
    if start > len(data) or (chip != "KL520" and count > _kl720_slots(generation)):
        raise DeviceError("a result of %d bytes claims %d outputs" % (len(data), count))
    if chip == "KL520":
        return _parse_kl520(data, generation, count, start)
    return _parse_kl720(data, generation, count, start)


def _parse_kl520(data: bytes, generation: int, count: int, start: int) -> "list[Node]":
    nodes = []
    for index in range(count):
        at = table_bytes("KL520", generation, index)
        height, channels, width, radix, scale = struct.unpack_from("<IIIif", data, at)
        layout = KL520_LAYOUT if generation == 1 else word(data, at // 4 + 5)
        size = height * channels * _padded(width)
        shape = (channels, height, width)
        nodes.append(Node(index, shape, layout, radix, scale, _part(data, start, size)))
        start += size
    return nodes


def _parse_kl720(data: bytes, generation: int, count: int, start: int) -> "list[Node]":
    nodes = []
    following = 0
    for position in range(count):
        record = struct.unpack_from(_KL720_RECORD, data, 8 + position * _KL720_RECORD_BYTES)
        height, width, channels, index, radix, scale = record[8:]
        offset, size = record[:2]
        if generation == 1:  # its hosts take the nodes one after another
            offset = following
            size = channels * height * _padded(width) if record[4] == 5 else size
            following += size
        part = _part(data, start + offset, size)
        nodes.append(Node(index, (channels, height, width), record[4], radix, scale, part))
    return nodes


def _padded(width: int) -> int:
    return (width + 15) // 16 * 16


def _part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise DeviceError(
            "an output ends at byte %d of a result of %d bytes" % (start + size, len(data))
        )
    return data[start : start + size]


def build(nodes: "list[Node]", chip: str, generation: int) -> bytes:
    """The raw output that firmware would send for these nodes."""
    data = b"".join(node.data for node in nodes)
    if chip == "KL520":
        table = words(len(nodes))
        for node in nodes:
            channels, height, width = node.shape
            table += struct.pack("<IIIif", height, channels, width, node.radix, node.scale)
            table += b"" if generation == 1 else words(node.layout)
        return table + data
    if len(nodes) > _kl720_slots(generation):
        raise UnsupportedError("a result has no room for %d outputs" % len(nodes))
    table = words(len(data), len(nodes))
    offset = 0
    for node in nodes:
        channels, height, width = node.shape
        table += words(offset, len(node.data), 0, 0, node.layout, 0, 0, 0)
        table += struct.pack("<4Iif", height, width, channels, node.index, node.radix, node.scale)
        offset += len(node.data)
    return table + bytes(table_bytes(chip, generation, 0) - len(table)) + data
