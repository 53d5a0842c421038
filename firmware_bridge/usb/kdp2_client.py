"""The client of KDP2 firmware, as in Kneron PLUS 2.1."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from firmware_bridge.kdp_client import FLASH_WAIT_S, INFERENCE_WAIT_S
from firmware_bridge.model_image import ModelImage, stored_info
from firmware_bridge.usb.boot import load_firmware
from firmware_bridge.usb.link import UsbLink
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core import kdp, kdp2, raw_output
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.flash_maps import INFO_BYTES, MAX_MODELS
from kneron_mdl.core.kdp import word, words

_LOAD_WAIT_S = 60.0
_LAST_LOOK_S = 0.02
_MOST_STALE_RESULTS = 64
_REPLY_BYTES = 64
_MEMORY_PIECE_BYTES = 64 * 1024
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

    def connect(self) -> SystemInfo:
        """Bring the firmware up, or clear what an earlier host left in it."""
        if self.link.device.firmware == "kdp2":
            self.link.drain()
            self.link.control(kdp2.EMPTY_QUEUES)
        else:
            load_firmware(self.link, self._firmware)
        info = self.system_info()
        if info.version[:2] != (2, 1):
            version = ".".join(map(str, info.version))
            warn(f"the firmware is version {version}; only the messages of 2.1 are known")
        return info

    def reboot(self) -> None:
        """Restart the device and connect again."""
        if self.link.device.origin == "usb" and self._firmware is None:
            raise InputError(
                f"{self.link.device.name} must restart to drop its model, and would lose its "
                "firmware; name that with the device option firmware=FOLDER or KNERON_MDL_FIRMWARE"
            )
        with suppress(DeviceError):  # it restarts instead of answering
            self.link.control(kdp2.REBOOT)
        self.link.reconnect()
        self.connect()

    def system_info(self) -> SystemInfo:
        reply = self._command(kdp2.SYSTEM_INFO, b"", "the request for system info")
        build = word(reply, 3)
        return SystemInfo(word(reply, 1), (reply[9], reply[10], reply[11]), build)

    def loaded_info(self) -> bytes | None:
        """The fw_info.bin in use: None without a model, and empty if it cannot be made out."""
        self.link.write(kdp2.command(kdp2.MODEL_INFO, words(1)))
        if word(self.link.read(_REPLY_BYTES), 0):
            return None
        # The order of the transfers that follow is known only for the KL520.
        for transfer in self.link.drain(transfers=3 + 2 * MAX_MODELS):
            if stored_info(transfer.ljust(INFO_BYTES, b"\xff"), self.link.chip):
                return transfer
        return b""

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
        """Have the firmware load the model in its flash. False if there is none."""
        self.link.write(kdp2.command(kdp2.LOAD_FLASHED_MODEL))
        code = word(self.link.read(_REPLY_BYTES, _LOAD_WAIT_S), 0)
        if code == kdp2.OUT_OF_DDR:
            kdp2.check(code, "the model in its flash")
        return not code

    def read_memory(
        self, address: int, size: int, stage: str = "read", progress: Progress = silent
    ) -> bytes:
        """Any number of bytes of DDR."""
        data = bytearray()
        while len(data) < size:
            count = min(size - len(data), _MEMORY_PIECE_BYTES)
            self._command(kdp2.MEMORY_READ, words(address + len(data), count), "to read memory")
            data += self.link.read(count)[:count]
            progress(stage, len(data), size)
        return bytes(data)

    def write_flash(self, image: ModelImage, reboot: bool) -> None:
        """Store a model. The firmware chooses the addresses."""
        self.link.write(kdp2.update_model(len(image.fw_info), len(image.all_models), reboot))
        self._kdp_reply(_LOAD_WAIT_S)
        self.link.write(image.fw_info + image.all_models)
        self._kdp_reply(FLASH_WAIT_S)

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

    def _command(self, code: int, arguments: bytes, what: str) -> bytes:
        self.link.write(kdp2.command(code, arguments))
        reply = self.link.read(_REPLY_BYTES)
        kdp2.check(word(reply, 0), what)
        return reply

    def _kdp_reply(self, wait_s: float) -> None:
        data = self.link.read(_REPLY_BYTES, wait_s)
        reply, _ = kdp.find_reply(data)
        if reply is None:
            raise DeviceError(f"the board answered the model update with {data[:16].hex(' ')}")
        kdp.check(kdp.UPDATE_MODEL, reply[1])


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
