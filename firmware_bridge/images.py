"""The vendor's stub and firmware files: reading them, and telling the wrong one early."""

import hashlib
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from firmware_bridge.families import FAMILIES, find_family
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.guard import note_input
from kneron_mdl._support.notices import warn
from kneron_mdl._support.sniffing import sniff
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import FlashMap, find_flash_map

MAX_STUB_BYTES = 256 * 1024
MAX_SCPU_BYTES = 256 * 1024
KL520_SCPU_ADDRESSES = {1: 0x10102000, 2: 0x10104000}  # by the SDK's major version

_PERIPHERALS = 0xE0000000  # no Cortex-M runs code from here on

# By SHA-256: what the vendor's known stubs can write.
_KNOWN_STUBS = {
    "5bdfd3a43966fc12489c4c7cf20f6d5f48960e7aea76f5a4584dd8e56aaba969": "nand",
    "7c8c0419ec8e69dcfe2cbf3a946d866ee2a889acbd7aab154c9be3c74d868156": "nor",
    "2d05604affa6479c613501e9f6e877d6e1956db4f11ba3163ae4b96a5c18ef8c": "ram",
}

Image = PathLike | bytes


def read_image(source: Image, what: str, limit_bytes: int) -> bytes:
    """A firmware file's bytes, if there are some and they fit."""
    if isinstance(source, bytes):
        data = source
    else:
        note_input(source)
        try:
            with open(source, "rb") as file:
                data = file.read(limit_bytes + 1)
        except OSError as error:
            raise InputError(f"cannot read {what} {source}: {error.strerror}") from error
    if not data:
        raise InputError(f"{what} is empty")
    if len(data) > limit_bytes:
        raise InputError(f"{what} is larger than the {limit_bytes} bytes that the chip has for it")
    found = sniff(data)
    if found and found.name in ("lfs", "html"):  # a program may begin like any binary format
        raise InputError(f"{what} is {found}")
    return data


def entry_point(image: bytes) -> int | None:
    """Where a Cortex-M image starts, or None if its first two words are no vector table."""
    if len(image) < 8:
        return None
    stack, entry = struct.unpack_from("<II", image)
    sound = stack and stack % 4 == 0 and entry % 2 and entry < _PERIPHERALS
    return int(entry) if sound else None


@dataclass(frozen=True)
class Stub:
    """A program for the boot ROM. `kind` is "nand", "nor" or "ram" where the file shows it."""

    data: bytes
    kind: str | None
    chip: str | None = None  # where its entry point shows it


def load_stub(source: Image, chip: str | None) -> Stub:
    """Read a stub, and refuse one that cannot be for `chip`."""
    data = read_image(source, "the stub", MAX_STUB_BYTES)
    entry = entry_point(data)
    if entry is None:
        raise InputError(
            "the stub is not a Cortex-M program: it does not begin with a stack pointer and an "
            "odd entry point; take the .bin from utils/flash_programmer in the vendor's SDK"
        )
    owners = [each.chip for each in FAMILIES if 0 <= entry - each.stub_address < MAX_STUB_BYTES]
    if chip and not owners:
        address = find_family(chip).stub_address
        warn(f"the stub starts at {entry:#x}, but a {chip} loads it at {address:#x}")
    elif chip and chip not in owners:
        raise InputError(f"the stub is for the {owners[0]}, and a {chip} needs its own")
    kind = _KNOWN_STUBS.get(hashlib.sha256(data).hexdigest()) or _named_kind(source)
    return Stub(data, kind, owners[0] if owners else chip)


def _named_kind(source: Image) -> str | None:
    if isinstance(source, bytes):
        return None
    kinds = {"nand", "nor"}.intersection(re.split(r"[^a-z]+", Path(source).stem.lower()))
    return kinds.pop() if len(kinds) == 1 else None


def choose_map(chip: str, wanted: str | FlashMap | None, stub_kind: str | None) -> FlashMap:
    """The map of that name, or else the chip's stock one for the flash that the stub serves."""
    if stub_kind == "ram":
        raise InputError(
            "this stub is minions.bin, which only loads RAM although it acknowledges flash "
            "commands; leave --stub out, and our own stub serves"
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
