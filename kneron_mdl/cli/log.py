"""`kneron-mdl log`: what a board's firmware prints."""

import json
from contextlib import suppress

import click

from firmware_bridge.opening import read_log
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._board_options import PORT_HELP, SECONDS, named_boards
from kneron_mdl.cli._common import json_option
from kneron_mdl.cli._signals import sigterm_as_ctrl_c


@click.command("log")
@click.option("--port", "ports", multiple=True, help=PORT_HELP)
@click.option("--device", "devices", multiple=True, help="A USB device instead: usb[:KN].")
@click.option("--seconds", type=SECONDS, help="Stop after this long instead of at Ctrl-C.")
@json_option
@sigterm_as_ctrl_c()
def command(
    ports: tuple[str, ...], devices: tuple[str, ...], seconds: float | None, as_json: bool
) -> None:
    """Show what the firmware prints: on UART0, or for a KL720 also on USB."""
    board, *others = named_boards(ports, devices)
    if others:
        raise click.UsageError("name one board")
    with suppress(KeyboardInterrupt):  # Ctrl-C is how watching ends
        for line in read_log(board, seconds):
            click.echo(json.dumps({"text": line}) if as_json else printable(line))
