import pytest
import serial
import xmodem as xmodem_package

from firmware_bridge.kdp_client import KdpClient
from firmware_bridge.model_image import ModelImage
from firmware_bridge.uart import rom
from firmware_bridge.uart.kdp_channel import UartChannel
from firmware_bridge.virtual import BoardServer, DirectLink
from kneron_mdl.core import kdp, programmer
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.kdp import word, words
from kneron_mdl.core.line import drain
from kneron_mdl.core.stub_client import Programmer
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    booted,
    runnable,
)


@pytest.mark.parametrize("mode", ["xmodem", "xmodem1k"])
def test_the_virtual_rom_receives_from_the_xmodem_package(mode, tmp_path):
    (tmp_path / "stub").write_bytes(bench.stub("KL720", 128 * 300))
    server = BoardServer(bench.board("kl720-nand"))
    with server, serial.Serial(server.port_name, 115200, timeout=5) as port:
        assert port.read_until(b"]: ").endswith(b"[1-4]: ")
        port.write(b"4\r")
        assert port.read_until(b"C").endswith(b"C")
        port.reset_input_buffer()
        modem = xmodem_package.XMODEM(
            lambda size, timeout=1: port.read(size),
            lambda data, timeout=1: port.write(data),
            mode,
        )
        with (tmp_path / "stub").open("rb") as file:
            assert modem.send(file, retry=3)
        port.baudrate = 921600
        port.write(programmer.request(programmer.NO_OP))
        assert port.read(16) == programmer.reply(programmer.ACK)


def stub_link(map_name, **options):
    board = bench.board(map_name, **options)
    link = DirectLink(board)
    rom.start_program(link, board.chip, bench.stub(board.chip))
    client = Programmer(link, 0x600000)
    client.greet()
    return board, link, client


def test_the_virtual_stub_ends_a_frame_by_silence():
    _, link, _ = stub_link("kl720-nand")
    frame, refusal = programmer.request(programmer.NO_OP), programmer.reply(programmer.BAD_CRC)
    for piece in (frame[:9], frame[9:]):
        link.write(piece)
        assert drain(link, 0.05) == refusal
    link.write(frame)
    link.write(frame)
    assert drain(link, 0.05) == refusal


@pytest.mark.parametrize(("map_name", "unit"), [("kl720-nand", 0x20000), ("kl720-nor", 0x1000)])
def test_virtual_flash_only_clears_bits_and_erases_whole_units(map_name, unit):
    board, _, client = stub_link(map_name)
    for address in (0x600000, 0x600000 + unit - 2048, 0x600000 + unit):
        client.write(address, b"\xf0\x0f")
    assert not board.complaints
    client.write(0x600000, b"\x3c\x3c")
    assert client.read(0x600000, 3) == b"\x30\x0c\xff"
    assert list(board.complaints) == ["the write at 0x600000 needs an erase first"]
    client.erase(0x600001)
    assert board.flash.read(0x600000, unit + 2) == b"\xff" * unit + b"\xf0\x0f"


def test_a_host_that_keeps_the_old_baud_rate_is_not_understood():
    _, link, _ = stub_link("kl520")
    link.set_baud(115200)
    link.write(programmer.request(programmer.NO_OP))
    assert programmer.REPLY_MARK not in drain(link, 0.5)


def test_the_virtual_firmware_has_the_memory_and_polling_commands():
    link = DirectLink(booted("kl520"))
    link.set_baud(kdp.BAUD)
    client, data = KdpClient(UartChannel(link), "KL520"), bench.stand_in("ram", 5000)
    assert client.exchange(kdp.MEMORY_WRITE_BULK, words(0x60000FF0, 5000), data) == words(0, 5000)
    client.exchange(kdp.MEMORY_CLEAR, words(0x60000FF4, 16))
    assert (
        client.exchange(kdp.MEMORY_READ, words(0x60000FF0, 24))[8:]
        == data[:4] + bytes(16) + data[20:24]
    )
    assert client.exchange(kdp.ECHO, words(0, 4) + b"ping")[8:] == b"ping"
    assert client.exchange(0x7777) == words(kdp.UNKNOWN_COMMAND, 0)
    assert client.exchange(kdp.RESET, words(1, 1)) == words(2, 0)
    with pytest.raises(DeviceError, match="no start command yet"):
        client.dme_infer(7, bytes(1024))
    image = ModelImage.of(runnable("KL520"))
    client.dme_start(image.fw_info, image.all_models)
    client.dme_configure(kdp.dme_configuration(7, 2, 16, 16, 4, kdp.RAW_OUTPUT))
    ticket = word(client.exchange(kdp.DME_IMAGE, kdp.dme_image(1024, 7, mode=1), bytes(1024)), 2)
    assert client.exchange(kdp.DME_POLL, words(ticket, 0)) == words(0, 1 << 16 | ticket, 44 + 2720)
    link.write(kdp.request(kdp.STATUS)[:-1] + b"\1")
    assert link.poll(1).hex() == "358a0c00218008000700000000000000"
