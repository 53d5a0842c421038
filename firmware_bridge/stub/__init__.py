"""Our own stub: its C source, and the images that were built from it."""

from pathlib import Path

from firmware_bridge.families import find_family
from kneron_mdl.core import open_stub, programmer

FOLDER = Path(__file__).parent


def stub_image(chip: str, baud: int = programmer.BAUD) -> bytes:
    """The image for a chip's boot ROM, set to talk at `baud`."""
    image = (FOLDER / f"{find_family(chip).chip.lower()}.bin").read_bytes()
    return open_stub.with_baud(image, baud)
