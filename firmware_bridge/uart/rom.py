"""The boot ROM: its banner, its menu, and sending it a program by XMODEM."""

import re
from contextlib import suppress
from dataclasses import dataclass

from firmware_bridge.families import FAMILIES, find_family
from firmware_bridge.uart.link import ROM_BAUD, Deadline, Link, connected, drain
from kneron_mdl._support.notices import printable
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl._support.text import decode_text
from kneron_mdl.core import xmodem
from kneron_mdl.core.errors import DeviceError

RESET_WAIT_S = 20.0

_KEY_WAIT_S = 4.0
_KEY_TRIES = 3
_BLOCK_WAIT_S = 2.0
_BLOCK_TRIES = 16
_SILENT_TRIES = 4
_END_WAIT_S = 3.0  # a receiver may listen for a second before it believes the end marker
_QUIET_S = 0.03
_KEPT_BYTES = 2048

# The ROM does not name its chip, but the menus differ in length, which the prompt shows.
_CHIPS_BY_LAST_ENTRY = {b"%d" % len(family.menu): family.chip for family in FAMILIES}
# A bare "SPI" is too common a word to name a chip by.
_CHIPS_BY_FLASH_MODE = {
    label: family.chip for family in FAMILIES for label, _ in family.menu if "SPI-" in label
}
_PROMPT = re.compile(rb"(\d)\]:")
_MODE = re.compile(rb"BOOT MODE: *([!-~][ -~]*?) *[\r\n]")
_STRAP_ADVICE = "set the strap to UART boot (KL520: manual boot; KL720: 00) and press reset"


@dataclass(frozen=True)
class BootReport:
    """What a board said after a reset."""

    chip: str | None  # None if the text does not show it
    mode: str  # as the ROM names it
    state: str  # "menu", "xmodem" or "booting"
    text: str

    @property
    def can_flash(self) -> bool:
        """Whether the ROM will take a stub."""
        return self.state != "booting"


def probe(port: str | Link, wait_s: float = RESET_WAIT_S) -> BootReport:
    """Listen for a reset and name the chip and its boot mode. Nothing is sent."""
    with connected(port) as link:
        report, heard = listen(link, wait_s)
    if report is None:
        raise DeviceError(_no_banner(link.name, heard, wait_s))
    return report


def listen(link: Link, wait_s: float) -> tuple[BootReport | None, bytes]:
    """The report, if the ROM speaks within `wait_s`, and the last bytes heard."""
    link.set_baud(ROM_BAUD)
    deadline = Deadline(link, wait_s)
    heard = b""
    while not deadline.passed:
        data = link.poll(min(deadline.left, 0.1))
        heard = (heard + data)[-_KEPT_BYTES:]
        if report := _recognise(heard, quiet=not data):
            return report, heard
    return None, heard


def _recognise(heard: bytes, quiet: bool) -> BootReport | None:
    modes = _MODE.findall(heard)
    mode = modes[-1].decode() if modes else ""
    text = decode_text(heard, "ascii", "replace").strip("\0\r\n ")
    prompt = _PROMPT.search(heard)
    # A log line can hold "]:" as well, but nothing follows a prompt.
    if prompt and (b"-" + prompt[0] in heard or (quiet and heard.rstrip().endswith(prompt[0]))):
        return BootReport(_CHIPS_BY_LAST_ENTRY.get(prompt[1]), mode or "Manual", "menu", text)
    if heard.endswith(xmodem.START * (2 if quiet else 4)):
        return BootReport(None, mode or "UART", "xmodem", text)
    if mode and not re.search("manual|uart|xmodem", mode, re.IGNORECASE):
        return BootReport(_CHIPS_BY_FLASH_MODE.get(mode.upper()), mode, "booting", text)
    return None


def _no_banner(port: str, heard: bytes, wait_s: float) -> str:
    if not heard:
        return (
            f"the board on {port} said nothing in {wait_s:g} s; press reset once this command "
            "is waiting, and check the power, the ground and the wire from the board's TX"
        )
    legible = sum(32 <= byte < 127 or byte in b"\r\n" for byte in heard)
    if legible < 0.8 * len(heard):
        return (
            f"the board on {port} sends bytes that are not text at {ROM_BAUD} baud; a stub or "
            f"firmware may be running, so {_STRAP_ADVICE}"
        )
    last = printable(decode_text(heard, "ascii", "replace").strip()[-60:])
    return f"the board on {port} printed '{last}' but no boot menu; {_STRAP_ADVICE}"


def start_program(
    link: Link,
    chip: str,
    image: bytes,
    wait_s: float = RESET_WAIT_S,
    progress: Progress = silent,
) -> None:
    """Wait for a reset, check the chip, and have its ROM run `image`."""
    report = probe(link, wait_s)
    if not report.can_flash:
        raise DeviceError(
            f"wrong boot strap: the board boots from {printable(report.mode)}; {_STRAP_ADVICE}"
        )
    if report.state == "menu":
        if report.chip != chip:
            found = f"a {report.chip}" if report.chip else "not a KL520 or KL720"
            raise DeviceError(f"the board is {found}, but the files are for the {chip}")
        _choose_xmodem(link, chip)
    send_xmodem(link, image, progress)


def _choose_xmodem(link: Link, chip: str) -> None:
    for _ in range(_KEY_TRIES):
        link.write(find_family(chip).menu_key("xmodem"))
        deadline = Deadline(link, _KEY_WAIT_S)
        while not deadline.passed:
            if xmodem.START in link.poll(deadline.left):
                return
    raise DeviceError(
        "the board shows its menu but does not hear our key; check the wire to the board's RX"
    )


def send_xmodem(link: Link, image: bytes, progress: Progress = silent) -> None:
    """Send `image` to a receiver that has asked for it."""
    drain(link, _QUIET_S)
    try:
        for index in range(xmodem.block_count(image)):
            progress("send stub", index * xmodem.DATA_BYTES, len(image))
            _send_block(link, xmodem.block(image, index), index + 1)
        _send_end(link)
    except (DeviceError, KeyboardInterrupt):
        with suppress(DeviceError):
            link.write(xmodem.CAN * 2)
        raise
    progress("send stub", len(image), len(image))


def _send_block(link: Link, block: bytes, number: int) -> None:
    silences = 0
    for _ in range(_BLOCK_TRIES):
        link.write(block)
        answer = _answer(link, _BLOCK_WAIT_S)
        if answer == xmodem.ACK:
            return
        silences += answer is None
        if silences == _SILENT_TRIES:
            raise DeviceError(f"the boot ROM does not answer XMODEM block {number}")
        drain(link, _QUIET_S)
    raise DeviceError(
        f"the boot ROM refused XMODEM block {number} {_BLOCK_TRIES} times; the line is too noisy"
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


def _answer(link: Link, wait_s: float) -> bytes | None:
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
