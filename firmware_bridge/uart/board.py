"""A board's flash through a stub."""

from firmware_bridge.board import Board, BoardInfo, StoredModels
from firmware_bridge.families import find_family
from firmware_bridge.flash_contents import ERASED, FlashContents
from firmware_bridge.model_image import FlashReport, saying_what_is_left, stored_info
from firmware_bridge.uart.flash_writer import FlashWriter, Unit, cut_into_units
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.flash_maps import FLASH_MAPS, INFO_BYTES, FlashMap
from kneron_mdl.core.stub_client import Programmer

_NO_BOOT = "the board may not boot from flash until this has been run to its end"


class UartBoard(Board):
    """`programmer` is the client of a running flash stub."""

    def __init__(self, programmer: Programmer, flash_map: FlashMap, progress: Progress) -> None:
        super().__init__(programmer.link.name, flash_map, progress)
        self.programmer = programmer
        self.writer = FlashWriter(programmer, flash_map, progress)

    def info(self) -> BoardInfo:
        return BoardInfo(
            self.name,
            self.chip,
            self._describe_stored_firmware(),
            StoredModels.of(self.flashed_record()),
            flash_map=self.flash_map.name,
            unknown=("version", "kn_number"),
        )

    def other_map_in_use(self) -> FlashMap | None:
        """Another known map for this kind of flash, if a model record lies where it puts one."""
        own = self.flash_map
        for other in FLASH_MAPS:
            rival = (other.chip, other.kind) == (own.chip, own.kind)
            elsewhere = own.info_address != other.info_address < own.end_address
            if (
                rival
                and elsewhere
                and stored_info(self._read(other.info_address, INFO_BYTES), own.chip)
            ):
                return other
        return None

    def check_stub_erases(self, unit: Unit) -> None:
        """Make sure, on a unit that is to be written, that the stub is not the RAM loader."""
        if find_family(self.chip).has_ram_loader and not self.programmer.has_checksums:
            self.writer.prove_erase(unit[0])

    def _read(self, address: int, size: int) -> bytes:
        blank = ERASED * size  # most of a flash is, and a checksum shows it at once
        return blank if self._holds(address, blank) else self.programmer.read(address, size)

    def _holds(self, address: int, data: bytes) -> bool:
        return self.programmer.has_checksums and self.programmer.holds(address, data)

    def _write(self, contents: FlashContents) -> FlashReport:
        self._require_loader(contents, can_write_it=True)
        link, guard = self.programmer.link, contents.guard
        start = link.now()
        units = [cut_into_units(self.flash_map, r.address, r.data) for r in contents.regions]
        stale = [self.writer.find_stale(each) for each in units]
        if guard and any(stale):
            guarded = [each[0][0] == guard.address for each in units]
            stale = [a if again else b for a, b, again in zip(units, stale, guarded, strict=True)]
        written = sum(map(len, stale))
        if written:
            first = [[(guard.address, guard.data)]] if guard else []
            batches = [batch for batch in (*first, *stale) if batch]
            with saying_what_is_left(lambda: _NO_BOOT):
                self.check_stub_erases(batches[0][0])
                for batch in batches:
                    self.writer.write(batch)
        if not self._has_spl():
            warn("the flash has no second-stage loader, so it cannot boot; add boot_spl.bin")
        skipped = sum(map(len, units)) - written
        return FlashReport(written, skipped, self.programmer.retries, link.now() - start)
