"""The devices `usb` and `serial:PORT`, which `Session` finds through entry points."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from serial.tools import list_ports

from firmware_bridge import addresses
from firmware_bridge.families import find_family
from firmware_bridge.kdp_client import KdpClient
from firmware_bridge.loaded_models import KdpModel
from firmware_bridge.uart.kdp_channel import connect_firmware
from firmware_bridge.uart.link import SerialLink
from firmware_bridge.usb import selection
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.kdp2_model import Kdp2Model
from firmware_bridge.usb.kdp_channel import UsbChannel
from firmware_bridge.usb.link import UsbDevice
from kneron_mdl._support.notices import warn
from kneron_mdl.core import kdp
from kneron_mdl.core.errors import DeviceError, InputError, UnsupportedError
from kneron_mdl.core.flash_maps import find_flash_map
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.providers import DeviceInfo, LoadedModel

__all__ = ["serial", "usb"]

_SERIAL_OPTIONS = ("baud", "model", "map", "link")
_FIRMWARE_NAMES = {
    "kdp": "KDP firmware",
    "kdp2": "KDP2 firmware",
    "loader": "loader only; needs firmware",
    "dfu": "boot ROM; needs firmware",
    "ram-loader": "loader only; needs firmware",
}


class UsbProvider:
    """Kneron USB devices, through their firmware."""

    def list_devices(self) -> list[DeviceInfo]:
        try:
            devices = selection.visible_devices()
        except (UnsupportedError, DeviceError) as error:
            warn(f"USB devices are not listed: {error}")
            return []
        return [_usb_row(device) for device in devices]

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        name, options = addresses.split_address(address, options, selection.OPTIONS)
        source = options.get("model", "auto")
        find_family(nef.target)  # refuses the chips that we do not serve
        link = selection.open_usb(name, options, nef.target)
        with ExitStack() as on_failure:
            on_failure.callback(link.close)
            loaded: LoadedModel
            if link.device.firmware == "kdp":
                link.drain()
                client = KdpClient(UsbChannel(link), nef.target)
                loaded = KdpModel(client, nef, model, source, options.get("reboot") != "no")
            else:
                loaded = Kdp2Model(Kdp2Client(link, options.get("firmware")), nef, model, source)
            on_failure.pop_all()
        return loaded


def _usb_row(device: UsbDevice) -> DeviceInfo:
    parts = [_FIRMWARE_NAMES[device.firmware] + (f" from {device.origin}" if device.origin else "")]
    if device.chip is None:
        parts = [f"product {device.handle.idProduct:#06x}, which is not served"]
    elif device.kn_number is None and device.firmware in ("kdp", "kdp2"):
        parts.append("cannot be read: no permission or no driver")
    description = "; ".join([*parts, f"port {device.port}"])
    return DeviceInfo(device.name, "board", device.chip, description=description)


class SerialProvider:
    """Serial ports, through firmware that answers KDP there."""

    def list_devices(self) -> list[DeviceInfo]:
        return [
            DeviceInfo(f"serial:{port.device}", "board", description=_describe_port(port))
            for port in sorted(list_ports.comports())
        ]

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        port, options = addresses.split_address(address, options, _SERIAL_OPTIONS)
        if not port and "link" not in options:
            raise InputError("name the port, as in serial:/dev/ttyUSB0 or serial:COM3")
        flash_map = find_flash_map(nef.target, options.get("map"))
        baud = addresses.number(options.get("baud", kdp.BAUD), "the baud rate", 12_000_000)
        link = options.get("link") or SerialLink(port)
        with ExitStack() as on_failure:
            on_failure.callback(link.close)
            client = connect_firmware(link, flash_map, baud)
            loaded = KdpModel(client, nef, model, options.get("model", "auto"), False)
            on_failure.pop_all()
        return loaded


def _describe_port(port: Any) -> str:
    return "serial port" + ("" if port.description == "n/a" else f": {port.description}")


usb = UsbProvider()
serial = SerialProvider()
