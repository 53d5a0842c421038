"""Running models: sessions, devices, memory, pipelines and watchers."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names

if TYPE_CHECKING:
    from kneron_mdl.runtime.burst import Burst
    from kneron_mdl.runtime.devices import list_devices, register_provider
    from kneron_mdl.runtime.futures import RunFuture
    from kneron_mdl.runtime.jobs import Timing
    from kneron_mdl.runtime.memory import Memory
    from kneron_mdl.runtime.pipeline import Outcome, Pipeline
    from kneron_mdl.runtime.plan import Placement, Plan
    from kneron_mdl.runtime.providers import DeviceInfo, DeviceProvider, DeviceResult, LoadedModel
    from kneron_mdl.runtime.session import Session
    from kneron_mdl.runtime.support import Support, supported_operators
    from kneron_mdl.runtime.tensor_info import TensorInfo
    from kneron_mdl.runtime.watching import Dump, MinMax, Profile, Trace, Watcher

# Names load on first use, so that one run does not pay for all of them.
_HOMES = {
    "burst": "Burst",
    "devices": "list_devices register_provider",
    "futures": "RunFuture",
    "jobs": "Timing",
    "memory": "Memory",
    "pipeline": "Outcome Pipeline",
    "plan": "Placement Plan",
    "providers": "DeviceInfo DeviceProvider DeviceResult LoadedModel",
    "session": "Session",
    "support": "Support supported_operators",
    "tensor_info": "TensorInfo",
    "watching": "Dump MinMax Profile Trace Watcher",
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

__all__ = [
    "Burst",
    "DeviceInfo",
    "DeviceProvider",
    "DeviceResult",
    "Dump",
    "LoadedModel",
    "Memory",
    "MinMax",
    "Outcome",
    "Pipeline",
    "Placement",
    "Plan",
    "Profile",
    "RunFuture",
    "Session",
    "Support",
    "TensorInfo",
    "Timing",
    "Trace",
    "Watcher",
    "list_devices",
    "register_provider",
    "supported_operators",
]
