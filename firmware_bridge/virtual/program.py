"""What runs on a virtual board: the boot ROM, a stub or firmware."""

from typing import TYPE_CHECKING

from firmware_bridge.link import ROM_BAUD

if TYPE_CHECKING:
    from firmware_bridge.virtual.board import VirtualBoard
    from firmware_bridge.virtual.usb_function import UsbFunction


class Program:
    """This one does nothing, like a board without power."""

    baud = ROM_BAUD
    usb: "UsbFunction | None" = None

    def __init__(self, board: "VirtualBoard") -> None:
        self.board = board

    def start(self) -> None:
        pass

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
        elif (size + 1) % self._PIECE_BYTES <= 1:  # where pseudo-terminals cut
            self.board.wake_after(self._LONG_FRAME_GAP_S)
        else:
            self.board.wake_after(self._GAP_S)

    def wake(self) -> None:
        frame, self._pending = self._pending, b""
        if frame:
            self.handle(frame)
