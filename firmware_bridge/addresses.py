"""Device names such as `usb:0x12345678,firmware=res/firmware` and `serial:COM3,baud=115200`."""

import os
from collections.abc import Mapping
from typing import Any

from kneron_mdl.core.errors import InputError

_ENVIRONMENT = {"firmware": "KNERON_MDL_FIRMWARE", "virtual": "KNERON_MDL_VIRTUAL_USB"}
_PYTHON_ONLY = ("backend", "link", "progress")  # their values are objects
_CHOICES = {
    "model": ("auto", "flash", "send"),
    **dict.fromkeys(("reboot", "probe", "verify"), ("yes", "no")),
}


def split_address(
    address: str, options: Mapping[str, Any], known: tuple[str, ...]
) -> tuple[str, dict[str, Any]]:
    """The part that names the device, and every option: those in the address win."""
    defaults = {key: os.environ.get(name) for key, name in _ENVIRONMENT.items() if key in known}
    merged: dict[str, Any] = {key: value for key, value in defaults.items() if value}
    merged |= {
        key: str(value) if isinstance(value, int) else value for key, value in options.items()
    }
    first, *rest = address.split(",")
    if first.partition("=")[0] in known:
        first, rest = "", [first, *rest]
    for text in filter(None, rest):
        key, _, value = text.partition("=")
        merged[key] = value
    for key, value in merged.items():
        if key not in known:
            typed = ", ".join(name for name in known if name not in _PYTHON_ONLY)
            raise InputError(f"unknown device option {key!r}; choose from {typed}")
        if value not in _CHOICES.get(key, (value,)):
            raise InputError(f"the device option {key} is one of {', '.join(_CHOICES[key])}")
    return first, merged


def number(value: object, what: str, limit: int) -> int:
    """An option's value, decimal or 0x, from 1 to `limit`."""
    text = str(value).lower()
    try:
        result = int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        result = 0
    if not 0 < result <= limit:
        raise InputError(f"{what} must be a number from 1 to {limit}, not {value!r}")
    return result
