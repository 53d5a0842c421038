"""The devices that a scan finds, and which of them are in use."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.npu_sim import SIMULATED_CHIPS
from kneron_mdl.runtime.devices import SIMULATOR, check_device, is_board, simulated_chip
from kneron_mdl.vendor_api.kp.enums import ProductId, UsbSpeed
from kneron_mdl.vendor_api.kp.errors import Refusal
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode
from kneron_mdl.vendor_api.kp.values import DeviceDescriptor

NEWEST_VERSION = "3.2.0"
MAX_DONGLES = 20  # also the most that the vendor's library puts in a group

_VENDOR_ID = 0x3231
_FIRST_SERIAL_NUMBER = 0x51A00000


@dataclass(frozen=True)
class Settings:
    """Everything that the options and the script decide. It passes to child processes as JSON."""

    devices: Sequence[str] = ()  # none: two simulators of each dongle, and of the likely chip
    engine: str = "auto"
    flash: str | None = None
    version: str = NEWEST_VERSION  # what `get_version` answers; the interface stays the same
    likely_chip: str = SIMULATED_CHIPS[0]
    checks_chip: bool = False  # the script picks devices by product id, so theirs must hold


def product_id(chip: str) -> int:
    """The USB product id of the chip's dongle."""
    return ProductId[f"KP_DEVICE_{chip}"].value


def usb_speed(chip: str) -> UsbSpeed:
    """The speed at which the chip's dongle connects."""
    is_super = find_chip(chip).super_speed
    return UsbSpeed.KP_USB_SPEED_SUPER if is_super else UsbSpeed.KP_USB_SPEED_HIGH


@dataclass(eq=False)
class Dongle:
    """One device that a script can find."""

    device: str  # as `Session` names it
    chip: str
    port_id: int
    is_chip_fixed: bool
    is_connected: bool = False
    has_firmware: bool = True  # until a reboot

    @property
    def serial_number(self) -> int:
        return (_FIRST_SERIAL_NUMBER + self.port_id) & 0xFFFFFFFF

    def describe(self) -> DeviceDescriptor:
        """The dongle's entry in a scan."""
        firmware = "KDP2 Comp/U" if self.has_firmware else "KDP2 Loader"
        return DeviceDescriptor(
            self.port_id,
            _VENDOR_ID,
            product_id(self.chip),
            usb_speed(self.chip),
            self.serial_number,
            not self.is_connected,
            f"{self.port_id & 3}-{self.port_id >> 2}",
            "KDP2 Comp/F" if find_chip(self.chip).firmware_in_flash else firmware,
        )


class Hub:
    """The dongles of this process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.dongles = _plug_in(settings)
        self._lock = threading.Lock()

    def claim(self, port_ids: Sequence[int]) -> list[Dongle]:
        """The dongles at these ports, now in use. Port 0 is the first free one."""
        if not 1 <= len(port_ids) <= MAX_DONGLES:
            raise Refusal(
                ApiReturnCode.KP_ERROR_DEVICES_NUMBER_26,
                f"a group has 1 to {MAX_DONGLES} devices, not {len(port_ids)}",
            )
        with self._lock:
            claimed: list[Dongle] = []
            for port_id in port_ids:
                claimed.append(self._find_free(port_id, claimed))
            if len({dongle.chip for dongle in claimed if dongle.is_chip_fixed}) > 1:
                raise Refusal(
                    ApiReturnCode.KP_ERROR_DEVICE_GROUP_MIX_PRODUCT_29,
                    "the devices of a group must have the same chip",
                )
            for dongle in claimed:
                dongle.is_connected = True
        return claimed

    def _find_free(self, port_id: int, claimed: list[Dongle]) -> Dongle:
        matching = [dongle for dongle in self.dongles if port_id in (0, dongle.port_id)]
        for dongle in matching:
            if not dongle.is_connected and dongle not in claimed:
                return dongle
        if matching:
            cause = f"port {port_id} has no device that is not connected already"
        else:
            ports = ", ".join(str(dongle.port_id) for dongle in self.dongles)
            cause = (
                f"no device is at port {port_id}, only at {ports}; "
                f"`kneron-mdl plus --device sim@{port_id}` puts one there"
            )
        raise Refusal(ApiReturnCode.KP_ERROR_CONNECT_FAILED_28, cause)


def _plug_in(settings: Settings) -> list[Dongle]:
    if len(settings.devices) > MAX_DONGLES:
        raise InputError(f"name at most {MAX_DONGLES} devices, not {len(settings.devices)}")
    wanted = [_split_port(text) for text in settings.devices]
    named_ports = [port_id for _, port_id in wanted if port_id is not None]
    if 0 in named_ports or len(set(named_ports)) < len(named_ports):
        raise InputError("each device needs a port id of its own, other than 0")
    # A port id holds the bus in its low two bits, and the socket above them.
    spare_ports = (port for port in range(5, 1 << 10, 4) if port not in named_ports)
    if not wanted:
        present = [
            x for x in SIMULATED_CHIPS if x == settings.likely_chip or find_chip(x).is_dongle
        ]
        chips = sorted(present * 2, key=lambda chip: (chip != settings.likely_chip, chip))
        return [Dongle(SIMULATOR, chip, next(spare_ports), False) for chip in chips]
    dongles = []
    for name, port_id in wanted:
        device, chip = _device_and_chip(name)
        port_id = port_id or next(spare_ports)
        dongles.append(Dongle(device, chip or settings.likely_chip, port_id, chip is not None))
    return dongles


def _split_port(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)@([0-9]{1,9})", text)
    return (match[1], int(match[2])) if match else (text, None)


def _device_and_chip(name: str) -> tuple[str, str | None]:
    if re.fullmatch(r"(?i)(KL)?[0-9]{3}", name):
        name = f"{SIMULATOR}:{find_chip(name).name}"
    chip = simulated_chip(check_device(name))
    if chip is not None and chip not in SIMULATED_CHIPS:
        raise InputError(f"the {chip} is not simulated, only the {', '.join(SIMULATED_CHIPS)}")
    return (name, None) if is_board(name) else (SIMULATOR, chip)


_hubs = [Hub(Settings())]


def hub() -> Hub:
    """The dongles as they were last configured."""
    return _hubs[0]


def configure(settings: Settings) -> None:
    """Replace the dongles. Groups that are connected keep theirs."""
    _hubs[0] = Hub(settings)
