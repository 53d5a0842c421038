"""Checking every CRC of a file in one pass over its bytes."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from kneron_mdl.core.records import read_number
from kneron_mdl.parser.fw_info import parse_fw_info
from kneron_mdl.parser.nef import Nef

HEADER_CRC = "all_models.bin, as the NEF header has it"
_POLYNOMIAL = 0xEDB88320


@dataclass(frozen=True)
class Checksum:
    """One CRC that a file stores, and what its bytes give."""

    covers: str
    stored: int
    computed: int
    cause: str = "the file is damaged, cut short or was edited"

    @property
    def matches(self) -> bool:
        return self.stored == self.computed

    def complaint(self) -> str:
        return (
            f"wrong checksum (CRC) of {self.covers}: stored {self.stored:#010x}, computed "
            f"{self.computed:#010x}; {self.cause}"
        )


def checksums(nef: Nef) -> list[Checksum]:
    """Every CRC of the file that can be checked, outermost first, with its true value."""
    size = len(nef.all_models)
    wanted = []  # what is covered, its range in all_models.bin, the stored CRC
    found = []
    if nef.header.crc:
        wanted.append((HEADER_CRC, 0, size, nef.header.crc))
    if nef.fw_info:
        info = parse_fw_info(nef.fw_info)
        if info.own_checksum is not None:
            found.append(Checksum("fw_info.bin", info.own_checksum, zlib.crc32(nef.fw_info[:-4])))
        if size and info.checksum is not None:
            wanted.append(("all_models.bin", 0, size, info.checksum))
            for entry, span, crc in zip(
                info.entries, info.spans(size), info.model_checksums, strict=False
            ):
                wanted.append((f"model {entry.id}", *span, crc))
    # Encrypting a file leaves its fw_info.bin as it was.
    of_plain_bytes = {f"model {model.id}" for model in nef.models if model.encrypted}
    of_plain_bytes |= {"all_models.bin"} if of_plain_bytes else set()
    in_nef = nef.kind == "NEF"
    data, shift = (nef.data, nef.all_models_offset) if in_nef else (nef.all_models, 0)
    ranges = [(shift + start, shift + end) for _, start, end, _ in wanted]
    crcs = _RangeCrcs(data, [*ranges, (0, len(data) - 4)] if in_nef else ranges)
    for (covers, _, _, stored), (start, end) in zip(wanted, ranges, strict=True):
        checksum = Checksum(covers, stored, crcs.between(start, end))
        if checksum.matches or covers not in of_plain_bytes:
            found.append(checksum)
    if in_nef:
        found.insert(0, _of_whole_file(data, crcs.between(0, len(data) - 4)))
    return found


def _of_whole_file(data: memoryview, computed: int) -> Checksum:
    checksum = Checksum("the whole file", read_number(data, len(data) - 4), computed)
    if checksum.matches or (size := _unpadded_size(data)) is None:
        return checksum
    cause = f"{len(data) - size} bytes of padding follow a whole NEF; keep the first {size} bytes"
    return replace(checksum, cause=cause)


def ends_with_its_crc(data: memoryview) -> bool:
    """Whether the last four bytes are the CRC of all before them, as in a NEF."""
    return bool(zlib.crc32(data[:-4]) == read_number(data, len(data) - 4))


def _unpadded_size(data: memoryview) -> int | None:
    """The size of the NEF, if it is whole and only filler follows, as in a dump of flash."""
    kept = len(bytes(data).rstrip(bytes(data[-1:])))
    sizes = range(max(kept, 4), min(kept + 5, len(data)))  # the CRC may end in the filler's byte
    return next((size for size in sizes if ends_with_its_crc(data[:size])), None)


class _RangeCrcs:
    """The CRC of a range follows from those of the data before its start and before its end."""

    def __init__(self, data: memoryview, ranges: Iterable[tuple[int, int]]) -> None:
        self.before = {}
        crc = done = 0
        for cut in sorted({cut for both in ranges for cut in both}):
            crc = zlib.crc32(data[done:cut], crc)
            self.before[cut] = crc
            done = cut

    def between(self, start: int, end: int) -> int:
        carried = self.before[start]
        length = max(end - start, 0)
        for bit in range(length.bit_length() if carried else 0):
            if length >> bit & 1:
                carried = _multiply(carried, _zeros_operator(bit))
        return self.before[end] ^ carried


@cache
def _zeros_operator(bit: int) -> int:
    """x to the power 8 * 2**bit: what that many bytes do to the CRC of the data before them."""
    if bit == 0:
        return 1 << 23
    half = _zeros_operator(bit - 1)
    return _multiply(half, half)


def _multiply(a: int, b: int) -> int:
    """The product of two polynomials modulo the CRC's, with x**0 in bit 31."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return product
