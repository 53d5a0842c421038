"""The devices `usb` and `serial:PORT`, which `Session` finds through entry points."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from serial.tools import list_ports

from firmware_bridge import addresses, rom
from firmware_bridge.kdp2_client import Kdp2Client
from firmware_bridge.kdp_client import KdpClient, UartChannel, UsbChannel
from firmware_bridge.link import Link, SerialLink, drain
from firmware_bridge.loaded_models import Kdp2Model, KdpModel
from firmware_bridge.usb_link import UsbDevice, find_devices
from kneron_mdl._support.notices import warn
from kneron_mdl.core import kdp, programmer
from kneron_mdl.core.errors import DeadlineError, DeviceError, InputError, UnsupportedError
from kneron_mdl.core.flash_maps import FlashMap, find_flash_map
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.providers import DeviceInfo, LoadedModel

__all__ = ["serial", "usb"]

_MENU_WAITS_S = (0.25, 2.5)
_STATUS_WAIT_S = 0.5
_STATUS_TRIES = 6  # long enough for a boot, and for firmware to give up a broken transfer
_FIRMWARE_NAMES = {
    "kdp": "KDP firmware",
    "kdp2": "KDP2 firmware",
    "loader": "loader only; needs firmware",
    "dfu": "boot ROM; needs firmware",
    "ram-loader": "loader only; needs firmware",
}


class UsbProvider:
    def list_devices(self) -> list[DeviceInfo]:
        _, options = addresses.split_address("", {}, addresses.USB_OPTIONS)
        try:
            devices = find_devices(addresses.usb_backend(options))
        except (UnsupportedError, DeviceError) as error:
            warn(f"USB devices are not listed: {error}")
            return []
        return [_usb_row(device) for device in devices]

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        name, options = addresses.split_address(address, options, addresses.USB_OPTIONS)
        source = options.get("model", "auto")
        find_flash_map(nef.target)  # refuses the chips that we do not serve
        link = addresses.open_usb(name, options, nef.target)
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
    def list_devices(self) -> list[DeviceInfo]:
        return [
            DeviceInfo(f"serial:{port.device}", "board", description=_describe_port(port))
            for port in sorted(list_ports.comports())
        ]

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        port, options = addresses.split_address(address, options, addresses.SERIAL_OPTIONS)
        if not port and "link" not in options:
            raise InputError("name the port, as in serial:/dev/ttyUSB0 or serial:COM3")
        flash_map = find_flash_map(nef.target, options.get("map"))
        baud = addresses.number(options.get("baud", kdp.BAUD), "the baud rate", 12_000_000)
        link = options.get("link") or SerialLink(port)
        with ExitStack() as on_failure:
            on_failure.callback(link.close)
            client = _reach_firmware(link, flash_map, baud)
            loaded = KdpModel(client, nef, model, options.get("model", "auto"), False)
            on_failure.pop_all()
        return loaded


def _describe_port(port: Any) -> str:
    return "serial port" + ("" if port.description == "n/a" else f": {port.description}")


def greet_firmware(
    link: Link, flash_map: FlashMap, baud: int = kdp.BAUD, listen_s: float = 0.25, tries: int = 1
) -> KdpClient | None:
    """A client, if the board answers. A board at its boot menu is told to boot from flash."""
    report, _ = rom.listen(link, listen_s)
    if report and report.chip not in (None, flash_map.chip):
        raise DeviceError(f"the board is a {report.chip}, but the file is for the {flash_map.chip}")
    if report and report.state == "menu":
        rom.boot_from_flash(link, flash_map.chip, flash_map.kind)
        drain(link, 0.05)  # the key must have left before the rate changes
    link.set_baud(baud)
    client = KdpClient(UartChannel(link), flash_map.chip)
    for attempt in range(tries):
        with suppress(DeadlineError, DeviceError):
            client.status(_STATUS_WAIT_S)
            if attempt:
                client.channel.clear()  # of answers to the earlier tries
            return client
    return None


def _reach_firmware(link: Link, flash_map: FlashMap, baud: int) -> KdpClient:
    for listen_s in _MENU_WAITS_S:
        if client := greet_firmware(link, flash_map, baud, listen_s, _STATUS_TRIES):
            return client
    link.write(kdp.request(kdp.STATUS))
    if programmer.REPLY_MARK in drain(link, _STATUS_WAIT_S):
        raise DeviceError(f"{link.name} still runs the flash programmer; reset the board")
    raise DeviceError(
        f"nothing on {link.name} answers KDP at {baud} baud. Stock firmware takes inference "
        "requests over USB only (--device usb); a UART needs firmware that was rebuilt for it"
    )


usb = UsbProvider()
serial = SerialProvider()
