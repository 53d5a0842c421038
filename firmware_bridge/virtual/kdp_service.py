"""The KDP commands of virtual firmware, on either link."""

import struct
from collections.abc import Callable
from typing import Protocol

from firmware_bridge import picture_codes
from firmware_bridge.firmware_maps import (
    CONFIRMED,
    FIRMWARE_MAPS,
    NOT_CONFIRMED,
    RECORD_BYTES,
    has_word_sum,
)
from firmware_bridge.virtual import models
from firmware_bridge.virtual.machine import Machine
from firmware_bridge.virtual.usb_function import MAX_BULK_BYTES, Then
from kneron_mdl.core import kdp, raw_output
from kneron_mdl.core.errors import Error
from kneron_mdl.core.kdp import word, words
from kneron_mdl.dram_formats import Frame
from kneron_mdl.parser.fw_info import parse_fw_info

UPDATES = (kdp.UPDATE_FIRMWARE, kdp.UPDATE_MODEL)  # KDP2 firmware takes these too

_STATUS = struct.pack("<IIHHII", 0x01040001, 1, 0, 3, 0x01040001, 1)
_IMAGE_SLOTS = 3
_MAX_REPLY_DATA_BYTES = 4076
_RESET_MODES = (0, 1, 3, 4, 255, 256)
_UNSERVED_FORMAT_BITS = 0x61070000  # rotation, age and gender, and skipping the NPU or later steps


class Transport(Protocol):
    """The link as `KdpService` uses it."""

    def send(self, transfer: bytes) -> None: ...

    def expect(self, size: int, then: Then) -> None:
        """Ask for `size` bytes of bulk data, and call `then` with them."""

    def reboot(self) -> None: ...


class Refusal(Exception):
    """Ends a command with the error code that is its argument."""


class KdpService:
    """DME and ISI both return raw tensors here; the applications' own decoders are absent."""

    def __init__(self, board: Machine, transport: Transport, on_uart: bool) -> None:
        self._board = board
        self._transport = transport
        self._on_uart = on_uart
        self._command = 0
        self._forget()
        self._handlers: dict[int, Callable[[bytes], None]] = {
            kdp.MEMORY_READ: self._read_memory,
            kdp.MEMORY_WRITE: lambda body: self._write_memory(body, body[8 : 8 + word(body, 1)]),
            kdp.MEMORY_WRITE_BULK: self._write_memory_in_bulk,
            kdp.MEMORY_CLEAR: self._clear_memory,
            kdp.ECHO: lambda body: self.reply(0, word(body, 1), data=body[8:]),
            kdp.RESET: self._reset,
            kdp.STATUS: lambda body: self.reply(data=_STATUS),
            kdp.KN_NUMBER: lambda body: self.reply(board.options.kn_number, 0),
            kdp.MODEL_LIST: self._describe_models,
            kdp.MODEL_CRC: self._describe_models,
            kdp.UPDATE_FIRMWARE: self._update_firmware,
            kdp.UPDATE_MODEL: self._update_model,
            kdp.DME_START: self._start_dme,
            kdp.DME_CONFIGURE: self._configure_dme,
            kdp.DME_IMAGE: self._take_dme_image,
            kdp.DME_POLL: self._poll_dme,
            kdp.READY: lambda body: transport.send(self._dme_result[: word(body, 1)]),
            kdp.ISI_START: self._start_isi,
            kdp.ISI_CONFIGURE: self._configure_isi,
            kdp.ISI_IMAGE: self._take_isi_image,
            kdp.ISI_RESULT: self._give_isi_result,
        }

    def _forget(self) -> None:
        self._models: models.Models | None = None
        self._model_id = 0
        self._picture: tuple[int, int, int] | None = None  # width, height, format word
        self._dme_result = b""
        self._ticket = 0
        self._isi_results: dict[int, bytes] = {}
        self._result_limit = 0

    def handle(self, frame: bytes) -> None:
        """Carry out one request."""
        if len(frame) < 8 or not frame.startswith(kdp.REQUEST_MARK):
            return
        self._command, body = kdp.parse(frame)
        if body is None or (self._on_uart and self._board.injector.refuses()):
            self._transport.send(kdp.reply(self._command, words(kdp.BAD_CRC, 0), False))
        elif self._command not in self._handlers:
            self.reply(kdp.UNKNOWN_COMMAND, 0)
        else:
            # KDP2's form of an update has a word beyond its stated length.
            longer = self._command in UPDATES and not frame[3] & 0x40
            self._attempt(self._handlers[self._command], frame[8:] if longer else body)

    def reply(self, *values: int, data: bytes = b"") -> None:
        """Answer the present command with these words, then `data`."""
        self._transport.send(kdp.reply(self._command, words(*values) + data, self._on_uart))

    def _attempt(self, step: Then, data: bytes, code: int = kdp.BAD_PARAMETER) -> None:
        try:
            step(data)
        except Refusal as refusal:
            self.reply(refusal.args[0], 0)
        except Error as error:
            self._board.complain(f"KDP command {self._command:#x} failed: {error}")
            self.reply(code, 0)

    def _take_bulk(self, size: int, then: Then, code: int = kdp.BAD_PARAMETER) -> None:
        if not 0 < size <= MAX_BULK_BYTES:
            raise Refusal(kdp.OUT_OF_MEMORY if size else kdp.BAD_PARAMETER)
        self._transport.send(kdp.ready(self._on_uart))

        def finish(data: bytes) -> None:
            if len(data) < size:
                raise Refusal(kdp.TRANSFER_FAILED)
            then(data)

        self._transport.expect(size, lambda data: self._attempt(finish, data, code))

    def _read_memory(self, body: bytes) -> None:
        if word(body, 1) > _MAX_REPLY_DATA_BYTES:
            raise Refusal(kdp.BAD_PARAMETER)
        self.reply(0, word(body, 1), data=self._board.memory.read(word(body, 0), word(body, 1)))

    def _write_memory(self, body: bytes, data: bytes) -> None:
        self._board.memory.write(word(body, 0), data)
        self.reply(0, len(data))

    def _write_memory_in_bulk(self, body: bytes) -> None:
        self._take_bulk(word(body, 1), lambda data: self._write_memory(body, data))

    def _clear_memory(self, body: bytes) -> None:
        self._board.memory.clear(word(body, 0), word(body, 1))
        self.reply(0, word(body, 1))

    def _reset(self, body: bytes) -> None:
        mode = word(body, 0)
        if word(body, 1) != mode ^ 0xFFFFFFFF:
            raise Refusal(2)
        if mode not in _RESET_MODES:
            raise Refusal(1)
        self.reply(0, 0)
        if mode == kdp.RESET_PROTOCOL:
            self._forget()
        elif mode == kdp.REBOOT:
            self._transport.reboot()

    def _describe_models(self, body: bytes) -> None:
        if word(body, 0):
            fw_info = self._models.fw_info if self._models else None
        else:
            fw_info = models.flashed_record(self._board)
        if fw_info is None:
            self.reply(0, 0)
            return
        info = parse_fw_info(memoryview(fw_info))
        ids = [entry.id for entry in info.entries]
        # The checksum is only quoted from the record.
        data = (
            words(len(ids), *ids) if self._command == kdp.MODEL_LIST else words(info.checksum or 0)
        )
        self.reply(len(data), 0)
        self._transport.send(data)

    def _update_model(self, body: bytes) -> None:
        board, info_bytes = self._board, word(body, 0) >> 16

        def store(data: bytes) -> None:
            layout, all_models = board.flash.layout, data[info_bytes:]
            board.memory.write(board.family.ddr[0], data)  # over any model that is loaded
            if layout.models_address + len(all_models) > layout.end_address:
                raise Refusal(kdp.NO_ROOM)
            models.write_flashed(board, data[:info_bytes], all_models)
            self.reply(0, 0)
            if len(body) < 12 or word(body, 2):
                self._transport.reboot()

        self._take_bulk(info_bytes + word(body, 1), store, kdp.FLASH_FAILED)

    def _update_firmware(self, body: bytes) -> None:
        board, module = self._board, word(body, 0)
        layout = FIRMWARE_MAPS.get(board.flash.layout.name)
        if layout is None or module not in (1, 2):
            self._transport.send(bytes(16))
            return
        cpu = module - 1

        def store(image: bytes) -> None:
            if not has_word_sum(image):
                raise Refusal(kdp.BAD_CHECKSUM)
            slot = 1 - layout.active_slot(board.flash.read, cpu)
            models.write_checked(board, layout.slots[slot][cpu], image)
            for number, address in enumerate(layout.records):  # as after the next boot
                record = bytearray(board.flash.read(address, RECORD_BYTES))
                state = CONFIRMED if number == slot else NOT_CONFIRMED
                record[12 * cpu : 12 * cpu + 12] = words(number, 0, state)
                models.write_checked(board, address, bytes(record))
            self.reply(0, module)
            if word(body, 1) or self._board.options.firmware == "kdp":
                self._transport.reboot()

        self._take_bulk(layout.sizes[cpu], store, kdp.FLASH_FAILED)

    def _start_dme(self, body: bytes) -> None:
        self._forget()
        if not models.is_usable(self._board, body[4:], self._board.family.ddr[1]):
            raise Refusal(kdp.BAD_PARAMETER)
        self._models = loaded = self._new_models(body[4:])

        def load(all_models: bytes) -> None:
            loaded.receive(all_models)
            self.reply(0, len(all_models))

        self._take_bulk(word(body, 0), load)

    def _new_models(self, fw_info: bytes) -> models.Models:
        return models.Models(self._board, fw_info, self._board.options.firmware == "kdp")

    def _choose(self, model_id: int) -> models.Models:
        if self._models is None:
            raise Refusal(kdp.NOT_STARTED)
        if model_id not in self._models.ids:
            raise Refusal(kdp.BAD_PARAMETER)
        self._model_id = model_id
        return self._models

    def _set_picture(self, width: int, height: int, format_word: int) -> None:
        if format_word & _UNSERVED_FORMAT_BITS or not format_word & kdp.RAW_OUTPUT:
            self._board.complain(
                f"format word {format_word:#x}: only raw, unrotated runs are served"
            )
            raise Refusal(kdp.BAD_PARAMETER)
        self._picture = width, height, format_word

    def _infer(self, data: bytes) -> bytes:
        loaded = self._choose(self._model_id)
        if self._picture is None:
            raise Refusal(kdp.NOT_STARTED)
        width, height, format_word = self._picture
        if not format_word & kdp.SKIP_PREPROCESSING:
            how = picture_codes.from_kdp(format_word)
            frame = Frame(data, width, height, how.image_format)
            data = loaded.preprocess(self._model_id, 0, frame, how)
        return raw_output.build(loaded.run(self._model_id, [data]), self._board.chip, 1)

    def _configure_dme(self, body: bytes) -> None:
        self._choose(word(body, 0))
        self._set_picture(word(body, 2), word(body, 3), word(body, 5))
        self.reply(0, self._model_id)

    def _take_dme_image(self, body: bytes) -> None:
        model_id, mode = divmod(word(body, 1), 1 << 16)

        def run(data: bytes) -> None:
            self._dme_result = self._infer(data)
            self._ticket = self._ticket % 0xFFFF + 1
            self.reply(0, mode, self._ticket if mode else len(self._dme_result))

        if mode > 1:
            raise Refusal(kdp.BAD_MODE)
        self._choose(model_id or self._model_id)  # 0 is the one that was configured
        self._take_bulk(word(body, 0), run, kdp.BAD_IMAGE)

    def _poll_dme(self, body: bytes) -> None:
        ticket = word(body, 0) & 0xFFFF
        if ticket != self._ticket or not ticket:
            raise Refusal(kdp.BAD_PARAMETER)
        self.reply(0, 1 << 16 | ticket, len(self._dme_result))

    def _start_isi(self, body: bytes) -> None:
        self._forget()
        stored = models.flashed_record(self._board)
        if stored is None:
            raise Refusal(kdp.NOT_LOADED)
        self._set_picture(word(body, 2) & 0xFFFF, word(body, 2) >> 16, word(body, 3))
        self._models = self._new_models(stored)
        self._models.load_from_flash()
        self._model_id, self._result_limit = self._models.ids[0], word(body, 1)
        self.reply(0, _IMAGE_SLOTS)

    def _configure_isi(self, body: bytes) -> None:
        self._choose(word(body, 0))
        self.reply(0, 0)

    def _take_isi_image(self, body: bytes) -> None:
        def run(data: bytes) -> None:
            result = self._infer(data)
            if len(result) > self._result_limit:
                raise Refusal(kdp.OUT_OF_MEMORY)
            self._isi_results[word(body, 1)] = result
            self.reply(0, _IMAGE_SLOTS - len(self._isi_results), 0)

        self._choose(self._model_id)
        if len(self._isi_results) == _IMAGE_SLOTS:
            raise Refusal(kdp.OUT_OF_MEMORY)
        self._take_bulk(word(body, 0), run, kdp.BAD_IMAGE)

    def _give_isi_result(self, body: bytes) -> None:
        result = self._isi_results.pop(word(body, 0), None)
        if result is None:
            raise Refusal(kdp.BAD_PARAMETER)
        self.reply(0, word(body, 0), len(result))
        self._transport.send(result)
