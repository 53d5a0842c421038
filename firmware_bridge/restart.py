"""Finding a freshly flashed board again, as a device that runs the model."""

import time
from contextlib import closing, suppress

from firmware_bridge.uart import rom, stubs
from firmware_bridge.uart.flash_plan import FlashPlan
from firmware_bridge.uart.kdp_channel import greet_firmware
from firmware_bridge.uart.link import SerialLink
from firmware_bridge.uart.npu_model import check_model
from firmware_bridge.usb.selection import visible_devices
from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.parser import Model

RESTART_WAIT_S = 120.0
BOOT_FROM_FLASH = "Set the strap back to flash boot and press reset."


def device_after_flashing(
    plan: FlashPlan, model: Model, port: str, prompt: stubs.Prompt, wait_s: float = RESTART_WAIT_S
) -> str:
    """The name of the board as a device.

    Our stub is still running, and copies the model from the flash. After a vendor's stub the board
    needs a reset: at its menu it gets our stub and the file, and with the strap on flash boot its
    firmware serves.
    """
    chip, where = plan.image.chip, plan.flash_map
    try:
        check_model(model)
    except UnsupportedError:
        known = _usb_ports(chip)
        prompt(BOOT_FROM_FLASH)
        return _await_firmware(port, where, known, wait_s)
    if stubs.StubRequest(chip, plan.stub).is_ours:
        return f"uart:{port},baud={plan.baud},model=flash,address={where.models_address:#x}"
    known = _usb_ports(chip)
    prompt(f"Press reset to run without firmware. Or: {BOOT_FROM_FLASH}")
    # An adapter that the board powers is gone for a moment.
    with suppress(DeviceError), closing(SerialLink(port)) as link:
        report, _ = rom.listen(link, wait_s, lambda: _usb_ports(chip) - known)
        if report and report.state == "menu":
            stubs.send_stub(link, report, stubs.StubRequest(chip), for_flash=False)
            return f"uart:{port}"
        wait_s = wait_s if report else 1
    return _await_firmware(port, where, known, wait_s)


def _usb_ports(chip: str) -> set[str]:
    """Where USB devices with this chip are plugged in; nowhere if USB cannot be used."""
    with suppress(UnsupportedError, DeviceError):
        return {device.port for device in visible_devices() if device.chip == chip}
    return set()


def _await_firmware(port: str, flash_map: FlashMap, known_usb: set[str], wait_s: float) -> str:
    end = time.monotonic() + wait_s
    while time.monotonic() < end:
        if new := _usb_ports(flash_map.chip) - known_usb:
            return f"usb:port={min(new)},model=flash"
        with suppress(DeviceError), closing(SerialLink(port)) as link:
            if greet_firmware(link, flash_map):
                return f"serial:{port},model=flash"
        time.sleep(0.1)
    raise DeviceError(
        f"the model is flashed, but the board neither appeared on USB nor answered on {port}; "
        "stock firmware runs models over USB only, which needs the `usb` extra"
    )
