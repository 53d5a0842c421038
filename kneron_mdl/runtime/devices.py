"""The devices that a session can name."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kneron_mdl import __version__, cpu_ops
from kneron_mdl._support.notices import warn
from kneron_mdl.core.chips import CHIPS, find_chip
from kneron_mdl.core.errors import Error, InputError, UnsupportedError
from kneron_mdl.engines import available_engines
from kneron_mdl.npu_sim import SIMULATED_CHIPS
from kneron_mdl.runtime.providers import DeviceInfo, DeviceProvider

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


CPU = "cpu"
SIMULATOR = "sim"

_registered: dict[str, DeviceProvider] = {}
_installed: "dict[str, EntryPoint]" = {}  # found so far; a search reads every package's metadata


def list_devices() -> list[DeviceInfo]:
    """The simulators, `cpu`, and the boards that are connected now."""
    devices = [*_simulators(), _cpu()]
    for kind in {**_entry_points(), **_registered}:
        try:
            devices.extend(find_provider(kind).list_devices())
        except (Error, OSError) as error:
            warn(f"cannot list {kind} devices: {error}")
    return devices


def register_provider(kind: str, provider: DeviceProvider | None) -> None:
    """Serve the devices `kind` and `kind:ADDRESS` without an entry point; None withdraws them."""
    if kind in (CPU, SIMULATOR) or not kind or ":" in kind:
        raise InputError(f"{kind!r} cannot name a provider")
    if provider is None:
        _registered.pop(kind, None)
    else:
        _registered[kind] = provider


def is_board(device: str) -> bool:
    """Whether a provider serves the device."""
    return device != CPU and device.partition(":")[0] != SIMULATOR


def simulated_chip(device: str) -> str | None:
    """The chip that `sim:CHIP` names; None for any other device."""
    kind, _, chip = device.partition(":")
    return find_chip(chip).name if kind == SIMULATOR and chip else None


def device_chip(device: str, options: Mapping[str, Any]) -> str | None:
    """The chip of a simulator or a board; None if any will do, or if the board does not tell."""
    if not is_board(device):
        return simulated_chip(device)
    kind, _, address = device.partition(":")
    find = getattr(find_provider(kind), "find_target", None)
    return find(address, options) if find else None


def check_device(device: object) -> str:
    """`device`, if it is a well-formed name of a known kind."""
    if not isinstance(device, str):
        raise InputError(f"a device is named by a string, not by {device!r}")
    if is_board(device):
        find_provider(device.partition(":")[0])
    else:
        simulated_chip(device)
    return device


def _simulators() -> list[DeviceInfo]:
    from kneron_mdl.compiler.targets import TARGETS

    engines = tuple(f"engine:{name}" for name in (*available_engines(), "reference"))
    extensions = (*engines, *cpu_ops.operator_names())
    return [
        DeviceInfo(
            f"{SIMULATOR}:{chip.name}",
            "simulator",
            chip.name,
            __version__,
            feature_level=2 if chip.name in TARGETS else 1,
            extensions=extensions,
            description=f"simulated {chip.name}; `sim` picks the model's chip",
        )
        for chip in CHIPS
        if chip.name in SIMULATED_CHIPS
    ]


def _cpu() -> DeviceInfo:
    has_runtime = importlib.util.find_spec("onnxruntime") is not None
    return DeviceInfo(
        CPU,
        "cpu",
        None,
        __version__,
        feature_level=2 if has_runtime else 1,
        extensions=(*(["onnxruntime"] if has_runtime else []), *cpu_ops.operator_names()),
        description="this computer; source models run in float",
    )


def _entry_points() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    _installed.update((point.name, point) for point in entry_points(group="kneron_mdl.devices"))
    return _installed


def find_provider(kind: str) -> DeviceProvider:
    """The registered or installed provider of one kind of device."""
    if kind in _registered:
        return _registered[kind]
    points = _installed if kind in _installed else _entry_points()
    if kind not in points:
        known = ", ".join([SIMULATOR, CPU, *sorted({*points, *_registered})])
        raise InputError(
            f"unknown device {kind!r}; the kinds are {known}, and `kneron-mdl devices` lists them"
        )
    try:
        return points[kind].load()
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"the provider of {kind} devices does not load: {error}") from error
