"""The firmware that a virtual board boots. It is built in, so the flash needs to hold none."""

from typing import TYPE_CHECKING

from firmware_bridge.virtual.kdp2_service import Kdp2Function
from firmware_bridge.virtual.kdp_service import TRANSFER_FAILED, KdpService
from firmware_bridge.virtual.program import FramedBySilence, Program
from firmware_bridge.virtual.text_firmware import TextFirmware
from firmware_bridge.virtual.usb_function import BulkData, Then, UsbFunction
from firmware_bridge.virtual.usb_loaders import Kl520Loader, Kl720Loader, Kl720Rom
from kneron_mdl.core import kdp

if TYPE_CHECKING:
    from firmware_bridge.virtual.board import VirtualBoard

_BULK_WAIT_S = 2.0


class Firmware(FramedBySilence):
    """Answers KDP on the UART as well as its USB protocol, which no stock firmware does."""

    baud = kdp.BAUD

    def __init__(self, board: "VirtualBoard", usb: UsbFunction) -> None:
        super().__init__(board)
        self.usb = usb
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
            self._service.reply(TRANSFER_FAILED, 0)

    def send(self, transfer: bytes) -> None:
        self.board.send(transfer)

    def expect(self, size: int, then: Then) -> None:
        self._bulk = BulkData(size, then)
        self.board.wake_after(_BULK_WAIT_S)

    def reboot(self) -> None:
        self.board.reset()


class _KdpFunction(UsbFunction):
    def __init__(self, board: "VirtualBoard") -> None:
        super().__init__(board, 0x0001, first_generation=True)
        self._service = KdpService(board, self, on_uart=False)

    def handle(self, transfer: bytes) -> None:
        self._service.handle(transfer)


def boot_program(board: "VirtualBoard", source: str) -> Program:
    """What runs after booting from "flash", "ram" or "usb"."""
    if source == "usb":
        return _usb_boot(board)
    if board.options.firmware == "uart-out":
        return TextFirmware(board)
    if board.options.firmware == "kdp":
        return Firmware(board, _KdpFunction(board))
    return Firmware(board, Kdp2Function(board, from_flash=source == "flash", has_ncpu=True))


def _usb_boot(board: "VirtualBoard") -> Program:
    def start_firmware() -> None:
        # The KL520 gets its NCPU image from the SCPU firmware, the KL720 from the loader.
        board.run(Firmware(board, Kdp2Function(board, False, has_ncpu=board.chip == "KL720")))

    def start_loader() -> None:
        board.run(_with_usb(board, Kl720Loader(board, start_firmware)))

    if board.chip == "KL520":
        return _with_usb(board, Kl520Loader(board, start_firmware))
    return _with_usb(board, Kl720Rom(board, start_loader))


def _with_usb(board: "VirtualBoard", usb: UsbFunction) -> Program:
    program = Program(board)
    program.usb = usb
    return program
