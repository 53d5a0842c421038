import socket
import subprocess

from firmware_bridge.uart import rom
from firmware_bridge.uart.link import SerialLink
from tests.firmware_bridge import bench


def test_lrzsz_receives_our_xmodem(program, tmp_path):
    image = bench.stand_in("stub", 128 * 300)  # the block number wraps
    listener = socket.create_server(("127.0.0.1", 0))
    link = SerialLink(f"socket://127.0.0.1:{listener.getsockname()[1]}")
    with listener, listener.accept()[0] as far:
        arguments = [program("rx", "lrx"), "--with-crc", "--quiet", "received"]
        receiver = subprocess.Popen(arguments, stdin=far, stdout=far, cwd=tmp_path)
        assert link.poll(10) == b"C"
        rom.send_xmodem(link, image)
        assert receiver.wait(20) == 0
    link.close()
    assert (tmp_path / "received").read_bytes() == image
