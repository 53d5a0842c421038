"""KDP on USB."""

from firmware_bridge.kdp_client import Channel, KdpClient
from firmware_bridge.usb.link import UsbLink
from kneron_mdl.core import kdp
from kneron_mdl.core.errors import DeadlineError, DeviceError

_MAX_FRAME_BYTES = 4 + 4095  # the mark, the length field, and the most that it may count


class UsbChannel(Channel):
    """Each frame and each block of bulk data is one transfer."""

    piece_bytes: int | None = None

    def __init__(self, link: UsbLink) -> None:
        self.link = link
        self._end_mark = link.family.kdp_end_mark

    def send_request(self, command: int, body: bytes) -> None:
        self.link.write(kdp.usb_request(command, body), self._end_mark)

    def send_bulk(self, data: bytes) -> None:
        self.link.write(data, self._end_mark)

    def receive_reply(self, wait_s: float) -> tuple[int, bytes]:
        data = self.link.read(_MAX_FRAME_BYTES, wait_s)
        reply, _ = kdp.find_reply(data)
        if reply is None:
            raise DeviceError(f"the board sent {data[:16].hex(' ')} where a KDP reply was due")
        return reply

    def receive_bulk(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += self.link.read(size - len(data))
        return bytes(data)

    def clear(self) -> None:
        self.link.drain()

    def close(self) -> None:
        self.link.close()


def connect_kdp(link: UsbLink) -> KdpClient:
    """A client that is in step with the firmware."""
    link.drain()
    client = KdpClient(UsbChannel(link), link.chip)
    try:
        client.status()
    except (DeviceError, DeadlineError):  # it took the request for data that an earlier host owed
        client.status()
    return client
