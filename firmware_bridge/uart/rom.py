"""The boot ROM: its banner, its menu, and sending it a program by XMODEM."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from firmware_bridge.families import FAMILIES, find_family
from firmware_bridge.uart.link import connected
from kneron_mdl._support.notices import printable
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl._support.text import decode_text
from kneron_mdl.core import xmodem
from kneron_mdl.core.boot_rom import choose_xmodem, send_xmodem
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.line import ROM_BAUD, Deadline, Link

RESET_WAIT_S = 20.0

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


def listen(
    link: Link, wait_s: float, give_up: Callable[[], object] = lambda: False
) -> tuple[BootReport | None, bytes]:
    """The report, if the ROM speaks within `wait_s`, and the last bytes heard.

    `give_up` is asked again and again whether to stop early.
    """
    link.set_baud(ROM_BAUD)
    deadline = Deadline(link, wait_s)
    heard = b""
    while not deadline.passed and not give_up():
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


def check_waiting(report: BootReport) -> None:
    """Raise unless the ROM will take a program."""
    if not report.can_flash:
        raise DeviceError(
            f"wrong boot strap: the board boots from {printable(report.mode)}; {_STRAP_ADVICE}"
        )


def check_chip(found: str | None, wanted: str | None) -> None:
    """Raise unless the board has a chip that we serve, and the `wanted` one if there is any."""
    if found is None:
        raise DeviceError(f"the board is not a {' or '.join(_CHIPS_BY_LAST_ENTRY.values())}")
    if wanted not in (None, found):
        raise DeviceError(f"the board is a {found}, but the files are for the {wanted}")


def send_program(link: Link, report: BootReport, image: bytes, progress: Progress = silent) -> None:
    """Have the ROM that has just given `report` run `image`."""
    if report.state == "menu":
        choose_xmodem(link, find_family(str(report.chip)).menu_key("xmodem"))
    send_xmodem(link, image, progress)


def start_program(
    link: Link,
    chip: str,
    image: bytes,
    wait_s: float = RESET_WAIT_S,
    progress: Progress = silent,
) -> None:
    """Wait for a reset, check the chip, and have its ROM run `image`."""
    report = probe(link, wait_s)
    check_waiting(report)
    if report.state == "menu":
        check_chip(report.chip, chip)
    send_program(link, report, image, progress)
