"""Bringing erase units of a flash to given contents, through any stub."""

from collections.abc import Iterator, Sequence

from firmware_bridge.flash_contents import ERASED
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.core.open_stub import MAX_UNITS, OpenStub
from kneron_mdl.core.programmer import MAX_DATA_BYTES
from kneron_mdl.core.stub_client import Programmer

WRITE_ROUNDS = 3

_SAMPLE_BYTES = 32
_WASTED_UNITS = 2  # how much comparing may cost beyond what it has saved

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
        if isinstance(self._programmer, OpenStub):
            return self._wrong_by_checksum(self._programmer, "compare", units)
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
            for address, data in self._runs("erase", units, self._programmer.units_in_an_erase):
                self._programmer.erase(address, len(data))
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
        if isinstance(self._programmer, OpenStub):
            return self._wrong_by_checksum(self._programmer, "verify", units)
        wrong = {
            address - address % self._unit_bytes
            for address, piece in self._pieces("verify", units)
            if not self._programmer.holds(address, piece)
        }
        return [unit for unit in units if unit[0] in wrong]

    def _wrong_by_checksum(self, stub: OpenStub, stage: str, units: Sequence[Unit]) -> list[Unit]:
        wrong = {at for run in self._runs(stage, units, MAX_UNITS) for at in stub.wrong_units(*run)}
        return [unit for unit in units if unit[0] in wrong]

    def _runs(self, stage: str, units: Sequence[Unit], most: int) -> Iterator[Unit]:
        """Up to `most` neighbours joined, so that one request serves them all."""
        done = 0
        while done < len(units):
            address, data = units[done][0], b""
            for at, more in units[done : done + most]:
                if at != address + len(data):
                    break
                data, done = data + more, done + 1
            yield address, data
            self._progress(stage, done, len(units))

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
