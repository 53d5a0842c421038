"""The client of KDP2 firmware, as in Kneron PLUS 2.1 to 3.1."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from firmware_bridge.kdp_client import FLASH_WAIT_S, INFERENCE_WAIT_S
from firmware_bridge.model_image import ModelImage
from firmware_bridge.usb.boot import load_firmware
from firmware_bridge.usb.link import TRANSFER_WAIT_S, UsbLink
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core import kdp, kdp2, raw_output
from kneron_mdl.core.errors import DeadlineError, DeviceError, InputError
from kneron_mdl.core.flash_maps import INFO_BYTES, MAX_MODELS
from kneron_mdl.core.kdp import word, words

_KNOWN_VERSIONS = ((2, 1), (2, 2))
_FIRST_WAIT_S = 2.0
_LOAD_WAIT_S = 60.0
_LAST_LOOK_S = 0.02
_MOST_STALE_RESULTS = 64
_REPLY_BYTES = 64
_MEMORY_PIECE_BYTES = 64 * 1024
_FLASH_PIECE_BYTES = 8192  # the firmware's buffer may be as small as 10240, and is not checked
_HEAP_BYTES = 15 << 20  # what the firmware keeps for itself
_USUAL_QUEUE_LENGTH = 3
_LARGEST_INPUT_BYTES = 3840 * 2160 * 2 + kdp2.IMAGE_HEADER_BYTES
_RESULT_SLACK_BYTES = 1024

Job = tuple[bytes, bytes]  # a header and its data


@dataclass(frozen=True)
class SystemInfo:
    """The device's serial number and its firmware's version."""

    kn_number: int
    version: tuple[int, int, int]
    build: int


class Kdp2Client:
    """One device. `firmware` is the folder to load it from whenever it runs none."""

    def __init__(self, link: UsbLink, firmware: PathLike | None = None) -> None:
        self.link = link
        self.input_bytes = 0  # of one buffer in each queue, once they exist
        self.input_count = 0
        self._result_bytes = 0
        self._firmware = firmware
        self._number = 0

    @property
    def can_reboot(self) -> bool:
        """Whether firmware would run again afterwards."""
        return self.link.device.origin != "usb" or self._firmware is not None

    def connect(self) -> SystemInfo:
        """Bring the firmware up, or clear what an earlier host left in it."""
        if self.link.device.firmware == "kdp2":
            self.link.drain()
            self.link.control(kdp2.EMPTY_QUEUES)
        else:
            load_firmware(self.link, self._firmware)
        try:
            info = self.system_info(_FIRST_WAIT_S)
        except (DeviceError, DeadlineError):
            # It took the request for data that an earlier host owed.
            self.link.drain(transfers=_MOST_STALE_RESULTS)
            info = self.system_info()
        if info.version[:2] not in _KNOWN_VERSIONS:
            version = ".".join(map(str, info.version))
            warn(f"the firmware is version {version}; only the messages of 2.1 and 2.2 are known")
        return info

    def reboot(self) -> None:
        """Restart the device and connect again."""
        if not self.can_reboot:
            raise InputError(
                f"{self.link.device.name} must restart to drop its model, and would lose its "
                "firmware; name that with the device option firmware=FOLDER or KNERON_MDL_FIRMWARE"
            )
        with suppress(DeviceError):  # it restarts instead of answering
            self.link.control(kdp2.REBOOT)
        self.link.reconnect()
        self.connect()

    def system_info(self, wait_s: float = TRANSFER_WAIT_S) -> SystemInfo:
        """Ask the device who it is."""
        reply = self._command(kdp2.SYSTEM_INFO, b"", "the request for system info", wait_s)
        build = word(reply, 3)
        return SystemInfo(word(reply, 1), (reply[9], reply[10], reply[11]), build)

    def loaded_info(self) -> bytes | None:
        """The start of the fw_info.bin in use, or None. The weights may never have arrived."""
        link = self.link
        link.write(kdp2.command(kdp2.MODEL_INFO, words(1)))
        if word(link.read(_REPLY_BYTES), 0):
            return None
        fw_info = link.read(INFO_BYTES)
        what = "to describe its models"
        kdp2.check(word(link.read(_REPLY_BYTES), 0), what)
        for _ in range(min(word(fw_info, 0), MAX_MODELS)):  # each setup.bin follows unasked
            head = link.read(_REPLY_BYTES)
            kdp2.check(word(head, 0), what)
            link.read(min(word(head, 1), _LARGEST_INPUT_BYTES))
        return fw_info

    def drop_model(self) -> None:
        """Reboot if a model is loaded; nothing else unloads one."""
        if self.loaded_info() is not None:
            self.reboot()

    def send_model(self, image: ModelImage) -> None:
        """Load models into DDR."""
        self.link.write(kdp2.load_model(image.fw_info, len(image.all_models)))
        kdp2.check(word(self.link.read(_REPLY_BYTES), 0), "the model")
        self.link.write(image.all_models)

    def load_flashed_model(self) -> bool:
        """Have the firmware load the model in its flash. False if there is none that it takes."""
        self.link.write(kdp2.command(kdp2.LOAD_FLASHED_MODEL))
        return not word(self.link.read(_REPLY_BYTES, _LOAD_WAIT_S), 0)

    def read_memory(
        self, address: int, size: int, stage: str = "read", progress: Progress = silent
    ) -> bytes:
        """Any number of bytes of DDR."""
        data = bytearray()
        while len(data) < size:
            count = min(size - len(data), _MEMORY_PIECE_BYTES)
            self._command(kdp2.MEMORY_READ, words(address + len(data), count), "to read memory")
            data += self._read_exactly(count)
            progress(stage, len(data), size)
        return bytes(data)

    def read_flash(self, address: int, size: int) -> bytes:
        """Any bytes of a KL520's flash."""
        first, data = address - address % 4, bytearray()  # it moves only whole words
        while first + len(data) < address + size:
            count = min(address + size - first - len(data), _FLASH_PIECE_BYTES)
            count += -count % 4
            self._command(kdp2.FLASH_READ, words(first + len(data), count), "to read its flash")
            data += self._read_exactly(count)
        return bytes(data[address - first :][:size])

    def write_flash_at(self, address: int, data: bytes) -> None:
        """Erase and write a KL520's flash from the start of a sector. Nothing is read back."""
        for offset in range(0, len(data), _FLASH_PIECE_BYTES):
            piece = data[offset : offset + _FLASH_PIECE_BYTES]
            piece += b"\xff" * (-len(piece) % 4)
            self.link.write(kdp2.command(kdp2.FLASH_WRITE, words(address + offset, len(piece))))
            self.link.write(piece)
            kdp2.check(word(self.link.read(_REPLY_BYTES), 0), "to write its flash")

    def update_firmware(self, module: int, image: bytes) -> None:
        """Have a KL720 store firmware for its SCPU (1) or its NCPU (2), and restart."""
        self.link.write(kdp2.update_firmware(module, reboot=True))
        self._kdp_reply(kdp.UPDATE_FIRMWARE, _LOAD_WAIT_S)
        self.link.write(image)
        self._kdp_reply(kdp.UPDATE_FIRMWARE, _LOAD_WAIT_S)

    def write_flash(self, image: ModelImage, reboot: bool) -> None:
        """Store a model. The firmware chooses the addresses."""
        self.link.write(kdp2.update_model(len(image.fw_info), len(image.all_models), reboot))
        self._kdp_reply(kdp.UPDATE_MODEL, _LOAD_WAIT_S)
        self.link.write(image.fw_info + image.all_models)
        self._kdp_reply(kdp.UPDATE_MODEL, FLASH_WAIT_S)

    def prepare_queues(self, inputs: int, input_bytes: int, output_bytes: int, nodes: int) -> None:
        """Allocate the queues, which can be done once after each boot, or learn their sizes."""
        self.link.write(kdp2.command(kdp2.DDR_LAYOUT))
        layout = self.link.read(_REPLY_BYTES)
        if word(layout, 3):
            self.link.write(kdp2.command(kdp2.QUEUE_LAYOUT))
            queues = self.link.read(_REPLY_BYTES)
            self.input_count, self.input_bytes = word(queues, 0), word(queues, 1)
            self._result_bytes = word(queues, 3)
            return
        model_end = word(layout, 2)
        headers = kdp2.RESULT_HEADER_BYTES + raw_output.table_bytes(self.link.chip, 2, nodes)
        input_code, result_code = _plan_queues(
            word(layout, 1) - model_end - _HEAP_BYTES,
            inputs,
            input_bytes + kdp2.DATA_HEADER_BYTES,
            output_bytes + headers + _RESULT_SLACK_BYTES,
        )
        self.link.control(kdp2.SET_HEAP_START, model_end >> 16, model_end & 0xFFFF)
        self.link.control(kdp2.ALLOCATE_QUEUES, input_code, result_code)
        self.input_count, self.input_bytes = kdp2.parse_queue_code(input_code)
        self._result_bytes = kdp2.parse_queue_code(result_code)[1]

    def next_number(self) -> int:
        """A number by which to know a request's result."""
        self._number = (self._number + 1) & 0xFFFFFFFF
        return self._number

    def why_refused(self, jobs: Sequence[Job]) -> str | None:
        """Why the firmware would hang on these inputs or drop them."""
        if len(jobs) > min(self.input_count, kdp2.MAX_INPUTS):
            return f"the board has no room for {len(jobs)} inputs"
        for header, data in jobs:
            if len(header) + len(data) > self.input_bytes:
                return (
                    f"an input of {len(data)} bytes exceeds the board's buffers of "
                    f"{self.input_bytes}; restart the board to have them allocated anew"
                )
            like_a_command = data.startswith(words(kdp2.COMMAND_MAGIC))
            if like_a_command and self.link.family.drops_command_lookalikes:
                return "the input begins 13 CD 67 AB, which the firmware takes for a command"
        return None

    def infer(self, jobs: Sequence[Job], wait_s: float = INFERENCE_WAIT_S) -> list[raw_output.Node]:
        """Send one job for each input, all with the same number, and return the outputs."""
        if problem := self.why_refused(jobs):
            raise InputError(problem)
        end = time.monotonic() + wait_s
        for header, data in jobs:
            self.link.write(header)
            self.link.write(data)
        job, wanted = word(jobs[0][0], kdp2.JOB_WORD), word(jobs[0][0], kdp2.NUMBER_WORD)
        for _ in range(_MOST_STALE_RESULTS):
            result = self.link.read(self._result_bytes, max(end - time.monotonic(), _LAST_LOOK_S))
            # A result for another number is that of a request which was given up.
            failed = len(result) <= kdp2.RESULT_HEADER_BYTES
            if failed or word(result, kdp2.RESULT_NUMBER_WORD) == wanted:
                _, _, raw = kdp2.parse_result(result, job)
                return raw_output.parse(raw, self.link.chip, 2)
        raise DeviceError(f"{self.link.device.name} sends only results of other requests")

    def _read_exactly(self, size: int) -> bytes:
        data = self.link.read(size)
        if len(data) != size:
            raise DeviceError(
                f"{self.link.device.name} sent {len(data)} bytes where {size} were due"
            )
        return data

    def _command(
        self, code: int, arguments: bytes, what: str, wait_s: float = TRANSFER_WAIT_S
    ) -> bytes:
        self.link.write(kdp2.command(code, arguments))
        reply = self.link.read(_REPLY_BYTES, wait_s)
        kdp2.check(word(reply, 0), what)
        return reply

    def _kdp_reply(self, command: int, wait_s: float) -> None:
        data = self.link.read(_REPLY_BYTES, wait_s)
        reply, _ = kdp.find_reply(data)
        if reply is None:
            raise DeviceError(f"the board answered the update with {data[:16].hex(' ')}")
        kdp.check(command, reply[1])


def _plan_queues(room: int, inputs: int, input_bytes: int, result_bytes: int) -> tuple[int, int]:
    """The codes of both queues. Input buffers take the spare room, so that large pictures fit."""
    unit = kdp2.QUEUE_UNIT_BYTES
    for length in range(_USUAL_QUEUE_LENGTH, 0, -1):
        result_code = kdp2.queue_code(length, result_bytes)
        count = max(length, inputs)
        spare = room - length * kdp2.parse_queue_code(result_code)[1]
        size = min(spare // count // unit * unit, max(_LARGEST_INPUT_BYTES, input_bytes))
        if size >= input_bytes:
            return kdp2.queue_code(count, size), result_code
    raise DeviceError(
        f"the model leaves {max(room, 0)} bytes of DDR, too few for its inputs and results"
    )
