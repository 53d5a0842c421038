"""A serial line as protocol code sees it, and waits that always end."""

ROM_BAUD = 115200
BITS_PER_BYTE = 10  # with a start and a stop bit

_LONGEST_DRAIN_S = 1.0

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object


class Link(Protocol):
    """A serial line and its clock. Anything with these members serves."""

    name: str

    def write(self, data: bytes) -> None:
        """Send `data` without a pause."""

    def poll(self, seconds: float, expected: int = 1) -> bytes:
        """What has arrived; empty after `seconds` of silence. `expected` bytes are a hint."""

    def set_baud(self, baud: int) -> None:
        """Change the rate at once."""

    def now(self) -> float:
        """Seconds on the link's clock."""

    def close(self) -> None:
        """Release the port."""


class Deadline:
    """A moment on a link's clock."""

    def __init__(self, link: Link, seconds: float) -> None:
        self._link = link
        self._end = link.now() + seconds

    @property
    def left(self) -> float:
        return max(self._end - self._link.now(), 0.0)

    @property
    def passed(self) -> bool:
        return self._link.now() >= self._end


def drain(link: Link, quiet_s: float) -> bytes:
    """Take input until the line has been quiet for `quiet_s`, or has chattered for a second."""
    deadline = Deadline(link, _LONGEST_DRAIN_S)
    heard = b""
    while not deadline.passed:
        data = link.poll(quiet_s, 4096)
        if not data:
            break
        heard += data
    return heard


def pause(link: Link, seconds: float) -> None:
    """Wait, and throw away what arrives meanwhile."""
    deadline = Deadline(link, seconds)
    while not deadline.passed:
        link.poll(deadline.left, 4096)
