"""Options that the commands for boards share."""

import math
from collections.abc import Callable
from typing import Any

import click

from kneron_mdl.cli._common import NUMBER
from kneron_mdl.core.flash_maps import FLASH_MAPS

Command = Callable[..., Any]


class _Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if not math.isfinite(seconds):
            self.fail(f"{value!r} is not a number of seconds", param, ctx)
        return seconds


SECONDS = _Seconds(min=0)
PORT_HELP = "A serial port, or a pyserial URL such as socket://127.0.0.1:7000."

_MAP_OPTIONS = (
    click.option(
        "--map",
        "flash_map",
        metavar="NAME",
        help=f"The flash map: {', '.join(known.name for known in FLASH_MAPS)}, nand or nor.",
    ),
    click.option("--info-address", type=NUMBER, help="Of fw_info.bin, for a product's own map."),
    click.option("--models-address", type=NUMBER, help="Of all_models.bin."),
    click.option("--flash-bytes", type=NUMBER, help="The size of the flash."),
)


def map_options(function: Command) -> Command:
    """The command gets `flash_map`, `info_address`, `models_address` and `flash_bytes`."""
    for option in reversed(_MAP_OPTIONS):
        function = option(function)
    return function


def wait_option(default: float) -> Callable[[Command], Command]:
    """The command gets `wait_s`."""
    return click.option(
        "--wait",
        "wait_s",
        type=SECONDS,
        default=default,
        show_default=True,
        help="How long to wait for a reset.",
    )
