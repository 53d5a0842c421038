"""Writing a model over the UART so that an interrupted job never leaves a wrong one.

The firmware finds a model through fw_info.bin alone. That record is erased before anything else
changes, and written only once all of all_models.bin has been read back.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from firmware_bridge.families import find_family
from firmware_bridge.model_image import FlashReport, save_backup, stored_info
from firmware_bridge.uart import rom
from firmware_bridge.uart.flash_plan import FlashPlan
from firmware_bridge.uart.link import Link, connected
from firmware_bridge.uart.programmer import Programmer
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.flash_maps import INFO_BYTES, MAX_MODELS
from kneron_mdl.core.programmer import MAX_DATA_BYTES
from kneron_mdl.parser.fw_info import parse_fw_info, usual_sizes

_ERASED = b"\xff"
_SAMPLE_BYTES = 32
_WRITE_ROUNDS = 3
_WASTED_UNITS = 2  # how much comparing may cost beyond what it has saved

_UNCHANGED = "nothing on the board was changed"
_OLD_OR_NONE = "the board holds its old model or none; run the command again"
_NONE = "the board now holds no model; run the command again"
_NEW_OR_NONE = "the board holds the new model or none; run the command again"

Unit = tuple[int, bytes]


def flash(
    plan: FlashPlan,
    port: str | Link,
    *,
    backup: PathLike | None = None,
    force: bool = False,
    rewrite: bool = False,
    wait_s: float = rom.RESET_WAIT_S,
    erase_wait_s: float | None = None,
    progress: Progress = silent,
) -> FlashReport:
    """Wait for a reset, start the stub, then write and verify the model.

    `backup` names a NEF for the model that is there now. `force` goes on although the place of
    fw_info.bin holds something else, `rewrite` writes even the units that are right already, and
    `erase_wait_s` adds a fixed pause after each erase.
    """
    if plan.stub is None:
        raise InputError("flashing over a serial port needs the vendor's programmer stub")
    where = plan.flash_map
    with connected(port) as link:
        start = link.now()
        programmer = Programmer(
            link, where.info_address, plan.chunk_bytes, where.page_bytes, erase_wait_s
        )
        job = _Job(plan, programmer, progress)
        try:
            rom.start_program(link, plan.image.chip, plan.stub.data, wait_s, progress)
            programmer.greet()
            area = job.read_info_area(force)
            saved = job.back_up(area, Path(backup)) if backup is not None else None
            units = plan.units()
            stale = units if rewrite else job.find_stale(units)
            if stale or not _holds(area, plan.image.fw_info):
                job.replace(stale)
        except DeviceError as error:
            raise DeviceError(f"{error}\n{job.state.capitalize()}.") from error
        except KeyboardInterrupt:
            warn(f"interrupted: {job.state}")
            raise
        seconds = link.now() - start
    return FlashReport(len(stale), len(units) - len(stale), programmer.retries, seconds, saved)


def _holds(area: bytes, data: bytes) -> bool:
    return area == data.ljust(len(area), _ERASED)


def _half_written(area: bytes, fw_info: bytes, page_bytes: int) -> bool:
    """Whether `area` is erased, or is what a cut leaves while fw_info.bin is being written."""
    if area[usual_sizes(MAX_MODELS)[1] :].strip(_ERASED):
        return False
    if not area[:page_bytes].strip(_ERASED):
        return True
    wanted = fw_info.ljust(len(area), _ERASED)
    return all(found & byte == byte for found, byte in zip(area, wanted, strict=True))


class _Job:
    def __init__(self, plan: FlashPlan, programmer: Programmer, progress: Progress) -> None:
        self.state = _UNCHANGED
        self._image = plan.image
        self._map = plan.flash_map
        self._programmer = programmer
        self._progress = progress
        self._old_models = b""

    def read_info_area(self, force: bool) -> bytes:
        area = self._programmer.read(self._map.info_address, INFO_BYTES)
        if force or stored_info(area, self._image.chip):
            return area
        if not _half_written(area, self._image.fw_info, self._map.page_bytes):
            raise DeviceError(
                f"the flash at {self._map.info_address:#x} is neither erased nor a model record "
                f"(it begins {area[:8].hex(' ')}), so the map {self._map.name} is probably wrong "
                "for this board, or the stub is not its flash programmer; choose another with "
                "--map, or overwrite it with --force"
            )
        return area

    def back_up(self, area: bytes, path: Path) -> Path | None:
        fw_info = stored_info(area, self._image.chip)
        if fw_info is None:
            warn(f"the board holds no model, so {path} was not written")
            return None
        info = parse_fw_info(memoryview(fw_info))
        size = min(info.total_size, self._map.end_address - self._map.models_address)
        whole = [(self._map.models_address, bytes(size))]
        self._old_models = b"".join(
            self._programmer.read(address, len(part))
            for address, part in self._pieces("back up", whole)
        )
        save_backup(path, self._image.chip, fw_info, self._old_models)
        return path

    def find_stale(self, units: Sequence[Unit]) -> list[Unit]:
        """The units to write. Comparing one costs half as much as writing and verifying it."""
        stale = []
        credit_bytes = _WASTED_UNITS * self._map.unit_bytes
        for index, (address, data) in enumerate(units):
            offset = address - self._map.models_address
            if offset + len(data) <= len(self._old_models):
                same = self._old_models.startswith(data, offset)
            elif credit_bytes > 0:
                agreeing = self._agreeing_bytes(address, data)
                same = agreeing == len(data)
                credit_bytes += agreeing if same else -agreeing
            else:
                same = False
            if not same:
                stale.append((address, data))
            self._progress("compare", index + 1, len(units))
        return stale

    def _agreeing_bytes(self, address: int, data: bytes) -> int:
        """How much was read before a piece differed. A short sample settles most units."""
        if self._programmer.read(address, min(_SAMPLE_BYTES, len(data))) != data[:_SAMPLE_BYTES]:
            return 0
        for offset in range(0, len(data), MAX_DATA_BYTES):
            piece = data[offset : offset + MAX_DATA_BYTES]
            if self._programmer.read(address + offset, len(piece)) != piece:
                return min(offset + len(piece), len(data) - 1)
        return len(data)

    def replace(self, stale: Sequence[Unit]) -> None:
        self.state = _OLD_OR_NONE
        self._erase_info()
        self.state = _NONE
        if find_family(self._image.chip).has_ram_loader and stale:
            self._prove_erase(stale[0][0])
        for _ in range(_WRITE_ROUNDS):
            stale = self._write_units(stale)
            if not stale:
                self._write_info()
                return
        raise _verify_failed(stale[0][0])

    def _erase_info(self) -> None:
        if not self._erases(self._map.info_address, INFO_BYTES):
            raise _cannot_erase(self._map.info_address)

    def _erases(self, address: int, checked_bytes: int) -> bool:
        for _ in range(_WRITE_ROUNDS):
            self._programmer.erase(address)
            if _holds(self._programmer.read(address, checked_bytes), b""):
                return True
        return False

    def _prove_erase(self, address: int) -> None:
        """The RAM loader would pass every read-back, but it cannot undo a write."""
        self._programmer.erase(address)
        self._programmer.write(address, bytes(_SAMPLE_BYTES))
        if not self._erases(address, _SAMPLE_BYTES):
            raise _cannot_erase(address)

    def _write_units(self, units: Sequence[Unit]) -> list[Unit]:
        """Erase, write and read back. Returns the units that came back wrong."""
        for index, (address, _) in enumerate(units):
            self._programmer.erase(address)
            self._progress("erase", index + 1, len(units))
        for address, piece in self._pieces("write", units):
            self._programmer.write(address, piece)
        wrong = {
            address - address % self._map.unit_bytes
            for address, piece in self._pieces("verify", units)
            if self._programmer.read(address, len(piece)) != piece
        }
        return [unit for unit in units if unit[0] in wrong]

    def _write_info(self) -> None:
        address, fw_info = self._map.info_address, self._image.fw_info
        # The first page, with the count of models, goes last. On NAND it is the only one.
        page = self._map.page_bytes if self._map.kind == "nor" else INFO_BYTES
        for _ in range(_WRITE_ROUNDS):
            self.state = _NEW_OR_NONE
            self._programmer.write(address + page, fw_info[page:])
            self._programmer.write(address, fw_info[:page])
            if self._programmer.read(address, len(fw_info)) == fw_info:
                return
            self.state = "the board's model record may be damaged; run the command again"
            self._erase_info()
            self.state = _NONE
        raise _verify_failed(address)

    def _pieces(self, stage: str, units: Sequence[Unit]) -> Iterator[Unit]:
        done, total = 0, sum(len(data) for _, data in units)
        for address, data in units:
            for offset in range(0, len(data), MAX_DATA_BYTES):
                piece = data[offset : offset + MAX_DATA_BYTES]
                yield address + offset, piece
                done += len(piece)
                self._progress(stage, done, total)


def _cannot_erase(address: int) -> DeviceError:
    return DeviceError(
        f"the flash at {address:#x} is not blank after erasing; it is worn out or protected, or "
        "the stub is not its programmer (minions.bin only loads RAM)"
    )


def _verify_failed(address: int) -> DeviceError:
    return DeviceError(
        f"verify failed: the unit at {address:#x} read back wrong after {_WRITE_ROUNDS} writes; it "
        "may be a bad block, or the stub and the map are for different kinds of flash"
    )
