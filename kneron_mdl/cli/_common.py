"""Parameter types, options and displays that several subcommands share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.notices import printable
from kneron_mdl._support.progress import Progress


class _Number(click.ParamType):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip().lower()
        try:
            return int(text, 16 if "0x" in text else 10)
        except ValueError:
            self.fail(f"{value!r} is not a decimal or 0x number", param, ctx)


NUMBER = _Number()
# Existence is the library's to check: a missing file is a failure (1), not wrong usage (2).
PATH = click.Path(path_type=Path, readable=False)

model_option = click.option(
    "--model", "model_id", type=NUMBER, help="Model id; needed when the file holds several."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for scripts.")


def output_option(name: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    """Where a command writes, under every spelling. `name` is the function's parameter."""
    return click.option("-o", "--out", "--output", name, type=PATH, help=help, **settings)


def chip_option(name: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option("--target", "--chip", name, metavar="CHIP", help=help, **settings)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yield a `progress(stage, done, total)` callback that draws on stderr.

    A terminal gets bars with the time left; a log gets a line at each quarter of a stage.
    """
    if not sys.stderr.isatty():
        quarters: dict[str, int] = {}

        def log(stage: str, done: int, total: int) -> None:
            quarter = 4 * done // max(total, 1)
            if quarters.get(stage) != quarter:
                quarters[stage] = quarter
                click.echo(f"{printable(stage)}: {done}/{total}", err=True)

        yield log
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TaskID

    tasks: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bars:

        def draw(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(escape(printable(stage)))
            bars.update(tasks[stage], completed=done, total=total)

        yield draw
