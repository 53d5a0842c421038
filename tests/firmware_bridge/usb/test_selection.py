import errno

import pytest
import usb.core

import kneron_mdl as km
from firmware_bridge.usb.link import explain, identify
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.core.errors import DeviceError, InputError
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import (
    booted,
    on_usb,
    runnable,
)


@pytest.mark.parametrize(
    ("chip", "release", "expected"),
    [
        ("KL720", 0x0101, ("dfu", "")),
        ("KL720", 0x00BA, ("ram-loader", "")),
        ("KL520", 0x00BA, ("kdp2", "jtag")),
        ("KL520", 0x0431, ("kdp2", "flash")),
        ("KL520", 0x0403, ("loader", "")),
        ("KL720", 0x00B0, ("kdp2", "usb")),
        ("KL520", 0x0001, ("kdp", "")),
    ],
)
def test_the_firmware_is_told_from_the_descriptor(chip, release, expected):
    assert identify(chip, release) == expected


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("usb:0xCAFE", DeviceError, "not found; there is usb:0x12345678"),
        ("usb:port=9-9", DeviceError, "not found"),
        ("usb:dongle", InputError, "KN number must be"),
        ("usb:,speed=1", InputError, "unknown device option 'speed'"),
        ("usb:model=ram", InputError, "one of auto, flash, send"),
    ],
)
def test_a_wrong_device_name_is_explained(device, error, message):
    options = {"backend": VirtualUsbBackend(booted("kl520"))}
    with pytest.raises(error, match=message):
        km.Session(runnable("KL520"), device=device, device_options=options)
    km.Session(runnable("KL520"), device="usb:12345678", device_options=options).close()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (usb.core.USBError("Access denied", errno=errno.EACCES), "udev|another program"),
        (usb.core.USBError("Resource busy", errno=errno.EBUSY), "another program"),
        (NotImplementedError("Operation not supported"), "WinUSB"),
    ],
)
def test_permission_and_driver_are_told_from_absence(failure, message):
    def refuse(device):
        raise failure

    backend = VirtualUsbBackend(booted("kl520"))
    backend.open_device = refuse
    with pytest.raises(DeviceError, match=message):
        km.Session(runnable("KL520"), device="usb", device_options={"backend": backend})
    with pytest.raises(DeviceError, match=message):  # its number cannot be read either
        km.Session(runnable("KL520"), device="usb:0x12345678", device_options={"backend": backend})
    with pytest.raises(DeviceError, match="no Kneron USB device"):
        on_usb(bench.board(), runnable("KL520"))
    with pytest.raises(DeviceError, match="file is for the KL720"):
        on_usb(booted("kl520"), runnable("KL720"))


def test_the_udev_rule_also_serves_a_login_over_ssh(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    advice = explain(OSError(errno.EACCES, "Access denied"))
    assert 'ATTRS{idVendor}=="3231", MODE="0666"' in advice
    assert "uaccess" not in advice
