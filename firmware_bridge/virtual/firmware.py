"""The firmware that a virtual board boots. It is built in, so the flash needs to hold none."""

from firmware_bridge.virtual.kdp_service import KdpService
from firmware_bridge.virtual.machine import FramedBySilence, Machine
from firmware_bridge.virtual.usb_function import BulkData, Then, UsbFunction
from kneron_mdl.core import kdp

_BULK_WAIT_S = 2.0


class Firmware(FramedBySilence):
    """Answers KDP on the UART as well as its USB protocol, which no stock firmware does."""

    baud = kdp.BAUD

    def __init__(self, board: Machine) -> None:
        super().__init__(board)
        self._service = KdpService(board, self, on_uart=True)
        self._bulk: BulkData | None = None

    def announced_size(self, head: bytes) -> int:
        return kdp.request_size(head)

    def handle(self, frame: bytes) -> None:
        self._service.handle(frame)

    def receive(self, data: bytes) -> None:
        bulk = self._bulk
        if bulk is None:
            super().receive(data)
            return
        bulk.data += data[: bulk.missing]
        self.board.wake_after(_BULK_WAIT_S)
        if not bulk.missing:
            self._bulk = None
            bulk.then(bytes(bulk.data))
        elif len(bulk.data) % kdp.UART_PIECE_BYTES == 0:
            self.send(kdp.ready(on_uart=True))

    def wake(self) -> None:
        if self._bulk is None:
            super().wake()
        else:
            self._bulk = None
            self._service.reply(kdp.TRANSFER_FAILED, 0)

    def send(self, transfer: bytes) -> None:
        self.board.send(transfer)

    def expect(self, size: int, then: Then) -> None:
        self._bulk = BulkData(size, then)
        self.board.wake_after(_BULK_WAIT_S)

    def reboot(self) -> None:
        self.board.reset()


class KdpFunction(UsbFunction):
    """First-generation firmware on USB."""

    def __init__(self, board: Machine) -> None:
        super().__init__(board, 0x0001, first_generation=True)
        self._service = KdpService(board, self, on_uart=False)

    def handle(self, transfer: bytes) -> None:
        self._service.handle(transfer)
