"""Our own stub. The tests hold this against the real images, which they run in a CPU emulator."""

import zlib

from firmware_bridge.virtual.bus import BusFault
from firmware_bridge.virtual.machine import Machine, Program
from kneron_mdl.core import open_stub, register_steps
from kneron_mdl.core import programmer as frames
from kneron_mdl.core.kdp import word, words
from kneron_mdl.core.open_stub import MAX_UNITS, UNIT_BYTES
from kneron_mdl.core.register_steps import STEP_BYTES

_BYTE_WAIT_S = 0.5
_SILENCE_S = 0.05
_WAIT_S = 1.0
_OWN_BYTES = 64  # of its image, which a host may read
_FLASH_BYTES = 32 << 20
_WINBOND_NOR = 0x40EF


class _Refused(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Refused


def _units(address: int, length: int) -> range:
    _require(address + length <= _FLASH_BYTES and length <= MAX_UNITS * UNIT_BYTES)
    return range(address, address + length, UNIT_BYTES)


class OpenStubProgram(Program):
    """A frame ends by its length, and the reply comes when the work is done."""

    def __init__(self, board: Machine, image: bytes, baud: int) -> None:
        super().__init__(board)
        self.baud = baud
        self._image = image
        self._pending = b""
        self._damaged = self._stopped = False
        self._note = 0
        self._busy_s = 0.0
        self._late_reply: bytes | None = None

    def receive(self, data: bytes) -> None:
        if self._stopped or self._late_reply:
            return
        self._pending = b"" if self._damaged else self._pending + data
        while len(self._pending) >= frames.HEADER_BYTES and not self._late_reply:
            size = frames.request_size(self._pending)
            sound = self._pending.startswith(frames.REQUEST_MARK)
            sound &= size <= frames.HEADER_BYTES + frames.MAX_DATA_BYTES
            if sound and len(self._pending) < size:
                break
            frame, self._pending = self._pending[:size], self._pending[size:]
            request = frames.parse_request(frame) if sound else None
            if request is None or self.board.injector.refuses():
                self._pending, self._damaged = b"", True
            else:
                self._answer(*request)
        if not self._late_reply:
            self.board.wake_after(_SILENCE_S + (_BYTE_WAIT_S if self._pending else 0))

    def wake(self) -> None:
        if self._late_reply:
            self.board.send(self._late_reply)
        elif (self._damaged or self._pending) and not self._stopped:
            self.board.send(frames.reply(frames.BAD_CRC))
        self._pending, self._damaged, self._late_reply = b"", False, None

    def _answer(self, command: int, address: int, length: int, data: bytes) -> None:
        board, self._busy_s = self.board, 0.0
        runs = board.bus.npu.runs
        try:
            answer = self._serve(command, address, length, data)
            reply = frames.reply(frames.DATA if answer else frames.ACK, answer)
        except _Refused:
            board.complain(f"the stub refused command {command:#x} for {address:#x}")
            reply = frames.reply(frames.REFUSED)
        except BusFault as fault:
            board.complain(f"the stub has stopped: {fault}")
            self._stopped = True
            return
        if self._busy_s:
            self._late_reply = reply
            board.wake_after(self._busy_s)
        elif not board.loses_reply(runs):
            board.send(reply)

    def _serve(self, command: int, address: int, length: int, data: bytes) -> bytes:
        board, bus = self.board, self.board.bus
        whole_words = (address | length) % 4 == 0 and length <= frames.MAX_DATA_BYTES
        match command:
            case frames.NO_OP | frames.INFO:
                return b""
            case frames.IDENTIFY:
                return words(int(board.chip[2:], 16), open_stub.VERSION, frames.MAX_DATA_BYTES)
            case frames.NOTE:
                self._note = address or self._note
                return words(self._note)
            case frames.MEMORY_READ:
                _require(whole_words)
                if 0 <= (offset := address - board.family.stub_address) <= _OWN_BYTES - length:
                    return self._image[offset : offset + length]
                _require(bus.in_ddr(address, length) or bus.is_register(address, length or 4))
                return bus.read(address, length)
            case frames.MEMORY_WRITE:
                _require(whole_words and bus.in_ddr(address, length))
                bus.write(address, data)
                return b""
            case frames.CHECKSUM:
                _require(bus.in_ddr(address, length))
                return words(zlib.crc32(bus.read(address, length)))
            case frames.STEPS:
                _require(length % STEP_BYTES == 0)
                return words(self._run_steps(register_steps.unpack(data)))
        _require(bus.flash_is_ready)
        return self._serve_flash(command, address, length, data)

    def _run_steps(self, steps: list[tuple[int, ...]]) -> int:
        bus = self.board.bus
        for kind, address, _, value in steps:
            allowed = value <= 1e6 if kind == register_steps.DELAY else bus.is_register(address)
            _require(allowed and kind <= register_steps.READ)
        for done, (kind, address, mask, value) in enumerate(steps):
            if kind == register_steps.WRITE:
                bus.write(address, words(value))
            elif kind != register_steps.DELAY:
                if kind == register_steps.WAIT:
                    bus.npu.work(_WAIT_S)
                old = word(bus.read(address, 4), 0)
                if kind == register_steps.MODIFY:
                    bus.write(address, words(old & ~mask | value & mask))
                elif kind == register_steps.WAIT and old & mask != value:
                    self._busy_s = _WAIT_S
                    return done
        return len(steps)

    def _serve_flash(self, command: int, address: int, length: int, data: bytes) -> bytes:
        board, flash = self.board, self.board.flash
        match command:
            case frames.FLASH_ID:
                return words(_WINBOND_NOR | (flash.layout.size_bytes - 1).bit_length() << 16)
            case frames.ERASE_UNIT:
                for at in _units(address, length):
                    flash.erase(at)
                    self._busy_s += board.options.erase_s
                return b""
            case frames.WRITE:
                _require(address + length <= _FLASH_BYTES and address % 4 == 0)
                flash.program(address, data)
                return b""
            case frames.READ:
                _require(address + length <= _FLASH_BYTES and length <= frames.MAX_DATA_BYTES)
                return flash.read(address, length)
            case frames.FLASH_CHECKSUMS:
                sizes = {
                    at: min(address + length - at, UNIT_BYTES) for at in _units(address, length)
                }
                return words(*(zlib.crc32(flash.read(*each)) for each in sizes.items()))
            case frames.FLASH_TO_MEMORY if length == 8:
                source, size = word(data, 0), word(data, 1)
                _require(board.bus.in_ddr(address, size) and source + size <= _FLASH_BYTES)
                _require((address | size) % 4 == 0)
                board.bus.write(address, flash.read(source, size))
                return b""
        raise _Refused
