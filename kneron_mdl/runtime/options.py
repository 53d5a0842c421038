"""Everything that can be chosen when a session opens."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kneron_mdl._support.arguments import whole_number
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.npu_sim.simulator import check_engine
from kneron_mdl.runtime.devices import check_device
from kneron_mdl.runtime.jobs import check_timeout
from kneron_mdl.runtime.providers import DeviceInfo

if TYPE_CHECKING:
    from kneron_mdl.compiler import Quantization

# Each preference, and the code generator's preference that serves it.
PREFERENCES = {
    "fast-single-answer": "performance",
    "sustained-speed": "performance",
    "low-power": "performance",
    "memory": "memory",
    "compile-time": "compile-time",
}


@dataclass(frozen=True)
class Options:
    """A session's arguments, which `Session` describes."""

    devices: tuple[str, ...]
    engine: str = "auto"
    threads: int | None = None
    device_options: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    preference: str = "fast-single-answer"
    cpu_fallback: bool = True
    source_outputs: bool = False
    # The rest applies to source models only.
    input_shapes: Mapping[str, Sequence[int]] | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    bgr: bool = False
    quantization: "Quantization | None" = None
    placement: Mapping[str, str] = field(default_factory=dict)
    calibration: Any = None
    auto_compile: int | None = None
    records_file: PathLike | None = None
    cache_dir: PathLike | None = None
    cache_token: str | bytes | None = None
    compile_timeout: float | None = None
    progress: Progress | None = None

    @classmethod
    def checked(cls, arguments: Mapping[str, Any], unknown: Iterable[str]) -> "Options":
        """From the arguments of `Session`, in which None stands for the default."""
        known = [each.name for each in dataclasses.fields(cls) if each.name != "devices"]
        for name in unknown:
            raise InputError(f"unknown option {name!r}; a session takes {', '.join(known)}")
        device = arguments["device"]
        devices = device if isinstance(device, list | tuple) else [device]
        names = tuple(each.name if isinstance(each, DeviceInfo) else each for each in devices)
        given = {name: arguments[name] for name in known if arguments[name] is not None}
        for name in given.keys() & {"auto_compile", "threads"}:
            given[name] = whole_number(given[name], name)
        for name in given.keys() & {"records_file", "cache_dir"}:
            if not isinstance(given[name], str | os.PathLike):
                raise InputError(f"{name} must be a path, not {given[name]!r}")
            given[name] = Path(given[name]).absolute()  # it is also used later, from any directory
        return cls(names, **given)

    def __post_init__(self) -> None:
        check_engine(self.engine, self.threads)
        check_timeout(self.compile_timeout, "compile_timeout")
        for name in ("device_options", "placement"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"{name} must be a mapping, not {getattr(self, name)!r}")
        if not isinstance(self.preprocessing, Preprocessing):
            raise InputError(f"preprocessing must be a Preprocessing, not {self.preprocessing!r}")
        for name in ("cpu_fallback", "source_outputs", "bgr"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not self.devices:
            raise InputError("name at least one device")
        for device in (*self.devices, *self.placement.values()):
            check_device(device)
        if not isinstance(self.preference, str) or self.preference not in PREFERENCES:
            raise InputError(
                f"unknown preference {self.preference!r}; choose from {', '.join(PREFERENCES)}"
            )
        self._check_compilation()

    @property
    def thread_count(self) -> int | None:
        """The threads of one run. Saving power, or keeping cores free for others, takes one."""
        frugal = self.preference in ("low-power", "sustained-speed")
        return 1 if self.threads is None and frugal else self.threads

    def _check_compilation(self) -> None:
        count = self.auto_compile
        if count is not None and self.calibration is not None:
            raise InputError("give calibration or auto_compile, not both")
        if self.records_file is not None and count is None:
            raise InputError("records_file needs auto_compile")
        if self.progress is not None and not callable(self.progress):
            raise InputError(f"progress must be a function, not {self.progress!r}")
        if not isinstance(self.cache_token, str | bytes | None):
            raise InputError(f"cache_token must be text or bytes, not {self.cache_token!r}")
        if self.cache_token is not None and self.cache_dir is None:
            raise InputError("cache_token needs a cache_dir")
