"""Options that the commands for boards share."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from typing import Any, NamedTuple

import click

from firmware_bridge.board import Board
from firmware_bridge.opening import is_usb, open_board
from firmware_bridge.uart import rom
from firmware_bridge.uart.link import ONLY_PORT
from firmware_bridge.uart.stubs import VENDOR_STUB
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import NUMBER, PATH, progress_display
from kneron_mdl.core import programmer
from kneron_mdl.core.errors import Error, InputError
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
PORT_HELP = "A serial port or a pyserial URL.  [default: the only port]"

_PORT_SETTINGS = (
    "stub",
    "baud",
    "chunk_bytes",
    "wait_s",
    "flash_map",
    "info_address",
    "models_address",
    "flash_bytes",
)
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


_BOARD_OPTIONS = (
    click.option("--port", "ports", multiple=True, help=PORT_HELP),
    click.option("--device", "devices", multiple=True, help="A USB device instead: usb[:KN]."),
    click.option("--stub", type=PATH, help=f"For a KL720 on a port: {VENDOR_STUB}."),
    click.option(
        "--baud",
        type=NUMBER,
        default=programmer.BAUD,
        show_default=True,
        help="Of our own stub; a poor adapter may need 460800, 230400 or 115200.",
    ),
    wait_option(rom.RESET_WAIT_S),
)


def board_options(function: Command) -> Command:
    """The command gets `ports`, `devices`, `stub`, `baud` and `wait_s`."""
    for option in reversed(_BOARD_OPTIONS):
        function = option(function)
    return function


def named_boards(ports: Sequence[str], devices: Sequence[str]) -> list[str]:
    """Each board once, as `open_board` takes it."""
    names = list(ports)
    for device in devices:
        kind, _, port = device.partition(":")
        if kind not in ("usb", "uart") or (kind == "uart" and "," in port):
            raise InputError(f"{device!r} is not a USB device; a serial port is named with --port")
        names.append(device if kind == "usb" else port or ONLY_PORT)
    return list(dict.fromkeys(names)) or [ONLY_PORT]


def prompt(text: str) -> None:
    """Ask the person at the board for something."""
    click.echo(printable(text), err=True)


@contextmanager
def opened(
    name: str, options: Mapping[str, Any], chip: str | None = None, **settings: Any
) -> Iterator[Board]:
    """The board, by those of a command's `options` that apply to its link. `settings` win."""
    wanted = {} if is_usb(name) else {key: options[key] for key in _PORT_SETTINGS if key in options}
    with (
        progress_display() as progress,
        open_board(name, chip, progress=progress, prompt=prompt, **{**wanted, **settings}) as board,
    ):
        yield board


class Outcome(NamedTuple):
    """A job on one board: what to say, the same for scripts, and why it counts as a failure."""

    text: str
    facts: Any = None  # a dataclass or a dict
    failure: str | None = None


def for_each_board(boards: Sequence[str], job: Callable[[str], Outcome], as_json: bool) -> None:
    """Do a job on one board after another. One that fails does not keep the others from theirs."""
    rows, failures = [], []
    for name in boards:
        label = f"{printable(name)}: " if len(boards) > 1 else ""
        try:
            outcome = job(name)
        except Error as error:
            if len(boards) == 1 and not as_json:
                raise
            outcome = Outcome("", None, str(error))
        if outcome.text and not as_json:
            click.echo(label + outcome.text)
        if outcome.failure:
            failures.append(label + "\n".join(map(printable, outcome.failure.split("\n"))))
        facts = _plain(outcome.facts) if is_dataclass(outcome.facts) else outcome.facts or {}
        rows.append({"board": name, "ok": not outcome.failure, "error": outcome.failure, **facts})
    if as_json:
        click.echo(json.dumps({"boards": rows}, indent=2, default=_plain))
    if failures:
        raise click.ClickException("\n".join(failures))


def _plain(value: Any) -> Any:
    """A dataclass or a path as JSON takes it."""
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)
