"""What can go wrong with a virtual board."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kneron_mdl.core.errors import InputError

_RATES = ("lose", "corrupt", "stray", "nak")
_NUMBERS = ("bad-block", "silence", "unplug", "power-cut", "ddr-bytes")
_SWITCHES = (
    "wrong-strap",
    "deaf",
    "stuck-ddr",
    "no-npu",
    "blank-npu",
    "npu-error",
    "npu-hang",
    "lost-run-reply",
)
_FORMS = [*(f"{n}=RATE" for n in _RATES), *(f"{n}=N" for n in _NUMBERS), *_SWITCHES]


@dataclass(frozen=True)
class Faults:
    """Seeded faults. A count of bytes covers both directions of both links, and flash work."""

    lose: float = 0.0  # the chance for each byte on the UART, either way
    corrupt: float = 0.0
    stray: float = 0.0
    nak: float = 0.0  # the chance that a sound block or frame is refused
    bad_block: int | None = None  # an address whose erase unit stores wrong bits
    silence: int | None = None  # after this many bytes the board hangs until it is reset
    unplug: int | None = None  # ... the cable is pulled
    power_cut: int | None = None  # ... the power fails and comes back
    wrong_strap: bool = False  # boots from flash whatever the strap
    deaf: bool = False  # the wire from the host is broken
    seed: int = 0
    # For a host that drives the NPU through a stub
    ddr_bytes: int | None = None  # the DDR has only this size, and repeats beyond it
    stuck_ddr: bool = False  # its controller never reports that it is ready
    no_npu: bool = False  # an access to the NPU's registers stops the stub
    blank_npu: bool = False  # ... or they read 0
    npu_error: bool = False  # each run ends with an error bit
    npu_hang: bool = False  # no run ends
    lost_run_reply: bool = False  # of the writes to RUN, the first and the third get no reply

    def __post_init__(self) -> None:
        for name in _RATES:
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"the rate of the fault {name} must be from 0 to 1")
        for name in _NUMBERS:
            if (getattr(self, name.replace("-", "_")) or 0) < 0:
                raise InputError(f"the number of the fault {name} cannot be negative")
        if self.ddr_bytes is not None and not (
            1024 <= self.ddr_bytes <= 128 << 20 and self.ddr_bytes.bit_count() == 1
        ):
            raise InputError("the fault ddr-bytes is a power of two from 1 KiB to 128 MiB")

    @classmethod
    def parse(cls, texts: Iterable[str], seed: int = 0) -> "Faults":
        """From words such as `lose=0.001`, `power-cut=0x8000` and `wrong-strap`."""
        values: dict[str, Any] = {}
        for text in texts:
            name, _, argument = text.partition("=")
            try:
                values[name.replace("-", "_")] = _value(name, argument)
            except ValueError:
                raise InputError(f"{text!r} is not a fault; use {', '.join(_FORMS)}") from None
        return cls(**values, seed=seed)


def _value(name: str, argument: str) -> float:
    if name in _RATES:
        return float(argument)
    if name in _NUMBERS:
        return int(argument, 0)
    if name in _SWITCHES and not argument:
        return True
    raise ValueError(name)


class PowerCut(Exception):
    """Unwinds whatever the board was doing."""


class Injector:
    """Applies `Faults`, and counts the bytes after which some of them strike, once each."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.traffic_bytes = 0
        self.silent = False
        self.unplugged = False
        self._random = random.Random(faults.seed)

    def refuses(self) -> bool:
        """Whether to refuse this frame although it is sound."""
        return self.faults.nak > 0 and self._random.random() < self.faults.nak

    def spend(self, count: int) -> tuple[int, bool]:
        """How many of `count` bytes come before a cut of any kind, and whether the power failed."""
        start = self.traffic_bytes
        self.traffic_bytes += count
        allowed, powerless = count, False
        for name in ("silence", "unplug", "power_cut"):
            limit = getattr(self.faults, name)
            if limit is not None and start <= limit < start + count:
                allowed = min(allowed, limit - start)
                self.silent |= name == "silence"
                self.unplugged |= name == "unplug"
                powerless |= name == "power_cut"
        return allowed, powerless

    @property
    def cut_off(self) -> bool:
        return self.silent or self.unplugged

    def spoil(self, data: bytes) -> bytes:
        """`data` as it arrives over a noisy wire."""
        line = bytearray(data)
        for position in self._hits(len(line), self.faults.corrupt):
            line[position] ^= 1 << self._random.randrange(8)
        for position in reversed(self._hits(len(line), self.faults.lose)):
            del line[position]
        for position in reversed(self._hits(len(line), self.faults.stray)):
            line.insert(position, self._random.randrange(256))
        return bytes(line)

    def _hits(self, count: int, rate: float) -> list[int]:
        if rate in (0, 1):
            return list(range(count)) if rate else []
        hits: list[int] = []
        position = -1.0
        while True:
            # The number of bytes between two hits is geometrically distributed.
            spared = math.log(1 - self._random.random()) / math.log1p(-rate) // 1
            position += spared + 1
            if not position < count:
                return hits
            hits.append(int(position))
