"""A byte-level KL520 or KL720 to test host code against.

The pyusb backend is `firmware_bridge.virtual.usb_backend.VirtualUsbBackend`; it needs the `usb`
extra.
"""

from firmware_bridge.virtual.board import VirtualBoard
from firmware_bridge.virtual.direct import DirectLink
from firmware_bridge.virtual.faults import Faults
from firmware_bridge.virtual.options import BoardOptions
from firmware_bridge.virtual.server import BoardServer

__all__ = ["BoardOptions", "BoardServer", "DirectLink", "Faults", "VirtualBoard"]
