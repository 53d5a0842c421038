"""`kneron-mdl monitor`: the boxes that the UART-out firmware prints."""

import json
from contextlib import closing, suppress
from dataclasses import asdict

import click

from firmware_bridge.uart import monitor
from firmware_bridge.uart.link import ONLY_PORT
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._board_options import PORT_HELP, SECONDS
from kneron_mdl.cli._common import chip_option, json_option
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.core.chips import find_chip
from kneron_mdl.reports.boards import describe_frame


@click.command("monitor")
@click.option("--port", default=ONLY_PORT, help=PORT_HELP)
@click.option("--start", type=click.Choice(monitor.CAMERAS), help="Start this camera first.")
@chip_option("chip", "KL520 or KL720; their keys for --start differ.")
@click.option("--frames", type=click.IntRange(1), help="Stop after this many frames.")
@click.option(
    "--wait",
    "wait_s",
    type=SECONDS,
    default=30.0,
    show_default=True,
    help="Give up after this long without a frame.",
)
@json_option
@sigterm_as_ctrl_c()
def command(
    port: str, start: str | None, chip: str | None, frames: int | None, wait_s: float, as_json: bool
) -> None:
    """Decode the text stream of the UART-out firmware. Its other lines go to stderr."""
    if start and not chip:
        raise click.UsageError("--start needs --chip")
    events = monitor.watch(port, find_chip(chip).name if chip else None, start, wait_s)
    count = 0
    with suppress(KeyboardInterrupt), closing(events):  # Ctrl-C is how watching ends
        for event in events:
            if isinstance(event, str):
                click.echo(printable(event), err=True)
                continue
            click.echo(json.dumps(asdict(event)) if as_json else describe_frame(count, event))
            count += 1
            if count == frames:
                return
