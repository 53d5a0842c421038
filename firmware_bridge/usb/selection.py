"""From a name such as `usb:0x12345678` to the one device that is meant."""

from collections.abc import Mapping
from typing import Any

from firmware_bridge.addresses import number, split_address
from firmware_bridge.usb.link import UsbDevice, UsbLink, find_devices
from kneron_mdl.core.errors import DeviceError, InputError

OPTIONS = ("port", "firmware", "model", "reboot", "verify", "virtual", "backend")


def visible_devices() -> list[UsbDevice]:
    """The devices that the bare name `usb` chooses among."""
    return find_devices(_backend(split_address("", {}, OPTIONS)[1]))


def _backend(options: Mapping[str, Any]) -> Any:
    """The pyusb backend that the options ask for; None is this computer's own."""
    if "backend" in options or "virtual" not in options:
        return options.get("backend")
    from firmware_bridge.virtual.usb_backend import VirtualUsbBackend

    return VirtualUsbBackend(number(options["virtual"], "the virtual USB port", 65535))


def open_usb(name: str, options: Mapping[str, Any], chip: str | None) -> UsbLink:
    """The one device that `name` (a KN number, or nothing) and the options leave."""
    devices = find_devices(_backend(options))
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
        named = [device for device in chosen if device.kn_number == kn_number]
        for device in () if named else chosen:
            if device.is_unreadable:  # it may be the one, and opening it tells what is in the way
                UsbLink(device).close()
        chosen = named
    fitting = [device for device in chosen if device.chip and chip in (None, device.chip)]
    if len(fitting) == 1:
        return UsbLink(fitting[0])
    if fitting:
        raise InputError(
            f"there are several {chip or 'Kneron'} devices; name one of {_listing(fitting)}"
        )
    if chosen:
        wanted = f"the file is for the {chip}" if chip else "a KL520 or KL720 is needed"
        raise DeviceError(f"{wanted}, but USB has {_listing(chosen)}")
    raise DeviceError(f"that USB device was not found; there is {_listing(devices)}")


def open_named(
    device: str, options: Mapping[str, Any], chip: str | None
) -> tuple[UsbLink, dict[str, Any]]:
    """The device of a whole name such as `usb:port=1-4,firmware=res`, and all its options."""
    kind, _, address = device.partition(":")
    if kind != "usb":
        raise InputError(f"{device!r} is not a USB device; a serial port is named with --port")
    name, merged = split_address(address, options, OPTIONS)
    return open_usb(name, merged, chip), merged


def _listing(devices: list[UsbDevice]) -> str:
    return ", ".join(f"{device.name} ({device.chip or 'another chip'})" for device in devices)
