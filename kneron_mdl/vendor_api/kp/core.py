"""`kp.core`: finding devices, connecting, and loading firmware and models."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kneron_mdl import parser
from kneron_mdl._support.files import PathLike
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.vendor_api.kp.descriptors import ModelNefDescriptor, describe_file
from kneron_mdl.vendor_api.kp.dongles import hub
from kneron_mdl.vendor_api.kp.enums import ProductId, ResetMode
from kneron_mdl.vendor_api.kp.errors import Refusal, api_call, instance, invalid, member, whole
from kneron_mdl.vendor_api.kp.fifo import BUFFERS
from kneron_mdl.vendor_api.kp.group import DeviceGroup, close_group, connection_of, open_group
from kneron_mdl.vendor_api.kp.requests import copy_bytes
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode
from kneron_mdl.vendor_api.kp.values import (
    DdrManageAttributes,
    DeviceDescriptorList,
    FirmwareVersion,
    SystemInfo,
)


def get_version() -> str:
    """The version of PLUS that the script is told of."""
    return hub().settings.version


def scan_devices() -> DeviceDescriptorList:
    """Every device, connected or not."""
    return DeviceDescriptorList([dongle.describe() for dongle in hub().dongles])


@api_call
def connect_devices(usb_port_ids: Sequence[int]) -> DeviceGroup:
    """A group of the devices at these ports. Port 0 is the first free device."""
    return open_group(hub(), _port_ids(usb_port_ids))


@api_call
def connect_devices_without_check(usb_port_ids: Sequence[int]) -> DeviceGroup:
    """The same as `connect_devices`: no firmware needs checking."""
    return open_group(hub(), _port_ids(usb_port_ids))


@api_call
def disconnect_devices(device_group: DeviceGroup) -> None:
    """Cancel the group's work, and free its devices."""
    close_group(device_group)


@api_call
def set_timeout(device_group: DeviceGroup, milliseconds: int) -> None:
    """How long a send waits for room and a receive for a send. Computing time does not count."""
    connection_of(device_group).fifo.timeout_ms = max(whole(milliseconds, "milliseconds"), 0)


@api_call
def set_npu_timeout(device_group: DeviceGroup, seconds: int) -> None:
    """Accepted, and without effect: a simulated NPU does not hang."""
    connection_of(device_group)
    whole(seconds, "seconds")


@api_call
def reset_device(device_group: DeviceGroup, reset_mode: ResetMode, sleep_secs: float = 0) -> None:
    """Empty the queue; any mode but KP_RESET_INFERENCE also drops model and firmware."""
    connection, mode = connection_of(device_group), member(ResetMode, reset_mode)
    if mode == ResetMode.KP_RESET_SHUTDOWN and not find_chip(connection.chip).shuts_down:
        raise invalid(f"a {connection.chip} cannot be shut down")
    if mode == ResetMode.KP_RESET_INFERENCE:
        connection.fifo.clear()
    else:
        connection.unload()
        for dongle in connection.dongles:
            dongle.has_firmware = False
    time.sleep(sleep_secs)


@api_call
def load_firmware(device_group: DeviceGroup, scpu_fw_buffer: bytes, ncpu_fw_buffer: bytes) -> None:
    """Any bytes serve: the firmware is not run."""
    for dongle in connection_of(device_group).dongles:
        dongle.has_firmware = True


@api_call
def load_firmware_from_file(
    device_group: DeviceGroup, scpu_fw_path: PathLike, ncpu_fw_path: PathLike
) -> None:
    """Any file serves, and one of the two is enough, as for the vendor's library."""
    connection_of(device_group)
    paths = [_path(path) for path in (scpu_fw_path, ncpu_fw_path) if path]
    if not any(map(_is_readable, paths)):
        raise _cannot_open(" or ".join(paths) or "an empty path")
    load_firmware(device_group, b"", b"")


def _update_kdp2_firmware(
    device_group: DeviceGroup, scpu_fw_buffer: bytes, ncpu_fw_buffer: bytes, auto_reboot: bool
) -> None:
    load_firmware(device_group, scpu_fw_buffer, ncpu_fw_buffer)


def _update_kdp2_firmware_from_file(
    device_group: DeviceGroup, scpu_fw_path: PathLike, ncpu_fw_path: PathLike, auto_reboot: bool
) -> None:
    load_firmware_from_file(device_group, scpu_fw_path, ncpu_fw_path)


@api_call
def load_model(device_group: DeviceGroup, nef_buffer: bytes) -> ModelNefDescriptor:
    """Load a NEF from its bytes, in place of the one before."""
    return _load(device_group, copy_bytes(nef_buffer, "nef_buffer"))


@api_call
def load_model_from_file(device_group: DeviceGroup, file_path: PathLike) -> ModelNefDescriptor:
    """Load a NEF, in place of the one before."""
    return _load(device_group, _path(file_path))


@api_call
def load_model_from_flash(device_group: DeviceGroup) -> ModelNefDescriptor:
    """Load the file that `kneron-mdl plus --flash` names."""
    flash = connection_of(device_group).settings.flash
    if flash is None:
        raise Refusal(
            ApiReturnCode.KP_FW_LOAD_MODEL_FAILED_104,
            "the flash is empty; `kneron-mdl plus --flash FILE` puts a model there",
        )
    return _load(device_group, flash)


@api_call
def load_encrypted_models(
    device_group: DeviceGroup, nef_buffer_list: Sequence[bytes]
) -> ModelNefDescriptor:
    """Only plain files load: the keys are inside the chips."""
    return _load(device_group, copy_bytes(_first(device_group, nef_buffer_list), "a NEF"))


@api_call
def load_encrypted_models_from_file(
    device_group: DeviceGroup, file_path_list: Sequence[PathLike]
) -> ModelNefDescriptor:
    """Like `load_encrypted_models`, with one path for each device."""
    return _load(device_group, _path(_first(device_group, file_path_list)))


@api_call
def get_model_info(device_group: DeviceGroup, usb_port_id: int) -> ModelNefDescriptor:
    """The descriptor of the loaded file."""
    connection = connection_of(device_group)
    connection.dongle_at(usb_port_id)
    return describe_file(connection.nef)


@api_call
def get_system_info(device_group: DeviceGroup, usb_port_id: int) -> SystemInfo:
    """A device's KN number and firmware version."""
    connection = connection_of(device_group)
    version = FirmwareVersion(0, *map(int, connection.settings.version.split(".")))
    return SystemInfo(connection.dongle_at(usb_port_id).serial_number, version)


@api_call
def store_ddr_management_attributes(
    device_group: DeviceGroup, ddr_manage_attributes: DdrManageAttributes
) -> None:
    """Set the number and size of the queue's buffers."""
    connection = connection_of(device_group)
    ddr = replace(instance(ddr_manage_attributes, DdrManageAttributes))
    for name, value in vars(ddr).items():
        if whole(value, name) < 0:
            raise invalid(f"{name} cannot be {value}")
    connection.ddr = ddr
    connection.fifo.input_buffers = ddr.input_buffer_count or BUFFERS
    connection.fifo.result_buffers = ddr.result_buffer_count or BUFFERS


@api_call
def enable_firmware_log(
    device_group: DeviceGroup, usb_port_id: int, log_file_path: PathLike
) -> None:
    """Creates the file if it is absent. No firmware runs, so nothing is written to it."""
    connection_of(device_group).dongle_at(usb_port_id)
    if log_file_path:
        try:
            open(_path(log_file_path), "ab").close()
        except OSError:
            raise _cannot_open(_path(log_file_path)) from None


@api_call
def disable_firmware_log(device_group: DeviceGroup) -> None:
    """Accepted, and without effect."""
    connection_of(device_group)


@api_call
def install_driver_for_windows(product_id: ProductId) -> None:
    """Accepted, and without effect: a simulated device needs no driver."""
    member(ProductId, product_id)


def _load(device_group: DeviceGroup, source: str | bytes) -> ModelNefDescriptor:
    connection = connection_of(device_group)
    if isinstance(source, str) and not _is_readable(source) and not os.path.isdir(source):
        raise _cannot_open(source)
    try:
        nef = parser.load(source)
    except InputError as error:
        raise Refusal(ApiReturnCode.KP_ERROR_INVALID_MODEL_21, str(error)) from None
    connection.load(nef)
    return describe_file(nef)


def _first(device_group: DeviceGroup, files: Sequence[Any]) -> Any:
    count = len(connection_of(device_group).dongles)
    if len(files) != count:
        raise invalid(f"the group's {count} devices need one file each, not {len(files)} in all")
    return files[0]


def _port_ids(values: Any) -> list[int]:
    try:
        return [int(value) for value in values]
    except (TypeError, ValueError):
        raise invalid(f"usb_port_ids is a list of numbers, not {values!r}") from None


def _path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise invalid(f"expected a path, not a {type(path).__name__}")
    return os.fsdecode(path)


def _is_readable(path: str) -> bool:
    return os.path.exists(path) and not os.path.isdir(path) and os.access(path, os.R_OK)


def _cannot_open(path: str) -> Refusal:
    return Refusal(ApiReturnCode.KP_ERROR_FILE_OPEN_FAILED_20, f"cannot open {path}")
