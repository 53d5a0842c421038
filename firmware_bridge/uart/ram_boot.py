"""Starting KL520 firmware from RAM over the UART. Nothing is stored."""

from firmware_bridge.families import KL520
from firmware_bridge.images import (
    KL520_SCPU_ADDRESSES,
    MAX_SCPU_BYTES,
    Image,
    entry_point,
    load_stub,
    read_image,
)
from firmware_bridge.uart import rom
from firmware_bridge.uart.link import connected
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.kdp import words
from kneron_mdl.core.line import ROM_BAUD, Link
from kneron_mdl.core.programmer import MAX_DATA_BYTES
from kneron_mdl.core.stub_client import Programmer

_NCPU_ADDRESS = 0x28000000
_FLAG_ADDRESS = 0x10100100
_FLAG = 0x0A
_TRIES = 3


def start_from_ram(
    port: str | Link,
    loader: Image,
    scpu: Image,
    ncpu: Image,
    sdk: int | None = None,
    wait_s: float = rom.RESET_WAIT_S,
    progress: Progress = silent,
) -> None:
    """Send the RAM loader (minions.bin), then both firmware images, and start them.

    `sdk` is the firmware's major version, 1 or 2. By default the entry point decides.
    """
    stub = load_stub(loader, KL520.chip)
    scpu_image = read_image(scpu, "the SCPU firmware", MAX_SCPU_BYTES)
    ncpu_image = read_image(ncpu, "the NCPU firmware", KL520.max_ncpu_bytes)
    sdk = sdk or _sdk_of(scpu_image)
    if sdk not in KL520_SCPU_ADDRESSES:
        raise InputError(f"the SDK version must be 1 or 2, not {sdk}")
    with connected(port) as link:
        rom.start_program(link, KL520.chip, stub.data, wait_s, progress)
        programmer = Programmer(link, KL520.stub_address)
        programmer.greet()
        if sdk == 2:
            _store(programmer, _FLAG_ADDRESS, words(_FLAG), "set the boot flag", silent)
        _store(programmer, KL520_SCPU_ADDRESSES[sdk], scpu_image, "send SCPU firmware", progress)
        _store(programmer, _NCPU_ADDRESS, ncpu_image, "send NCPU firmware", progress)
        programmer.run(KL520_SCPU_ADDRESSES[sdk])
        link.set_baud(ROM_BAUD)


def _sdk_of(scpu_image: bytes) -> int:
    entry = entry_point(scpu_image) or 0
    if not 0 <= entry - KL520_SCPU_ADDRESSES[1] < MAX_SCPU_BYTES:
        raise InputError("the SCPU firmware is not a KL520 program; are the two files swapped?")
    return 2 if entry >= KL520_SCPU_ADDRESSES[2] else 1


def _store(
    programmer: Programmer, address: int, image: bytes, stage: str, progress: Progress
) -> None:
    image += bytes(-len(image) % 4)  # the loader copies whole words
    for offset in range(0, len(image), MAX_DATA_BYTES):
        piece = image[offset : offset + MAX_DATA_BYTES]
        for _ in range(_TRIES):
            programmer.write(address + offset, piece)
            if programmer.read(address + offset, len(piece)) == piece:
                break
        else:
            raise DeviceError(f"RAM at {address + offset:#x} does not hold what was written")
        progress(stage, offset + len(piece), len(image))
