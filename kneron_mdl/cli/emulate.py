"""`kneron-mdl emulate`: a virtual board for other programs to talk to."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from firmware_bridge.virtual import BoardOptions, BoardServer, Faults, VirtualBoard
from firmware_bridge.virtual.options import FIRMWARES, STRAPS, parse_rules
from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import decode_text
from kneron_mdl.cli._board_options import SECONDS, map_options
from kneron_mdl.cli._common import NUMBER, OUTPUT, chip_option
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.flash_maps import find_flash_map

_TCP_PORT = click.IntRange(0, 65535)
_CONSOLE_HELP = f"Type `reset` to press reset, `reset {'|'.join(STRAPS)}` to move the strap first."
_SHOWN_COMPLAINTS = 100
_VERSIONS = {"2.1.0": (2, 1, 0), "2.2.0": (2, 2, 0)}


@click.command("emulate")
@chip_option("chip", "KL520 or KL720.", required=True)
@click.option("--flash-file", type=OUTPUT, required=True, help="A flat image; created if absent.")
@click.option(
    "--strap",
    type=click.Choice(STRAPS),
    default="uart",
    show_default=True,
    help="Where the board boots from; uart is the ROM's menu.",
)
@click.option("--firmware", type=click.Choice(FIRMWARES), default="kdp2", show_default=True)
@click.option(
    "--firmware-version",
    "version",
    type=click.Choice(_VERSIONS),
    default="2.1.0",
    show_default=True,
    help="That KDP2 reports; the second is that of Kneron PLUS 3.1.",
)
@map_options
@click.option(
    "--socket", "use_socket", is_flag=True, help="Serve the UART as socket://, not a pty."
)
@click.option("--serial-port", type=_TCP_PORT, help="The same, on this loopback port.")
@click.option("--usb-port", type=_TCP_PORT, default=0, help="The loopback port for USB.")
@click.option("--paced", is_flag=True, help="Take the line's real time, and mind the baud rate.")
@click.option("--erase-time", "erase_s", type=SECONDS, default=0.0, help="For each unit.")
@click.option("--ram-loader", is_flag=True, help="The stub behaves as the KL520's minions.bin.")
@click.option("--kn-number", type=NUMBER, default=BoardOptions.kn_number, help="Its serial number.")
@click.option(
    "--fault",
    "faults",
    multiple=True,
    help="lose=RATE, corrupt=RATE, stray=RATE, nak=RATE, bad-block=ADDRESS, wrong-strap, deaf, "
    "or after N bytes: silence=N, unplug=N, power-cut=N. For --device uart: ddr-bytes=N, "
    "stuck-ddr, no-npu, blank-npu, npu-error, npu-hang, lost-run-reply.",
)
@click.option("--seed", type=int, default=0, help="Of the faults.")
@click.option("--rule", "rules", multiple=True, metavar="NAME=CHOICE", help="Other arithmetic.")
@click.option("--console", is_flag=True, help="Read `reset` from stdin even if it is no terminal.")
def command(
    chip: str,
    flash_file: Path,
    use_socket: bool,
    serial_port: int | None,
    usb_port: int,
    faults: tuple[str, ...],
    seed: int,
    rules: tuple[str, ...],
    console: bool,
    **settings: Any,
) -> None:
    """Serve a virtual board until stopped.

    The first line of the output is its serial port, and the second its USB device.
    """
    chip = find_chip(chip).name
    moves = [settings.pop(name) for name in ("info_address", "models_address", "flash_bytes")]
    settings["flash_map"] = find_flash_map(chip, settings["flash_map"]).moved(*moves)
    settings["rules"] = parse_rules(chip, rules) if rules else None
    settings["version"] = _VERSIONS[settings["version"]]
    options = BoardOptions(faults=Faults.parse(faults, seed), **settings)
    board = VirtualBoard(chip, flash_file, options, _Complaints())
    if use_socket and serial_port is None:
        serial_port = 0  # any free one
    server = BoardServer(board, serial_port, usb_port)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
    with suppress(KeyboardInterrupt):  # Ctrl-C is how serving ends
        click.echo(f"{server.port_name}\nusb:virtual={server.usb_port}")
        if console or _owns_terminal():
            click.echo(_CONSOLE_HELP, err=True)
            threading.Thread(target=_read_console, args=(server,), daemon=True).start()
        server.serve()


class _Complaints:
    """Shows only the first ones: a full stderr pipe that nobody reads would stop the board."""

    count = 0

    def __call__(self, text: str) -> None:
        self.count += 1
        if self.count <= _SHOWN_COMPLAINTS:
            more = " (no more will be shown)" if self.count == _SHOWN_COMPLAINTS else ""
            click.echo(f"Board: {printable(text)[:300]}{more}", err=True)


def _owns_terminal() -> bool:
    """Whether a person types here. A background job that read the terminal would be stopped."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    with suppress(OSError):
        return sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


def _read_console(server: BoardServer) -> None:
    # Unbuffered, because a daemon thread must not hold the lock of sys.stdin at exit.
    with suppress(OSError), open(sys.stdin.fileno(), "rb", 0, closefd=False) as stdin:
        for line in stdin:
            order, *strap = decode_text(line, "ascii", "replace").split() or [""]
            if order == "reset":
                server.reset(*strap[:1])
            elif order:
                click.echo(_CONSOLE_HELP, err=True)
