"""How the interface's values print, and those that describe devices and settings."""

import dataclasses
import json
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

import numpy as np

from kneron_mdl.vendor_api.kp.enums import Const, UsbSpeed


class ValueRepresentBase:
    """Prints as the JSON of `get_member_variable_dict()`. Scripts derive their own classes."""

    def get_member_variable_dict(self) -> dict[Any, Any]:
        """The members as plain values, for printing."""
        raise NotImplementedError(f"{type(self).__name__} must define get_member_variable_dict")

    def __repr__(self) -> str:
        return json.dumps(self.get_member_variable_dict(), indent=4, default=_for_json)


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return str(value).split("\n")
    return value.item() if isinstance(value, np.generic) else str(value)


class Value(ValueRepresentBase):
    """A dataclass that shows its fields, or else the attributes named in `_SHOWN`."""

    _SHOWN: ClassVar[str] = ""
    _HEXADECIMAL: ClassVar[str] = ""

    def get_member_variable_dict(self) -> dict[Any, Any]:
        names = self._SHOWN.split() or [each.name for each in dataclasses.fields(self)]  # type: ignore[arg-type]
        members = {name: shown(getattr(self, name), name.endswith(_LISTS)) for name in names}
        for name in self._HEXADECIMAL.split():
            members[name] = f"0x{members[name]:X}"
        return members


# Lists of values print as objects keyed by position, even when they are empty.
_LISTS = ("_list", "_nodes", "models")


def shown(value: Any, numbered: bool = False) -> Any:
    """A member as `get_member_variable_dict` gives it."""
    if numbered:
        return {position: shown(item) for position, item in enumerate(value)}
    if isinstance(value, ValueRepresentBase):
        return value.get_member_variable_dict()
    return str(value) if isinstance(value, Enum) else value


@dataclass(repr=False)
class DeviceDescriptor(Value):
    _HEXADECIMAL = "vendor_id product_id kn_number"

    usb_port_id: int = 0
    vendor_id: int = 0
    product_id: int = 0
    link_speed: UsbSpeed = UsbSpeed.KP_USB_SPEED_UNKNOWN
    kn_number: int = 0
    is_connectable: bool = False
    usb_port_path: str = ""
    firmware: str = ""


@dataclass(repr=False)
class DeviceDescriptorList(Value):
    device_descriptor_list: list[DeviceDescriptor] = field(default_factory=list)

    @property
    def device_descriptor_number(self) -> int:
        return len(self.device_descriptor_list)

    def get_member_variable_dict(self) -> dict[Any, Any]:
        return shown(self.device_descriptor_list, numbered=True)


@dataclass(repr=False)
class FirmwareVersion(Value):
    reserved: int = 0
    major: int = 0
    minor: int = 0
    update: int = 0
    build: int = 0

    def get_member_variable_dict(self) -> dict[Any, Any]:
        start = f"{self.reserved}." if self.reserved else ""
        text = f"{start}{self.major}.{self.minor}.{self.update}-build.{self.build}"
        return {"firmware_version": text}


@dataclass(repr=False)
class SystemInfo(Value):
    _HEXADECIMAL = "kn_number"

    kn_number: int = 0
    firmware_version: FirmwareVersion = field(default_factory=FirmwareVersion)

    def get_member_variable_dict(self) -> dict[Any, Any]:
        return super().get_member_variable_dict() | shown(self.firmware_version)


@dataclass(repr=False)
class DdrManageAttributes(Value):
    model_size: int = 0
    input_buffer_size: int = 0
    input_buffer_count: int = 0
    result_buffer_size: int = 0
    result_buffer_count: int = 0


@dataclass(repr=False)
class InferenceConfiguration(Value):
    enable_frame_drop: bool = False


@dataclass(repr=False)
class ProfileModelStatistics(Value):
    model_id: int = 0
    inference_count: int = 0
    cpu_op_count: int = 0
    avg_pre_process_ms: float = 0.0
    avg_inference_ms: float = 0.0
    avg_cpu_op_ms: float = 0.0
    avg_cpu_op_per_cpu_node_ms: float = 0.0
    avg_post_process_ms: float = 0.0


@dataclass(repr=False)
class ProfileData(Value):
    _SHOWN = "model_profiled_num model_statistic_list"

    model_statistic_list: list[ProfileModelStatistics] = field(default_factory=list)

    @property
    def model_profiled_num(self) -> int:
        return len(self.model_statistic_list)


# No call returns the classes below; scripts keep their own results in them.


@dataclass(repr=False)
class BoundingBox(Value):
    x1: float = 0
    y1: float = 0
    x2: float = 0
    y2: float = 0
    score: float = 0
    class_num: int = 0


@dataclass(repr=False)
class Point(Value):
    x: int = 0
    y: int = 0


@dataclass(repr=False)
class LandMark(Value):
    _SHOWN = "score blur class_num point_list"

    point_list: list[Point] = field(default_factory=list)
    score: float = 0
    blur: float = 0
    class_num: int = 0


@dataclass(repr=False)
class Classification(Value):
    class_num: int = 0
    score: float = 0


def _features(dtype: type) -> Any:
    return field(default_factory=lambda: np.zeros(Const.FR_FEAT_LENGTH.value, dtype))


@dataclass(repr=False, eq=False)
class FaceRecognize(Value):
    feature_map: np.ndarray = _features(np.float32)  # noqa: RUF009
    feature_map_fixed: np.ndarray = _features(np.int8)  # noqa: RUF009
