"""Programs that find the end of a frame by a pause on the line."""

from firmware_bridge.virtual.machine import Program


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
