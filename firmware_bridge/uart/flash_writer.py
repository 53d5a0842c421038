"""Bringing erase units of a flash to given contents, through any stub."""

from collections.abc import Iterator, Sequence

from firmware_bridge.flash_contents import ERASED
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.core.programmer import MAX_DATA_BYTES
from kneron_mdl.core.stub_client import Programmer

WRITE_ROUNDS = 3

_SAMPLE_BYTES = 32
_WASTED_UNITS = 2  # how much comparing may cost beyond what it has saved
_UNITS_IN_A_CHECKSUM = 16

Unit = tuple[int, bytes]


def cut_into_units(flash_map: FlashMap, address: int, data: bytes) -> list[Unit]:
    """`data` in erase units, each with its address."""
    step = flash_map.unit_bytes
    return [(address + at, data[at : at + step]) for at in range(0, len(data), step)]


class FlashWriter:
    """A stub acknowledges a failure too, so everything is verified."""

    def __init__(self, programmer: Programmer, flash_map: FlashMap, progress: Progress) -> None:
        self._programmer = programmer
        self._unit_bytes = flash_map.unit_bytes
        self._progress = progress

    def find_stale(self, units: Sequence[Unit]) -> list[Unit]:
        """The units to write. Reading one costs half as much as writing and verifying it."""
        if self._programmer.has_checksums:
            return self._wrong_by_checksum("compare", units)
        stale = []
        credit_bytes = _WASTED_UNITS * self._unit_bytes
        for index, (address, data) in enumerate(units):
            agreeing = self._agreeing_bytes(address, data) if credit_bytes > 0 else 0
            credit_bytes += agreeing if agreeing == len(data) else -agreeing
            if agreeing != len(data):
                stale.append((address, data))
            self._progress("compare", index + 1, len(units))
        return stale

    def write(self, units: Sequence[Unit]) -> None:
        """Erase, write and verify. A unit that comes out wrong gets further tries."""
        for _ in range(WRITE_ROUNDS):
            for index, (address, _) in enumerate(units):
                self._programmer.erase(address)
                self._progress("erase", index + 1, len(units))
            for address, piece in self._pieces("write", units):
                if piece.strip(ERASED):
                    self._programmer.write(address, piece)
            units = self._wrong(units)
            if not units:
                return
        raise verify_failed(units[0][0])

    def erase(self, address: int, checked_bytes: int) -> None:
        """Erase a unit, and check its first bytes."""
        for _ in range(WRITE_ROUNDS):
            self._programmer.erase(address)
            if self._programmer.holds(address, ERASED * checked_bytes):
                return
        raise DeviceError(
            f"the flash at {address:#x} is not blank after erasing; it is worn out or protected, "
            "or the stub is not its programmer (minions.bin only loads RAM)"
        )

    def prove_erase(self, address: int) -> None:
        """The RAM loader would pass every read-back, but it cannot undo a write."""
        self._programmer.erase(address)
        self._programmer.write(address, bytes(_SAMPLE_BYTES))
        self.erase(address, _SAMPLE_BYTES)

    def _agreeing_bytes(self, address: int, data: bytes) -> int:
        """How much was read before a piece differed. A short sample settles most units."""
        if not self._programmer.holds(address, data[:_SAMPLE_BYTES]):
            return 0
        for offset in range(0, len(data), MAX_DATA_BYTES):
            piece = data[offset : offset + MAX_DATA_BYTES]
            if not self._programmer.holds(address + offset, piece):
                return min(offset + len(piece), len(data) - 1)
        return len(data)

    def _wrong(self, units: Sequence[Unit]) -> list[Unit]:
        if self._programmer.has_checksums:
            return self._wrong_by_checksum("verify", units)
        wrong = {
            address - address % self._unit_bytes
            for address, piece in self._pieces("verify", units)
            if not self._programmer.holds(address, piece)
        }
        return [unit for unit in units if unit[0] in wrong]

    def _wrong_by_checksum(self, stage: str, units: Sequence[Unit]) -> list[Unit]:
        """A frame costs more than the checksum, so neighbours are first tried together."""
        holds, wrong = self._programmer.holds, []
        for first in range(0, len(units), _UNITS_IN_A_CHECKSUM):
            group = units[first : first + _UNITS_IN_A_CHECKSUM]
            adjacent = group[-1][0] - group[0][0] == (len(group) - 1) * self._unit_bytes
            if not (adjacent and holds(group[0][0], b"".join(data for _, data in group))):
                wrong += [unit for unit in group if not holds(*unit)]
            self._progress(stage, first + len(group), len(units))
        return wrong

    def _pieces(self, stage: str, units: Sequence[Unit]) -> Iterator[Unit]:
        done, total = 0, sum(len(data) for _, data in units)
        for address, data in units:
            for offset in range(0, len(data), MAX_DATA_BYTES):
                piece = data[offset : offset + MAX_DATA_BYTES]
                yield address + offset, piece
                done += len(piece)
                self._progress(stage, done, total)


def verify_failed(address: int) -> DeviceError:
    """The error for a unit that does not take its data."""
    return DeviceError(
        f"verify failed: the unit at {address:#x} read back wrong after {WRITE_ROUNDS} writes; it "
        "may be a bad block, or the stub and the map are for different kinds of flash"
    )
