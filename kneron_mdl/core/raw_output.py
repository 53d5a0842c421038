"""The raw output tensors that firmware returns: a table of nodes, then their bytes."""

import struct

from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.core.kdp import word, words

KL520_LAYOUT = 8  # the only one for outputs there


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


class _Kl520Table:
    """A count and one record for each node. The nodes follow one another."""

    _RECORD = "<IIIif"  # height, channels, width, radix, scale; KDP2 adds the layout

    def __init__(self, generation: int) -> None:
        self._has_layout = generation > 1

    def size(self, count: int) -> int:
        return 4 + count * (struct.calcsize(self._RECORD) + (4 if self._has_layout else 0))

    def parse(self, data: bytes) -> "list[Node]":
        count = word(data, 0)
        start = self.size(count)
        _check_count(data, count, start <= len(data))
        nodes = []
        for index in range(count):
            at = self.size(index)
            height, channels, width, radix, scale = struct.unpack_from(self._RECORD, data, at)
            layout = word(data, self.size(index + 1) // 4 - 1) if self._has_layout else KL520_LAYOUT
            part = _part(data, start, height * channels * _padded(width))
            nodes.append(Node(index, (channels, height, width), layout, radix, scale, part))
            start += len(part)
        return nodes

    def build(self, nodes: "list[Node]") -> bytes:
        table = words(len(nodes))
        for node in nodes:
            channels, height, width = node.shape
            table += struct.pack(self._RECORD, height, channels, width, node.radix, node.scale)
            table += words(node.layout) if self._has_layout else b""
        return table


class _Kl720Table:
    """The data's length, a count, and a fixed number of records, which say where each node is."""

    _RECORD = "<II8xI12x4Iif"  # offset, size, layout, height, width, channels, index, radix, scale
    _RECORD_BYTES = 56
    _PADDED_ROWS = 5  # the layout 16W1C8B

    def __init__(self, generation: int) -> None:
        self._in_sequence = generation == 1  # KDP's hosts take the nodes one after another
        self._slots = 10 if generation == 1 else 40

    def size(self, count: int) -> int:
        return 8 + self._slots * self._RECORD_BYTES

    def parse(self, data: bytes) -> "list[Node]":
        count = word(data, 1)
        start = self.size(count)
        _check_count(data, count, start <= len(data) and count <= self._slots)
        nodes = []
        following = 0
        for position in range(count):
            record = struct.unpack_from(self._RECORD, data, 8 + position * self._RECORD_BYTES)
            offset, size, layout, height, width, channels, index, radix, scale = record
            if self._in_sequence:
                offset = following
                size = channels * height * _padded(width) if layout == self._PADDED_ROWS else size
                following += size
            part = _part(data, start + offset, size)
            nodes.append(Node(index, (channels, height, width), layout, radix, scale, part))
        return nodes

    def build(self, nodes: "list[Node]") -> bytes:
        if len(nodes) > self._slots:
            raise UnsupportedError("a result has no room for %d outputs" % len(nodes))
        records = b""
        offset = 0
        for node in nodes:
            channels, height, width = node.shape
            place = (offset, len(node.data), node.layout, height, width, channels, node.index)
            records += struct.pack(self._RECORD, *(place + (node.radix, node.scale)))
            offset += len(node.data)
        table = words(offset, len(nodes)) + records
        return table + bytes(self.size(0) - len(table))


_TABLES: "dict[str, type[_Kl520Table | _Kl720Table]]" = {"KL520": _Kl520Table, "KL720": _Kl720Table}


def _table(chip: str, generation: int) -> "_Kl520Table | _Kl720Table":
    if chip not in _TABLES:
        raise UnsupportedError("the results of the %s's firmware are not known" % chip)
    return _TABLES[chip](generation)


def table_bytes(chip: str, generation: int, count: int) -> int:
    """Where the data starts. `generation` is 1 for KDP and 2 for KDP2."""
    return _table(chip, generation).size(count)


def parse(data: bytes, chip: str, generation: int) -> "list[Node]":
    """The nodes of a raw output, in the order of its table."""
    return _table(chip, generation).parse(data)


def build(nodes: "list[Node]", chip: str, generation: int) -> bytes:
    """The raw output that firmware would send for these nodes."""
    return _table(chip, generation).build(nodes) + b"".join(node.data for node in nodes)


def _check_count(data: bytes, count: int, fits: bool) -> None:
    if not fits:
        raise DeviceError("a result of %d bytes claims %d outputs" % (len(data), count))


def _padded(width: int) -> int:
    return (width + 15) // 16 * 16


def _part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise DeviceError(
            "an output ends at byte %d of a result of %d bytes" % (start + size, len(data))
        )
    return data[start : start + size]
