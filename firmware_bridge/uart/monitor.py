"""The text stream of the "host in, UART out" firmware, which prints the boxes its camera sees."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from firmware_bridge.families import FAMILIES
from firmware_bridge.uart.link import connected
from kneron_mdl._support.text import decode_text
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.line import ROM_BAUD, Deadline, Link

CAMERAS = ("rgb", "nir", "both")

_STOP = len(CAMERAS)  # the key after theirs
_LONGEST_LINE = 1024
_NUMBER = r"(-?\d{1,12}(?:\.\d{1,12})?)"
_HEADING = re.compile(rf"(?:\[ *{_NUMBER}\] ?)?(RGB|NIR) image inference result")
_COUNT = re.compile(r"box count *: *(\d{1,4})\s*$")
_BOX = re.compile(r"Box \d+ \(.*\) *= *" + rf"{_NUMBER}, *" * 5 + r"(-?\d{1,9})\s*$")


@dataclass(frozen=True)
class Box:
    """A detection: two corners in pixels, its score and its class."""

    x1: float
    y1: float
    x2: float
    y2: float
    score: float
    label: int


@dataclass(frozen=True)
class Frame:
    """One picture's boxes. The stream has no checksum; `complete` says that the count agreed."""

    camera: str
    seconds: float | None
    boxes: tuple[Box, ...]
    complete: bool = True


class StreamDecoder:
    """Turns bytes, cut anywhere, into frames. Other lines come out as text."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._heading: re.Match[str] | None = None
        self._count: int | None = None
        self._boxes: list[Box] = []

    def feed(self, data: bytes) -> list[Frame | str]:
        """The frames and lines that `data` completes."""
        *lines, rest = (self._partial_line + data).split(b"\n")
        self._partial_line = rest[-_LONGEST_LINE:]
        texts = (decode_text(line[-_LONGEST_LINE:], "ascii", "replace").strip() for line in lines)
        return [event for text in texts if text for event in self._decode(text)]

    def finish(self) -> list[Frame | str]:
        """What is left once the stream has ended."""
        return self.feed(b"\n") + self._close_frame()

    def _decode(self, line: str) -> list[Frame | str]:
        if heading := _HEADING.search(line):
            unfinished = self._close_frame()
            self._heading = heading
            return unfinished
        if self._heading and self._count is None and (count := _COUNT.search(line)):
            self._count = int(count[1])
        elif self._count is not None and (box := _BOX.search(line)):
            x1, y1, x2, y2, score = map(float, box.groups()[:5])
            self._boxes.append(Box(x1, y1, x2, y2, score, int(box[6])))
        else:
            return [line]
        return self._close_frame() if len(self._boxes) == self._count else []

    def _close_frame(self) -> list[Frame | str]:
        if self._heading is None:
            return []
        stamp, camera = self._heading.groups()
        complete = len(self._boxes) == self._count
        frame = Frame(camera, float(stamp) if stamp else None, tuple(self._boxes), complete)
        self._heading, self._count, self._boxes = None, None, []
        return [frame]


def watch(
    port: str | Link,
    chip: str | None = None,
    camera: str | None = None,
    silence_s: float = 30.0,
) -> Generator[Frame | str, None, None]:
    """Yield frames and log lines until closed.

    With a `camera`, press the key that starts it first, and the key that stops it at the end.
    """
    first_keys = {family.chip: family.first_camera_key for family in FAMILIES}
    if camera is not None and (camera not in CAMERAS or chip not in first_keys):
        raise InputError(
            f"to start a camera, name it (rgb, nir or both) and the chip ({', '.join(first_keys)})"
        )
    with connected(port) as link:
        link.set_baud(ROM_BAUD)
        if camera is None:
            yield from _events(link, silence_s)
            return
        first_key = first_keys[str(chip)]
        link.write(b"%d\r" % (first_key + CAMERAS.index(camera)))
        try:
            yield from _events(link, silence_s)
        except (GeneratorExit, KeyboardInterrupt):
            link.write(b"%d\r" % (first_key + _STOP))
            raise


def _events(link: Link, silence_s: float) -> Iterator[Frame | str]:
    decoder = StreamDecoder()
    deadline = Deadline(link, silence_s)
    while not deadline.passed:
        events = decoder.feed(link.poll(deadline.left, 256))
        yield from events
        if any(isinstance(event, Frame) for event in events):
            deadline = Deadline(link, silence_s)
    yield from decoder.finish()
    raise DeviceError(
        f"no frame came from {link.name} in {silence_s:g} s; only the UART-out firmware prints "
        "boxes, and only once a camera has been started"
    )
