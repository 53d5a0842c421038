"""What a package implements to offer devices to `Session`.

A provider is an object named by an entry point of the group `kneron_mdl.devices`. The entry
point's name is the first part of a device's name: `serial:COM3` asks the provider `serial` to open
the address `COM3`, and a plain `usb` asks `usb` for the address "".
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from kneron_mdl.dram_formats import Preprocessing
    from kneron_mdl.parser import Model, Nef

Buffer = bytes | bytearray | memoryview | np.ndarray


@dataclass(frozen=True)
class DeviceInfo:
    """One row of the device list."""

    name: str  # what `Session(device=...)` takes
    type: str  # "simulator", "cpu" or "board"
    target: str | None = None  # the chip, where it is known
    version: str = ""
    feature_level: int = 1  # 1 runs compiled files; 2 also runs regions of source models
    extensions: tuple[str, ...] = ()
    description: str = ""


@dataclass(frozen=True)
class DeviceResult:
    """What one run on a device gave."""

    buffers: Sequence[Buffer]  # one for each of `model.outputs`, in that tensor's DRAM layout
    seconds: float | None = None  # on the device, if it says


class LoadedModel(ABC):
    """One model, ready on one device. A session makes one call at a time, from any thread.

    A failure raises `DeviceError`, or `DeadlineError` once `timeout` seconds have passed. With
    `timeout=None` the device's own deadlines apply.
    """

    @abstractmethod
    def run_buffers(self, buffers: Sequence[Buffer], timeout: float | None = None) -> DeviceResult:
        """Run on one buffer for each of `model.inputs`, in that tensor's DRAM layout."""

    def run_pictures(
        self,
        pictures: Sequence[np.ndarray],
        options: "Preprocessing",
        timeout: float | None = None,
    ) -> DeviceResult | None:
        """Run on pictures, as `dram_formats.preprocess` takes them, pre-processed by the device.

        None means that the device cannot; the session then pre-processes on the host.
        """
        return None

    @abstractmethod
    def close(self) -> None:
        """Let go of the device. A second call does nothing."""


class DeviceProvider(Protocol):
    """Finds and opens the devices of one kind.

    It may also have `find_target(address, options)`, which gives the device's chip, or None if that
    cannot be told. Source models are then compiled for that chip.
    """

    def list_devices(self) -> Sequence[DeviceInfo]:
        """The devices present now, found without disturbing them."""

    def open(
        self, address: str, nef: "Nef", model: "Model", options: Mapping[str, Any]
    ) -> LoadedModel:
        """Make `model`, one of `nef.models`, ready. `options` is the session's `device_options`."""
