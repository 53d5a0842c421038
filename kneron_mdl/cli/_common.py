"""Parameter types, options and displays that several subcommands share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.guard import note_input, note_output, read_with
from kneron_mdl._support.notices import printable
from kneron_mdl._support.progress import Progress, current_display


class _Number(click.ParamType):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip().lower()
        try:
            return int(text, 16 if "0x" in text else 10)
        except ValueError:
            self.fail(f"{value!r} is not a decimal or 0x number", param, ctx)


class _GuardedPath(click.Path):
    """Tells the guard for outputs of each path, so that a clash stops a command at its start."""

    def __init__(self, is_output: bool) -> None:
        # Existence is the library's to check: a missing file is a failure (1), not wrong usage (2).
        super().__init__(path_type=Path, readable=False)
        self.is_output = is_output

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if self.is_output:
            note_output(value)
        else:
            for path in read_with(value):
                note_input(path)
        return super().convert(value, param, ctx)


NUMBER = _Number()
PATH = _GuardedPath(is_output=False)  # a file or folder that the command reads
OUTPUT = _GuardedPath(is_output=True)  # one that it writes, and perhaps reads too

model_option = click.option(
    "--model", "model_id", type=NUMBER, help="Model id; needed when the file holds several."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for scripts.")


def output_option(name: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    """Where a command writes, under every spelling. `name` is the function's parameter."""
    return click.option("-o", "--out", "--output", name, type=OUTPUT, help=help, **settings)


def chip_option(name: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option("--target", "--chip", name, metavar="CHIP", help=help, **settings)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yield a `progress(stage, done, total)` callback that draws on stderr.

    A terminal gets bars with the time left; a log gets a line at each quarter of a stage.
    """
    with _open_display() as progress:
        token = current_display.set(lambda: nullcontext(progress))  # a terminal has room for one
        try:
            yield progress
        finally:
            current_display.reset(token)


@contextmanager
def _open_display() -> Iterator[Progress]:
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
