"""Everything about a flash job that can be checked before the board is touched."""

from dataclasses import dataclass

from firmware_bridge.families import find_family
from firmware_bridge.images import Image, Stub, choose_map, load_stub
from firmware_bridge.model_image import ModelImage
from firmware_bridge.stub import stub_image
from firmware_bridge.uart.flash_writer import cut_into_units
from firmware_bridge.uart.stubs import StubRequest, choose_chunk
from kneron_mdl.core import programmer
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.core.line import BITS_PER_BYTE, ROM_BAUD
from kneron_mdl.parser.reader import Source


@dataclass(frozen=True)
class FlashPlan:
    """A model, and where and how it is to be written."""

    image: ModelImage
    flash_map: FlashMap
    stub: Stub | None  # None for our own
    chunk_bytes: int
    baud: int = programmer.BAUD

    def units(self) -> list[tuple[int, bytes]]:
        """all_models.bin cut into erase units, each with its address."""
        return cut_into_units(self.flash_map, self.flash_map.models_address, self.image.all_models)

    @property
    def line_seconds(self) -> float:
        """The time that the line alone needs to write and verify everything."""
        size = len(self.image.all_models) + len(self.image.fw_info)
        chip = self.image.chip
        by_checksum = (
            StubRequest(chip, self.stub).is_ours and find_family(chip).registers.FLASH_START
        )
        framed = (
            size * (1 if by_checksum else 2) * (1 + 2 * programmer.HEADER_BYTES / self.chunk_bytes)
        )
        stub_bytes = len(self.stub.data if self.stub else stub_image(chip))
        return BITS_PER_BYTE * (framed / self.baud + stub_bytes / ROM_BAUD)


def plan_flash(
    source: Source,
    stub: Image | None = None,
    flash_map: str | FlashMap | None = None,
    *,
    info_address: int | None = None,
    models_address: int | None = None,
    flash_bytes: int | None = None,
    chunk_bytes: int | None = None,
    baud: int = programmer.BAUD,
) -> FlashPlan:
    """Check a model file against its stub and a flash map.

    A KL520 needs no `stub`: ours serves, and it can talk at a lower `baud` rate.
    The map defaults to the stock one of the file's chip; on the KL720, to that for the kind of
    flash that the stub serves. The addresses and the size override single parts of it.
    """
    image = ModelImage.of(source)
    checked_stub = None if stub is None else load_stub(stub, image.chip)
    chosen = choose_map(image.chip, flash_map, checked_stub.kind if checked_stub else None)
    chosen = chosen.moved(info_address, models_address, flash_bytes)
    check_room(image, chosen)
    is_ours = StubRequest(image.chip, checked_stub, baud).is_ours
    chunk_bytes = choose_chunk(chosen, is_ours, chunk_bytes)
    image.warn_if_beyond_ddr()
    image.check_device(None)
    return FlashPlan(image, chosen, checked_stub, chunk_bytes, baud)


def check_room(image: ModelImage, flash_map: FlashMap) -> None:
    """Refuse models that do not fit the flash."""
    room = flash_map.end_address - flash_map.models_address
    if len(image.all_models) > room:
        raise InputError(
            f"all_models.bin has {len(image.all_models)} bytes, but the map {flash_map.name} has "
            f"room for {room} from {flash_map.models_address:#x}"
        )
