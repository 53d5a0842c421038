"""The registers and the DDR that a stub reaches.

This shows that a host keeps to the vendor's sequences. It says nothing about the chip.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable

from firmware_bridge.families import Family
from firmware_bridge.virtual.npu import Ddr, VirtualNpu
from firmware_bridge.virtual.options import BoardOptions
from kneron_mdl.core import register_steps
from kneron_mdl.core.kdp import word, words

_ALL_BITS = 0xFFFFFFFF

Change = tuple[int, int, int]  # address, mask, value


class BusFault(Exception):
    """An access after which a real stub says nothing more."""


class Registers:
    """Words with arbitrary first contents, so that a write which lacks its mask shows."""

    def __init__(self, chip: str, seed: int = 0) -> None:
        self.stored: dict[int, int] = {}
        self.history: set[tuple[int, int]] = set()
        self._status = _STATUS_BITS[chip]
        self._seed = seed

    def read(self, address: int) -> int:
        value = self.stored.get(address, zlib.crc32(words(address), self._seed & _ALL_BITS))
        if address in self._status:
            mask, follow = self._status[address]
            value = value & ~mask | follow(self) & mask
        return value

    def write(self, address: int, value: int) -> None:
        self.stored[address] = value
        self.history.add((address, value))


Status = tuple[int, Callable[[Registers], int]]  # the bits that the chip sets, and to what


def _pll_lock(address: int) -> Status:
    return 1 << 31, lambda registers: registers.read(address - 4) << 31


_STATUS_BITS: dict[str, dict[int, Status]] = {
    "KL520": {
        0xC2300048: (0xFF, lambda registers: registers.read(0xC2300008) >> 8),  # power
        0xC23800B0: (0xF0, lambda registers: registers.read(0xC2300008) >> 4),
        0xC3200004: (0x100, lambda registers: ((0xC3200004, 1) in registers.history) << 8),  # DDR
        0xA0000010: (0x100, lambda registers: 0),  # the flash controller's abort clears itself
    },
    "KL720": {
        0x30000048: (0xFF, lambda registers: registers.read(0x30000008) >> 8),  # power
        0x300801F0: (0xFF0000, lambda registers: registers.read(0x30000008) << 8),
        **{lock: _pll_lock(lock) for lock in (0x3008000C, 0x30080024, 0x3008002C, 0x30080034)},
        0x68300324: (1, lambda registers: registers.read(0x68300320)),  # DDR
        0x68302034: (1, lambda registers: 0x68302004 in registers.stored),
        0x68300004: (_ALL_BITS, lambda registers: (0x683001B0, 1) in registers.history),
    },
}


def _changes(steps: bytes) -> list[Change]:
    return [
        (address, mask if kind == register_steps.MODIFY else _ALL_BITS, value)
        for kind, address, mask, value in register_steps.unpack(steps)
        if kind in (register_steps.WRITE, register_steps.MODIFY)
    ]


class _Sequence:
    """Writes that work only if exactly these come, in this order."""

    def __init__(self, steps: bytes) -> None:
        self.left = _changes(steps)
        self.addresses = {address for address, _, _ in self.left}

    def take(self, address: int, old: int, new: int) -> bool:
        if not self.left:
            return False
        wanted, mask, value = self.left[0]
        if (address, new) != (wanted, old & ~mask | value):
            return False
        del self.left[0]
        return True


class Bus:
    """Any access that the vendor's firmware was not seen to make is a `BusFault`."""

    def __init__(
        self, family: Family, options: BoardOptions, complain: Callable[[str], None]
    ) -> None:
        self._chip = chip = family.registers
        self._faults = options.faults
        self.registers = Registers(family.chip, options.faults.seed)
        self.ddr = Ddr(chip.DDR, options.faults.ddr_bytes or chip.DDR_BYTES)
        self.npu = VirtualNpu(chip, self.ddr, options, complain)
        self._ddr_start = _Sequence(chip.DDR_FIRST + chip.DDR_START)
        self._flash_start = _Sequence(chip.FLASH_START or b"")
        repeatable = chip.DDR_FIRST + chip.NPU_RESET + (chip.FLASH_START or b"")
        self._repeatable: defaultdict[int, list[Change]] = defaultdict(list)
        for change in _changes(repeatable):
            self._repeatable[change[0]].append(change)
        steps = register_steps.unpack(repeatable + chip.DDR_START)
        self._waits = {step[1] for step in steps if step[0] == register_steps.WAIT}
        self._known = {step[1] for step in steps if step[1]} | self.npu.addresses

    @property
    def flash_is_ready(self) -> bool:
        return bool(self._flash_start.addresses) and not self._flash_start.left

    def in_ddr(self, address: int, size: int) -> bool:
        return bool(0 <= address - self._chip.DDR <= self._chip.DDR_BYTES - size)

    def is_register(self, address: int, size: int = 4) -> bool:
        return all(at in self._known for at in range(address, address + size, 4))

    def read(self, address: int, size: int) -> bytes:
        """Bytes of DDR, or whole registers."""
        if self.in_ddr(address, size):
            return self._running_ddr(address).read(address, size)
        return words(*map(self._read_register, range(address, address + size, 4)))

    def write(self, address: int, data: bytes) -> None:
        """Store in DDR, or in whole registers."""
        if self.in_ddr(address, len(data)):
            self._running_ddr(address).write(address, data)
            self.npu.memory_changed(address + len(data))
            return
        for index in range(len(data) // 4):
            self._write_register(address + 4 * index, word(data, index))

    def _running_ddr(self, address: int) -> Ddr:
        if self._ddr_start.left:
            raise BusFault(f"the DDR at {address:#x} was used before it had been started")
        return self.ddr

    def _check(self, address: int) -> None:
        if address not in self._known:
            raise BusFault(f"{address:#x} is not among the allowed addresses")
        if address in self.npu.addresses and self._faults.no_npu:
            raise BusFault("the NPU is out of reach")

    def _read_register(self, address: int) -> int:
        self._check(address)
        if address in self.npu.addresses:
            return self.npu.read(address)
        if self._faults.stuck_ddr and address in self._waits - self._flash_start.addresses:
            return 0
        return self.registers.read(address)

    def _write_register(self, address: int, value: int) -> None:
        self._check(address)
        if address in self.npu.addresses:
            self.npu.write(address, value)
            return
        old = self.registers.read(address)
        in_order = any(s.take(address, old, value) for s in (self._ddr_start, self._flash_start))
        allowed = (old & ~mask | bits for _, mask, bits in self._repeatable[address])
        if not in_order and value not in allowed:
            raise BusFault(
                f"{value:#x} is not what the vendor writes to {address:#x} at this point"
            )
        self.registers.write(address, value)
        reset_address, reset_bit, _ = _changes(self._chip.NPU_RESET)[0]
        if address == reset_address and not value & reset_bit:
            self.npu.reset()
