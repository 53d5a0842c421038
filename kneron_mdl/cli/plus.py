"""`kneron-mdl plus`: run a Kneron PLUS script unchanged."""

import re
from pathlib import Path

import click

from kneron_mdl.cli._common import OUTPUT, PATH
from kneron_mdl.cli._scripts import run_users_script
from kneron_mdl.vendor_api.kp import launcher, opencv
from kneron_mdl.vendor_api.kp.hints import VERSION_PATTERN, read_hints


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="DEVICE[@PORT]",
    help="A device for the script to find: a chip such as KL720, sim, or a board of "
    "`kneron-mdl devices`. Repeat it for more.  [default: two simulators of each likely chip]",
)
@click.option(
    "--engine",
    type=click.Choice(["auto", "reference", "numpy", "native"]),
    default="auto",
    show_default=True,
)
@click.option("--flash", type=PATH, metavar="FILE", help="The model in the devices' flash.")
@click.option("--plus-version", metavar="X.Y.Z", help="What `kp.core.get_version` answers.")
@click.option(
    "--camera", type=PATH, metavar="VIDEO", help="A video or a picture to play as the camera."
)
@click.option(
    "--windows/--no-windows",
    default=None,
    help="Open OpenCV's windows.  [default: if there is a screen]",
)
@click.option(
    "--save-windows",
    type=OUTPUT,
    metavar="DIR",
    help="Open no window, and write the last picture of each to this folder.",
)
def command(
    script: Path,
    arguments: tuple[str, ...],
    devices: tuple[str, ...],
    engine: str,
    flash: Path | None,
    plus_version: str | None,
    camera: Path | None,
    windows: bool | None,
    save_windows: Path | None,
) -> None:
    """Run a Kneron PLUS Python script unchanged, with `import kp` served by simulated devices.

    Options go before SCRIPT; all that follows it is the script's. So is the exit status.
    """
    if windows and save_windows:
        raise click.UsageError("--save-windows opens no window; leave out --windows")
    if plus_version is not None and not re.fullmatch(VERSION_PATTERN, plus_version):
        raise click.BadParameter("write it like 2.3.0", param_hint="--plus-version")
    source = script.read_bytes()
    hints = read_hints(script, arguments)
    launcher.install(launcher.settings_for(hints, devices, engine, flash, plus_version))
    opencv.stand_in(camera, False if save_windows else windows, hints.quit_key, save_windows)
    run_users_script(script, source, arguments)
