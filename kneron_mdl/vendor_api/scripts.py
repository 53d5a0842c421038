"""Running a user's script as Python would, with the vendor's packages served by ours."""

import builtins
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

_OUR_FILES = str(Path(__file__).parents[1]) + os.sep


def new_module(name: str, content: dict[str, Any]) -> ModuleType:
    """A package that has no file."""
    module = ModuleType(name)
    vars(module).update(content, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def add_to_search_path(folder: Path) -> None:
    """Put a folder first for imports, here and in the Python processes started from here."""
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(folder) not in search_path:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *filter(None, search_path)])
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def run_script(script: Path, source: bytes, arguments: Sequence[str]) -> None:
    """Run as `python SCRIPT` does.

    Unlike `runpy`, this leaves `__main__` and `sys.argv` in place for threads that outlive it.
    """
    filename = os.path.abspath(script)
    main = ModuleType("__main__")
    vars(main).update(
        __file__=filename,
        __cached__=None,
        __loader__=SourceFileLoader("__main__", filename),
        __builtins__=builtins,
    )
    sys.modules["__main__"] = main
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    exec(compile(source, filename, "exec", dont_inherit=True), vars(main))


def script_frames(error: BaseException, script: str) -> TracebackType | None:
    """The traceback from the first line that ran of `script`, an absolute path."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    return frames


def calling_line(error: BaseException, script: str) -> str:
    """The file and line of the user's that made the call in which one of our errors arose."""
    calls = traceback.extract_tb(script_frames(error, script))
    theirs = [call for call in calls if not call.filename.startswith(_OUR_FILES)]
    return f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else script
