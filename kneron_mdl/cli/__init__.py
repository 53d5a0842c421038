"""The `kneron-mdl` command: one module for each subcommand, imported only when it runs."""

import gc
import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from kneron_mdl import __version__
from kneron_mdl._support.guard import one_job
from kneron_mdl._support.notices import KneronWarning, printable
from kneron_mdl._support.progress import current_display
from kneron_mdl.cli._common import progress_display
from kneron_mdl.core.errors import Error

__all__ = ["cli", "main"]

# The summaries stand here so that `--help` imports none of the modules.
_COMMANDS = {
    "Look inside": {
        "inspect": "Show the models, tensors and layers of a file.",
        "validate": "Check that a file is sound and fits its chip.",
        "diff": "Show how two builds differ.",
        "disasm": "List a model's NPU commands.",
    },
    "Run": {
        "demo": "Run a small bundled model.",
        "run": "Run a model on pictures, arrays or video.",
        "eval": "Score a model on a data set.",
        "bench": "Time each engine and each layer.",
        "estimate": "Say how fast a model will run on the chip.",
        "compare": "Find where two devices or saved results differ.",
        "plus": "Run a Kneron PLUS script on simulated devices.",
    },
    "Build": {
        "check": "Say where each operator of a network can run.",
        "compile": "Compile ONNX or TFLite to a NEF.",
        "quantize": "Write a quantised ONNX file for the host.",
        "export": "Turn a NEF back into ONNX.",
        "finetune": "Teach a compiled classifier new classes.",
        "toolchain": "Run a script for Kneron's toolchain, without Docker.",
        "asm": "Assemble a listing into NPU commands.",
    },
    "Rearrange files": {
        "extract": "Take a file apart into a folder.",
        "pack": "Rebuild a file from an extracted folder.",
        "combine": "Merge, pick or renumber models.",
        "convert": "Convert between arrays and DRAM layouts.",
    },
    "Boards": {
        "devices": "List simulators, serial ports and USB devices.",
        "probe": "Name the chip and boot mode on a serial port.",
        "flash": "Write a model or firmware to a board, or only verify it.",
        "info": "Say which firmware and models a board holds.",
        "read-flash": "Copy a board's flash, or its model, to a file.",
        "log": "Show what a board's firmware prints.",
        "monitor": "Decode the text stream of the UART-out firmware.",
        "certify": "Compare a board's arithmetic with the simulator's.",
        "emulate": "Serve a virtual board.",
    },
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in _COMMANDS.values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl(list(section.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.call_on_close(partial(current_display.reset, current_display.set(progress_display)))
        with warnings.catch_warnings(), one_job(), _printable_usage_errors():
            warnings.simplefilter("default", KneronWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (Error, OSError, MemoryError) as error:
                if ctx.params["debug"]:
                    raise
                raise click.ClickException(_message(error)) from error


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """click quotes a user's arguments as they are."""
    try:
        yield
    except click.UsageError as error:
        error.message = _printable_lines(error.message)  # type: ignore[misc]
        raise


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _message(error: Exception) -> str:
    text = "out of memory" if isinstance(error, MemoryError) else str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{error.filename}: {error.strerror}"
    return _printable_lines(text)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from kneron_mdl.engines import describe_engines

        click.echo(f"kneron-mdl {__version__}\n{describe_engines()}")
        ctx.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--debug", is_flag=True, help="Show the traceback of a failure.")
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and the engine in use.",
)
def cli(debug: bool) -> None:
    """Inspect, simulate, compile and flash models for Kneron's edge NPUs."""


def main() -> None:
    # A name from a file must not crash a console that cannot show it.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Imports and loading make many objects and no garbage; collecting would cost a tenth of `run`.
    gc.set_threshold(150_000)
    try:
        cli(prog_name="kneron-mdl")
    finally:
        gc.freeze()
