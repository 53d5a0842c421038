"""The client of first-generation firmware: KDP on USB, or on the UART of rebuilt firmware."""

from contextlib import suppress
from typing import Protocol

from firmware_bridge.kdp2_client import FLASH_WAIT_S, INFERENCE_WAIT_S
from firmware_bridge.link import Deadline, Link, drain
from firmware_bridge.model_image import ModelImage
from firmware_bridge.usb_link import UsbLink
from kneron_mdl.core import kdp, kdp2, raw_output
from kneron_mdl.core.errors import DeadlineError, DeviceError
from kneron_mdl.core.kdp import word, words

_REPLY_WAIT_S = 5.0
_LOAD_WAIT_S = 30.0
_QUIET_S = 0.1
_MAX_FRAME_BYTES = 4099
_MAX_RESULT_BYTES = 64 << 20
_STOCK_STATUS_BYTES = 20
_UNSUPPORTED = 0xFFFF


class Channel(Protocol):
    """How frames and bulk data travel."""

    piece_bytes: int | None  # of bulk data after each "ready" frame; None for all of it

    def send_request(self, command: int, body: bytes) -> None: ...

    def send_bulk(self, data: bytes) -> None: ...

    def receive_reply(self, wait_s: float) -> tuple[int, bytes]: ...

    def receive_bulk(self, size: int) -> bytes: ...

    def clear(self) -> None:
        """Throw away what is left of an exchange that was given up."""

    def close(self) -> None: ...


class UartChannel:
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
            piece = self.link.poll(_REPLY_WAIT_S, min(size - len(data), 65536))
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


class UsbChannel:
    piece_bytes: int | None = None

    def __init__(self, link: UsbLink) -> None:
        self.link = link
        self._end_mark = b"" if link.chip == "KL520" else kdp2.END_MARK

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


class KdpClient:
    """One command at a time. KDP has no sequence numbers, and bulk data has no checksum."""

    def __init__(self, channel: Channel, chip: str) -> None:
        self.channel = channel
        self.chip = chip
        self._in_step = True
        self._stock: bool | None = None

    def exchange(
        self, command: int, body: bytes = b"", bulk: bytes = b"", wait_s: float = _REPLY_WAIT_S
    ) -> bytes:
        """Send a command and its bulk data, and return the body of the reply."""
        if not self._in_step:
            self.channel.clear()
        self._in_step = False
        self.channel.send_request(command, body)
        step = self.channel.piece_bytes or max(len(bulk), 1)
        for offset in range(0, len(bulk), step):
            answered, answer = self.channel.receive_reply(min(wait_s, _LOAD_WAIT_S))
            kdp.check(command, answer or words(0))  # the oldest "ready" has no body
            _expect(kdp.READY, answered)
            self.channel.send_bulk(bulk[offset : offset + step])
        answered, answer = self.channel.receive_reply(wait_s)
        _expect(command, answered)
        self._in_step = True
        return answer

    def status(self, wait_s: float = _REPLY_WAIT_S) -> bytes:
        body = self.exchange(kdp.STATUS, wait_s=wait_s)
        if len(body) < 12:
            kdp.check(kdp.STATUS, body)
        self._stock = len(body) >= _STOCK_STATUS_BYTES
        return body

    def kn_number(self) -> int | None:
        number = word(self.exchange(kdp.KN_NUMBER), 0) if self._is_stock() else _UNSUPPORTED
        return None if number == _UNSUPPORTED else number

    def model_ids(self, in_ddr: bool) -> list[int]:
        data = self._inquire(kdp.MODEL_LIST, in_ddr)
        return [word(data, 1 + index) for index in range(word(data, 0))] if data else []

    def model_crc(self, in_ddr: bool) -> int | None:
        data = self._inquire(kdp.MODEL_CRC, in_ddr)
        return word(data, 0) if data else None

    def reset(self, mode: int) -> None:
        self._checked(kdp.RESET, words(mode, mode ^ 0xFFFFFFFF))

    def leave(self, reboot: bool) -> None:
        """End DME or ISI, if the board can still be reached."""
        if self._in_step:
            with suppress(DeviceError, DeadlineError):
                self.reset(kdp.REBOOT if reboot else kdp.RESET_PROTOCOL)

    def write_flash(self, image: ModelImage) -> None:
        """Store a model. The firmware chooses the addresses, and reboots."""
        sizes = words(len(image.fw_info) << 16, len(image.all_models))
        self._checked(kdp.UPDATE_MODEL, sizes, image.fw_info + image.all_models, FLASH_WAIT_S)

    def dme_start(self, fw_info: bytes, all_models: bytes) -> None:
        self._checked(kdp.DME_START, words(len(all_models)) + fw_info, all_models, _LOAD_WAIT_S)

    def dme_configure(self, configuration: bytes) -> None:
        self._checked(kdp.DME_CONFIGURE, configuration)

    def dme_infer(
        self, model_id: int, data: bytes, wait_s: float = INFERENCE_WAIT_S
    ) -> list[raw_output.Node]:
        reply = self._checked(kdp.DME_IMAGE, kdp.dme_image(len(data), model_id), data, wait_s)
        self.channel.send_request(kdp.READY, words(0, word(reply, 2)))
        return raw_output.parse(self._receive(word(reply, 2)), self.chip, 1)

    def isi_start(self, settings: bytes, model_id: int) -> None:
        """Run a model from flash; `settings` come from `kdp.isi_start`."""
        self._checked(kdp.ISI_START, settings, wait_s=_LOAD_WAIT_S)
        self._checked(kdp.ISI_CONFIGURE, words(model_id, 0, 0))

    def isi_infer(
        self, image_id: int, data: bytes, wait_s: float = INFERENCE_WAIT_S
    ) -> list[raw_output.Node]:
        self._checked(kdp.ISI_IMAGE, words(len(data), image_id, 0), data, wait_s)
        reply = self._checked(kdp.ISI_RESULT, words(image_id, 0), wait_s=wait_s)
        return raw_output.parse(self._receive(word(reply, 2)), self.chip, 1)

    def _checked(
        self, command: int, body: bytes, bulk: bytes = b"", wait_s: float = _REPLY_WAIT_S
    ) -> bytes:
        return kdp.check(command, self.exchange(command, body, bulk, wait_s))

    def _is_stock(self) -> bool:
        """A product firmware with a shorter status gives 0x24 to 0x2F other meanings."""
        if self._stock is None:
            self.status()
        return bool(self._stock)

    def _inquire(self, command: int, in_ddr: bool) -> bytes:
        size = word(self.exchange(command, words(int(in_ddr))), 0) if self._is_stock() else 0
        return b"" if size in (0, _UNSUPPORTED) else self._receive(size)

    def _receive(self, size: int) -> bytes:
        if size > _MAX_RESULT_BYTES:
            raise DeviceError(f"the board announces {size} bytes, which cannot be right")
        self._in_step = False
        data = self.channel.receive_bulk(size)
        self._in_step = True
        return data


def _expect(command: int, answered: int) -> None:
    if answered != command:
        raise DeviceError(f"the board answered KDP command {answered:#x} instead of {command:#x}")
