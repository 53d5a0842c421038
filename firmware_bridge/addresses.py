"""Device names such as `usb:0x12345678,firmware=res/firmware` and `serial:COM3,baud=115200`."""

import os
from collections.abc import Mapping
from typing import Any

from firmware_bridge.usb_link import UsbDevice, UsbLink, find_devices
from kneron_mdl.core.errors import DeviceError, InputError

USB_OPTIONS = ("port", "firmware", "model", "reboot", "virtual", "backend")
SERIAL_OPTIONS = ("baud", "model", "map", "link")

_ENVIRONMENT = {"firmware": "KNERON_MDL_FIRMWARE", "virtual": "KNERON_MDL_VIRTUAL_USB"}
_CHOICES = {"model": ("auto", "flash", "send"), "reboot": ("yes", "no")}


def split_address(
    address: str, options: Mapping[str, Any], known: tuple[str, ...]
) -> tuple[str, dict[str, Any]]:
    """The part that names the device, and every option: those in the address win."""
    defaults = {key: os.environ.get(name) for key, name in _ENVIRONMENT.items() if key in known}
    merged: dict[str, Any] = {key: value for key, value in defaults.items() if value}
    merged |= {
        key: str(value) if isinstance(value, int) else value for key, value in options.items()
    }
    first, *rest = address.split(",")
    if first.partition("=")[0] in known:
        first, rest = "", [first, *rest]
    for text in filter(None, rest):
        key, _, value = text.partition("=")
        merged[key] = value
    for key, value in merged.items():
        if key not in known:
            raise InputError(f"unknown device option {key!r}; choose from {', '.join(known[:-1])}")
        if value not in _CHOICES.get(key, (value,)):
            raise InputError(f"the device option {key} is one of {', '.join(_CHOICES[key])}")
    return first, merged


def number(value: object, what: str, limit: int) -> int:
    text = str(value).lower()
    try:
        result = int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        result = 0
    if not 0 < result <= limit:
        raise InputError(f"{what} must be a number from 1 to {limit}, not {value!r}")
    return result


def usb_backend(options: Mapping[str, Any]) -> Any:
    """The pyusb backend that the options ask for; None is this computer's own."""
    if "backend" in options or "virtual" not in options:
        return options.get("backend")
    from firmware_bridge.virtual.usb_backend import VirtualUsbBackend

    return VirtualUsbBackend(number(options["virtual"], "the virtual USB port", 65535))


def open_usb(name: str, options: Mapping[str, Any], chip: str) -> UsbLink:
    """The one device that `name` (a KN number, or nothing) and the options leave."""
    devices = find_devices(usb_backend(options))
    if not devices:
        raise DeviceError(
            "no Kneron USB device was found; check the cable, and that the board is strapped to "
            "boot from flash or USB"
        )
    chosen = [device for device in devices if options.get("port", device.port) == device.port]
    if name:
        kn_number = number(
            name if name.lower().startswith("0x") else "0x" + name, "a KN number", 2**32 - 1
        )
        chosen = [device for device in chosen if device.kn_number == kn_number]
    fitting = [device for device in chosen if device.chip == chip]
    if len(fitting) == 1:
        return UsbLink(fitting[0])
    if fitting:
        raise InputError(f"there are several {chip} devices; name one of {_listing(fitting)}")
    if chosen:
        raise DeviceError(f"the file is for the {chip}, but USB has {_listing(chosen)}")
    raise DeviceError(f"that USB device was not found; there is {_listing(devices)}")


def _listing(devices: list[UsbDevice]) -> str:
    return ", ".join(f"{device.name} ({device.chip or 'another chip'})" for device in devices)
