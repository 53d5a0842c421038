"""Flashing Kneron boards and running models on them. `virtual` has a board to test against."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names

if TYPE_CHECKING:
    from firmware_bridge.certification import Certificate, certify
    from firmware_bridge.comparison import TensorDifference, compare_tensors
    from firmware_bridge.flash_plan import FlashPlan, plan_flash
    from firmware_bridge.flasher import FlashReport, flash
    from firmware_bridge.monitor import StreamDecoder, watch
    from firmware_bridge.ram_boot import start_from_ram
    from firmware_bridge.rom import BootReport, probe
    from firmware_bridge.usb_flasher import flash_usb

# Names load on first use, so that flashing does not pay for numpy.
_HOMES = {
    "certification": "Certificate certify",
    "comparison": "TensorDifference compare_tensors",
    "flash_plan": "FlashPlan plan_flash",
    "flasher": "FlashReport flash",
    "monitor": "StreamDecoder watch",
    "ram_boot": "start_from_ram",
    "rom": "BootReport probe",
    "usb_flasher": "flash_usb",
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
