"""What a board stores of a model file: fw_info.bin and all_models.bin, each unchanged."""

import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from firmware_bridge.families import find_family
from kneron_mdl import parser
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.core.flash_maps import INFO_BYTES, MAX_MODELS
from kneron_mdl.parser.fw_info import FwInfo, parse_fw_info, usual_sizes
from kneron_mdl.parser.reader import Source

_BOUND_TO_DEVICE = 2
_DDR_BYTES = 0x10000000  # the span of addresses that leads to DDR


@dataclass(frozen=True)
class ModelImage:
    """A file that is fit to be sent to a board."""

    chip: str
    fw_info: bytes = field(repr=False)
    all_models: bytes = field(repr=False)
    model_ids: tuple[int, ...]
    kn_number: int | None = None  # of the only device that can decrypt it

    @classmethod
    def of(cls, source: Source) -> "ModelImage":
        """Load a model file, and refuse one that no board can take."""
        nef = parser.load(source)
        find_family(nef.target)  # refuses the chips that we do not serve
        if not nef.fw_info or not nef.all_models:
            raise InputError(
                f"a {nef.kind} alone is not enough for a board, which needs a NEF, or a folder "
                "with fw_info.bin and all_models.bin"
            )
        if len(nef.models) > MAX_MODELS or len(nef.fw_info) > INFO_BYTES:
            raise InputError(
                f"the firmware takes {MAX_MODELS} models and {INFO_BYTES} bytes of fw_info.bin; "
                f"the file has {len(nef.models)} and {len(nef.fw_info)}"
            )
        bound = nef.header.encryption_mode == _BOUND_TO_DEVICE
        return cls(
            nef.target,
            bytes(nef.fw_info),
            bytes(nef.all_models),
            tuple(model.id for model in nef.models),
            nef.header.kn_number if bound and nef.header.kn_number else None,
        )

    @property
    def info(self) -> FwInfo:
        """fw_info.bin, parsed."""
        return parse_fw_info(memoryview(self.fw_info))

    @property
    def checksum(self) -> int:
        """The CRC-32 of all_models.bin."""
        return zlib.crc32(self.all_models)

    def is_listed(self, fw_info: bytes | None) -> bool:
        """Whether a board's fw_info.bin is this file's, as far as firmware reads it."""
        known = usual_sizes(len(self.model_ids))[0] + 4  # up to the checksum of all_models.bin
        return fw_info is not None and fw_info.startswith(self.fw_info[:known])

    def check_device(self, kn_number: int | None) -> None:
        """Refuse a file that is encrypted for another device. None is an unknown device."""
        if self.kn_number is None or kn_number == self.kn_number:
            return
        owner = f"the file is encrypted for the device with KN number {self.kn_number:#010x}"
        if kn_number is not None:
            raise InputError(f"{owner}, but this one is {kn_number:#010x}")
        warn(f"{owner}; that cannot be checked on this link")

    def warn_if_beyond_ddr(self) -> None:
        """Warn if stock firmware would have no room for the models."""
        dram = find_chip(self.chip).dram
        if dram and self.info.dram_end > dram[1]:
            warn(
                f"the models need DDR up to {self.info.dram_end:#x}; stock firmware keeps its heap "
                f"from {dram[1]:#x} unless it is moved, and then refuses them"
            )


@dataclass(frozen=True)
class FlashReport:
    """What a finished job did. Every unit, written or skipped, was read and compared."""

    written_units: int
    skipped_units: int
    retries: int
    seconds: float
    backup: Path | None = None


def stored_info(area: bytes, chip: str) -> bytes | None:
    """The fw_info.bin with which `area` of a flash begins, or None if it holds no plausible one."""
    count = int.from_bytes(area[:4], "little")
    if not 1 <= count <= MAX_MODELS:
        return None
    shortest, full = usual_sizes(count)
    has_checksums = area[full - 4 : full] == struct.pack("<I", zlib.crc32(area[: full - 4]))
    fw_info = area[: full if has_checksums else shortest]
    try:
        info = parse_fw_info(memoryview(fw_info))
    except FormatError:
        return None
    in_ddr = info.image_address // _DDR_BYTES == find_family(chip).ddr[0] // _DDR_BYTES
    return fw_info if in_ddr and 0 < info.total_size < _DDR_BYTES else None


def save_backup(path: Path, chip: str, fw_info: bytes, all_models: bytes) -> None:
    """Write what was read from a board as a NEF, without replacing an earlier backup."""
    try:
        data = parser.nef_bytes(parser.load_parts(fw_info, all_models, chip))
    except FormatError as error:
        raise FormatError(
            f"the board's model cannot be backed up, so it was left as it is: {error}"
        ) from error
    if path.is_file() and path.read_bytes() != data:
        raise InputError(f"{path} holds something else already; choose another name for the backup")
    write_atomically(path, data)
