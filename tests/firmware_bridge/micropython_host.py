"""Runs a UART example under MicroPython's Unix port, which has no `machine.UART` of its own."""

import select
import socket
import sys


class UART:
    def __init__(self, number, baudrate, rxbuf, timeout):
        self.socket = socket.socket()
        self.socket.connect(socket.getaddrinfo("127.0.0.1", int(sys.argv[1]))[0][-1])
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)
        self.timeout = timeout

    def init(self, baudrate, timeout):
        self.timeout = timeout

    def read(self, count):
        return self.socket.recv(count) if self.poller.poll(self.timeout) else None

    def write(self, data):
        return self.socket.write(data)


sys.modules["machine"] = sys.modules.get("__main__") or __import__("__main__")
exec(sys.argv[2])
