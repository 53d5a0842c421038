"""Everything about a flash job that can be checked before the board is touched."""

from dataclasses import dataclass

from firmware_bridge.families import find_family
from firmware_bridge.images import Image, Stub, load_stub
from firmware_bridge.model_image import ModelImage
from firmware_bridge.uart.link import BITS_PER_BYTE, ROM_BAUD
from kneron_mdl.core import programmer
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import FlashMap, find_flash_map
from kneron_mdl.parser.reader import Source


@dataclass(frozen=True)
class FlashPlan:
    """A model, and where and how it is to be written."""

    image: ModelImage
    flash_map: FlashMap
    stub: Stub | None
    chunk_bytes: int

    def units(self) -> list[tuple[int, bytes]]:
        """all_models.bin cut into erase units, each with its address."""
        data, step = self.image.all_models, self.flash_map.unit_bytes
        start = self.flash_map.models_address
        return [(start + at, data[at : at + step]) for at in range(0, len(data), step)]

    @property
    def line_seconds(self) -> float:
        """The time that the line alone needs to write everything and read it back."""
        size = len(self.image.all_models) + len(self.image.fw_info)
        framed = 2 * size * (1 + 2 * programmer.HEADER_BYTES / self.chunk_bytes)
        stub_bytes = len(self.stub.data) if self.stub else 0
        return BITS_PER_BYTE * (framed / programmer.BAUD + stub_bytes / ROM_BAUD)


def plan_flash(
    source: Source,
    stub: Image | None = None,
    flash_map: str | FlashMap | None = None,
    *,
    info_address: int | None = None,
    models_address: int | None = None,
    flash_bytes: int | None = None,
    chunk_bytes: int | None = None,
) -> FlashPlan:
    """Check a model file against its stub and a flash map.

    The map defaults to the stock one of the file's chip; on the KL720, to that for the kind of
    flash that the stub serves. The addresses and the size override single parts of it.
    """
    image = ModelImage.of(source)
    checked_stub = None if stub is None else load_stub(stub, image.chip)
    chosen = _choose_map(image.chip, flash_map, checked_stub.kind if checked_stub else None)
    chosen = chosen.moved(info_address, models_address, flash_bytes)
    room = chosen.end_address - chosen.models_address
    if len(image.all_models) > room:
        raise InputError(
            f"all_models.bin has {len(image.all_models)} bytes, but the map {chosen.name} has room "
            f"for {room} from {chosen.models_address:#x}"
        )
    if chunk_bytes is None:
        chunk_bytes = find_family(image.chip).vendor_chunk_bytes
    sizes = [size for size in (256, 512, 1024, 2048, 4096) if size >= chosen.page_bytes]
    if chunk_bytes not in sizes:
        raise InputError(f"on this flash a chunk must have one of the sizes {sizes}")
    image.warn_if_beyond_ddr()
    image.check_device(None)
    return FlashPlan(image, chosen, checked_stub, chunk_bytes)


def _choose_map(chip: str, wanted: str | FlashMap | None, stub_kind: str | None) -> FlashMap:
    if stub_kind == "ram":
        raise InputError(
            "this stub is minions.bin, which only loads RAM although it acknowledges flash "
            "commands; take the programmer from utils/flash_programmer in the KL520 SDK"
        )
    chosen = wanted if isinstance(wanted, FlashMap) else find_flash_map(chip, wanted or stub_kind)
    if chosen.chip != chip:
        raise InputError(f"the map {chosen.name} is for the {chosen.chip}, the file for the {chip}")
    if stub_kind not in (None, chosen.kind):
        raise InputError(
            f"the stub is for {str(stub_kind).upper()} flash, but the map {chosen.name} is for "
            f"{chosen.kind.upper()}"
        )
    return chosen
