"""The devices `usb`, `uart:PORT` and `serial:PORT`, which `Session` finds through entry points."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from serial.tools import list_ports

from firmware_bridge import addresses
from firmware_bridge.families import find_family
from firmware_bridge.images import load_stub
from firmware_bridge.loaded_models import KdpModel
from firmware_bridge.model_image import ModelImage
from firmware_bridge.uart import rom
from firmware_bridge.uart.kdp_channel import connect_firmware
from firmware_bridge.uart.link import ONLY_PORT, SerialLink
from firmware_bridge.uart.npu_model import StubModel, check_model
from firmware_bridge.uart.stubs import StubRequest
from firmware_bridge.usb import selection
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.kdp2_model import Kdp2Model
from firmware_bridge.usb.kdp_channel import connect_kdp
from firmware_bridge.usb.link import UsbDevice
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import current_display
from kneron_mdl.core import kdp, programmer
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.core.flash_maps import FlashMap, find_flash_map
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.providers import DeviceInfo, LoadedModel

__all__ = ["serial", "uart", "usb"]

_SERIAL_OPTIONS = ("baud", "model", "map", "target", "verify", "link")
_UART_OPTIONS = (
    "baud",
    "stub",
    "wait",
    "model",
    "map",
    "target",
    "address",
    "probe",
    "link",
    "progress",
)


class UsbProvider:
    """Kneron USB devices, through their firmware."""

    def list_devices(self) -> list[DeviceInfo]:
        try:
            devices = selection.visible_devices()
        except (UnsupportedError, DeviceError) as error:
            warn(f"USB devices are not listed: {error}")
            return []
        return [_usb_row(device) for device in devices]

    def find_target(self, address: str, options: Mapping[str, Any]) -> str | None:
        with closing(selection.open_named(f"usb:{address}", options, None)[0]) as link:
            return link.device.chip

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        name, options = addresses.split_address(address, options, selection.OPTIONS)
        source = options.get("model", "auto")
        find_family(nef.target)  # refuses the chips that we do not serve
        link = selection.open_usb(name, options, nef.target)
        with ExitStack() as on_failure:
            on_failure.callback(link.close)
            loaded: LoadedModel
            if link.device.firmware == "kdp":
                ModelImage.of(nef).check_first_generation()
                loaded = KdpModel(
                    connect_kdp(link), nef, model, options, options.get("reboot") != "no"
                )
            else:
                loaded = Kdp2Model(Kdp2Client(link, options.get("firmware")), nef, model, source)
            on_failure.pop_all()
        return loaded


def _usb_row(device: UsbDevice) -> DeviceInfo:
    parts = [device.description]
    if device.chip is None:
        parts = [f"product {device.handle.idProduct:#06x}, which is not served"]
    elif device.is_unreadable:
        parts.append("cannot be read: no permission or no driver")
    description = "; ".join([*parts, f"port {device.port}"])
    return DeviceInfo(device.name, "board", device.chip, description=description)


class SerialProvider:
    """Serial ports, through firmware that answers KDP there."""

    def list_devices(self) -> list[DeviceInfo]:
        return _port_rows("serial", "needs rebuilt firmware")

    def find_target(self, address: str, options: Mapping[str, Any]) -> str | None:
        return _named_chip(addresses.split_address(address, options, _SERIAL_OPTIONS)[1])

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        port, options = addresses.split_address(address, options, _SERIAL_OPTIONS)
        flash_map = _flash_map(nef, options)
        baud = addresses.number(options.get("baud", kdp.BAUD), "the baud rate", 12_000_000)
        link = options.get("link") or SerialLink(port or ONLY_PORT)
        with ExitStack() as on_failure:
            on_failure.callback(link.close)
            client = connect_firmware(link, flash_map, baud)
            loaded = KdpModel(client, nef, model, options, reboot_after=False)
            on_failure.pop_all()
        return loaded


class UartProvider:
    """Boards that are strapped for UART boot, through a stub and with no firmware."""

    def list_devices(self) -> list[DeviceInfo]:
        return _port_rows("uart", "needs the strap for UART boot")

    def find_target(self, address: str, options: Mapping[str, Any]) -> str | None:
        return _named_chip(addresses.split_address(address, options, _UART_OPTIONS)[1])

    def open(self, address: str, nef: Nef, model: Model, options: Mapping[str, Any]) -> LoadedModel:
        port, options = addresses.split_address(address, options, _UART_OPTIONS)
        flash_map = _flash_map(nef, options)
        check_model(model)
        stored = None
        if options.get("model") == "flash":
            start = options.get("address", flash_map.models_address)
            stored = addresses.number(start, "the address", flash_map.size_bytes)
        with ExitStack() as on_failure, current_display.get()() as progress:
            request = StubRequest(
                nef.target,
                load_stub(options["stub"], nef.target) if "stub" in options else None,
                addresses.number(options.get("baud", programmer.BAUD), "the baud rate", 12_000_000),
                addresses.number(options.get("wait", int(rom.RESET_WAIT_S)), "wait", 86_400),
                options.get("progress", progress),
                warn,
            )
            link = options.get("link") or SerialLink(port or ONLY_PORT)
            on_failure.callback(link.close)
            loaded = StubModel(link, nef, model, request, stored, options.get("probe") != "no")
            on_failure.pop_all()
        return loaded


def _named_chip(options: Mapping[str, Any]) -> str | None:
    """A serial port does not tell its chip before a stub or firmware for that chip answers."""
    return find_chip(options["target"]).name if "target" in options else None


def _flash_map(nef: Nef, options: Mapping[str, Any]) -> FlashMap:
    if (chip := _named_chip(options)) not in (None, nef.target):
        raise DeviceError(f"the file is for the {nef.target}, but the board is a {chip}")
    return find_flash_map(nef.target, options.get("map"))


def _port_rows(kind: str, need: str) -> list[DeviceInfo]:
    rows = []
    for port in sorted(list_ports.comports()):
        name = "" if port.description == "n/a" else f": {port.description}"
        rows.append(
            DeviceInfo(f"{kind}:{port.device}", "board", description=f"serial port{name}; {need}")
        )
    return rows


usb = UsbProvider()
serial = SerialProvider()
uart = UartProvider()
