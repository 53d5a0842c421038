"""The client of first-generation firmware: KDP on USB, or on the UART of rebuilt firmware."""

from contextlib import suppress
from typing import Protocol

from firmware_bridge.model_image import ModelImage
from kneron_mdl.core import kdp, raw_output
from kneron_mdl.core.errors import DeadlineError, DeviceError
from kneron_mdl.core.kdp import word, words

INFERENCE_WAIT_S = 60.0
FLASH_WAIT_S = 600.0
REPLY_WAIT_S = 5.0

_LOAD_WAIT_S = 30.0
_MAX_RESULT_BYTES = 64 << 20
_MEMORY_PIECE_BYTES = 4076  # what fits a frame
_STOCK_STATUS_BYTES = 20
_UNSUPPORTED = 0xFFFF


class Channel(Protocol):
    """How frames and bulk data travel."""

    piece_bytes: int | None  # of bulk data after each "ready" frame; None for all of it

    def send_request(self, command: int, body: bytes) -> None:
        """Send one command."""

    def send_bulk(self, data: bytes) -> None:
        """Send data that a command has announced."""

    def receive_reply(self, wait_s: float) -> tuple[int, bytes]:
        """The next reply's command and body."""

    def receive_bulk(self, size: int) -> bytes:
        """Exactly the bytes that a reply has announced."""

    def clear(self) -> None:
        """Throw away what is left of an exchange that was given up."""

    def close(self) -> None:
        """Release the link."""


class KdpClient:
    """One command at a time. KDP has no sequence numbers, and bulk data has no checksum."""

    def __init__(self, channel: Channel, chip: str) -> None:
        self.channel = channel
        self.chip = chip
        self._in_step = True
        self._stock: bool | None = None

    def exchange(
        self, command: int, body: bytes = b"", bulk: bytes = b"", wait_s: float = REPLY_WAIT_S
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

    def status(self, wait_s: float = REPLY_WAIT_S) -> bytes:
        """The body of the firmware's status reply."""
        body = self.exchange(kdp.STATUS, wait_s=wait_s)
        if len(body) < 12:
            kdp.check(kdp.STATUS, body)
        self._stock = len(body) >= _STOCK_STATUS_BYTES
        return body

    def kn_number(self) -> int | None:
        """The serial number, if the firmware tells it."""
        number = word(self.exchange(kdp.KN_NUMBER), 0) if self._is_stock() else _UNSUPPORTED
        return None if number == _UNSUPPORTED else number

    def model_ids(self, in_ddr: bool) -> list[int]:
        """The models in DDR, or else in flash."""
        data = self._inquire(kdp.MODEL_LIST, in_ddr)
        return [word(data, 1 + index) for index in range(word(data, 0))] if data else []

    def model_crc(self, in_ddr: bool) -> int | None:
        """The checksum in the record of the models in DDR, or else in flash."""
        data = self._inquire(kdp.MODEL_CRC, in_ddr)
        return word(data, 0) if data else None

    def reads_memory(self, address: int) -> bool:
        """Whether the firmware was built with the memory commands."""
        return word(self.exchange(kdp.MEMORY_READ, words(address, 4)), 0) == 0

    def read_memory(self, address: int, size: int) -> bytes:
        """Any number of bytes of DDR."""
        data = bytearray()
        while len(data) < size:
            count = min(size - len(data), _MEMORY_PIECE_BYTES)
            count += -count % 4
            reply = self._checked(kdp.MEMORY_READ, words(address + len(data), count))
            data += reply[8:].ljust(count, b"\0")
        return bytes(data[:size])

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
        """Send models to be run from DDR."""
        self._checked(kdp.DME_START, words(len(all_models)) + fw_info, all_models, _LOAD_WAIT_S)

    def dme_configure(self, configuration: bytes) -> None:
        """Choose a model and its input; see `kdp.dme_configuration`."""
        self._checked(kdp.DME_CONFIGURE, configuration)

    def dme_infer(
        self, model_id: int, data: bytes, wait_s: float = INFERENCE_WAIT_S
    ) -> list[raw_output.Node]:
        """Run a model that was sent."""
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
        """Run the model from flash."""
        self._checked(kdp.ISI_IMAGE, words(len(data), image_id, 0), data, wait_s)
        reply = self._checked(kdp.ISI_RESULT, words(image_id, 0), wait_s=wait_s)
        return raw_output.parse(self._receive(word(reply, 2)), self.chip, 1)

    def _checked(
        self, command: int, body: bytes, bulk: bytes = b"", wait_s: float = REPLY_WAIT_S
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
