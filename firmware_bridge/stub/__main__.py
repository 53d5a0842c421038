"""Rebuilds the stub's images: `python -m firmware_bridge.stub [FOLDER]`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from firmware_bridge.families import FAMILIES, Family
from firmware_bridge.stub import FOLDER
from kneron_mdl._support.files import write_atomically

COMPILER_VERSION = "12.2.1"  # Debian 12's; another version gives other bytes

_FLAGS = "-mcpu=cortex-m4 -mthumb -std=gnu11 -Os -Wall -Wextra -Werror -ffreestanding -nostdlib"


def build(family: Family) -> bytes:
    """One chip's image, compiled with arm-none-eabi-gcc."""
    name = family.chip.lower()
    sources = ["stub.c", *sorted(path.name for path in FOLDER.glob(f"{name}_*.c"))]
    places = {"code_start": family.stub_address, "data_start": family.stub_data_address}
    options = [f"-Wl,--defsym={symbol}={address:#x}" for symbol, address in places.items()]
    options += [*_FLAGS.split(), f'-DCHIP_HEADER="{name}.h"', "-Tstub.ld"]
    with tempfile.TemporaryDirectory() as folder:
        elf, image = Path(folder, "stub.elf"), Path(folder, "stub.bin")
        subprocess.run(["arm-none-eabi-gcc", *options, *sources, "-o", elf], cwd=FOLDER, check=True)
        subprocess.run(["arm-none-eabi-objcopy", "-O", "binary", elf, image], check=True)
        return image.read_bytes()


if __name__ == "__main__":
    for each in FAMILIES:
        target = Path(sys.argv[1] if sys.argv[1:] else FOLDER, f"{each.chip.lower()}.bin")
        write_atomically(target, build(each))
