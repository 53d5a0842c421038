"""Writing a model over the UART so that an interrupted job never leaves a wrong one.

The firmware finds a model through fw_info.bin alone. That record is erased before anything else
changes, and written only once all of all_models.bin has been verified.
"""

from collections.abc import Sequence
from pathlib import Path

from firmware_bridge.flash_contents import ERASED
from firmware_bridge.model_image import FlashReport, back_up, saying_what_is_left, stored_info
from firmware_bridge.uart import rom, stubs
from firmware_bridge.uart.board import UartBoard
from firmware_bridge.uart.flash_plan import FlashPlan, check_room
from firmware_bridge.uart.flash_writer import WRITE_ROUNDS, Unit, verify_failed
from firmware_bridge.uart.link import connected
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.flash_maps import FLASH_MAPS, INFO_BYTES, MAX_MODELS
from kneron_mdl.core.line import Link
from kneron_mdl.parser.fw_info import usual_sizes

_UNCHANGED = "nothing on the board was changed"
_OLD_OR_NONE = "the board holds its old model or none; run the command again"
_NONE = "the board now holds no model; run the command again"
_NEW_OR_NONE = "the board holds the new model or none; run the command again"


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
    prompt: stubs.Prompt = stubs.no_prompt,
) -> FlashReport:
    """Wait for a reset, start the stub, then write and verify the model.

    `port` may be "auto" for the only one. `backup` names a NEF for the model that is there now.
    `force` goes on although the map looks wrong, `rewrite` writes even the units that are right
    already, and `erase_wait_s` adds a fixed pause after each erase of a vendor's stub. `prompt`
    gets the request to press reset.
    """
    request = stubs.StubRequest(plan.image.chip, plan.stub, plan.baud, wait_s, progress, prompt)
    request.check_writes_flash(plan.image.chip)
    job = _Job(plan)
    with connected(port) as link, saying_what_is_left(lambda: job.state):
        start = link.now()
        stubs.start_stub(link, request, for_flash=True)
        programmer, actual_map = stubs.connect_programmer(
            link, request, plan.flash_map, plan.chunk_bytes, erase_wait_s
        )
        check_room(plan.image, actual_map)
        board = UartBoard(programmer, actual_map, progress)
        area = programmer.read(actual_map.info_address, INFO_BYTES)
        if not force:
            job.check_map(board, area)
        saved = old_models = None
        if backup is not None:
            record = stored_info(area, board.chip)
            saved, old_models = back_up(Path(backup), plan.image, record, board.read_model_parts)
        units = plan.units()
        stale = units if rewrite else job.find_stale(board, units, old_models)
        if stale or area != plan.image.fw_info.ljust(len(area), ERASED):
            job.replace(board, stale)
        seconds = link.now() - start
    return FlashReport(len(stale), len(units) - len(stale), programmer.retries, seconds, saved)


def _half_written(area: bytes, fw_info: bytes, page_bytes: int) -> bool:
    """Whether `area` is erased, or is what a cut leaves while fw_info.bin is being written."""
    if area[usual_sizes(MAX_MODELS)[1] :].strip(ERASED):
        return False
    if not area[:page_bytes].strip(ERASED):
        return True
    wanted = fw_info.ljust(len(area), ERASED)
    return all(found & byte == byte for found, byte in zip(area, wanted, strict=True))


class _Job:
    def __init__(self, plan: FlashPlan) -> None:
        self.state = _UNCHANGED
        self._image = plan.image
        self._map = plan.flash_map

    def check_map(self, board: UartBoard, area: bytes) -> None:
        where, has_record = self._map, stored_info(area, board.chip) is not None
        wrong = f"so the map {where.name} is probably wrong for this board"
        if other := board.other_map_in_use():
            found = f"a model record lies at {other.info_address:#x}, as in the map {other.name}"
            is_known = any(where.info_address == known.info_address for known in FLASH_MAPS)
            if is_known and not has_record:
                raise DeviceError(
                    f"{found}, {wrong}; choose that with --map, or go on with --force"
                )
            warn(f"{found}; if the firmware has that map, it goes on running that model")
        if not has_record and not _half_written(area, self._image.fw_info, where.page_bytes):
            raise DeviceError(
                f"the flash at {where.info_address:#x} is neither erased nor a model record "
                f"(it begins {area[:8].hex(' ')}), {wrong}, or the stub is not its flash "
                "programmer; choose another with --map, or overwrite it with --force"
            )

    def find_stale(self, board: UartBoard, units: list[Unit], old: bytes | None) -> list[Unit]:
        """What a backup has just read need not be compared on the board."""
        old, first = old or b"", self._map.models_address
        known = [unit for unit in units if unit[0] - first + len(unit[1]) <= len(old)]
        stale = [(at, data) for at, data in known if not old.startswith(data, at - first)]
        return stale + board.writer.find_stale(units[len(known) :])

    def replace(self, board: UartBoard, stale: Sequence[Unit]) -> None:
        address, fw_info = self._map.info_address, self._image.fw_info
        self.state = _OLD_OR_NONE
        board.writer.erase(address, INFO_BYTES)
        self.state = _NONE
        if stale:
            board.check_stub_erases(stale[0])
        board.writer.write(stale)
        # The first page, with the count of models, goes last. On NAND it is the only one.
        page = self._map.page_bytes if self._map.kind == "nor" else INFO_BYTES
        for _ in range(WRITE_ROUNDS):
            self.state = _NEW_OR_NONE
            board.programmer.write(address + page, fw_info[page:])
            board.programmer.write(address, fw_info[:page])
            if board.programmer.holds(address, fw_info):
                return
            self.state = "the board's model record may be damaged; run the command again"
            board.writer.erase(address, INFO_BYTES)
            self.state = _NONE
        raise verify_failed(address)
