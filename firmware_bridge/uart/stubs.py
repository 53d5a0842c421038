"""Getting a stub to run on a board: our own, or one of the vendor's."""

from collections.abc import Callable
from dataclasses import dataclass

from firmware_bridge.families import Family, find_family
from firmware_bridge.images import Stub
from firmware_bridge.stub import stub_image
from firmware_bridge.uart import rom
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core import open_stub, programmer
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.core.line import Link
from kneron_mdl.core.open_stub import OpenStub
from kneron_mdl.core.stub_client import Programmer
from kneron_mdl.core.stub_npu import DDR_BEGUN

VENDOR_STUB = "the programmer .bin in firmware/utils/flash_programmer of the vendor's SDK"

_GLANCE_S = 0.1
_SIZE_CODES = range(0x14, 0x1A)  # the last byte of a flash's id, where it is the size's logarithm

Prompt = Callable[[str], None]  # asks the person at the board for something


def no_prompt(text: str) -> None:
    """The prompt for a caller who gave none."""


@dataclass(frozen=True)
class StubRequest:
    """Which stub to start, and how. Without a `stub` it is ours; without a `chip`, any board's."""

    chip: str | None = None
    stub: Stub | None = None
    baud: int = programmer.BAUD
    wait_s: float = rom.RESET_WAIT_S
    progress: Progress = silent
    prompt: Prompt = no_prompt

    def __post_init__(self) -> None:
        if self.baud not in open_stub.BAUDS:
            raise InputError(f"the baud rate is one of {', '.join(map(str, open_stub.BAUDS))}")
        if not self.is_ours and self.baud != programmer.BAUD:
            raise InputError(
                f"the vendor's stubs talk only at {programmer.BAUD} baud; on a poor line, "
                "--chunk-bytes makes the frames shorter"
            )

    @property
    def is_ours(self) -> bool:
        return self.stub is None or open_stub.describe_image(self.stub.data) is not None

    def check_writes_flash(self, chip: str) -> None:
        """Refuse our stub for the flash of a chip where it has no access to that."""
        if self.is_ours and not find_family(chip).registers.FLASH_START:
            raise InputError(f"the flash of a {chip} needs --stub: {VENDOR_STUB}")


def start_stub(link: Link, request: StubRequest, for_flash: bool = False) -> Family:
    """Wait for a reset and send the stub, unless ours is running already. Returns the board's kind.

    Whatever is not for flash will write registers, so then the ROM must have named the chip.
    """
    report = rom.listen(link, _GLANCE_S)[0] if request.is_ours else None
    if request.is_ours and report is None and (chip := open_stub.running_chip(link, request.baud)):
        rom.check_chip(chip, request.chip)
        if connect_open_stub(link, find_family(chip), request.baud).note() != DDR_BEGUN:
            return find_family(chip)
    if report is None:
        request.prompt(f"Waiting on {link.name}: set the strap to UART boot and press reset.")
        report = rom.probe(link, request.wait_s)
    return send_stub(link, report, request, for_flash)


def send_stub(link: Link, report: rom.BootReport, request: StubRequest, for_flash: bool) -> Family:
    """Send the stub to a ROM that has just given `report`."""
    rom.check_waiting(report)
    if report.state == "menu":
        rom.check_chip(report.chip, request.chip)
    elif request.is_ours or not for_flash or not request.chip:
        raise DeviceError(
            "the ROM shows no menu, so it does not say which chip this is, and one address means "
            "different things on each; set the strap to manual boot and press reset"
        )
    chip = str(report.chip or request.chip)
    if for_flash:
        request.check_writes_flash(chip)
    image = request.stub.data if request.stub else stub_image(chip)
    image = open_stub.with_baud(image, request.baud) if request.is_ours else image
    rom.send_program(link, report, image, request.progress)
    return find_family(chip)


def choose_chunk(flash_map: FlashMap, is_ours: bool, wanted: int | None) -> int:
    """The most data in a frame."""
    if wanted is None:
        vendors = find_family(flash_map.chip).vendor_chunk_bytes
        return programmer.MAX_DATA_BYTES if is_ours else vendors
    sizes = [size for size in (256, 512, 1024, 2048, 4096) if size >= flash_map.page_bytes]
    if wanted not in sizes:
        raise InputError(f"on this flash a chunk must have one of the sizes {sizes}")
    return wanted


def connect_open_stub(
    link: Link, family: Family, baud: int, chunk_bytes: int = programmer.MAX_DATA_BYTES
) -> OpenStub:
    """The client of our stub, once that answers."""
    client = OpenStub(link, family.stub_address, chunk_bytes)
    client.baud = baud
    client.greet()
    return client


def connect_programmer(
    link: Link,
    request: StubRequest,
    flash_map: FlashMap,
    chunk_bytes: int,
    erase_wait_s: float | None = None,
) -> tuple[Programmer, FlashMap]:
    """The client of the flash stub that was started, and the map cut to the flash that is there."""
    if not request.is_ours:
        pages = flash_map.page_bytes
        client = Programmer(link, flash_map.info_address, chunk_bytes, pages, erase_wait_s)
        client.greet()
        return client, flash_map
    request.check_writes_flash(flash_map.chip)
    family = find_family(flash_map.chip)
    ours = connect_open_stub(link, family, request.baud, chunk_bytes)
    ours.run_steps(family.registers.FLASH_START, "start of the flash controller")
    flash_id = ours.flash_id()
    if flash_id in (0, 0xFFFFFF):
        raise DeviceError("no flash chip answers on this board")
    # Beyond its end a flash repeats, and a write there would hit the firmware.
    size_code = flash_id >> 16
    if size_code in _SIZE_CODES and 1 << size_code < flash_map.size_bytes:
        flash_map = flash_map.moved(size_bytes=1 << size_code)
    return ours, flash_map
