"""`kneron-mdl read-flash`: a board's flash, or the model in it, as a file."""

from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.files import atomic_writer
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._board_options import (
    Outcome,
    board_options,
    for_each_board,
    map_options,
    named_boards,
    opened,
)
from kneron_mdl.cli._common import NUMBER, json_option, output_option
from kneron_mdl.cli._signals import sigterm_as_ctrl_c


@click.command("read-flash")
@output_option("out", "The file to write.", required=True)
@click.option("--address", type=NUMBER, help="Of the first byte.  [default: 0]")
@click.option("--size", type=NUMBER, help="In bytes.  [default: up to the end]")
@click.option("--nef", "as_nef", is_flag=True, help="Only the flashed models, as a NEF.")
@board_options
@map_options
@json_option
@sigterm_as_ctrl_c()
def command(
    out: Path,
    address: int | None,
    size: int | None,
    as_nef: bool,
    ports: tuple[str, ...],
    devices: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Copy a board's flash to a file, which `flash --image` puts back. Nothing is written to it."""
    boards = named_boards(ports, devices)
    if len(boards) > 1 or (as_nef and (address, size) != (None, None)):
        raise click.UsageError("name one board, and either --nef or a range")

    def job(name: str) -> Outcome:
        with atomic_writer(out) as file, opened(name, options) as board:
            count = file.write(
                board.read_model() if as_nef else board.read_flash(address or 0, size)
            )
        return Outcome(f"Wrote {count} bytes to {printable(out)}", {"file": out, "bytes": count})

    for_each_board(boards, job, as_json)
