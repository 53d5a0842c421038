"""The "host in, UART out" firmware. There is no camera here, so it reports a made-up scene."""

from firmware_bridge.virtual.machine import Program

_FRAME_S = 0.1
_PROMPT = b"\r\n command >> "
_CAMERAS = (("RGB",), ("NIR",), ("RGB", "NIR"), (), ())  # then stop, and quit


class TextFirmware(Program):
    """One box drifts across the picture."""

    _key = b""
    _cameras: tuple[str, ...] = ()
    _frames = 0

    def start(self) -> None:
        self.board.send(_PROMPT)

    def receive(self, data: bytes) -> None:
        self.board.send(data)
        *lines, rest = (self._key + data).replace(b"\n", b"\r").split(b"\r")
        self._key = rest[-8:]
        first_key = self.board.family.first_camera_key
        keys = {b"%d" % n: each for n, each in enumerate(_CAMERAS, first_key)}
        for line in filter(None, lines):
            self._cameras = keys.get(line, self._cameras)
            self.board.send(_PROMPT + b"\r\n")
            self.board.wake_after(_FRAME_S)

    def wake(self) -> None:
        self._frames += 1
        stamp = f"[{self._frames * _FRAME_S:.3f}]{self.board.family.after_log_time}"
        left = 10.0 + self._frames % 100 * 4
        corners = f"{left:.1f}, 20.0, {left + 100:.1f}, 220.0"
        for camera in self._cameras:
            lines = (
                f"{camera} image inference result :",
                "box count : 1",
                f"Box 0 (x1, y1, x2, y2, score, class) = {corners}, 0.900000, 0",
            )
            self.board.send("".join(f"{stamp}{line}\r\n" for line in lines).encode())
        if self._cameras:
            self.board.wake_after(_FRAME_S)
