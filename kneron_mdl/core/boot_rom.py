"""Handing a program to the boot ROM by XMODEM."""

from kneron_mdl.core import xmodem
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.line import Deadline, Link, drain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Progress = Callable[[str, int, int], None]

_KEY_WAIT_S = 4.0
_KEY_TRIES = 3
_BLOCK_WAIT_S = 2.0
_BLOCK_TRIES = 16
_SILENT_TRIES = 4
_END_WAIT_S = 3.0  # a receiver may listen for a second before it believes the end marker
_QUIET_S = 0.03


def choose_xmodem(link: Link, key: bytes) -> None:
    """Type `key` at the menu, and wait until the ROM asks for the first block."""
    for _ in range(_KEY_TRIES):
        link.write(key)
        deadline = Deadline(link, _KEY_WAIT_S)
        while not deadline.passed:
            if xmodem.START in link.poll(deadline.left):
                return
    raise DeviceError(
        "the board shows its menu but does not hear our key; check the wire to the board's RX"
    )


def send_xmodem(link: Link, image: bytes, progress: "Progress | None" = None) -> None:
    """Send `image` to a receiver that has asked for it."""
    drain(link, _QUIET_S)
    try:
        for index in range(xmodem.block_count(image)):
            if progress:
                progress("send stub", index * xmodem.DATA_BYTES, len(image))
            _send_block(link, xmodem.block(image, index), index + 1)
        _send_end(link)
    except (DeviceError, KeyboardInterrupt):
        _cancel(link)
        raise
    if progress:
        progress("send stub", len(image), len(image))


def _cancel(link: Link) -> None:
    try:
        link.write(xmodem.CAN * 2)
    except DeviceError:  # the first error says more
        pass


def _send_block(link: Link, block: bytes, number: int) -> None:
    silences = 0
    for _ in range(_BLOCK_TRIES):
        link.write(block)
        answer = _answer(link, _BLOCK_WAIT_S)
        if answer == xmodem.ACK:
            return
        silences += answer is None
        if silences == _SILENT_TRIES:
            raise DeviceError("the boot ROM does not answer XMODEM block %d" % number)
        drain(link, _QUIET_S)
    raise DeviceError(
        "the boot ROM refused XMODEM block %d %d times; the line is too noisy"
        % (number, _BLOCK_TRIES)
    )


def _send_end(link: Link) -> None:
    silences = 0
    for _ in range(_BLOCK_TRIES):
        link.write(xmodem.EOT)
        answer = _answer(link, _END_WAIT_S)
        silences += answer is None
        # If only the answer was lost the program is running, and greeting it will show that.
        if answer == xmodem.ACK or silences == 2:
            return
    raise DeviceError("the boot ROM refused the end of the XMODEM transfer")


def _answer(link: Link, wait_s: float) -> "bytes | None":
    """ACK, NAK, or None after `wait_s`. Anything else, such as a late `C`, is passed over."""
    deadline = Deadline(link, wait_s)
    heard = b""
    while not deadline.passed:
        heard = heard[-1:] + link.poll(deadline.left)
        if xmodem.CAN * 2 in heard:
            raise DeviceError("the boot ROM cancelled the XMODEM transfer")
        for answer in (xmodem.NAK, xmodem.ACK):  # in doubt, a repeat is harmless
            if answer in heard:
                return answer
    return None
