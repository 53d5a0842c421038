"""`kneron-mdl plus`: run a Kneron PLUS script unchanged."""

import atexit
import gc
import os
import re
import sys
import traceback
from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.extras import require
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH
from kneron_mdl.core.errors import Error
from kneron_mdl.npu_sim import SIMULATED_CHIPS
from kneron_mdl.vendor_api.kp import launcher, opencv
from kneron_mdl.vendor_api.kp.dongles import Settings
from kneron_mdl.vendor_api.kp.hints import VERSION_PATTERN, read_hints


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="DEVICE[@PORT]",
    help="A device for the script to find: KL520, KL720, sim, or a board of `kneron-mdl devices`. "
    "Repeat it for more.  [default: two simulators of each chip]",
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
    type=PATH,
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
    chip = parser.load(flash).target if flash else None
    settings = Settings(
        devices,
        engine,
        os.path.abspath(flash) if flash else None,
        plus_version or hints.version,
        chip if chip and chip in SIMULATED_CHIPS else hints.likely_chip,
        hints.checks_chip,
    )
    launcher.install(settings)

    desk = opencv.Desk(camera, False if save_windows else windows, hints.quit_key)
    if camera:
        desk.check_camera(require("cv2", "video"))
    opencv.when_imported("cv2", desk.furnish)
    if save_windows:
        save_windows.mkdir(parents=True, exist_ok=True)
        # At exit, since the script's threads may outlive its last line.
        atexit.register(opencv.save_windows, desk.shown, save_windows.absolute())
    _run(script, source, arguments)


def _run(script: Path, source: bytes, arguments: tuple[str, ...]) -> None:
    # Undo `main`'s economies: files that the script leaves open are flushed by being collected.
    gc.set_threshold(700)
    atexit.register(gc.unfreeze)
    try:
        launcher.run_script(script, source, arguments)
    except Exception as error:
        if click.get_current_context().find_root().params.get("debug"):
            raise
        _report(error, os.path.abspath(script))
        sys.exit(1)


def _report(error: Exception, filename: str) -> None:
    """A failure of ours is one line. A fault of the script gets its traceback, as from Python."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != filename:
        frames = frames.tb_next
    if isinstance(error, Error):
        ours = str(Path(launcher.__file__).parents[2]) + os.sep
        calls = [
            call for call in traceback.extract_tb(frames) if not call.filename.startswith(ours)
        ]
        place = f"{calls[-1].filename}, line {calls[-1].lineno}" if calls else filename
        click.echo(printable(f"Error: {place}: {error}"), err=True)
    else:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
