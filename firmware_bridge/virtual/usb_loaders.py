"""What a board shows on USB before it has firmware."""

from collections.abc import Callable

from firmware_bridge.families import DFU_DOWNLOAD, DFU_IN, DFU_LAST_OUT, DFU_OUT, DFU_STATUS
from firmware_bridge.virtual.kdp2_service import system_info
from firmware_bridge.virtual.machine import Machine
from firmware_bridge.virtual.usb_function import MAX_BULK_BYTES, Gone, Stall, UsbFunction
from kneron_mdl.core import kdp2, programmer
from kneron_mdl.core.kdp import word, words

_DFU_APP_IDLE, _DFU_IDLE, _DFU_DOWNLOADING = 0, 2, 5

Start = Callable[[], None]


class FlashLoader(UsbFunction):
    """The loader in a KL520's flash. It takes any SCPU image for the firmware."""

    def __init__(self, board: Machine, start: Start) -> None:
        super().__init__(board, 0x0083)
        self._start = start

    def handle(self, transfer: bytes) -> None:
        fields = transfer.ljust(24, b"\0")
        code = word(fields, 2) if word(fields, 0) == kdp2.COMMAND_MAGIC else None
        if code == kdp2.SYSTEM_INFO:
            self.send(system_info(self.board))
        elif code == kdp2.LOAD_FIRMWARE and word(fields, 3) == 1:
            self.expect(min(word(fields, 5), MAX_BULK_BYTES), lambda image: self.leave(self._start))
        else:
            self.board.complain("the loader takes only SCPU firmware")

    def control(
        self, request_type: int, request: int, value: int, index: int, data: bytes
    ) -> bytes:
        if request == kdp2.REBOOT:
            self.board.reset()
            raise Gone
        if request != kdp2.EMPTY_QUEUES:
            raise Stall
        self.clear()
        return b""


class DfuRom(UsbFunction):
    """The KL720's ROM: a DFU device, which starts its download when the port is reset."""

    endpoints = ()

    def __init__(self, board: Machine, start: Start) -> None:
        super().__init__(board, 0x0101)
        self._start = start
        self._state = _DFU_IDLE
        self._blocks = 0

    def control(
        self, request_type: int, request: int, value: int, index: int, data: bytes
    ) -> bytes:
        if (request_type, request) == (DFU_IN, DFU_STATUS):
            return bytes((0, 0, 0, 0, self._state, 0))
        types = (DFU_OUT,) if data else (DFU_OUT, DFU_LAST_OUT)
        if request_type not in types or request != DFU_DOWNLOAD or value not in (0, self._blocks):
            raise Stall
        if not data and request_type == DFU_OUT:
            self.board.complain("a real ROM is only known to take the last block with type 0x20")
        self._blocks = value + 1
        self._state = _DFU_DOWNLOADING if data else _DFU_APP_IDLE if value else _DFU_IDLE
        return b""

    def port_reset(self) -> None:
        if self._state == _DFU_APP_IDLE:
            self._start()


class RamLoader(UsbFunction):
    """What the KL720's ROM is sent: it writes RAM, and jumps."""

    endpoints = (0x01, 0x82)

    def __init__(self, board: Machine, start: Start) -> None:
        super().__init__(board, 0x00BA)
        self._start = start

    def handle(self, transfer: bytes) -> None:
        head = transfer.ljust(programmer.HEADER_BYTES, b"\0")
        command, address = word(head, 1), word(head, 2)
        data = transfer[programmer.HEADER_BYTES :]
        if transfer != programmer.loader_request(command, address, data):
            self.send(words(programmer.BAD_CRC, 0))
        elif command != programmer.RUN:
            self.board.memory.write(address, data)
            self.send(words(0, len(data)))
        elif any(self.board.memory.read(address, 8)):
            self._start()
        else:
            self.board.complain(f"there is no program at {address:#x}")
