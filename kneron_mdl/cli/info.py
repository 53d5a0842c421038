"""`kneron-mdl info`: which firmware and models a board holds."""

from typing import Any

import click

from kneron_mdl.cli._board_options import (
    Outcome,
    board_options,
    for_each_board,
    map_options,
    named_boards,
    opened,
)
from kneron_mdl.cli._common import json_option
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.reports.boards import describe_board


@click.command("info")
@board_options
@map_options
@json_option
@sigterm_as_ctrl_c()
def command(
    ports: tuple[str, ...], devices: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Say which firmware and models a board holds. Nothing is written.

    A KL720 on USB shows its flashed model only by loading it, and may be restarted for that.
    """

    def job(name: str) -> Outcome:
        with opened(name, options) as board:
            info = board.info()
        return Outcome(describe_board(info), info)

    for_each_board(named_boards(ports, devices), job, as_json)
