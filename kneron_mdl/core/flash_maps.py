"""Where the firmware looks for a model in flash, as data.

A map is compiled into the firmware and no command reports it, so a product may have its own.
"""

from kneron_mdl.core.errors import InputError, UnsupportedError

INFO_BYTES = 4096  # reserved for fw_info.bin
MAX_MODELS = 16

_KIB = 1024
_MIB = 1024 * _KIB
_NAND_RESERVED_UNITS = 6  # the bad-block table and its spares
# The end of what a chip needs in order to boot, in any known map.
_FIRMWARE_ENDS = {
    ("KL520", "nor"): 0x07A000,
    ("KL720", "nand"): 0x280000,
    ("KL720", "nor"): 0x229000,
}


class FlashMap:
    """A flash chip and its model area. Everything below `info_address` is boot code or data."""

    def __init__(
        self,
        name: str,
        chip: str,
        kind: str,
        size_bytes: int,
        info_address: int,
        models_address: int,
    ) -> None:
        self.name = name
        self.chip = chip
        self.kind = kind  # "nor" or "nand"
        self.size_bytes = size_bytes
        self.info_address = info_address
        self.models_address = models_address
        self.unit_bytes = 128 * _KIB if kind == "nand" else 4 * _KIB  # erased at once
        self.page_bytes = 2048 if kind == "nand" else 256  # programmed at once
        reserved = _NAND_RESERVED_UNITS * self.unit_bytes if kind == "nand" else 0
        self.end_address = size_bytes - reserved

    def moved(
        self,
        info_address: "int | None" = None,
        models_address: "int | None" = None,
        size_bytes: "int | None" = None,
    ) -> "FlashMap":
        """This map with other addresses or another size, for a product's own firmware."""
        if info_address is None:
            info_address = self.info_address
        if models_address is None:
            models_address = info_address + self.models_address - self.info_address
        if size_bytes is None:
            size_bytes = self.size_bytes
        moved = FlashMap(self.name, self.chip, self.kind, size_bytes, info_address, models_address)
        moved.check()
        return moved

    def check(self) -> None:
        """Refuse a map under which writing a model would erase something else."""
        for value in (self.info_address, self.models_address, self.size_bytes):
            if value % self.unit_bytes or not 0 <= value <= 0x10000000:
                raise InputError(
                    "%#x is not a multiple of the erase unit (%#x) within 256 MiB"
                    % (value, self.unit_bytes)
                )
        floor = _FIRMWARE_ENDS[self.chip, self.kind]
        if self.info_address < floor:
            raise InputError(
                "fw_info at %#x would overwrite the firmware, which ends at %#x"
                % (self.info_address, floor)
            )
        if not self.info_address < self.models_address < self.end_address:
            raise InputError(
                "all_models at %#x must lie above fw_info (%#x) and below the end of flash (%#x)"
                % (self.models_address, self.info_address, self.end_address)
            )


# The first map of a chip is that of its stock firmware.
FLASH_MAPS = (
    FlashMap("kl520", "KL520", "nor", 32 * _MIB, 0x300000, 0x301000),
    FlashMap("kl520-product", "KL520", "nor", 32 * _MIB, 0x143000, 0x144000),
    FlashMap("kl720-nand", "KL720", "nand", 128 * _MIB, 0x540000, 0x560000),
    FlashMap("kl720-nor", "KL720", "nor", 32 * _MIB, 0x4CA000, 0x4CB000),
)


def find_flash_map(chip: str, name: "str | None" = None) -> FlashMap:
    """The chip's map of this name or kind ("nand", "nor"); its stock map by default."""
    maps = [known for known in FLASH_MAPS if known.chip == chip]
    if not maps:
        raise UnsupportedError("only KL520 and KL720 boards are served, not the " + chip)
    for known in maps:
        if name is None or name.lower() in (known.name, known.kind):
            return known
    names = ", ".join(known.name for known in maps)
    raise InputError("the %s has no flash map %r; its maps are %s" % (chip, name, names))
