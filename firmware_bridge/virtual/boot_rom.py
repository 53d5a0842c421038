"""The boot ROM: banner, menu and XMODEM receiver.

The KL720's text follows the vendor's notes. The KL520's is made up after it, apart from the
prompt's end and the second entry.
"""

from firmware_bridge.virtual.machine import Program
from firmware_bridge.virtual.open_stub import OpenStubProgram
from firmware_bridge.virtual.stub import Stub
from kneron_mdl.core import open_stub, xmodem

_MENU_REPEAT_S = 2.0
_START_REPEAT_S = 0.5
_BLOCK_GAP_S = 1.0
_GIVE_UP_S = 10.0
_MAX_IMAGE_BYTES = 1 << 20


def banner(mode: str) -> bytes:
    """The ROM's first line after a reset."""
    return f"\0\0\r\nBOOT MODE: {mode}\r\n".encode()


class Menu(Program):
    """Repeats itself, since nobody is there to press reset once the host is listening."""

    _key = b""

    def start(self) -> None:
        entries = self.board.family.menu
        lines = [f"{number}. {label}\r\n" for number, (label, _) in enumerate(entries, 1)]
        prompt = f"Please select boot mode[1-{len(entries)}]: "
        self.board.send(banner("Manual") + "".join([*lines, prompt]).encode())
        self.board.wake_after(_MENU_REPEAT_S)

    def wake(self) -> None:
        self.start()

    def host_arrived(self) -> None:
        self.start()

    def receive(self, data: bytes) -> None:
        choices = {b"%d" % n: kind for n, (_, kind) in enumerate(self.board.family.menu, 1)}
        for position in range(len(data)):
            byte = data[position : position + 1]
            if byte not in b"\r\n":
                self._key = byte
            elif self._key in choices:
                self._choose(choices[self._key])
                return
        if data.endswith((b"\r", b"\n")):
            self.start()

    def _choose(self, kind: str) -> None:
        board = self.board
        if kind == "xmodem":
            board.run(XmodemReceiver(board))
        elif kind == "usb":
            board.boot(kind)
        elif kind == board.flash.layout.kind:
            board.boot("flash")
        else:
            board.send(b"\r\nBoot failed\r\n")
            self.start()


class XmodemReceiver(Program):
    """Takes any image. One that is not our stub then behaves as the vendor's would."""

    _pending = b""
    _blocks = 0
    _image = b""

    def start(self) -> None:
        self.board.send(xmodem.START)
        self.board.wake_after(_START_REPEAT_S)

    def host_arrived(self) -> None:
        if not self._blocks and not self._pending:
            self.board.wake_after(_START_REPEAT_S / 10)

    def wake(self) -> None:
        pending, self._pending = self._pending, b""
        # To a sender that has not begun, a NAK would ask for the old checksum instead of the CRC.
        if pending and (self._blocks or len(pending) > xmodem.DATA_BYTES // 2):
            self._answer(xmodem.NAK)
        elif self._blocks:
            self._give_up()
        else:
            self.start()

    def receive(self, data: bytes) -> None:
        self._pending += data
        if not self._blocks:
            self._pending = self._pending.lstrip(b"\r\n")
        size = xmodem.block_size(self._pending[:1])
        if self._pending.startswith(xmodem.CAN * 2):
            self.board.run(Menu(self.board))
        elif self._pending == xmodem.EOT and self._blocks:
            self.board.send(xmodem.ACK)
            self.board.run(self._program())
        elif size and len(self._pending) >= size:
            frame, self._pending = self._pending[:size], b""
            self._take(xmodem.parse_block(frame))
        elif self._pending:
            self._pending = self._pending[:2048]
            self.board.wake_after(_BLOCK_GAP_S)

    def _program(self) -> Program:
        board, ours = self.board, open_stub.describe_image(self._image)
        if ours is None:
            return Stub(board)
        if ours[0] == board.chip:
            return OpenStubProgram(board, self._image, ours[1])
        board.complain(f"the stub is for the {ours[0]}")
        return Program(board)

    def _take(self, block: tuple[int, bytes] | None) -> None:
        if block is None or self.board.injector.refuses():
            self._answer(xmodem.NAK)
        elif block[0] == self._blocks % 256 and self._blocks:  # our ACK was lost
            self._answer(xmodem.ACK)
        elif block[0] == (self._blocks + 1) % 256 and len(self._image) < _MAX_IMAGE_BYTES:
            self._blocks += 1
            self._image += block[1]
            self._answer(xmodem.ACK)
        else:
            self._give_up()

    def _answer(self, answer: bytes) -> None:
        self.board.send(answer)
        self.board.wake_after(_GIVE_UP_S)

    def _give_up(self) -> None:
        self.board.send(xmodem.CAN * 2)
        self.board.run(Menu(self.board))
