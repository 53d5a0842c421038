"""How a virtual board is built and set."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from firmware_bridge.virtual.faults import Faults
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.npu_sim.program import candidates
from kneron_mdl.npu_sim.rules import Rules

STRAPS = ("uart", "flash", "usb")
FIRMWARES = ("kdp2", "kdp", "uart-out")


@dataclass(frozen=True)
class BoardOptions:
    """How a virtual board is built and set."""

    flash_map: FlashMap | None = None  # the chip's stock map by default
    strap: str = "uart"
    firmware: str = "kdp2"
    paced: bool = False  # bytes take their time on the line
    erase_s: float = 0.0  # for each unit
    ram_loader: bool = False  # the stub is the KL520's minions.bin
    kn_number: int = 0x12345678
    rules: Rules | None = None  # other arithmetic than the simulator's own
    faults: Faults = field(default_factory=Faults)
    version: tuple[int, int, int] = (2, 1, 0)  # that KDP2 firmware reports

    def __post_init__(self) -> None:
        check_choice("strap", self.strap, STRAPS)
        check_choice("firmware", self.firmware, FIRMWARES)
        if not 0 <= self.kn_number <= 0xFFFFFFFF:
            raise InputError(f"the KN number {self.kn_number:#x} does not fit 32 bits")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Refuse a value that is not among `choices`."""
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def parse_rules(chip: str, texts: Iterable[str]) -> Rules:
    """Other arithmetic, from words such as `store_rounding=even`."""
    chosen = {name: choice for name, _, choice in (text.partition("=") for text in texts)}
    for name in chosen:
        if name not in candidates(chip):
            known = ", ".join(candidates(chip))
            raise InputError(f"the {chip} has no rule {name!r}; its rules are {known}")
    return Rules(**chosen)
