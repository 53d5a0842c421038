"""`kneron-mdl flash`: a model or firmware onto boards, or KL520 firmware into RAM."""

import json
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from firmware_bridge.families import find_family
from firmware_bridge.flash_contents import FlashContents, plan_firmware, plan_image
from firmware_bridge.model_image import ModelImage
from firmware_bridge.opening import is_usb
from firmware_bridge.uart.flash_plan import plan_flash
from firmware_bridge.uart.flasher import flash
from firmware_bridge.uart.ram_boot import start_from_ram
from firmware_bridge.uart.stubs import VENDOR_STUB
from firmware_bridge.usb.flasher import flash_usb
from kneron_mdl import parser
from kneron_mdl._support.guard import one_job, outside_the_job
from kneron_mdl.cli._board_options import (
    SECONDS,
    Outcome,
    board_options,
    for_each_board,
    map_options,
    named_boards,
    opened,
    prompt,
)
from kneron_mdl.cli._common import NUMBER, OUTPUT, PATH, chip_option, json_option, progress_display
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.reports import boards as text

_MOVES = ("info_address", "models_address", "flash_bytes")
_PLAN_OPTIONS = ("flash_map", *_MOVES, "chunk_bytes", "baud")
_JOB_OPTIONS = ("force", "rewrite", "erase_wait_s", "wait_s")
_WRITING_A_MODEL = ("backup", "inputs", "force", "rewrite", "erase_wait_s")


@click.command("flash")
@click.argument("file", type=PATH, required=False)
@click.argument("run_options", metavar="[-- OPTIONS OF RUN]", nargs=-1, type=click.UNPROCESSED)
@board_options
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Check and show the plan; touch no board.")
@click.option("--verify", is_flag=True, help="Only compare the flash; exit with 1 if it differs.")
@click.option("--backup", type=OUTPUT, help="First save the board's present model as this NEF.")
@click.option("--run", "inputs", type=PATH, multiple=True, help="Then run this input on the board.")
@map_options
@click.option("--chunk-bytes", type=NUMBER, help="Data in a frame; less suits a noisy line.")
@click.option("--erase-wait", "erase_wait_s", type=SECONDS, help="A pause after each erase.")
@click.option("--rewrite", is_flag=True, help="Write even the blocks that are right already.")
@click.option("--force", is_flag=True, help="Go on although the flash map looks wrong.")
@click.option(
    "--firmware",
    type=PATH,
    metavar="FOLDER",
    help="Instead of a model, the vendor's fw_scpu.bin and fw_ncpu.bin in this folder.",
)
@click.option("--image", type=PATH, help="Instead of a model, this copy of a whole flash.")
@chip_option("chip", "Picks the subfolder of --firmware.")
@click.option(
    "--ram",
    type=PATH,
    nargs=2,
    metavar="SCPU NCPU",
    help="Instead, start this KL520 firmware from RAM; the stub is minions.bin.",
)
@click.option("--sdk", type=click.IntRange(1, 2), help="The major version of the --ram firmware.")
@json_option
@sigterm_as_ctrl_c()
def command(
    file: Path | None,
    ports: tuple[str, ...],
    devices: tuple[str, ...],
    firmware: Path | None,
    image: Path | None,
    ram: tuple[Path, Path] | None,
    **options: Any,
) -> None:
    """Write the model FILE to a board and verify it.

    Over a serial port an interrupted job leaves the old model or none, never a wrong one. Several
    boards are served one after another.
    """
    if sum(each is not None for each in (file, firmware, image, ram)) != 1:
        raise click.UsageError("give one of a FILE, --firmware, --image and --ram")
    if options["run_options"] and not options["inputs"]:
        raise click.UsageError(
            f"unexpected argument {options['run_options'][0]!r}; it would need --run"
        )
    boards = named_boards(ports, devices)
    if options["chip"]:
        options["chip"] = find_chip(options["chip"]).name
    if all(map(is_usb, boards)):
        _refuse_options("--device", "stub", "image", "ram", *_PLAN_OPTIONS, *_JOB_OPTIONS)
    if len(boards) > 1:
        _refuse_options("several boards", "backup", "inputs")
    if options["verify"]:
        _refuse_options("--verify", "dry_run", "ram", *_WRITING_A_MODEL)
    if options["as_json"]:
        _refuse_options("--json", "inputs")
    if ram:
        _refuse_options("--ram", "devices", "dry_run", "backup", "inputs", *_PLAN_OPTIONS)
        _start_from_ram(boards, ram, options)
    elif file:
        _flash_model(boards, file, options)
    else:
        _refuse_options("--firmware or --image", *_MOVES, *_WRITING_A_MODEL)
        choices = (options[name] for name in ("chip", "stub", "flash_map"))
        contents = (
            plan_firmware(firmware, *choices) if firmware else plan_image(image or b"", *choices)
        )
        _flash_contents(boards, contents, firmware, options)


def _refuse_options(mode: str, *names: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        given = context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
        if given and parameter.name in names:
            raise click.UsageError(f"{parameter.get_error_hint(context)} does not go with {mode}")


def _start_from_ram(boards: list[str], ram: tuple[Path, Path], options: dict[str, Any]) -> None:
    if not options["stub"]:
        raise click.UsageError("--ram needs --stub with the vendor's minions.bin")

    def job(port: str) -> Outcome:
        prompt(f"Waiting on {port}: set the strap to UART boot and press reset.")
        with progress_display() as progress:
            start_from_ram(port, options["stub"], *ram, options["sdk"], options["wait_s"], progress)
        return Outcome("The firmware was verified and started; it lasts until the next reset.")

    for_each_board(boards, job, options["as_json"])


def _check_stub(boards: list[str], chip: str, options: dict[str, Any]) -> None:
    needed = not find_family(chip).registers.FLASH_START and not all(map(is_usb, boards))
    if needed and not options["stub"] and not options["dry_run"]:
        raise click.UsageError(
            f"give --port or --device; on a port, a {chip} needs --stub: {VENDOR_STUB}"
        )


def _agreed(plan: str, facts: dict[str, Any], question: str, options: dict[str, Any]) -> bool:
    """Show the plan and ask. False after a dry run."""
    click.echo(plan, err=options["as_json"])
    if options["dry_run"]:
        click.echo(json.dumps(facts) if options["as_json"] else "Dry run: no board was touched.")
        return False
    if not options["yes"]:
        click.confirm(question, abort=True, err=True)
    return True


def _verify(
    boards: list[str], chip: str, expected: parser.Nef | FlashContents, options: dict[str, Any]
) -> None:
    def job(name: str) -> Outcome:
        with opened(name, options, chip) as board:
            wrong = board.verify(expected)
        if wrong:
            return Outcome("", {"mismatches": wrong}, text.describe_mismatches(wrong))
        return Outcome("Verified: the flash holds it.", {"mismatches": []})

    for_each_board(boards, job, options["as_json"])


def _flash_contents(
    boards: list[str], contents: FlashContents, folder: Path | None, options: dict[str, Any]
) -> None:
    where = options["flash_map"] = contents.flash_map
    _check_stub(boards, where.chip, options)
    if options["verify"]:
        _verify(boards, where.chip, contents, options)
        return

    def job(name: str) -> Outcome:
        # A device that runs no firmware is started with the very files that it is to store.
        settings = {"firmware": folder} if is_usb(name) else {}
        with opened(name, options, where.chip, **settings) as board:
            report = board.write(contents)
        return Outcome(text.describe_flashing(report, count_units=not is_usb(name)), report)

    what = "FIRMWARE" if folder else "WHOLE FLASH"
    question = f"Replace the {what}? With wrong files a board does not boot, and a dongle is lost."
    plan = text.describe_contents(contents, over_usb=all(map(is_usb, boards)))
    if _agreed(plan, text.contents_facts(contents), question, options):
        for_each_board(boards, job, options["as_json"])


def _flash_model(boards: list[str], file: Path, options: dict[str, Any]) -> None:
    nef = parser.load(file)
    if options["chip"] not in (None, nef.target):
        raise InputError(f"{file} is for the {nef.target}, not for the {options['chip']}")
    inputs, backup = options["inputs"], options["backup"]
    run_line, model = (
        _run_arguments(file, nef, inputs, options["run_options"]) if inputs else ([], None)
    )
    plan = None
    if not all(map(is_usb, boards)):
        plan = plan_flash(nef, options["stub"], **{name: options[name] for name in _PLAN_OPTIONS})
    _check_stub(boards, nef.target, options)
    if options["verify"]:
        _verify(boards, nef.target, nef, options)
        return

    def job(name: str) -> Outcome:
        with progress_display() as progress:
            if plan is None or is_usb(name):
                report = flash_usb(nef, name, backup=backup, progress=progress)
            else:
                settings = {key: options[key] for key in _JOB_OPTIONS}
                report = flash(
                    plan, name, backup=backup, progress=progress, prompt=prompt, **settings
                )
        return Outcome(text.describe_flashing(report, count_units=not is_usb(name)), report)

    image = plan.image if plan else ModelImage.of(nef)
    shown = text.describe_plan(plan) if plan else text.describe_usb_plan(image)
    question = (
        f"Replace the model on {'the board' if len(boards) == 1 else f'{len(boards)} boards'}?"
    )
    if not _agreed(shown, text.plan_facts(image, plan), question, options):
        return
    for_each_board(boards, job, options["as_json"])
    if model is None:
        if plan:
            prompt("Set the strap back to flash boot and press reset to start the firmware.")
    elif plan is None:
        _run([*run_line, "--device", boards[0], "--device-option", "model=flash"])
    else:
        from firmware_bridge.restart import device_after_flashing

        _run([*run_line, "--device", device_after_flashing(plan, model, boards[0], prompt)])


def _run_arguments(
    file: Path, nef: parser.Nef, inputs: tuple[Path, ...], options: tuple[str, ...]
) -> tuple[list[str], parser.Model]:
    """The command line of `run` and its model, checked now so that a slip shows before flashing."""
    from kneron_mdl.cli.run import command as run

    arguments = [*(str(path.absolute()) for path in (file, *inputs)), *options]
    # A job of its own, or the outputs would count twice when `run` really starts.
    with outside_the_job(), one_job(), run.make_context("kneron-mdl run", [*arguments]) as context:
        model = nef.model(context.params["model_id"])
    for path in inputs:
        if not path.is_file():
            raise InputError(f"cannot read {path}: there is no such file")
    return arguments, model


def _run(arguments: list[str]) -> None:
    from kneron_mdl.cli.run import command as run

    with run.make_context("run", arguments, click.get_current_context()) as context:
        run.invoke(context)
