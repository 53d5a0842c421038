"""KDP2 messages, which the firmware of Kneron PLUS 2.1 speaks on USB."""

import struct

from kneron_mdl.core import kdp
from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.core.kdp import word, words

COMMAND_MAGIC = 0xAB67CD13
INFERENCE_MAGIC = 0x11FF22AA
END_MARK = b"\x44\x33\x22\x11"  # follows a write that fills its last packet

LOAD_MODEL = 0xA01
MEMORY_READ = 0xA02
MEMORY_WRITE = 0xA03
SYSTEM_INFO = 0xA04
MODEL_INFO = 0xA05
LOAD_FIRMWARE = 0xA06
LOAD_FLASHED_MODEL = 0xA07
DDR_LAYOUT = 0xA0E
QUEUE_LAYOUT = 0xA13
FLASH_READ = 0xA98
FLASH_WRITE = 0xA99

# Control requests
VENDOR_OUT = 0x40
EMPTY_QUEUES = 0x80
ALLOCATE_QUEUES = 0x82
ALLOW_DROPPING = 0x83
SET_HEAP_START = 0x84
POWER_DOWN = 0xFE
REBOOT = 0xFF

QUEUE_UNIT_BYTES = 10240
MAX_INPUTS = 5
MAX_CROPS = 4

IMAGE_JOB = 10
DATA_JOB = 17
IMAGE_HEADER_BYTES = 140
DATA_HEADER_BYTES = 36
RESULT_HEADER_BYTES = 344
# Positions in the header of a job, and in that of a result
JOB_WORD = 2
NUMBER_WORD = 6
RESULT_NUMBER_WORD = 83

PICTURE_TOO_SMALL = 22
BAD_WIDTH = 23
CUT_SHORT = 31
NO_SUCH_MODEL = 35
UNKNOWN_JOB = 100
INFERENCE_FAILED = 101
OUT_OF_DDR = 102
MODEL_NOT_LOADED = 104
WRONG_SIZE = 107
CANNOT_PREPROCESS = 108
NO_MODEL_INFO = 109
WRONG_INPUT_COUNT = 110
INPUT_TOO_LARGE = 111
BAD_CROP = 112
BAD_IMAGE = 201

_ERRORS = (
    (21, "the model is not valid"),
    (PICTURE_TOO_SMALL, "the picture is narrower or shorter than the model's input"),
    (BAD_WIDTH, "the picture's width does not fill whole words"),
    (CUT_SHORT, "the data does not have the announced size"),
    (NO_SUCH_MODEL, "the model is not loaded"),
    (UNKNOWN_JOB, "unknown job"),
    (INFERENCE_FAILED, "the inference failed"),
    (OUT_OF_DDR, "out of DDR memory"),
    (103, "timeout"),
    (
        MODEL_NOT_LOADED,
        "the model is not loaded, because its record is unusable or it is too large",
    ),
    (105, "no memory for the post-processing's settings"),
    (106, "no room for the post-processing's settings"),
    (WRONG_SIZE, "the image's size does not match the model"),
    (CANNOT_PREPROCESS, "this pre-processing is not supported"),
    (NO_MODEL_INFO, "there is no model"),
    (WRONG_INPUT_COUNT, "wrong number of inputs"),
    (INPUT_TOO_LARGE, "it pre-processes only for inputs up to 1023 x 2047"),
    (BAD_CROP, "bad crop"),
    (122, "it could not send on USB"),
    (123, "it could not receive on USB"),
    (BAD_IMAGE, "bad image"),
    (202, "pre-processing failed"),
)


def command(code: int, arguments: bytes = b"", following_bytes: int = 0) -> bytes:
    """A command. Some count the data that follows in their size."""
    return words(COMMAND_MAGIC, 12 + len(arguments) + following_bytes, code) + arguments


def load_model(fw_info: bytes, models_bytes: int) -> bytes:
    """Announce all_models.bin for DDR."""
    return command(LOAD_MODEL, words(models_bytes, len(fw_info)) + fw_info)


def load_firmware(processor: int, address: int, size: int) -> bytes:
    """Announce an image for the SCPU (1) or the NCPU (2) of a KL520."""
    return command(LOAD_FIRMWARE, words(processor, address, size) + bytes(64), size)


def update_model(info_bytes: int, models_bytes: int, reboot: bool) -> bytes:
    """Announce a model for flash. This is the first generation's command, one word longer."""
    head = kdp.REQUEST_MARK + struct.pack("<HHH", 0, kdp.UPDATE_MODEL, 8)
    return head + words(info_bytes << 16, models_bytes, int(reboot))


def update_firmware(module: int, reboot: bool) -> bytes:
    """Announce firmware for the flash of a KL720: for its SCPU (1) or its NCPU (2)."""
    head = kdp.REQUEST_MARK + struct.pack("<HHH", 0, kdp.UPDATE_FIRMWARE, 4)
    return head + words(module, int(reboot))


def queue_code(count: int, size_bytes: int) -> int:
    """The wValue or wIndex of ALLOCATE_QUEUES for `count` buffers of at least this size."""
    units = (size_bytes + QUEUE_UNIT_BYTES - 1) // QUEUE_UNIT_BYTES
    if not (1 <= units <= 8192 and 1 <= count <= 8):
        raise InputError("the board cannot hold %d buffers of %d bytes" % (count, size_bytes))
    return (units - 1) * 8 + count - 1


def parse_queue_code(code: int) -> "tuple[int, int]":
    """The count and size of the buffers."""
    return code % 8 + 1, (code // 8 + 1) * QUEUE_UNIT_BYTES


def data_job(number: int, model_id: int, size: int, index: int = 0, inputs: int = 1) -> bytes:
    """The header for one input that is already quantised and in the model's layout."""
    total = DATA_HEADER_BYTES + size
    return words(INFERENCE_MAGIC, total, DATA_JOB, 0, inputs, index, number, model_id, size)


def image_job(
    number: int,
    model_id: int,
    size: int,
    settings: "tuple[int, ...]",
    crops: "tuple[tuple[int, int, int, int], ...]" = (),
    index: int = 0,
    inputs: int = 1,
) -> bytes:
    """The header for one picture.

    `settings` are width, height and the codes for resizing, padding, pixel format and
    normalising. A crop is x, y, width and height, and gives a result of its own.
    """
    if len(crops) > MAX_CROPS:
        raise InputError("a request holds at most %d crops, not %d" % (MAX_CROPS, len(crops)))
    total = IMAGE_HEADER_BYTES + size
    header = words(INFERENCE_MAGIC, total, IMAGE_JOB, 0, inputs, index, number, model_id)
    header += words(*settings) + words(len(crops))
    for position, crop in enumerate(crops):
        header += words(position, *crop)
    return header + bytes(IMAGE_HEADER_BYTES - len(header))


def result(
    job: int,
    product_id: int,
    number: int,
    raw_output: bytes,
    records: "tuple[bytes, ...]" = (),
    crop: int = 0,
    last: bool = True,
) -> bytes:
    """A result as the firmware sends it, with a pre-processing record for each picture."""
    total = RESULT_HEADER_BYTES + len(raw_output)
    header = words(INFERENCE_MAGIC, total, job, 0, 0, 0, len(records)) + b"".join(records)
    header += bytes(328 - len(header))
    return header + words(product_id, number, crop, int(last)) + raw_output


def failed_result(job: int, status: int) -> bytes:
    """A result that is only a header."""
    return words(INFERENCE_MAGIC, RESULT_HEADER_BYTES, job, status) + bytes(328)


def parse_result(data: bytes, job: int) -> "tuple[int, int, bytes]":
    """The product id, the request's number and the raw output of a result."""
    if word(data, 0) != INFERENCE_MAGIC:
        raise DeviceError("a result begins with %#x, not %#x" % (word(data, 0), INFERENCE_MAGIC))
    check(word(data, 3), "the inference")
    if word(data, 2) != job:
        raise DeviceError(
            "the board answered job %d with a result of job %d" % (job, word(data, 2))
        )
    return word(data, 82), word(data, RESULT_NUMBER_WORD), data[RESULT_HEADER_BYTES:]


def check(code: int, what: str) -> None:
    """Raise unless the firmware's return code is 0."""
    if code:
        meaning = dict(_ERRORS).get(code, "unknown error")
        raise DeviceError("the board refused %s: %s (%d)" % (what, meaning, code))
