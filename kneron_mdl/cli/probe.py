"""`kneron-mdl probe`: the chip and boot mode, from the ROM's banner."""

import json
from dataclasses import asdict

import click

from firmware_bridge import rom
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._board_options import PORT_HELP, wait_option
from kneron_mdl.cli._common import json_option

_STATES = {
    "menu": "waiting at the menu, ready to flash",
    "xmodem": "waiting for XMODEM, ready to flash",
    "booting": "booting; to flash, set the strap to UART boot and reset",
}


@click.command("probe")
@click.option("--port", required=True, help=PORT_HELP)
@wait_option(rom.RESET_WAIT_S)
@json_option
def command(port: str, wait_s: float, as_json: bool) -> None:
    """Name the chip and boot mode on a serial port. Press reset; nothing is sent."""
    click.echo(f"Listening on {printable(port)}; press reset on the board.", err=True)
    report = rom.probe(port, wait_s)
    if as_json:
        click.echo(json.dumps(asdict(report)))
        return
    click.echo(f"Chip: {report.chip or 'not shown by the ROM'}")
    click.echo(f"Boot mode: {printable(report.mode)} ({_STATES[report.state]})")
