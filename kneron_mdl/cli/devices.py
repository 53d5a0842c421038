"""`kneron-mdl devices`."""

import dataclasses
import json

import click

from kneron_mdl._support.text import table
from kneron_mdl.cli._common import json_option
from kneron_mdl.runtime.devices import list_devices


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """List the simulators, the CPU, serial ports and Kneron USB devices.

    Each name can be given to `run --device`. --json adds each device's extensions.
    """
    devices = list_devices()
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(device) for device in devices], indent=2))
        return
    rows = [("Name", "Type", "Chip", "Version", "Level", "Description")]
    rows += [
        (d.name, d.type, d.target or "-", d.version or "-", str(d.feature_level), d.description)
        for d in devices
    ]
    click.echo(table(rows))
