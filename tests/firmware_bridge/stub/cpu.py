"""A real image of our stub on Unicorn's Cortex-M4, wired to the virtual board's bus."""

import queue
import struct
import threading
from collections import deque

from unicorn import UC_ARCH_ARM, UC_MODE_MCLASS, UC_MODE_THUMB, Uc
from unicorn import arm_const as arm

from kneron_mdl.core.kdp import words

# The system interrupt, the UART, and the blocks of registers. Any other address is a fault.
CHIPS = {
    "KL520": (40, 0xC1400000, (0x30FF0000, 0xC2300000, 0xC2380000, 0xC3200000, 0xA0000000)),
    "KL720": (0, 0x30400000, (0x30000000, 0x30080000, 0x68200000, 0x68300000)),
}
SYSTEM_CONTROL = 0xE000E000
FLASH_CONTROLLER = 0xA0000000
WFI = b"\x30\xbf"
POLL_S = 2e-6


class FlashController:
    """Carries out SPI commands on a `FlashChip`, and insists on what a real chip needs."""

    FIFO_WORDS = 16

    def __init__(self, flash):
        self.flash, self.settings = flash, {}
        self.enabled = self.long = self.complete = self.busy = False
        self.incoming, self.outgoing, self.room = None, deque(), 0

    def read(self, offset):
        if offset == 0x18:
            self.room = self.FIFO_WORDS
            return (self.incoming is not None) | bool(self.outgoing) << 1
        if offset == 0x100:
            self._use_fifo()
            self.complete = len(self.outgoing) == 1
            return self.outgoing.popleft()
        return {0x24: int(self.complete), 0x54: self.FIFO_WORDS * 0x101}[offset]

    def write(self, offset, value):
        self.settings[offset] = value
        if offset == 0x24:
            self.complete = False
        elif offset == 0x0C:
            self._begin(value >> 24)
        elif offset == 0x100:
            self._use_fifo()
            self.incoming += words(value)
            if len(self.incoming) >= self.settings[8]:
                self.flash.program(self.address, self.incoming[: self.settings[8]])
                self.incoming, self.complete = None, True

    def _use_fifo(self):
        self.room -= 1
        assert self.room >= 0

    def _begin(self, opcode):
        assert not self.complete
        assert not self.busy or opcode == 0x05
        size, self.address, self.complete, self.busy = (
            self.settings[8],
            self.settings[0],
            True,
            False,
        )
        if opcode in (0x0B, 0x0C, 0x20, 0x21, 0x02, 0x12):
            assert self.long == (opcode in (0x0C, 0x21, 0x12)) == (self.settings[4] & 7 == 4)
            assert self.long or self.address + max(size, 1) <= 16 << 20
        if opcode in (0x20, 0x21, 0x02, 0x12):
            assert self.enabled
            self.enabled, self.busy = False, True
        if opcode in (0x0B, 0x0C, 0x9F):
            data = b"\xef\x40\x19" if opcode == 0x9F else self.flash.read(self.address, size)
            data += b"\x5a" * (-size % 4)
            self.outgoing = deque(value for (value,) in struct.iter_unpack("<I", data))
            self.complete = False
        elif opcode in (0x02, 0x12):
            assert self.address % 256 + size <= 256
            self.incoming, self.complete = b"", False
        elif opcode in (0x20, 0x21):
            self.flash.erase(self.address)
        elif opcode in (0xB7, 0xE9):
            self.long = opcode == 0xB7
        else:
            assert opcode in (0x06, 0x05)
            self.enabled |= opcode == 0x06


class StubOnCpu:
    """A `Link` to the running image. `accesses` has ("write", address, old, new) and ("sleep",)."""

    name = "the CPU emulator"

    def __init__(self, board, image):
        self.board, self.accesses = board, []
        self.irq, self.uart, blocks = CHIPS[board.chip]
        self.controller = FlashController(board.flash)
        self.base, self.system = board.family.stub_address, {}
        self.started = self.inside_frame = self.closed = False
        self.incoming, self.outgoing, self.time, self.until = deque(), bytearray(), 0.0, 0.0
        self.cpu = cpu = Uc(UC_ARCH_ARM, UC_MODE_THUMB | UC_MODE_MCLASS)
        cpu.ctl_set_cpu_model(arm.UC_CPU_ARM_CORTEX_M4)
        for address in (self.base, board.family.stub_data_address):
            cpu.mem_map(address, 0x8000)
            cpu.mem_write(address, b"\xa7" * 0x8000)  # RAM does not start as zeros
        cpu.mem_write(self.base, image)
        ddr = board.family.registers
        ranges = [(at, 0x4000) for at in (*blocks, self.uart)]
        for at, size in (*ranges, (SYSTEM_CONTROL, 0x1000), (ddr.DDR, ddr.DDR_BYTES)):
            cpu.mmio_map(at, size, self._read, at, self._write, at)
        # The CPU has a thread, and the two sides take turns.
        self.to_cpu, self.to_host = queue.SimpleQueue(), queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        self._await_cpu()

    def write(self, data):
        self.incoming.extend(data)

    def poll(self, seconds, expected=1):
        self.until = self.time + seconds
        if self.incoming or self.inside_frame:
            self.to_cpu.put(None)
            self._await_cpu()
        data, self.outgoing = bytes(self.outgoing), bytearray()
        self.time = self.time if data else max(self.time, self.until)
        return data

    def set_baud(self, baud):
        pass

    def now(self):
        return self.time

    def close(self):
        if not self.closed:
            self.closed = True
            self.to_cpu.put(None)
            self.thread.join()

    def _await_cpu(self):
        if failure := self.to_host.get(timeout=60):
            raise failure

    def _vector(self, number):
        return struct.unpack("<I", self.cpu.mem_read(self.base + 4 * number, 4))[0]

    def _run(self):
        cpu, start, end = self.cpu, self._vector(1), self.base + 0x7000
        try:
            while True:
                cpu.emu_start(start | 1, end)
                if self.closed:
                    return
                start = cpu.reg_read(arm.UC_ARM_REG_PC)
                assert cpu.mem_read(start - 2, 2) == WFI
                assert self.system[0xE000ED08] == self.base
                assert self.system[0xE000E100 + self.irq // 32 * 4] == 1 << self.irq % 32
                self.accesses.append(("sleep",))
                saved = cpu.context_save()
                cpu.reg_write(arm.UC_ARM_REG_LR, end | 1)
                cpu.emu_start(self._vector(16 + self.irq), end)
                cpu.context_restore(saved)
        except BaseException as error:
            self.closed = True
            self.to_host.put(error)

    def _uart_status(self):
        if self.accesses and not self.incoming and self.uart_is_set_up and not self.sending:
            self.started = True
            self.time += POLL_S
            if not self.closed and (not self.inside_frame or self.time >= self.until):
                self.to_host.put(None)
                self.to_cpu.get()
            if self.closed:
                self.cpu.emu_stop()
        return 0x60 | bool(self.incoming)

    @property
    def uart_is_set_up(self):
        return self.board.bus.registers.stored.get(self.uart + 0x0C, 0x80) & 0x80 == 0

    @property
    def sending(self):
        head = self.outgoing[:16]
        return bool(head) and len(self.outgoing) < 16 + int.from_bytes(head[12:], "little")

    def _read(self, cpu, offset, size, base):
        address, bus = base + offset, self.board.bus
        if address == self.uart + 0x14:
            return self._uart_status()
        if not self.started:
            return bus.registers.read(address)
        if address == self.uart:
            self.inside_frame = True
            return self.incoming.popleft()
        assert size == 4 or bus.in_ddr(address, size)
        if base == FLASH_CONTROLLER and offset != 0x10:
            return self.controller.read(offset)
        return int.from_bytes(bus.read(address, size), "little")

    def _write(self, cpu, offset, size, value, base):
        address, bus = base + offset, self.board.bus
        assert size == 4
        if base == SYSTEM_CONTROL:
            self.system[address] = value
        elif self.started and address == self.uart:
            self.inside_frame = False
            self.outgoing.append(value)
        elif bus.in_ddr(address, size):
            bus.write(address, words(value))
        else:
            self.accesses.append(("write", address, bus.registers.read(address), value))
            if not self.started:
                bus.registers.write(address, value)
            elif base == FLASH_CONTROLLER and offset != 0x10:
                self.controller.write(offset, value)
            else:
                bus.write(address, words(value))
