"""A board as its programs see it. It does no I/O and has no clock: its driver gives both."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from firmware_bridge.families import find_family
from firmware_bridge.virtual.bus import Bus
from firmware_bridge.virtual.faults import Injector, PowerCut
from firmware_bridge.virtual.flash_chip import FlashChip
from firmware_bridge.virtual.memory import SparseMemory
from firmware_bridge.virtual.options import STRAPS, BoardOptions, check_choice
from kneron_mdl._support.files import PathLike
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import find_flash_map
from kneron_mdl.core.line import BITS_PER_BYTE, ROM_BAUD

_PACED_PIECE_BYTES = 512
_POWER_OFF_S = 0.5
_KEPT_COMPLAINTS = 100


class _Burst(NamedTuple):
    arrival: float
    data: bytes
    baud: int | None


class Program:
    """This one does nothing, like a board without power."""

    baud = ROM_BAUD

    def __init__(self, board: "Machine") -> None:
        self.board = board

    def start(self) -> None:
        """The program has been given the processor."""

    def receive(self, data: bytes) -> None:
        """Bytes have come in on the UART."""

    def wake(self) -> None:
        """The board's timer has run out."""

    def host_arrived(self) -> None:
        """A host has opened the port or emptied its input, and so has missed what was said."""


class FramedBySilence(Program):
    """A program that takes a pause on the line for the end of a frame.

    Real firmware waits about 0.1 ms. An operating system cuts a long write into pieces and may
    leave longer gaps than that, so a frame that is not whole yet gets more time.
    """

    _GAP_S = 0.02
    _LONG_FRAME_GAP_S = 0.2
    _PIECE_BYTES = 1024
    _KEPT_BYTES = 16384

    _pending = b""

    def announced_size(self, head: bytes) -> int:
        raise NotImplementedError

    def handle(self, frame: bytes) -> None:
        raise NotImplementedError

    def receive(self, data: bytes) -> None:
        self._pending = (self._pending + data)[: self._KEPT_BYTES]
        size = len(self._pending)
        if size >= self.announced_size(self._pending):
            self.board.wake_after(0)
        elif size % self._PIECE_BYTES in (0, self._PIECE_BYTES - 1):  # where pseudo-terminals cut
            self.board.wake_after(self._LONG_FRAME_GAP_S)
        else:
            self.board.wake_after(self._GAP_S)

    def wake(self) -> None:
        frame, self._pending = self._pending, b""
        if frame:
            self.handle(frame)


class _PoweredOff(Program):
    """The moment before the ROM starts."""

    def wake(self) -> None:
        self.board.reset()


class Machine:
    """Flash, RAM, a UART and a timer. `VirtualBoard` adds what runs after a reset."""

    def __init__(
        self,
        chip: str,
        flash_file: PathLike | None = None,
        options: BoardOptions | None = None,
        log: Callable[[str], None] | None = None,
    ) -> None:
        self.chip = find_chip(chip).name
        self.family = find_family(self.chip)
        self.options = options or BoardOptions()
        layout = self.options.flash_map or find_flash_map(self.chip)
        if layout.chip != self.chip:
            raise InputError(f"the map {layout.name} is not for the {self.chip}")
        self.strap = self.options.strap
        self.injector = Injector(self.options.faults)
        self.flash = FlashChip(layout, flash_file, self.injector, self.complain)
        self.memory = SparseMemory()
        self.complaints: deque[str] = deque(maxlen=_KEPT_COMPLAINTS)
        self.now = 0.0
        self.starts = 0  # of programs; each is a new device on USB
        self.program = Program(self)
        self._log = log
        self._bus: Bus | None = None
        self._timer: float | None = None
        self._incoming: deque[_Burst] = deque()
        self._outgoing: deque[_Burst] = deque()
        self._boot_text = b""
        self.reset()

    def close(self) -> None:
        """Close the flash file."""
        self.flash.close()

    # For the person at the bench

    def reset(self, strap: str | None = None) -> None:
        """Press reset, after moving the strap if one is named."""
        if strap is not None:
            check_choice("strap", strap, STRAPS)
            self.strap = strap
        self.injector.silent = False
        self.memory = SparseMemory()
        self._bus = None
        self._incoming.clear()
        self._boot_text = b""
        self.guarded(self._power_on)

    def _power_on(self) -> None:
        raise NotImplementedError

    # For the driver of the serial line

    def receive(self, data: bytes, now: float, baud: int | None = None) -> None:
        """Put bytes from the host on the line. With its `baud`, a wrong rate garbles them."""
        if not self.options.faults.deaf:
            self._queue(self._incoming, self.injector.spoil(data), now, baud)

    def advance(self, now: float, baud: int | None = None) -> bytes:
        """Let time pass, and return the bytes that have reached the host."""
        while (due := self._next_input()) is not None and due <= now:
            self.now = max(self.now, due)
            self.guarded(self._step)
        self.now = max(self.now, now)
        arrived = []
        while self._outgoing and self._outgoing[0].arrival <= now:
            arrived.append(_as_heard(self._outgoing.popleft(), baud))
        return b"".join(arrived)

    def next_event(self) -> float | None:
        """When `advance` next has something to do."""
        times = [self._next_input(), self._outgoing[0].arrival if self._outgoing else None]
        return min((time for time in times if time is not None), default=None)

    def host_arrived(self) -> None:
        """Say again what a host has missed by opening the port after the reset."""
        if self._boot_text:
            self.guarded(lambda: self.send(self._boot_text, ROM_BAUD))
        self.guarded(self.program.host_arrived)

    # For programs

    @property
    def bus(self) -> Bus:
        """The registers and the DDR as a stub finds them. Firmware has `memory` instead."""
        self._bus = self._bus or Bus(self.family, self.options, self.complain)
        return self._bus

    def loses_reply(self, earlier_runs: int) -> bool:
        """Whether the fault strikes a request before which RUN had been written so often."""
        runs = self.bus.npu.runs
        return self.options.faults.lost_run_reply and runs != earlier_runs and runs in (1, 3)

    def run(self, program: Program) -> None:
        """Put `program` in the place of the one that runs."""
        self._timer = None
        self.program = program
        self.starts += 1
        program.start()

    def boot(self, source: str, by_strap: bool = False) -> None:
        """Boot from "flash" or "usb", as the strap or else the ROM's menu has chosen."""
        raise NotImplementedError

    def jump(self, address: int) -> None:
        """Start what was put in RAM."""
        raise NotImplementedError

    def send(self, data: bytes, baud: int | None = None) -> None:
        """Transmit on the UART, by default at the running program's rate."""
        data, powerless = self.carry(data)
        self._queue(self._outgoing, self.injector.spoil(data), self.now, baud or self.program.baud)
        if powerless:
            raise PowerCut

    def carry(self, data: bytes) -> tuple[bytes, bool]:
        """The part of `data` that gets across before any cut, and whether the power failed."""
        if self.injector.cut_off:
            return b"", False
        count, powerless = self.injector.spend(len(data))
        return data[:count], powerless

    def wake_after(self, seconds: float) -> None:
        """Set the one timer."""
        self._timer = self.now + seconds

    def complain(self, text: str) -> None:
        """Note a mistake of the host's that a real board would punish silently."""
        self.complaints.append(text)
        if self._log:
            self._log(text)

    def guarded(self, action: Callable[[], object]) -> None:
        """Do something during which the power may fail."""
        try:
            action()
        except PowerCut:
            self.lose_power()

    def lose_power(self) -> None:
        """Stop at once, and boot again after a moment."""
        self.run(_PoweredOff(self))
        self.wake_after(_POWER_OFF_S)

    def _next_input(self) -> float | None:
        # While bytes are on their way the line is not silent, so the timer waits for them.
        return self._incoming[0].arrival if self._incoming else self._timer

    def _step(self) -> None:
        if not self._incoming:
            self._timer = None
            self.program.wake()
            return
        data, powerless = self.carry(_as_heard(self._incoming.popleft(), self.program.baud))
        if powerless:
            raise PowerCut
        if data:
            self._boot_text = b""
            self.program.receive(data)

    def _queue(self, line: deque[_Burst], data: bytes, now: float, baud: int | None) -> None:
        if not self.options.paced:
            line.extend([_Burst(now, data, baud)] if data else [])
            return
        byte_s = BITS_PER_BYTE / (baud or self.program.baud)
        for offset in range(0, len(data), _PACED_PIECE_BYTES):
            piece = data[offset : offset + _PACED_PIECE_BYTES]
            start = max(now, line[-1].arrival) if line else now
            line.append(_Burst(start + len(piece) * byte_s, piece, baud))


def _as_heard(burst: _Burst, baud: int | None) -> bytes:
    """At the wrong rate a UART sees about as many bytes as fit the time, all meaningless."""
    if baud is None or burst.baud is None or baud == burst.baud:
        return burst.data
    count = max(len(burst.data) * baud // burst.baud, 1)
    return b"\x80" * count if baud > burst.baud else b"\xfe" * count
