"""Finding a freshly flashed board again once it has been reset."""

import time
from contextlib import closing, suppress

from firmware_bridge.uart.kdp_channel import greet_firmware
from firmware_bridge.uart.link import SerialLink
from firmware_bridge.usb.selection import visible_devices
from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.core.flash_maps import FlashMap


def usb_ports(chip: str) -> set[str]:
    """Where USB devices with this chip are plugged in; nowhere if USB cannot be used."""
    with suppress(UnsupportedError, DeviceError):
        return {device.port for device in visible_devices() if device.chip == chip}
    return set()


def await_firmware(port: str, flash_map: FlashMap, known_usb: set[str], wait_s: float) -> str:
    """The name of the board as a device: new on USB, or answering KDP on its serial port."""
    end = time.monotonic() + wait_s
    while time.monotonic() < end:
        if new := usb_ports(flash_map.chip) - known_usb:
            return f"usb:port={min(new)}"
        # An adapter that the board powers is gone for a moment as well.
        with suppress(DeviceError), closing(SerialLink(port)) as link:
            if greet_firmware(link, flash_map):
                return f"serial:{port}"
        time.sleep(0.1)
    raise DeviceError(
        f"the model is flashed, but in {wait_s:g} s the board neither appeared on USB nor answered "
        f"on {port}; stock firmware runs models over USB only, which needs the `usb` extra"
    )
