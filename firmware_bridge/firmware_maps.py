"""Where the vendor's firmware lies in flash, for each of the stock `core.flash_maps`."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from kneron_mdl.core.kdp import word

FROM_FLASH, FROM_USB = b"FLASH-BT", b"USB-BT.."  # the boot mode, which a loader reads
CONFIRMED, NOT_CONFIRMED = 1, 8  # states in a boot record
RECORD_BYTES = 24  # for the SCPU and then the NCPU: slot, sequence number, state

Pair = tuple[int, int]


@dataclass(frozen=True)
class LoaderMap:
    """With KDP2 the SCPU's slots hold a loader, which takes firmware from USB or from here."""

    mode_address: int
    addresses: Pair  # of the SCPU's image and the NCPU's
    limits: Pair
    scpu_start: int  # in RAM


@dataclass(frozen=True)
class FirmwareMap:
    """Firmware has two slots, each with a boot record. A second-stage loader (SPL) picks one."""

    spl_file: str
    spl_addresses: tuple[int, ...]
    spl_limit: int
    spl_mark: bytes  # how it begins, where that is known
    slots: tuple[Pair, Pair]  # of each: the SCPU's image and the NCPU's
    sizes: Pair  # exactly, with a word sum at the end
    scpu_start: int  # in RAM
    records: Pair
    loader: LoaderMap | None = None

    def active_slot(self, read: Callable[[int, int], bytes], cpu: int = 0) -> int:
        """The slot from which the SCPU (0) or the NCPU (1) starts."""
        states = [word(read(address, RECORD_BYTES), 3 * cpu + 2) for address in self.records]
        return int(states[1] == CONFIRMED != states[0])


_KL720_SIZES = (128 << 10, 2 << 20)
FIRMWARE_MAPS = {
    "kl520": FirmwareMap(
        spl_file="boot_spl.bin",
        spl_addresses=(0,),
        spl_limit=8 << 10,
        spl_mark=b"",
        slots=((0x002000, 0x018000), (0x041000, 0x057000)),
        sizes=(88 << 10, 64 << 10),
        scpu_start=0x10102000,
        records=(0x028000, 0x067000),
        loader=LoaderMap(0x029000, (0x030000, 0x068000), (68 << 10, 64 << 10), 0x10104000),
    ),
    "kl720-nand": FirmwareMap(
        spl_file="boot_spl.bin",
        spl_addresses=(0x020000, 0),
        spl_limit=32 << 10,
        spl_mark=b"\0\1\2\3",
        slots=((0x040000, 0x060000), (0x280000, 0x2A0000)),
        sizes=_KL720_SIZES,
        scpu_start=0x1FFC0000,
        records=(0x260000, 0x4A0000),
    ),
    "kl720-nor": FirmwareMap(
        spl_file="boot_spl_nor.bin",
        spl_addresses=(0,),
        spl_limit=32 << 10,
        spl_mark=b"\0\1\2\3",
        slots=((0x008000, 0x028000), (0x229000, 0x249000)),
        sizes=_KL720_SIZES,
        scpu_start=0x1FFC0000,
        records=(0x228000, 0x449000),
    ),
}


def has_word_sum(image: bytes) -> bool:
    """Whether the last word of an image is the sum of the others."""
    if not image or len(image) % 4:
        return False
    *body, last = struct.unpack(f"<{len(image) // 4}I", image)
    return bool(sum(body) & 0xFFFFFFFF == last)
