"""KDP on a UART, which only rebuilt firmware answers."""

from contextlib import suppress

from firmware_bridge.families import find_family
from firmware_bridge.kdp_client import REPLY_WAIT_S, Channel, KdpClient
from firmware_bridge.uart import rom
from kneron_mdl.core import kdp, programmer
from kneron_mdl.core.errors import DeadlineError, DeviceError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.core.line import Deadline, Link, drain

_QUIET_S = 0.1
_MENU_WAITS_S = (0.25, 2.5)  # first assume running firmware, then allow for a slow reset
_STATUS_WAIT_S = 0.5
_STATUS_TRIES = 6  # long enough for a boot, and for firmware to give up a broken transfer


class UartChannel(Channel):
    """Frames are found among log text, and bulk data goes in pieces."""

    piece_bytes: int | None = kdp.UART_PIECE_BYTES

    def __init__(self, link: Link) -> None:
        self.link = link
        self._received = b""

    def send_request(self, command: int, body: bytes) -> None:
        self._received = b""
        self.link.write(kdp.request(command, body))

    def send_bulk(self, data: bytes) -> None:
        self.link.write(data)

    def receive_reply(self, wait_s: float) -> tuple[int, bytes]:
        deadline = Deadline(self.link, wait_s)
        while True:
            reply, self._received = kdp.find_reply(self._received)
            if reply:
                return reply
            if deadline.passed:
                raise DeadlineError(f"no sound reply came from {self.link.name} in {wait_s:.3g} s")
            self._received += self.link.poll(deadline.left, 16 - len(self._received))

    def receive_bulk(self, size: int) -> bytes:
        data, self._received = bytearray(self._received), b""
        while len(data) < size:
            piece = self.link.poll(REPLY_WAIT_S, min(size - len(data), 65536))
            if not piece:
                raise DeviceError(
                    f"{self.link.name} sent {len(data)} of {size} bytes, then stopped"
                )
            data += piece
        if len(data) > size:
            raise DeviceError(f"{self.link.name} sent {len(data)} bytes where {size} were due")
        return bytes(data)

    def clear(self) -> None:
        drain(self.link, _QUIET_S)

    def close(self) -> None:
        self.link.close()


def greet_firmware(
    link: Link, flash_map: FlashMap, baud: int = kdp.BAUD, listen_s: float = 0.25, tries: int = 1
) -> KdpClient | None:
    """A client, if the board answers. A board at its boot menu is told to boot from flash."""
    report, _ = rom.listen(link, listen_s)
    if report and report.chip not in (None, flash_map.chip):
        raise DeviceError(f"the board is a {report.chip}, but the file is for the {flash_map.chip}")
    if report and report.state == "menu":
        link.write(find_family(flash_map.chip).menu_key(flash_map.kind))
        drain(link, 0.05)  # the key must have left before the rate changes
    link.set_baud(baud)
    client = KdpClient(UartChannel(link), flash_map.chip)
    for attempt in range(tries):
        with suppress(DeadlineError, DeviceError):
            client.status(_STATUS_WAIT_S)
            if attempt:
                client.channel.clear()  # of answers to the earlier tries
            return client
    return None


def connect_firmware(link: Link, flash_map: FlashMap, baud: int) -> KdpClient:
    """A client, or an error that says what runs on the board instead."""
    for listen_s in _MENU_WAITS_S:
        if client := greet_firmware(link, flash_map, baud, listen_s, _STATUS_TRIES):
            return client
    link.write(kdp.request(kdp.STATUS))
    if programmer.REPLY_MARK in drain(link, _STATUS_WAIT_S):
        raise DeviceError(f"{link.name} still runs the flash programmer; reset the board")
    raise DeviceError(
        f"nothing on {link.name} answers KDP at {baud} baud. Stock firmware takes inference "
        "requests over USB only (--device usb); a UART needs firmware that was rebuilt for it"
    )
