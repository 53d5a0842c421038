"""USB transactions with a virtual board as messages, so that they can cross a socket."""

import struct
from enum import IntEnum

from firmware_bridge.virtual.board import VirtualBoard
from firmware_bridge.virtual.faults import PowerCut
from firmware_bridge.virtual.machine import Machine
from firmware_bridge.virtual.usb_function import (
    LOG_ENDPOINT,
    MAX_BULK_BYTES,
    Gone,
    Stall,
    UsbFunction,
)

MARK = b"KVU1"  # the digit is the version of these messages
# Mark, operation or status, the board's start that is meant, an argument, the payload's length.
HEADER = struct.Struct("<4sIIII")
IDENTITY = struct.Struct("<HHHI")  # product id, release, packet size, KN number; then endpoints
SETUP = struct.Struct("<BBHHH")
MAX_PAYLOAD_BYTES = MAX_BULK_BYTES


class Operation(IntEnum):
    """What the host asks for."""

    DESCRIBE = 0
    WRITE = 1  # the argument is the endpoint
    READ = 2  # the argument is the endpoint, the payload the buffer's size
    CONTROL = 3  # the payload is the setup packet and any data
    RESET = 4


class Status(IntEnum):
    """How the board took it."""

    DONE = 0
    NOT_READY = 1
    STALLED = 2
    GONE = 3


def message(code: int, start: int, argument: int = 0, payload: bytes = b"") -> bytes:
    """A request or its answer."""
    return HEADER.pack(MARK, code, start, argument, len(payload)) + payload


def answer(board: VirtualBoard, request: bytes) -> bytes:
    """Carry out one whole request."""
    _, operation, start, endpoint, _ = HEADER.unpack_from(request)
    usb = board.usb
    stale = operation != Operation.DESCRIBE and start != board.starts
    if usb is None or stale or board.injector.unplugged:
        return message(Status.GONE, board.starts)
    try:
        payload = _transact(usb, operation, endpoint, request[HEADER.size :])
    except (Stall, struct.error):
        return message(Status.STALLED, board.starts)
    except Gone:
        return message(Status.GONE, board.starts)
    except PowerCut:
        board.lose_power()
        return message(Status.GONE, board.starts)
    status = Status.NOT_READY if payload is None else Status.DONE
    return message(status, board.starts, 0, payload or b"")


def _transact(usb: UsbFunction, operation: int, endpoint: int, payload: bytes) -> bytes | None:
    board = usb.board
    if operation == Operation.DESCRIBE:
        identity = usb.product_id, usb.release, usb.packet_bytes, board.options.kn_number
        return IDENTITY.pack(*identity) + bytes(usb.endpoints)
    if board.injector.silent:
        return None
    if operation == Operation.RESET:
        usb.port_reset()
        return b""
    if operation == Operation.CONTROL:
        request_type, request, value, index, length = SETUP.unpack_from(payload)
        return usb.control(request_type, request, value, index, payload[SETUP.size :])[:length]
    if endpoint not in usb.endpoints or bool(endpoint & 0x80) != (operation == Operation.READ):
        raise Stall
    if endpoint == LOG_ENDPOINT:
        return usb.read_log()
    if operation == Operation.READ:
        data = usb.read(struct.unpack("<I", payload)[0])
        return data if data is not None and _carried(board, data) == len(data) else None
    if not usb.receiving:
        return None
    carried = _carried(board, payload)
    if carried == len(payload):
        usb.write(payload)
        return b""
    if whole_packets := carried - carried % usb.packet_bytes:
        usb.write(payload[:whole_packets])
    return None


def _carried(board: Machine, data: bytes) -> int:
    carried, powerless = board.carry(data)
    if powerless:
        raise PowerCut
    return len(carried)
