"""A pyusb backend that shows a virtual board, in this process or behind a loopback port."""

import errno
import socket
import struct
import threading
import time
from array import array
from functools import partial
from types import SimpleNamespace
from typing import Any

from firmware_bridge.families import VENDOR_ID
from firmware_bridge.virtual import usb_wire
from firmware_bridge.virtual.board import VirtualBoard
from firmware_bridge.virtual.ports import LOOPBACK
from firmware_bridge.virtual.usb_function import LOG_ENDPOINT
from firmware_bridge.virtual.usb_wire import HEADER, IDENTITY, SETUP, Operation, Status
from kneron_mdl._support.extras import require

require("usb", "usb")
from usb.backend import IBackend  # noqa: E402
from usb.core import USBError, USBTimeoutError  # noqa: E402

_CONNECT_WAIT_S = 5.0
_ANSWER_WAIT_S = 60.0  # the board computes before it confirms the last transfer of an input
_POLL_S = 0.005
_GET_DESCRIPTOR = (0x80, 6)
_ENGLISH = b"\x09\x04"


class _Descriptor(SimpleNamespace):
    def __getattr__(self, field: str) -> Any:
        return [] if field == "extra_descriptors" else 0  # what is not stated


class _SocketWire:
    def __init__(self, port: int) -> None:
        self._port = port
        self._socket: socket.socket | None = None

    def __call__(self, request: bytes) -> bytes:
        try:
            if self._socket is None:
                self._socket = socket.create_connection((LOOPBACK, self._port), _CONNECT_WAIT_S)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            describing = HEADER.unpack_from(request)[1] == Operation.DESCRIBE
            self._socket.settimeout(_CONNECT_WAIT_S if describing else _ANSWER_WAIT_S)
            self._socket.sendall(request)
            header = _receive(self._socket, HEADER.size)
            mark, *_, size = HEADER.unpack(header)
            if mark != usb_wire.MARK or size > usb_wire.MAX_PAYLOAD_BYTES:
                raise ConnectionError("something else answers there")
            return header + _receive(self._socket, size)
        except OSError as error:
            self.close()
            problem = f"no virtual board on port {self._port} ({error.strerror or error})"
            raise USBError(problem, errno=errno.EIO) from error
        except KeyboardInterrupt:
            self.close()  # half a message may be under way
            raise

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(min(size - len(data), 1 << 20))
        if not piece:
            raise ConnectionError("it closed the connection")
        data += piece
    return bytes(data)


class VirtualUsbBackend(IBackend):
    """Pass it as `backend=` to `usb.core.find`. `board` is a `VirtualBoard` or its USB port."""

    restart_s = 0.0

    def __init__(self, board: VirtualBoard | int) -> None:
        self._wire = (
            _SocketWire(board) if isinstance(board, int) else partial(usb_wire.answer, board)
        )
        self._lock = threading.Lock()

    def _finalize_object(self) -> None:
        if isinstance(self._wire, _SocketWire):
            self._wire.close()

    def _exchange(self, request: bytes) -> tuple[int, int, bytes]:
        with self._lock:
            reply = self._wire(request)
        _, status, start, _, _ = HEADER.unpack_from(reply)
        return status, start, reply[HEADER.size :]

    def _transact(
        self, device: Any, operation: Operation, endpoint: int, payload: bytes, timeout_ms: int
    ) -> bytes:
        request = usb_wire.message(operation, device.start, endpoint, payload)
        end = time.monotonic() + timeout_ms / 1000
        while True:
            status, _, data = self._exchange(request)
            if status == Status.DONE:
                return data
            if status == Status.STALLED:
                raise USBError("Pipe error", errno=errno.EPIPE)
            if status == Status.GONE:
                raise USBError("No such device", errno=errno.ENODEV)
            # A board in this process only ever acts when it is spoken to.
            if not isinstance(self._wire, _SocketWire) or (timeout_ms and time.monotonic() >= end):
                raise USBTimeoutError("Operation timed out", errno=errno.ETIMEDOUT)
            time.sleep(_POLL_S)

    def enumerate_devices(self) -> list[Any]:
        status, start, data = self._exchange(usb_wire.message(Operation.DESCRIBE, 0))
        if status != Status.DONE:
            return []
        product_id, release, packet_bytes, kn_number = IDENTITY.unpack_from(data)
        device = SimpleNamespace(
            start=start,
            product_id=product_id,
            release=release,
            packet_bytes=packet_bytes,
            strings={1: "Kneron", 2: "Virtual board", 3: f"{kn_number:08X}"},
            endpoints=data[IDENTITY.size :],
        )
        return [device]

    def get_parent(self, dev: Any) -> None:
        return None

    def get_device_descriptor(self, dev: Any) -> Any:
        super_speed = dev.packet_bytes > 512
        return _Descriptor(
            bLength=18,
            bDescriptorType=1,
            bcdUSB=0x300 if super_speed else 0x200,
            bMaxPacketSize0=64,
            idVendor=VENDOR_ID,
            idProduct=dev.product_id,
            bcdDevice=dev.release,
            iManufacturer=1,
            iProduct=2,
            iSerialNumber=3,
            bNumConfigurations=1,
            address=dev.start % 127 + 1,
            port_number=1,
            port_numbers=(1,),
            speed=4 if super_speed else 3,
        )

    def get_configuration_descriptor(self, dev: Any, config: int) -> Any:
        if config:
            raise IndexError(config)
        return _Descriptor(
            bLength=9,
            bDescriptorType=2,
            wTotalLength=18 + 7 * len(dev.endpoints),
            bNumInterfaces=1,
            bConfigurationValue=1,
            bmAttributes=0x80,
            bMaxPower=250,
        )

    def get_interface_descriptor(self, dev: Any, intf: int, alt: int, config: int) -> Any:
        if intf or alt or config:
            raise IndexError(intf)
        return _Descriptor(
            bLength=9,
            bDescriptorType=4,
            bNumEndpoints=len(dev.endpoints),
            bInterfaceClass=0xFF if dev.endpoints else 0xFE,
        )

    def get_endpoint_descriptor(self, dev: Any, ep: int, intf: int, alt: int, config: int) -> Any:
        return _Descriptor(
            bLength=7,
            bDescriptorType=5,
            bEndpointAddress=dev.endpoints[ep],
            bmAttributes=3 if dev.endpoints[ep] == LOG_ENDPOINT else 2,
            wMaxPacketSize=dev.packet_bytes,
        )

    def open_device(self, dev: Any) -> Any:
        return dev

    def get_configuration(self, dev_handle: Any) -> int:
        return 1

    def is_kernel_driver_active(self, dev_handle: Any, intf: int) -> bool:
        return False

    def _nothing_to_do(self, *_: Any) -> None:
        pass

    close_device = set_configuration = set_interface_altsetting = _nothing_to_do
    claim_interface = release_interface = clear_halt = _nothing_to_do

    def reset_device(self, dev_handle: Any) -> None:
        self._transact(dev_handle, Operation.RESET, 0, b"", 1000)

    def bulk_write(self, dev_handle: Any, ep: int, intf: int, data: Any, timeout: int) -> int:
        self._transact(dev_handle, Operation.WRITE, ep, bytes(data), timeout)
        return len(data)

    def bulk_read(self, dev_handle: Any, ep: int, intf: int, buff: Any, timeout: int) -> int:
        size = struct.pack("<I", len(buff))
        return _fill(buff, self._transact(dev_handle, Operation.READ, ep, size, timeout))

    intr_read = bulk_read

    def ctrl_transfer(
        self,
        dev_handle: Any,
        request_type: int,
        request: int,
        value: int,
        index: int,
        data: Any,
        timeout: int,
    ) -> int:
        if (request_type, request) == _GET_DESCRIPTOR and value >> 8 == 3:
            text = dev_handle.strings.get(value & 0xFF, "").encode("utf-16-le") or _ENGLISH
            return _fill(data, bytes((len(text) + 2, 3)) + text)
        incoming = request_type & 0x80
        payload = SETUP.pack(request_type, request, value, index, len(data))
        payload += b"" if incoming else bytes(data)
        reply = self._transact(dev_handle, Operation.CONTROL, 0, payload, timeout)
        return _fill(data, reply) if incoming else len(data)


def _fill(buffer: Any, data: bytes) -> int:
    data = data[: len(buffer)]
    buffer[: len(data)] = array("B", data)
    return len(data)
