"""KDP2 firmware on the USB port of a virtual board."""

from collections.abc import Callable
from dataclasses import replace

from firmware_bridge import picture_codes
from firmware_bridge.model_image import without_first_version
from firmware_bridge.virtual import models
from firmware_bridge.virtual.kdp_service import UPDATES, KdpService, Refusal
from firmware_bridge.virtual.machine import Machine, Program
from firmware_bridge.virtual.usb_function import (
    LOG_ENDPOINT,
    MAX_BULK_BYTES,
    Gone,
    Stall,
    UsbFunction,
)
from kneron_mdl import dram_formats
from kneron_mdl.core import kdp, kdp2, raw_output
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import Error
from kneron_mdl.core.kdp import word, words
from kneron_mdl.parser.fw_info import usual_sizes

_BUILD = 118
_COMPANION = 0xB0
_FLASH_SECTOR_BYTES = 4096
_COMMAND_BUFFER_BYTES = 0x2F000  # until the queues exist
_HEADER_BYTES = {kdp2.IMAGE_JOB: kdp2.IMAGE_HEADER_BYTES, kdp2.DATA_JOB: kdp2.DATA_HEADER_BYTES}


def system_info(board: Machine) -> bytes:
    """The answer to SYSTEM_INFO."""
    return words(0, board.options.kn_number) + bytes((0, *board.options.version)) + words(_BUILD)


class Kdp2Function(UsbFunction):
    """With `has_ncpu` false, inference fails until that half of the firmware has been sent."""

    def __init__(self, board: Machine, from_flash: bool, has_ncpu: bool) -> None:
        super().__init__(board, _COMPANION | from_flash)
        self._has_ncpu = has_ncpu
        self._kdp = KdpService(board, self, on_uart=False)
        self._models: models.Models | None = None
        self._queues: tuple[int, int, int, int] | None = None  # count and size, in and out
        self._heap_start, self._heap_tail = find_chip(board.chip).heap_start, board.family.ddr[1]
        self._inputs: list[tuple[bytes, bytes]] = []
        self._commands: dict[int, Callable[[bytes], None]] = {
            kdp2.LOAD_MODEL: self._load_model,
            kdp2.MEMORY_READ: lambda body: self._read(board.memory.read, body),
            kdp2.MEMORY_WRITE: lambda body: self._write(board.memory.write, body, kdp2.CUT_SHORT),
            kdp2.SYSTEM_INFO: lambda body: self.send(system_info(board)),
            kdp2.MODEL_INFO: self._describe_models,
            kdp2.LOAD_FLASHED_MODEL: self._load_flashed_model,
            kdp2.DDR_LAYOUT: self._describe_ddr,
            kdp2.QUEUE_LAYOUT: lambda body: self.send(words(*(self._queues or (0, 0, 0, 0)))),
        }
        if not board.family.boots_by_dfu:
            self._commands[kdp2.LOAD_FIRMWARE] = self._load_firmware
        if board.family.has_flash_commands:
            self._commands |= {
                kdp2.FLASH_READ: lambda body: self._read(self._read_flash, body),
                kdp2.FLASH_WRITE: lambda body: self._write(self._rewrite_flash, body),
            }

        if board.family.logs_on_usb:
            self.endpoints += (LOG_ENDPOINT,)
        if from_flash:
            self.log("virtual KDP2 firmware {}.{}.{} has started".format(*board.options.version))

    def handle(self, transfer: bytes) -> None:
        try:
            if transfer.startswith(kdp.REQUEST_MARK):
                if kdp.parse(transfer.ljust(8, b"\0"))[0] in UPDATES:
                    self._kdp.handle(transfer)
            elif word(transfer, 0) == kdp2.INFERENCE_MAGIC:
                self._take_job(transfer)
            elif word(transfer, 0) == kdp2.COMMAND_MAGIC and word(transfer, 2) in self._commands:
                self._commands[word(transfer, 2)](transfer[12:])
            else:
                self.board.complain(f"unknown USB transfer {transfer[:12].hex(' ')}")
        except Error as error:
            self.board.complain(f"a USB transfer was ignored: {error}")

    def control(
        self, request_type: int, request: int, value: int, index: int, data: bytes
    ) -> bytes:
        if request_type != kdp2.VENDOR_OUT:
            raise Stall
        if request == kdp2.EMPTY_QUEUES:
            if self._queues:  # before that, it does not even end a transfer
                self.clear()
                self._inputs = []
        elif request == kdp2.SET_HEAP_START:
            if value << 16 | index >= self._heap_tail:
                raise Stall
            self._heap_start = value << 16 | index
        elif request == kdp2.ALLOCATE_QUEUES:
            self._allocate(*kdp2.parse_queue_code(value), *kdp2.parse_queue_code(index))
        elif request == kdp2.REBOOT:
            self.board.reset()
            raise Gone
        elif request == kdp2.POWER_DOWN and self.board.family.powers_down:
            self.board.run(Program(self.board))
        elif request != kdp2.ALLOW_DROPPING:  # nothing ever waits here, so nothing is dropped
            raise Stall
        return b""

    def _allocate(self, inputs: int, input_bytes: int, results: int, result_bytes: int) -> None:
        tail = self._heap_tail - inputs * input_bytes - results * result_bytes
        if self._queues or tail <= self._heap_start:
            raise Stall
        if tail < self._model_end():
            self.board.complain("the queues lie over the model, since the heap was not moved")
        self._heap_tail = tail
        self._queues = inputs, input_bytes, results, result_bytes

    def _model_end(self) -> int:
        end = self._models.info.dram_end if self._models else self.board.family.ddr[0]
        return min(end + -end % 16, 0xFFFFFFF0)

    def _describe_ddr(self, body: bytes) -> None:
        self.send(
            words(
                self.board.family.ddr[0],
                self._heap_tail,
                self._model_end(),
                self._queues is not None,
            )
        )

    def _read(self, read: Callable[[int, int], bytes], body: bytes) -> None:
        fits = word(body, 1) <= MAX_BULK_BYTES
        self.send(words(0 if fits else kdp2.OUT_OF_DDR))
        if fits:
            self.send(read(word(body, 0), word(body, 1)))

    def _write(self, write: Callable[[int, bytes], None], body: bytes, short_code: int = 0) -> None:
        def store(data: bytes) -> None:
            write(word(body, 0), data)
            self.send(words(0 if len(data) == word(body, 1) else short_code))

        self.expect(min(word(body, 1), MAX_BULK_BYTES), store)

    def _read_flash(self, address: int, size: int) -> bytes:
        return self.board.flash.read(address, size) if self._moves(size) else bytes(size)

    def _rewrite_flash(self, address: int, data: bytes) -> None:
        if self._moves(len(data), address):
            for offset in range(0, len(data), _FLASH_SECTOR_BYTES):
                self.board.flash.erase(address + offset)
            self.board.flash.program(address, data)

    def _moves(self, size: int, address: int = 0) -> bool:
        """The flash commands report success whatever they do."""
        if size > (self._queues[1] if self._queues else _COMMAND_BUFFER_BYTES):
            self.board.complain(f"a flash command for {size} bytes overran its buffer")
        elif size % 4 or address % _FLASH_SECTOR_BYTES:
            self.board.complain("a flash command was ignored: it needs whole words and sectors")
        else:
            return True
        return False

    def _load_firmware(self, body: bytes) -> None:
        def start(image: bytes) -> None:
            self._has_ncpu |= word(body, 0) == 2

        self.expect(min(word(body, 2), MAX_BULK_BYTES), start)

    def _load_model(self, body: bytes) -> None:
        if loaded := self._take_record(body[8 : 8 + word(body, 1)]):
            self.expect(min(word(body, 0), MAX_BULK_BYTES), loaded.receive)

    def _take_record(self, fw_info: bytes | None) -> models.Models | None:
        """From here on the model counts as loaded, whatever becomes of its weights."""
        self._models = None
        if fw_info and models.is_usable(self.board, fw_info, self._heap_tail):
            kept = without_first_version(fw_info) if self.board.family.zeroes_version else fw_info
            self._models = models.Models(self.board, kept)
        self.send(words(0 if self._models else kdp2.MODEL_NOT_LOADED))
        return self._models

    def _load_flashed_model(self, body: bytes) -> None:
        if self._models and self._models.from_flash:  # even if the flash has changed since
            self.send(words(0))
        elif loaded := self._take_record(models.flashed_record(self.board)):
            loaded.load_from_flash()
        else:
            self.log("no model was found in the flash")

    def _describe_models(self, body: bytes) -> None:
        chip_number = find_chip(self.board.chip).target_id
        if self._models is None:
            self.send(words(kdp2.NO_MODEL_INFO, 0, chip_number))
            return
        setups = self._models.setups()
        size = usual_sizes(len(setups))[0] + 4  # of the checksums, only the first
        self.send(words(0, size, chip_number))
        self.send(self._models.fw_info[:size].ljust(size, b"\xff"))
        self.send(words(0, sum(map(len, setups))))
        for setup in setups:
            self.send(words(0, len(setup)))
            self.send(setup)

    def _take_job(self, transfer: bytes) -> None:
        total, job = word(transfer, 1), word(transfer, 2)
        if self._queues is None or total > self._queues[1]:
            self.board.complain(f"an input of {total} bytes has no buffer; USB now hangs")
            self.receiving = False
            return

        def add(rest: bytes) -> None:
            whole = transfer + rest
            header, data = whole[: _HEADER_BYTES.get(job, 0)], whole[_HEADER_BYTES.get(job, 0) :]
            like_a_command = data.startswith(words(kdp2.COMMAND_MAGIC))
            if len(header) != _HEADER_BYTES.get(job):
                self.send(kdp2.failed_result(job, kdp2.UNKNOWN_JOB))
            elif like_a_command and self.board.family.drops_command_lookalikes:
                self.board.complain("an input that begins like a command was dropped")
            else:
                self._add_input(header, data)

        self.expect(max(total - len(transfer), 0), add, in_parts=True)

    def _add_input(self, header: bytes, data: bytes) -> None:
        self._inputs = [*self._inputs[: word(header, 5)], (header, data)]
        if len(self._inputs) < min(word(header, 4), kdp2.MAX_INPUTS):
            return
        inputs, self._inputs = self._inputs, []
        try:
            self._infer(inputs)
        except Refusal as refusal:
            self.send(kdp2.failed_result(word(header, 2), refusal.args[0]))
        except Error as error:
            self.board.complain(f"the inference failed: {error}")
            self.send(kdp2.failed_result(word(header, 2), kdp2.INFERENCE_FAILED))

    def _infer(self, inputs: list[tuple[bytes, bytes]]) -> None:
        header, loaded = inputs[0][0], self._models
        job, number, model_id = word(header, 2), word(header, 6), word(header, 7)
        if loaded is None or model_id not in loaded.ids:
            raise Refusal(kdp2.NO_SUCH_MODEL)
        if not self._has_ncpu:
            raise Refusal(kdp2.INFERENCE_FAILED)
        tensors = loaded.model(model_id).inputs
        if len(inputs) != len(tensors) or any(word(each, 2) != job for each, _ in inputs):
            raise Refusal(kdp2.WRONG_INPUT_COUNT)
        crops = max(word(header, 14), 1) if job == kdp2.IMAGE_JOB else 1
        if crops > kdp2.MAX_CROPS:
            raise Refusal(kdp2.BAD_CROP)
        for crop in range(crops):
            buffers, records = [data for _, data in inputs], []
            for index, (each, data) in enumerate(inputs if job == kdp2.IMAGE_JOB else ()):
                buffers[index], record = self._preprocess(loaded, index, each, data, crop)
                records.append(record)
            if any(len(data) < t.size for data, t in zip(buffers, tensors, strict=True)):
                raise Refusal(kdp2.WRONG_SIZE)
            raw = raw_output.build(loaded.run(model_id, buffers), self.board.chip, 2)
            result = kdp2.result(
                job, self.product_id, number, raw, tuple(records), crop, crop == crops - 1
            )
            if self._queues and len(result) > self._queues[3]:
                raise Refusal(kdp2.OUT_OF_DDR)
            self.send(result)

    def _preprocess(
        self, loaded: models.Models, index: int, header: bytes, data: bytes, crop: int
    ) -> tuple[bytes, bytes]:
        """The input buffer, and the record that tells the host where its picture went."""
        model_id = word(header, 7)
        width, height, resize, padding, pixels, normalize = (word(header, n) for n in range(8, 14))
        box = [word(header, 15 + 5 * crop + n) for n in range(5)]
        _, _, rows, columns = loaded.model(model_id).inputs[index].shape
        if code := picture_codes.size_refusal(self.board.family, (width, height), (columns, rows)):
            raise Refusal(code)
        status = kdp2.BAD_IMAGE
        try:
            frame = dram_formats.Frame(data, width, height, hex(pixels))
            status = kdp2.CANNOT_PREPROCESS
            how = picture_codes.from_kdp2(resize, padding, normalize)
            status = kdp2.BAD_CROP if word(header, 14) else kdp2.WRONG_SIZE
            how = replace(how, crop=(box[1], box[2], box[3], box[4])) if word(header, 14) else how
            where = dram_formats.geometry(frame, loaded.model(model_id).inputs[index], how)
        except Error as error:
            self.board.complain(f"a picture was refused: {error}")
            raise Refusal(status) from error
        (left, top), resized, size = where.offset, where.resized_size, where.input_size
        margins = top, size[1] - resized[1] - top, left, size[0] - resized[0] - left
        record = words(width, height, *resized, *margins, *size, *box)
        return loaded.preprocess(model_id, index, frame, how), record
