"""The programmer stub, and the KL520's RAM loader."""

from firmware_bridge.virtual.machine import FramedBySilence
from kneron_mdl.core import programmer as frames

_RAM_START = 0x10000000
_MAX_READ_BYTES = frames.MAX_FRAME_BYTES - frames.HEADER_BYTES


class Stub(FramedBySilence):
    """Where a chip has a RAM loader, it serves RAM too: any image may be either program."""

    baud = frames.BAUD
    _erasing = False

    def announced_size(self, head: bytes) -> int:
        return frames.request_size(head)

    def receive(self, data: bytes) -> None:
        if not self._erasing:  # the UART is not read meanwhile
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
        if in_ram or self.board.options.ram_loader:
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
