"""The vendor's stubs: the flash programmer, and the KL520's RAM loader."""

from firmware_bridge.virtual.bus import BusFault
from firmware_bridge.virtual.machine import FramedBySilence
from kneron_mdl.core import programmer as frames

_RAM_START = 0x10000000
_PERIPHERALS = 0x30000000  # from here on, the KL520's addresses lead to the bus
_MAX_READ_BYTES = frames.MAX_FRAME_BYTES - frames.HEADER_BYTES


class Stub(FramedBySilence):
    """Where a chip has a RAM loader, it serves RAM too: any image may be either program."""

    baud = frames.BAUD
    _erasing = _stopped = False

    def announced_size(self, head: bytes) -> int:
        return frames.request_size(head)

    def receive(self, data: bytes) -> None:
        if not self._erasing and not self._stopped:  # the UART is not read meanwhile
            super().receive(data)

    def wake(self) -> None:
        self._erasing = False
        super().wake()

    def handle(self, frame: bytes) -> None:
        request = frames.parse_request(frame)
        if request is None or self.board.injector.refuses():
            self.board.send(frames.reply(frames.BAD_CRC))
            return
        command, address, length, data = request
        if command in (frames.READ, frames.MEMORY_READ) and length > frames.MAX_DATA_BYTES:
            self.board.complain(f"a read of {length} bytes may overrun the stub's buffer")
            length = min(length, _MAX_READ_BYTES)
        in_ram = self.board.family.has_ram_loader and address >= _RAM_START
        if self.board.family.has_ram_loader and address >= _PERIPHERALS:
            self._serve_bus(command, address, length, data[:length])
        elif in_ram or self.board.options.ram_loader:
            self._serve_ram(command, address, length, data[:length])
        else:
            self._serve_flash(command, address, length, data[:length])

    def _serve_flash(self, command: int, address: int, length: int, data: bytes) -> None:
        board = self.board
        if command == frames.READ:
            board.send(frames.reply(frames.DATA, board.flash.read(address, length)))
            return
        if command == frames.WRITE:
            board.flash.program(address, data)
        board.send(frames.reply(frames.ACK))
        if command == frames.ERASE_UNIT:
            board.flash.erase(address)
            if board.options.erase_s:
                self._erasing = True
                board.wake_after(board.options.erase_s)
        elif command == frames.ERASE_CHIP:
            board.flash.erase_all()
            board.send(frames.CHIP_ERASED)

    def _serve_bus(self, command: int, address: int, length: int, data: bytes) -> None:
        board, reply = self.board, frames.reply(frames.ACK)
        runs = board.bus.npu.runs
        try:
            if command in (frames.READ, frames.MEMORY_READ):
                reply = frames.reply(frames.DATA, board.bus.read(address, length // 4 * 4))
            elif command in (frames.WRITE, frames.MEMORY_WRITE):
                board.bus.write(address, data[: len(data) // 4 * 4])
            elif command == frames.MEMORY_CLEAR:
                if not board.bus.in_ddr(address, length):
                    raise BusFault(f"single bytes were written at {address:#x}, outside the DDR")
                board.bus.write(address, bytes(length))
        except BusFault as fault:
            board.complain(f"the stub has stopped: {fault}")
            self._stopped = True
            return
        if not board.loses_reply(runs):
            board.send(reply)

    def _serve_ram(self, command: int, address: int, length: int, data: bytes) -> None:
        board = self.board
        if command in (frames.READ, frames.MEMORY_READ):
            board.send(frames.reply(frames.DATA, board.memory.read(address, length)))
            return
        if command in (frames.WRITE, frames.MEMORY_WRITE):
            board.memory.write(address, data[: len(data) // 4 * 4])
        elif command == frames.MEMORY_CLEAR:
            board.memory.clear(address, length)
        board.send(frames.reply(frames.ACK))
        if command == frames.RUN:
            board.jump(address)
