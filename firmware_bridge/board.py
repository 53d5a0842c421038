"""A board's flash, on either link: what it holds, and reading, verifying and replacing that."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from firmware_bridge.firmware_maps import FIRMWARE_MAPS, FROM_FLASH, FROM_USB
from firmware_bridge.flash_contents import (
    ERASED,
    LOADER_NAME,
    FlashContents,
    Region,
    model_contents,
)
from firmware_bridge.images import entry_point
from firmware_bridge.model_image import (
    FlashReport,
    ModelImage,
    first_difference,
    stored_info,
    stored_nef,
)
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.flash_maps import INFO_BYTES, FlashMap
from kneron_mdl.core.kdp import word
from kneron_mdl.parser.fw_info import parse_fw_info
from kneron_mdl.parser.reader import Source

PIECE_BYTES = 64 << 10


@dataclass(frozen=True)
class StoredModels:
    """Models as their record describes them, which does not show that the weights are sound."""

    ids: tuple[int, ...]
    size_bytes: int | None
    crc32: int | None  # of all_models.bin, as `inspect` shows it for a file

    @classmethod
    def of(cls, fw_info: bytes | None) -> "StoredModels | None":
        """What a fw_info.bin says, or None without one."""
        if fw_info is None:
            return None
        info = parse_fw_info(memoryview(fw_info))
        return cls(tuple(entry.id for entry in info.entries), info.total_size, info.checksum)


@dataclass(frozen=True)
class BoardInfo:
    """What a board holds. `unknown` names the fields that could not be found out."""

    board: str
    chip: str
    firmware: str
    flashed: StoredModels | None = None
    loaded: StoredModels | None = None  # in DDR, under running firmware
    version: str | None = None  # of running firmware
    kn_number: int | None = None
    flash_map: str | None = None
    unknown: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mismatch:
    """A part that the flash does not hold, and the offset of its first wrong byte."""

    name: str
    offset: int


class Board(ABC):
    """An open board, from `open_board`."""

    def __init__(self, name: str, flash_map: FlashMap, progress: Progress) -> None:
        self.name = name
        self.chip = flash_map.chip
        self.flash_map = flash_map
        self._progress = progress

    @abstractmethod
    def info(self) -> BoardInfo:
        """Which firmware and which models the board holds."""

    def read_flash(self, address: int = 0, size: int | None = None) -> bytes:
        """Bytes of the flash; by default, all up to its usable end."""
        end = self.flash_map.end_address
        size = end - address if size is None else size
        if address < 0 or size <= 0 or address + size > end:
            raise InputError(
                f"{size} bytes at {address:#x} are not within the flash, up to {end:#x}"
            )
        data = bytearray()
        while len(data) < size:
            self._progress("read", len(data), size)
            data += self._read(address + len(data), min(size - len(data), PIECE_BYTES))
        self._progress("read", size, size)
        return bytes(data)

    def read_model(self) -> bytes:
        """The models in flash as a NEF. Their names are not stored, so it has none."""
        parts = self.read_model_parts()
        if parts is None:
            raise DeviceError(f"{self.name} holds no model")
        return stored_nef(self.chip, *parts)

    def read_model_parts(self) -> tuple[bytes, bytes] | None:
        """The fw_info.bin and all_models.bin in flash, if there are any."""
        fw_info, where = self.flashed_record(), self.flash_map
        if fw_info is None:
            return None
        size = parse_fw_info(memoryview(fw_info)).total_size
        room = where.end_address - where.models_address
        return fw_info, self.read_flash(where.models_address, min(size, room))

    def flashed_record(self) -> bytes | None:
        """The fw_info.bin in flash, if there is one."""
        return stored_info(self._read(self.flash_map.info_address, INFO_BYTES), self.chip)

    def verify(self, expected: Source | FlashContents) -> list[Mismatch]:
        """Where the flash differs from a model file, or from planned firmware or an image."""
        if not isinstance(expected, FlashContents):
            expected = model_contents(self._image_of(expected), self.flash_map)
        self._check_fits(expected)
        # Firmware writes its own boot records, so these say nothing about the files.
        regions = [r for r in expected.regions if r.name != "boot record"]
        offsets = [(region.name, self._first_difference(region)) for region in regions]
        return [Mismatch(name, offset) for name, offset in offsets if offset is not None]

    def write(self, contents: FlashContents) -> FlashReport:
        """Replace the firmware or the whole flash, and verify it. Nothing asks first.

        Take `contents` from `plan_firmware` or `plan_image`.
        """
        self._check_fits(contents)
        return self._write(contents)

    @abstractmethod
    def _read(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def _write(self, contents: FlashContents) -> FlashReport: ...

    def _holds(self, address: int, data: bytes) -> bool:
        """True only where that is quicker to know than by reading."""
        return False

    def _image_of(self, source: Source) -> ModelImage:
        image = ModelImage.of(source)
        if image.chip != self.chip:
            raise DeviceError(f"the board is a {self.chip}, but the file is for the {image.chip}")
        return image

    def _check_fits(self, contents: FlashContents) -> None:
        planned, actual = contents.flash_map, self.flash_map
        if (planned.chip, planned.kind) != (actual.chip, actual.kind):
            raise InputError(f"this was planned for {planned.name}, but the board is {actual.name}")
        end = max(region.address + len(region.data) for region in contents.regions)
        if end > actual.end_address:
            raise InputError(
                f"this reaches to {end:#x}, but the flash ends at {actual.end_address:#x}"
            )

    def _require_loader(self, contents: FlashContents, can_write_it: bool) -> None:
        """Refuse firmware that needs the KDP2 loader where there is none, and none comes."""
        if contents.kind != "firmware" or contents.guard is None:
            return
        if can_write_it and contents.region(LOADER_NAME):
            return
        if self._read(contents.guard.address, len(FROM_FLASH)) not in (FROM_FLASH, FROM_USB):
            raise DeviceError(
                f"this firmware starts through {LOADER_NAME}, which the board lacks; put that file "
                "beside the others, and write them over the UART"
            )

    def _first_difference(self, region: Region) -> int | None:
        for offset in range(0, len(region.data), PIECE_BYTES):
            self._progress(f"verify {region.name}", offset, len(region.data))
            piece = region.data[offset : offset + PIECE_BYTES]
            if not self._holds(region.address + offset, piece):
                at = first_difference(self._read(region.address + offset, len(piece)), piece)
                if at is not None:
                    return offset + at
        self._progress(f"verify {region.name}", len(region.data), len(region.data))
        return None

    def _has_spl(self) -> bool:
        return bool(self._read(0, 4).strip(ERASED))

    def _describe_stored_firmware(self) -> str:
        layout = FIRMWARE_MAPS.get(self.flash_map.name)
        if layout is None:
            return "a product's own"
        if not self._has_spl():
            return "none: the flash has no second-stage loader"
        mode = self._read(layout.loader.mode_address, len(FROM_FLASH)) if layout.loader else b""
        if mode in (FROM_FLASH, FROM_USB):
            return "KDP2, from flash" if mode == FROM_FLASH else "only KDP2's loader, for USB boot"
        slot = layout.active_slot(self._read)
        start = layout.slots[slot][0]
        if entry_point(self._read(start, 8)) is None:
            return f"none in slot {slot}"
        word_sum = word(self._read(start + layout.sizes[0] - 4, 4), 0)
        return f"in slot {slot}; its fw_scpu.bin ends in the word {word_sum:#010x}"
