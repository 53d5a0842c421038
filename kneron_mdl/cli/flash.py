"""`kneron-mdl flash`: a model onto a board, or KL520 firmware into its RAM."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from firmware_bridge.model_image import ModelImage
from firmware_bridge.uart import rom
from firmware_bridge.uart.flash_plan import FlashPlan, plan_flash
from firmware_bridge.uart.flasher import flash
from firmware_bridge.uart.ram_boot import start_from_ram
from kneron_mdl import parser
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._board_options import PORT_HELP, SECONDS, map_options, wait_option
from kneron_mdl.cli._common import NUMBER, OUTPUT, PATH, progress_display
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.core.errors import InputError
from kneron_mdl.reports import boards

_PLAN_OPTIONS = ("flash_map", "info_address", "models_address", "flash_bytes", "chunk_bytes")
_JOB_OPTIONS = ("force", "rewrite", "erase_wait_s", "wait_s")
_RESTART_WAIT_S = 120.0
_STUB_PLACE = "the programmer .bin in firmware/utils/flash_programmer of the vendor's SDK"


@click.command("flash")
@click.argument("file", type=PATH, required=False)
@click.argument("run_options", metavar="[-- OPTIONS OF RUN]", nargs=-1, type=click.UNPROCESSED)
@click.option("--port", help=PORT_HELP)
@click.option("--stub", type=PATH, help=f"For --port: {_STUB_PLACE}.")
@click.option("--device", help="Write through the firmware of a USB device instead: usb[:KN].")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Check and show the plan; touch no board.")
@click.option("--backup", type=OUTPUT, help="First save the board's present model as this NEF.")
@click.option("--run", "inputs", type=PATH, multiple=True, help="Then run this input from flash.")
@map_options
@click.option("--chunk-bytes", type=NUMBER, help="Data in a frame.  [KL520: 256; KL720: 4096]")
@click.option("--erase-wait", "erase_wait_s", type=SECONDS, help="A pause after each erase.")
@click.option("--rewrite", is_flag=True, help="Write even the blocks that are right already.")
@click.option("--force", is_flag=True, help="Go on although the model area holds something else.")
@wait_option(rom.RESET_WAIT_S)
@click.option(
    "--ram",
    type=PATH,
    nargs=2,
    metavar="SCPU NCPU",
    help="Instead, start this KL520 firmware from RAM; the stub is minions.bin.",
)
@click.option("--sdk", type=click.IntRange(1, 2), help="The major version of the --ram firmware.")
@sigterm_as_ctrl_c()
def command(
    file: Path | None,
    run_options: tuple[str, ...],
    port: str | None,
    stub: Path | None,
    device: str | None,
    yes: bool,
    dry_run: bool,
    backup: Path | None,
    inputs: tuple[Path, ...],
    ram: tuple[Path, Path] | None,
    sdk: int | None,
    **options: Any,
) -> None:
    """Write a model to a board and verify it.

    Over a serial port an interrupted job leaves the old model or none, never a wrong one.
    """
    if ram:
        _refuse_options("--ram", "file", "device", "dry_run", "backup", "inputs", *_PLAN_OPTIONS)
        _start_from_ram(port, stub, ram, sdk, options["wait_s"])
        return
    if file is None or (port and device) or not (port or device or dry_run):
        raise click.UsageError("give a FILE, and either --port or --device")
    if run_options and not inputs:
        raise click.UsageError(f"unexpected argument {run_options[0]!r}; it would need --run")
    if port and not stub and not dry_run:
        raise click.UsageError(f"--port needs --stub: {_STUB_PLACE}")
    nef = parser.load(file)
    run_arguments = _run_arguments(file, nef, inputs, run_options) if inputs else []

    if device:
        _refuse_options("--device", "stub", *_PLAN_OPTIONS, *_JOB_OPTIONS)
        click.echo(boards.describe_image(ModelImage.of(nef)))
        click.echo("The device's firmware chooses the addresses.")
    else:
        plan = plan_flash(nef, stub, **{name: options[name] for name in _PLAN_OPTIONS})
        click.echo(boards.describe_plan(plan))
    if dry_run:
        click.echo("Dry run: no board was touched.")
        return
    if not yes:
        click.confirm("Replace the model on the board?", abort=True, err=True)

    if device:
        _flash_usb(nef, device, backup)
    elif port:
        _prompt_for_reset(port)
        with progress_display() as progress:
            job_options = {name: options[name] for name in _JOB_OPTIONS}
            report = flash(plan, port, backup=backup, progress=progress, **job_options)
        click.echo(boards.describe_flashing(report, count_units=True))
        device = _restart(plan, port, bool(inputs))
    if inputs:
        _run([*run_arguments, "--device", str(device), "--device-option", "model=flash"])


def _refuse_options(mode: str, *names: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        given = context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
        if given and parameter.name in names:
            raise click.UsageError(f"{parameter.get_error_hint(context)} does not go with {mode}")


def _prompt_for_reset(port: str) -> None:
    text = f"Waiting on {printable(port)}: set the strap to UART boot and press reset."
    click.echo(text, err=True)


def _start_from_ram(
    port: str | None, stub: Path | None, ram: tuple[Path, Path], sdk: int | None, wait_s: float
) -> None:
    if not port or not stub:
        raise click.UsageError("--ram needs --port, and --stub with the vendor's minions.bin")
    _prompt_for_reset(port)
    with progress_display() as progress:
        start_from_ram(port, stub, *ram, sdk, wait_s, progress)
    click.echo("The firmware was verified and started; it lasts until the next reset.")


def _flash_usb(nef: parser.Nef, device: str, backup: Path | None) -> None:
    from firmware_bridge.usb.flasher import flash_usb

    with progress_display() as progress:
        report = flash_usb(nef, device, backup=backup, progress=progress)
    click.echo(boards.describe_flashing(report, count_units=False))


def _restart(plan: FlashPlan, port: str, wanted: bool) -> str | None:
    """Ask for a boot from flash and, if it is `wanted` as a device, wait for the board."""
    prompt = "Set the strap back to flash boot and press reset."
    if not wanted:
        click.echo(prompt, err=True)
        return None
    from firmware_bridge.restart import await_firmware, usb_ports

    known = usb_ports(plan.image.chip)
    click.echo(prompt, err=True)
    return await_firmware(port, plan.flash_map, known, _RESTART_WAIT_S)


def _run_arguments(
    file: Path, nef: parser.Nef, inputs: tuple[Path, ...], options: tuple[str, ...]
) -> list[str]:
    """The command line of `run`, checked now so that a slip shows before the flashing."""
    from kneron_mdl.cli.run import command as run

    arguments = [*(str(path.absolute()) for path in (file, *inputs)), *options]
    with run.make_context("kneron-mdl run", list(arguments)) as context:
        nef.model(context.params["model_id"])
    for path in inputs:
        if not path.is_file():
            raise InputError(f"cannot read {path}: there is no such file")
    return arguments


def _run(arguments: list[str]) -> None:
    from kneron_mdl.cli.run import command as run

    with run.make_context("run", arguments, click.get_current_context()) as context:
        run.invoke(context)
