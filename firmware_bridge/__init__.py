"""Flashing Kneron boards and running models on them. `virtual` has a board to test against."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names

if TYPE_CHECKING:
    from firmware_bridge.certification import Certificate, certify
    from firmware_bridge.comparison import TensorDifference, compare_tensors
    from firmware_bridge.model_image import FlashReport
    from firmware_bridge.uart.flash_plan import FlashPlan, plan_flash
    from firmware_bridge.uart.flasher import flash
    from firmware_bridge.uart.monitor import StreamDecoder, watch
    from firmware_bridge.uart.ram_boot import start_from_ram
    from firmware_bridge.uart.rom import BootReport, probe
    from firmware_bridge.usb.flasher import flash_usb

# Names load on first use, so that flashing does not pay for numpy.
_HOMES = {
    "certification": "Certificate certify",
    "comparison": "TensorDifference compare_tensors",
    "uart.flash_plan": "FlashPlan plan_flash",
    "model_image": "FlashReport",
    "uart.flasher": "flash",
    "uart.monitor": "StreamDecoder watch",
    "uart.ram_boot": "start_from_ram",
    "uart.rom": "BootReport probe",
    "usb.flasher": "flash_usb",
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

__all__ = [
    "BootReport",
    "Certificate",
    "FlashPlan",
    "FlashReport",
    "StreamDecoder",
    "TensorDifference",
    "certify",
    "compare_tensors",
    "flash",
    "flash_usb",
    "plan_flash",
    "probe",
    "start_from_ram",
    "watch",
]
