"""Giving this package to a script under the name `kp`."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from kneron_mdl import parser
from kneron_mdl.npu_sim import SIMULATED_CHIPS
from kneron_mdl.vendor_api import kp
from kneron_mdl.vendor_api.kp import dongles, enums, errors, group, values
from kneron_mdl.vendor_api.kp.dongles import Settings
from kneron_mdl.vendor_api.kp.hints import Hints
from kneron_mdl.vendor_api.scripts import add_to_search_path, new_module

_VARIABLE = "KNERON_MDL_PLUS"
_PATH = Path(__file__).with_name("_path")  # holds a `kp` for child processes to find


def settings_for(
    hints: Hints,
    devices: Sequence[str] = (),
    engine: str = "auto",
    flash: Path | None = None,
    version: str | None = None,
) -> Settings:
    """The devices for a script. What the caller states comes before the script's hints."""
    chip = parser.load(flash).target if flash else None
    return Settings(
        devices,
        engine,
        os.path.abspath(flash) if flash else None,
        version or hints.version,
        chip if chip and chip in SIMULATED_CHIPS else hints.likely_chip,
        hints.checks_chip,
    )


def install(settings: Settings | None = None) -> None:
    """Make `import kp` give this interface, here and in the Python processes started from here."""
    settings = settings or Settings(**json.loads(os.environ.get(_VARIABLE, "{}")))
    dongles.configure(settings)
    _register_modules()
    os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(settings))
    add_to_search_path(_PATH)


def _register_modules() -> None:
    """Scripts also import from the modules inside the vendor's package."""
    everything = {name: getattr(kp, name) for name in kp.__all__}
    modules: dict[str, ModuleType | dict[str, Any]] = {
        "kp.core": kp.core,
        "kp.inference": kp.inference,
        "kp.v1": kp.v1,
        "kp.v1.inference": kp.inference,
        "kp.KP": everything,
        "kp.KPBaseClass": {},
        "kp.KPBaseClass.ValueBase": {"ValueRepresentBase": values.ValueRepresentBase},
        "kp.KPConstant": {"Const": enums.Const},
        "kp.KPCore": {"KPCore": kp.core},
        "kp.KPEnum": everything,
        "kp.KPException": {"ApiException": errors.ApiException, **everything},
        "kp.KPInference": {"KPInference": kp.inference},
        "kp.Legacy": {},
        "kp.Legacy.V1": kp.v1,
        "kp.Legacy.V1.KPValue": kp.v1,
        "kp.KPValue": {"DeviceGroupContent": group.DeviceGroupContent, **everything},
    }
    sys.modules["kp"] = kp
    for name, content in modules.items():
        module = content if isinstance(content, ModuleType) else new_module(name, content)
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
