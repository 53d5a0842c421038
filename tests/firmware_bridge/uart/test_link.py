import errno
from types import SimpleNamespace

import pytest
import serial

from firmware_bridge.uart.link import SerialLink, only_port
from kneron_mdl.core.errors import DeviceError, InputError


def port(device, vid=None):
    return SimpleNamespace(device=device, vid=vid)


def test_the_only_port_is_found_among_those_that_every_computer_has(serial_ports):
    serial_ports += [port("/dev/ttyS0"), port("/dev/cu.Bluetooth-Incoming-Port")]
    with pytest.raises(DeviceError, match="no serial port"):
        only_port()
    serial_ports += [port("COM1"), port("COM7", 0x0403)]
    assert only_port() == "COM7"
    serial_ports += [port("COM4", 0x1A86)]
    with pytest.raises(InputError, match="name the port: COM4, COM7"):
        only_port()


def test_a_driver_that_refuses_the_settings_gets_a_message(monkeypatch):
    termios = pytest.importorskip("termios")

    def refuse(*_, **__):
        raise termios.error(errno.EINVAL, "Invalid argument")

    link = SerialLink("loop://")
    monkeypatch.setattr(link._port, "_reconfigure_port", refuse)
    with pytest.raises(DeviceError, match="cannot set loop:// to 921600 baud"):
        link.set_baud(921600)
    monkeypatch.setattr(serial, "serial_for_url", refuse)
    with pytest.raises(DeviceError, match="driver refuses the settings"):
        SerialLink("adapter")
