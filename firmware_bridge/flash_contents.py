"""The vendor's firmware files or a whole image, checked and laid out before a board is touched."""

from dataclasses import dataclass, field
from pathlib import Path

from firmware_bridge.families import FAMILIES
from firmware_bridge.firmware_maps import (
    FIRMWARE_MAPS,
    FROM_FLASH,
    FROM_USB,
    FirmwareMap,
    has_word_sum,
)
from firmware_bridge.images import (
    MAX_SCPU_BYTES,
    Image,
    choose_map,
    entry_point,
    load_stub,
    read_image,
)
from firmware_bridge.model_image import ModelImage
from kneron_mdl._support.files import PathLike
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import INFO_BYTES, FlashMap, find_flash_map

IMAGE_NAMES = ("fw_scpu.bin", "fw_ncpu.bin")
LOADER_NAME = "fw_loader.bin"
ERASED = b"\xff"

_LARGEST_FILE = 256 << 20


@dataclass(frozen=True)
class Region:
    """Bytes, and where they belong in flash."""

    name: str
    address: int
    data: bytes = field(repr=False)
    for_booting: bool = False  # a slip here leaves only the UART, so it is never written over USB


@dataclass(frozen=True)
class FlashContents:
    """Regions in the order of writing.

    If anything is to change, `guard` is written first. It keeps the board from using what is half
    written, until a later region at its address takes its place.
    """

    kind: str  # "model", "firmware" or "image"
    flash_map: FlashMap
    regions: tuple[Region, ...]
    guard: Region | None = None

    def region(self, name: str) -> Region | None:
        """The first region of this name."""
        return next((region for region in self.regions if region.name == name), None)


def model_contents(image: ModelImage, flash_map: FlashMap) -> FlashContents:
    """What a flash holds once it has this model."""
    regions = (
        Region("all_models.bin", flash_map.models_address, image.all_models),
        Region("fw_info.bin", flash_map.info_address, image.fw_info),
    )
    return FlashContents("model", flash_map, regions)


def plan_firmware(
    folder: PathLike,
    chip: str | None = None,
    stub: Image | None = None,
    flash_map: str | FlashMap | None = None,
) -> FlashContents:
    """Check the vendor's fw_scpu.bin and fw_ncpu.bin in `folder`, or in its subfolder for `chip`.

    A second-stage loader (boot_spl.bin) and the KL520's fw_loader.bin are taken if they are there.
    `stub` and `flash_map` say whether a KL720 has NAND or NOR flash.
    """
    given = None if stub is None else load_stub(stub, chip)
    chip = chip or (given.chip if given else None)
    folder = Path(folder)
    if chip and (folder / chip).is_dir():
        folder /= chip
    if not chip and not (folder / IMAGE_NAMES[0]).exists():
        raise InputError(f"{folder} has no {IMAGE_NAMES[0]}; if a subfolder has, name the --chip")
    images = [read_image(folder / name, name, _LARGEST_FILE) for name in IMAGE_NAMES]
    owner = _chip_of(images[0], IMAGE_NAMES[0])
    where, layout = _maps(owner, chip, flash_map, given.kind if given else None)
    if layout.loader and len(images[0]) != layout.sizes[0]:
        regions, guard = _behind_loader(folder, layout, images)
    else:
        regions, guard = _in_slot(layout, images), None
    if (folder / layout.spl_file).exists():
        spl = read_image(folder / layout.spl_file, layout.spl_file, layout.spl_limit)
        if not spl.startswith(layout.spl_mark):
            raise InputError(f"{layout.spl_file} does not begin as a {owner}'s does")
        regions += [Region(layout.spl_file, at, spl, True) for at in layout.spl_addresses]
    return FlashContents("firmware", where, tuple(regions), guard)


def plan_image(
    file: Image,
    chip: str | None = None,
    stub: Image | None = None,
    flash_map: str | FlashMap | None = None,
) -> FlashContents:
    """Check a copy of a flash from address 0, as `read-flash` or the vendor's bin_gen.py writes it.

    What lies beyond its end stays, but for boot records, which would point at old firmware.
    """
    given = None if stub is None else load_stub(stub, chip)
    data = read_image(file, "the image", _LARGEST_FILE)
    fitting = [name for name, layout in FIRMWARE_MAPS.items() if _has_firmware(data, layout)]
    if not fitting:
        raise InputError(
            "the image has no KL520 or KL720 firmware where the boot code looks for it"
        )
    owner = next(f.chip for f in FAMILIES if fitting[0].startswith(f.chip.lower()))
    chip = chip or (given.chip if given else None)
    stub_kind = given.kind if given else None
    where, layout = _maps(owner, chip, flash_map or (None if stub_kind else fitting[0]), stub_kind)
    if where.name not in fitting:
        raise InputError(f"the image is laid out as {fitting[0]}, but the board as {where.name}")
    if data[where.end_address :].strip(ERASED):
        raise InputError(
            f"the image goes on beyond the usable flash, which ends at {where.end_address:#x}"
        )
    data, boot_end, info = data[: where.end_address], layout.slots[0][0], where.info_address
    info_end = info + where.unit_bytes
    regions = [
        Region("firmware", boot_end, data[boot_end:info], True),
        *(_blank("boot record", at) for at in layout.records if at >= len(data)),
        Region("models", info_end, data[info_end:]),
        Region("model record", info, data[info:info_end]),
        Region("second-stage loader", 0, data[:boot_end], True),
    ]
    guard = _blank("model record", info) if len(data) > info else None
    return FlashContents("image", where, tuple(r for r in regions if r.data), guard)


def _starts_at(image: bytes, address: int) -> bool:
    return 0 <= (entry_point(image) or 0) - address < MAX_SCPU_BYTES


def _has_firmware(data: bytes, layout: FirmwareMap) -> bool:
    scpu_starts = (_starts_at(data[at : at + 8], layout.scpu_start) for at, _ in layout.slots)
    return data.startswith(layout.spl_mark) and bool(data[:4].strip(ERASED)) and any(scpu_starts)


def _chip_of(scpu: bytes, name: str) -> str:
    for family in FAMILIES:
        if _starts_at(scpu, FIRMWARE_MAPS[find_flash_map(family.chip).name].scpu_start):
            return family.chip
    raise InputError(f"{name} is not firmware for the system CPU of a KL520 or KL720")


def _maps(
    owner: str, chip: str | None, wanted: str | FlashMap | None, stub_kind: str | None
) -> tuple[FlashMap, FirmwareMap]:
    if chip not in (None, owner):
        raise InputError(f"this firmware is for the {owner}, not for the {chip}")
    where = choose_map(owner, wanted, stub_kind)
    if where.name not in FIRMWARE_MAPS:
        raise InputError(f"the map {where.name} is a product's own, so its firmware is too")
    return where, FIRMWARE_MAPS[where.name]


def _blank(name: str, address: int) -> Region:
    return Region(name, address, ERASED * INFO_BYTES, True)


def _check_slot_image(name: str, image: bytes, size: int) -> None:
    if len(image) != size:
        raise InputError(f"{name} has {len(image)} bytes, not the {size} of its slot")
    if not has_word_sum(image):
        raise InputError(f"{name} is damaged: its last word is not the sum of the others")


def _in_slot(layout: FirmwareMap, images: list[bytes]) -> list[Region]:
    """Without boot records, the first slot is the one that starts."""
    regions = []
    for name, image, size, at in zip(
        IMAGE_NAMES, images, layout.sizes, layout.slots[0], strict=True
    ):
        _check_slot_image(name, image, size)
        regions.append(Region(name, at, image, for_booting=layout.loader is not None))
    stale_mode = [_blank("boot mode", layout.loader.mode_address)] if layout.loader else []
    return [*regions, *(_blank("boot record", at) for at in layout.records), *stale_mode]


def _behind_loader(
    folder: Path, layout: FirmwareMap, images: list[bytes]
) -> tuple[list[Region], Region]:
    loader = layout.loader
    assert loader is not None
    if not _starts_at(images[0], loader.scpu_start):
        raise InputError(f"{IMAGE_NAMES[0]} has neither the size of SDK 1.x nor the start of 2.x")
    if entry_point(images[1]) is None or _starts_at(images[1], layout.scpu_start):
        raise InputError(f"{IMAGE_NAMES[1]} is not firmware for the second CPU")
    regions = []
    for name, image, limit, at in zip(
        IMAGE_NAMES, images, loader.limits, loader.addresses, strict=True
    ):
        regions.append(Region(name, at, read_image(image, name, limit)))
    if (folder / LOADER_NAME).exists():
        image = read_image(folder / LOADER_NAME, LOADER_NAME, _LARGEST_FILE)
        _check_slot_image(LOADER_NAME, image, layout.sizes[0])
        regions += [Region(LOADER_NAME, at, image, True) for at, _ in layout.slots]
        regions += [_blank("boot record", at) for at in layout.records]
    regions.append(Region("boot mode", loader.mode_address, FROM_FLASH))
    return regions, Region("boot mode", loader.mode_address, FROM_USB)
