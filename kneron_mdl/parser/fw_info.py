"""fw_info.bin: where each model lies in memory and in all_models.bin."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import FW_RECORD, read_number, record_size
from kneron_mdl.parser.model import Segment
from kneron_mdl.parser.structs import build_record, parse_record
from kneron_mdl.parser.tensors import checked_segment

MAX_MODELS = 256
RECORD_BYTES = record_size(FW_RECORD)
BUFFERS = ("input", "output", "work")
STORED = ("commands", "weights", "setup")  # the segments that all_models.bin holds, in order
_PREFIXES = dict(zip(BUFFERS + STORED, (*BUFFERS, "cmd", "weight", "setup"), strict=True))


@dataclass(frozen=True)
class Entry:
    """One model's record."""

    id: int
    version: int
    segments: Mapping[str, Segment]


@dataclass(frozen=True)
class FwInfo:
    """A parsed fw_info.bin."""

    entries: tuple[Entry, ...]
    dram_end: int
    total_size: int
    checksum: int | None  # of all_models.bin; the oldest files have no checksums
    model_checksums: tuple[int, ...]
    own_checksum: int | None

    @property
    def image_address(self) -> int:
        """The address of the first byte of all_models.bin."""
        return self.entries[0].segments["commands"].address

    def spans(self, image_size: int) -> list[tuple[int, int]]:
        """The range of all_models.bin that each model's checksum covers."""
        starts = [e.segments["commands"].address - self.image_address for e in self.entries]
        return list(zip(starts, [*starts[1:], image_size], strict=True))


def usual_sizes(count: int) -> tuple[int, int]:
    """The length of the file without and with checksums."""
    return 12 + RECORD_BYTES * count, 20 + (RECORD_BYTES + 4) * count


def is_fw_info(data: memoryview) -> bool:
    """Whether the data can be a fw_info.bin, which has no magic number."""
    count = read_number(data, 0)
    if not 0 < count <= MAX_MODELS or not usual_sizes(count)[0] <= len(data) <= 65536:
        return False
    first_commands = read_number(data, 36)
    dram_end, total_size = struct.unpack_from("<II", data, 4 + RECORD_BYTES * count)
    return bool(0 < total_size == dram_end - first_commands)


def parse_fw_info(data: memoryview) -> FwInfo:
    """The records and checksums of a fw_info.bin."""
    if len(data) < 4:
        raise FormatError(f"fw_info.bin has only {len(data)} bytes")
    count = read_number(data, 0)
    if not 0 < count <= MAX_MODELS:
        raise FormatError(f"fw_info.bin lists {count} models; 1 to {MAX_MODELS} are accepted")
    shortest, full = usual_sizes(count)
    if len(data) < shortest:
        raise FormatError(
            f"fw_info.bin has {len(data)} bytes but its {count} model(s) need {shortest}; "
            "was it cut short?"
        )
    entries = tuple(_entry(data, 4 + RECORD_BYTES * index) for index in range(count))
    tail = data[shortest - 8 : full]
    words = struct.unpack_from(f"<{len(tail) // 4}I", tail)
    return FwInfo(
        entries,
        dram_end=words[0],
        total_size=words[1],
        checksum=words[2] if len(words) > 2 else None,
        model_checksums=words[3:-1] if len(data) == full else (),
        own_checksum=words[-1] if len(data) == full else None,
    )


def _entry(data: memoryview, offset: int) -> Entry:
    record = parse_record(FW_RECORD, data, offset, "a record of fw_info.bin")
    try:
        segments = {
            name: checked_segment(name, record[prefix + "_addr"], record[prefix + "_len"])
            for name, prefix in _PREFIXES.items()
        }
    except FormatError as error:
        raise FormatError(f"model {record['model_id']}: {error}") from error
    return Entry(record["model_id"], record["version"], segments)


def build_fw_info(entries: Sequence[Entry], all_models: bytes | bytearray | memoryview) -> bytes:
    """The fw_info.bin for these models and their all_models.bin, with all checksums."""
    size = len(all_models)
    info = FwInfo(tuple(entries), 0, size, None, (), None)
    data = struct.pack("<I", len(entries)) + b"".join(map(_record, entries))
    image = memoryview(all_models)
    checksums = [zlib.crc32(image[start:end]) for start, end in info.spans(size)]
    words = [info.image_address + size, size, zlib.crc32(image), *checksums]
    data += struct.pack(f"<{len(words)}I", *words)
    return data + struct.pack("<I", zlib.crc32(data))


def _record(entry: Entry) -> bytes:
    values = {"model_id": entry.id, "version": entry.version}
    for name, prefix in _PREFIXES.items():
        values[prefix + "_addr"] = entry.segments[name].address
        values[prefix + "_len"] = entry.segments[name].size
    return build_record(FW_RECORD, values)
