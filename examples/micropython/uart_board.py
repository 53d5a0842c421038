"""Run a model from a microcontroller on a KL520 or KL720 that has no firmware.

    import uart_board
    uart_board.main("model.nef", "input.bin", "kl520.bin")

The board is strapped for UART boot; press its reset once this waits. The stub's image is in
firmware_bridge/stub. The input is in the model's DRAM layout (`kneron-mdl convert`). Neither it nor
the model has to fit the heap. This has met only the virtual board.
"""

from machine import UART

from kneron_mdl.core import boot_rom, elements, open_stub, storage
from kneron_mdl.core.clock import elapsed_ms, now_ms
from kneron_mdl.core.container import Container
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.line import ROM_BAUD, Deadline
from kneron_mdl.core.scheduler import Scheduler
from kneron_mdl.core.stub_npu import StubNpu, load_stored

UART_ID = 1
RESET_WAIT_S = 20
FRAME_BYTES = 1024
# The menu's last entry, which is XMODEM and also tells the chips apart; then the stub's address.
BOARDS = {"KL520": (b"2", 0x10100000), "KL720": (b"4", 0x1FFE0000)}


class UartLink:
    name = "the UART"

    def __init__(self) -> None:
        self.uart = UART(UART_ID, baudrate=ROM_BAUD, rxbuf=2 * FRAME_BYTES, timeout=1)
        self.start_ms = now_ms()

    def write(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += self.uart.write(memoryview(data)[done:]) or 0

    def poll(self, seconds: float, expected: int = 1) -> bytes:
        deadline = Deadline(self, seconds)
        while True:
            data = self.uart.read(min(max(expected, 1), FRAME_BYTES))
            if data or deadline.passed:
                return data or b""

    def set_baud(self, baud: int) -> None:
        self.uart.init(baudrate=baud, timeout=1)

    def now(self) -> float:
        return elapsed_ms(now_ms(), self.start_ms) / 1000


def await_menu(link: UartLink, last_entry: bytes) -> None:
    heard, deadline = b"", Deadline(link, RESET_WAIT_S)
    while not heard.endswith(b"]:"):
        if deadline.passed:
            raise DeviceError("no boot menu came; check the strap, and press reset")
        heard = heard[-2:] + link.poll(deadline.left)
    if heard[:1] != last_entry:  # one address means different things on each chip
        raise DeviceError("the board has another chip than the stub is for")


def main(model_path: str, input_path: str, stub_path: str) -> None:
    with open(stub_path, "rb") as file:
        image = file.read()
    chip, baud = open_stub.describe_image(image)
    last_entry, address = BOARDS[chip]
    link = UartLink()
    await_menu(link, last_entry)
    boot_rom.choose_xmodem(link, last_entry + b"\r")
    boot_rom.send_xmodem(link, image)
    stub = open_stub.OpenStub(link, address, FRAME_BYTES)
    stub.baud = baud
    stub.greet()

    name = chip.lower() + "_registers"
    npu = StubNpu(stub, getattr(__import__("kneron_mdl.core." + name).core, name))
    with open(model_path, "rb") as model, open(input_path, "rb") as data:
        container = Container(model)
        container.verify()
        program = load_stored(npu, container)
        scheduler = Scheduler(npu, buffers=1)
        scheduler.add_model("model", program)
        outputs = scheduler.run(scheduler.submit("model", [storage.view(data)]))
        for number, score in elements.top_k(elements.values(outputs[0], program.outputs[0]), 3):
            print("class %d: %.4f" % (number, score))
