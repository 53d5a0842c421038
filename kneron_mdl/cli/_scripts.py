"""Running a user's script from a command."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from kneron_mdl._support.guard import outside_the_job
from kneron_mdl._support.notices import printable
from kneron_mdl.core.errors import Error
from kneron_mdl.vendor_api.scripts import calling_line, run_script, script_frames

_PYTHONS_GC_THRESHOLD = 700


def run_users_script(script: Path, source: bytes, arguments: Sequence[str]) -> None:
    """A failure of ours is one line. A fault of the script gets its traceback, as from Python."""
    # Undo `main`'s economies: files that the script leaves open are flushed by being collected.
    gc.set_threshold(_PYTHONS_GC_THRESHOLD)
    atexit.register(gc.unfreeze)
    filename = os.path.abspath(script)
    try:
        with outside_the_job():
            run_script(script, source, arguments)
    except Exception as error:
        if click.get_current_context().find_root().params.get("debug"):
            raise
        if isinstance(error, Error):
            click.echo(printable(f"Error: {calling_line(error, filename)}: {error}"), err=True)
        else:
            frames = script_frames(error, filename)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
