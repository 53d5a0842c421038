"""`kneron-mdl probe`: the chip and boot mode, from the ROM's banner."""

import json
from dataclasses import asdict

import click

from firmware_bridge.uart import rom
from firmware_bridge.uart.link import ONLY_PORT, connected
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._board_options import PORT_HELP, wait_option
from kneron_mdl.cli._common import json_option
from kneron_mdl.reports.boards import describe_boot


@click.command("probe")
@click.option("--port", default=ONLY_PORT, help=PORT_HELP)
@wait_option(rom.RESET_WAIT_S)
@json_option
def command(port: str, wait_s: float, as_json: bool) -> None:
    """Name the chip and boot mode on a serial port. Press reset; nothing is sent."""
    with connected(port) as link:
        click.echo(f"Listening on {printable(link.name)}; press reset on the board.", err=True)
        report = rom.probe(link, wait_s)
    click.echo(json.dumps(asdict(report)) if as_json else describe_boot(report))
