"""What a board stores of a model file: fw_info.bin and all_models.bin, each unchanged."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from firmware_bridge.families import find_family
from kneron_mdl import parser
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import (
    DeadlineError,
    DeviceError,
    FormatError,
    InputError,
    UnsupportedError,
)
from kneron_mdl.core.flash_maps import INFO_BYTES, MAX_MODELS
from kneron_mdl.parser.fw_info import FwInfo, parse_fw_info, usual_sizes
from kneron_mdl.parser.reader import Source

_BOUND_TO_DEVICE = 2
_PIECE_BYTES = 256 << 10
_DDR_BYTES = 0x10000000  # the span of addresses that leads to DDR


@dataclass(frozen=True)
class ModelImage:
    """A file that is fit to be sent to a board."""

    chip: str
    fw_info: bytes = field(repr=False)
    all_models: bytes = field(repr=False)
    model_ids: tuple[int, ...]
    kn_number: int | None = None  # of the only device that can decrypt it
    legacy: bool = True  # its setup.bin is of the kind that all firmware reads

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
            all(model.generation == "legacy" for model in nef.models),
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
        own, found = self.fw_info[:known], fw_info or b""
        return found.startswith(own) or found.startswith(without_first_version(own))

    def first_wrong_in_memory(
        self, read: Callable[[int, int], bytes], progress: Progress = silent
    ) -> int | None:
        """The first offset in all_models.bin at which a board's DDR holds something else."""
        info = self.info
        for entry in info.entries:  # from flash, the firmware does not load what lies between
            start, end = entry.segments["commands"].address, entry.segments["setup"].end
            for address in range(start, end, _PIECE_BYTES):
                offset = address - info.image_address
                progress("verify", offset, len(self.all_models))
                piece = self.all_models[offset : offset + min(end - address, _PIECE_BYTES)]
                if (wrong := first_difference(read(address, len(piece)), piece)) is not None:
                    return offset + wrong
        progress("verify", len(self.all_models), len(self.all_models))
        return None

    def check_first_generation(self) -> None:
        """Refuse a file that KDP firmware would store, and then not understand."""
        if not self.legacy:
            raise UnsupportedError(
                "the board runs first-generation (KDP) firmware, which cannot read this file's "
                "FlatBuffers setup.bin; update it with `kneron-mdl flash --firmware`"
            )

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
                f"the models need DDR up to {self.info.dram_end:#x}; the vendor allows them only "
                f"up to {dram[1]:#x}, so the firmware may refuse them"
            )


@dataclass(frozen=True)
class FlashReport:
    """What a finished job did. Every unit, written or skipped, was verified."""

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


def without_first_version(fw_info: bytes) -> bytes:
    """A record as the KL520's firmware keeps it."""
    return fw_info[:8] + bytes(4) + fw_info[12:]


def stored_nef(chip: str, fw_info: bytes, all_models: bytes) -> bytes:
    """What was read from a board, as a NEF."""
    try:
        return parser.nef_bytes(parser.load_parts(fw_info, all_models, chip))
    except FormatError as error:
        raise FormatError(
            f"the board's model is damaged, so it cannot be backed up: {error}"
        ) from error


def back_up(
    path: Path,
    new: ModelImage,
    record: bytes | None,
    read: Callable[[], tuple[bytes, bytes] | None],
) -> tuple[Path | None, bytes | None]:
    """Save a board's model unless there is none to lose. Returns the file, and what was read.

    An earlier backup is never replaced. Where the board has `new` already, or part of it, the
    command is being repeated, and the backup is that of its first run.
    """
    repeated = path.is_file() and new.is_listed(record)
    if repeated and new.info.checksum is not None:
        return None, None
    parts = read() if record else None
    if parts is None:
        warn(f"the board holds no model, so {path} was not written")
        return None, None
    if repeated and parts[1].startswith(new.all_models):
        return None, parts[1]
    data = stored_nef(new.chip, *parts)
    if path.is_file() and path.read_bytes() != data:
        raise InputError(f"{path} holds something else already; choose another name for the backup")
    write_atomically(path, data)
    return path, parts[1]


@contextmanager
def saying_what_is_left(state: Callable[[], str]) -> Iterator[None]:
    """Add to a failure or an interruption what the board then holds."""
    try:
        yield
    except (DeviceError, DeadlineError) as error:
        left = state()
        raise DeviceError(f"{error}\n{left[0].upper()}{left[1:]}.") from error
    except KeyboardInterrupt:
        warn(f"interrupted: {state()}")
        raise


def first_difference(found: bytes, expected: bytes) -> int | None:
    """The offset at which `found` stops being `expected`, if it does."""
    if found[: len(expected)] == expected:
        return None
    pairs = enumerate(zip(found, expected, strict=False))
    return next((at for at, (a, b) in pairs if a != b), len(found))
