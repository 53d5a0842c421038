"""`kneron-mdl toolchain`: run a script for the vendor's toolchain unchanged."""

from pathlib import Path

import click

from kneron_mdl.cli._common import OUTPUT, PATH, progress_display
from kneron_mdl.cli._scripts import run_users_script


@click.command("toolchain", context_settings={"allow_interspersed_args": False})
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
@click.option(
    "--data1",
    type=OUTPUT,
    metavar="DIR",
    help="Stands in for /data1.  [default: /data1 if it is writable, else the present folder]",
)
def command(script: Path, arguments: tuple[str, ...], data1: Path | None) -> None:
    """Run a script for Kneron's toolchain unchanged, with `import ktc` served by our compiler.

    Options go before SCRIPT; all that follows it is the script's. So is the exit status.
    """
    from kneron_mdl.vendor_api.ktc import launcher

    source = script.read_bytes()
    launcher.install(data1, progress_display)
    run_users_script(script, source, arguments)
