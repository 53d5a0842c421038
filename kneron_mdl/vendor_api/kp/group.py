"""Connected devices: their model, their sessions and their queue."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kneron_mdl import parser
from kneron_mdl.core.errors import Error
from kneron_mdl.npu_sim import SIMULATED_CHIPS
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.devices import is_board
from kneron_mdl.runtime.session import Session
from kneron_mdl.vendor_api.kp.descriptors import ModelNefDescriptor, describe_file
from kneron_mdl.vendor_api.kp.dongles import Dongle, Hub, product_id
from kneron_mdl.vendor_api.kp.errors import Refusal, instance, invalid
from kneron_mdl.vendor_api.kp.fifo import Fifo, Inference, disconnected
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode
from kneron_mdl.vendor_api.kp.values import DdrManageAttributes, Value

Start = Callable[[Sequence[np.ndarray]], "Future[Any]"]


@dataclass
class Totals:
    """The profile of one model."""

    count: int = 0
    knots: int = 0
    preprocess_seconds: float = 0.0
    device_seconds: float = 0.0


class Connection:
    """Simulated dongles share one session for each model; its threads use the cores."""

    def __init__(self, hub: Hub, port_ids: Sequence[int]) -> None:
        self.settings = hub.settings
        self.dongles = hub.claim(port_ids)
        self.fifo = Fifo(len(self.dongles))
        self.nef: Nef | None = None
        self.ddr = DdrManageAttributes()
        self.profile: dict[int, Totals] | None = None
        self.is_closed = False
        is_one_chip = len({dongle.chip for dongle in self.dongles}) == 1
        self._was_chosen_by_chip = self.settings.checks_chip and is_one_chip and 0 not in port_ids
        self._sessions: dict[tuple[str, int], Session] = {}
        self._latest_runs: dict[str, Future[Any]] = {}
        self._send_count = 0
        self._lock = threading.RLock()  # guards the model and the sessions
        self._sending = threading.Lock()

    @property
    def chip(self) -> str:
        return self.dongles[0].chip

    def dongle_at(self, port_id: int) -> Dongle:
        """The group's dongle at a port; the first for port 0."""
        for dongle in self.dongles:
            if port_id in (0, dongle.port_id):
                return dongle
        raise Refusal(
            ApiReturnCode.KP_ERROR_DEVICE_NOT_EXIST_10, f"the group has no device at port {port_id}"
        )

    def load(self, nef: Nef) -> None:
        """Make the file's models the group's."""
        self._check_chip(nef.target)
        with self._lock:
            self.unload()
            for dongle in self.dongles:
                dongle.chip = nef.target
            try:
                for model in nef.models:
                    parser.require_runnable(model)
                # Of several models, the script may never use some.
                for dongle in self.dongles if len(nef.models) == 1 else ():
                    self._session(dongle.device, nef, nef.models[0])
            except Error:
                self.unload()
                raise
            self.nef = nef

    def unload(self) -> None:
        """Cancel every run, and close the sessions."""
        with self._lock:
            self.fifo.clear()
            self.nef = None
            self._latest_runs.clear()
            while self._sessions:
                self._sessions.popitem()[1].close()

    def close(self) -> None:
        """Unload, and free the dongles."""
        self.is_closed = True
        self.fifo.clear(close=True)
        self.unload()
        for dongle in self.dongles:
            dongle.is_connected = False

    def model(self, model_id: int, input_count: int) -> Model:
        """The loaded model with this id, which must have so many inputs."""
        nef = self.nef
        if nef is None:
            raise Refusal(ApiReturnCode.KP_ERROR_MODEL_NOT_LOADED_35, "no model has been loaded")
        model = nef.model(model_id)
        if input_count != len(model.inputs):
            raise invalid(f"model {model_id} takes {len(model.inputs)} inputs, not {input_count}")
        return model

    def check_buffers(self, sizes: Sequence[int]) -> None:
        """Hold a send to the input buffers that the script has asked for."""
        if 0 < self.ddr.input_buffer_count < len(sizes):
            raise Refusal(
                ApiReturnCode.KP_ERROR_FIFOQ_INPUT_BUFF_COUNT_NOT_ENOUGH_42,
                f"{len(sizes)} inputs need more than {self.ddr.input_buffer_count} buffers",
            )
        if 0 < self.ddr.input_buffer_size < max(sizes, default=0):
            raise Refusal(
                ApiReturnCode.KP_ERROR_SEND_DATA_TOO_LARGE_15,
                f"{max(sizes)} bytes do not fit input buffers of {self.ddr.input_buffer_size}",
            )

    def send(self, model: Model, make: Callable[[Start], list[Inference]]) -> None:
        """Queue what `make` returns. It starts its runs on the device whose turn it is."""
        with self._sending:
            self.fifo.wait_for_room()
            with self._lock:
                if self.nef is None or not any(each is model for each in self.nef.models):
                    raise Refusal(ApiReturnCode.KP_ERROR_MODEL_NOT_LOADED_35, "the model is gone")
                device = self.dongles[self._send_count % len(self.dongles)].device
                self._send_count += 1
                session = self._session(device, self.nef, model)

                def start(inputs: Sequence[np.ndarray]) -> "Future[Any]":
                    self._latest_runs[device] = session.run_async(*inputs, raw=True)
                    return self._latest_runs[device]

                self.fifo.put(make(start))

    def count(self, inference: Inference, device_seconds: float) -> None:
        """Add a finished run to the profile, if there is one."""
        with self._lock:
            if self.profile is not None:
                totals = self.profile.setdefault(inference.model.id, Totals())
                totals.count += 1
                totals.knots += len(inference.model.cpu_knots)
                totals.preprocess_seconds += inference.preprocess_seconds
                totals.device_seconds += device_seconds

    def totals(self) -> list[tuple[int, Totals]]:
        """A copy of the profile, by model id."""
        with self._lock:
            return [(key, replace(totals)) for key, totals in (self.profile or {}).items()]

    def _session(self, device: str, nef: Nef, model: Model) -> Session:
        if (device, model.id) not in self._sessions:
            if is_board(device):
                self._release(device)
            self._sessions[device, model.id] = Session(nef, model.id, device, self.settings.engine)
        return self._sessions[device, model.id]

    def _release(self, board: str) -> None:
        """A board serves one session at a time."""
        if board in self._latest_runs:
            with suppress(Error):  # its receiver will be told
                self._latest_runs.pop(board).result()
        for key in [key for key in self._sessions if key[0] == board]:
            self._sessions.pop(key).close()

    def _check_chip(self, target: str) -> None:
        if target not in SIMULATED_CHIPS:
            raise Refusal(
                ApiReturnCode.KP_ERROR_UNSUPPORTED_DEVICE_44,
                f"the model is for the {target}; only the {', '.join(SIMULATED_CHIPS)} run",
            )
        for dongle in self.dongles:
            if dongle.chip != target and (dongle.is_chip_fixed or self._was_chosen_by_chip):
                raise Refusal(
                    ApiReturnCode.KP_ERROR_INVALID_MODEL_21,
                    f"the model is for the {target}, but port {dongle.port_id} has a "
                    f"{dongle.chip}; `kneron-mdl plus --device {target}` changes the devices",
                )


@dataclass(repr=False)
class DeviceGroupContent(Value):
    _HEXADECIMAL = "product_id"

    timeout: int = 0
    num_device: int = 0
    product_id: int = 0
    loaded_model_nef_descriptor: ModelNefDescriptor = field(default_factory=ModelNefDescriptor)
    ddr_manage_attributes: DdrManageAttributes = field(default_factory=DdrManageAttributes)


_connections: "weakref.WeakValueDictionary[int, Connection]" = weakref.WeakValueDictionary()


class DeviceGroup(Value):
    """A script's handle on a connection, which ends when the first handle is dropped."""

    _SHOWN = "address content"
    _HEXADECIMAL = "address"

    def __init__(self, address: int) -> None:
        self.address = address
        self._connection = _connections.get(address)
        self._end: Callable[[], Any] = lambda: None

    @property
    def content(self) -> DeviceGroupContent:
        """The group's state now."""
        connection = self._connection
        if connection is None or connection.is_closed:
            return DeviceGroupContent()
        return DeviceGroupContent(
            connection.fifo.timeout_ms,
            len(connection.dongles),
            product_id(connection.chip),
            describe_file(connection.nef),
            replace(connection.ddr),
        )


def open_group(hub: Hub, port_ids: Sequence[int]) -> DeviceGroup:
    """Connect the dongles at these ports."""
    connection = Connection(hub, port_ids)
    _connections[id(connection)] = connection
    group = DeviceGroup(id(connection))
    group._end = weakref.finalize(group, connection.close)
    return group


def close_group(group: DeviceGroup) -> None:
    """End the group's connection."""
    instance(group, DeviceGroup)._end()


def connection_of(group: DeviceGroup) -> Connection:
    """The group's connection, which must be open."""
    connection = instance(group, DeviceGroup)._connection
    if connection is None or connection.is_closed:
        raise disconnected()
    return connection
