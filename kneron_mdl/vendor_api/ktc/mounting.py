"""Lets a script's own `open` and its kin find /data1, as Docker's `-v FOLDER:/data1` does."""

import builtins
import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kneron_mdl.vendor_api.ktc import paths

# With the number of paths that each takes first. Those that delete are left out on purpose: the
# stand-in may be the present folder, which the user has not offered for clearing.
_OS_FUNCTIONS = {
    **dict.fromkeys(("stat", "lstat", "access", "listdir", "scandir", "chdir"), 1),
    **dict.fromkeys(("mkdir", "chmod", "utime", "chflags", "listxattr", "getxattr", "setxattr"), 1),
    **dict.fromkeys(("rename", "replace"), 2),
}
_CAPABILITIES = os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks


class _Redirected:
    """A class, since a function would become a method where a library stores it in a class."""

    def __init__(self, function: Callable[..., Any], path_count: int) -> None:
        functools.update_wrapper(self, function)
        self._function, self._path_count = function, path_count

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given, rest = arguments[: self._path_count], arguments[self._path_count :]
        return self._function(*map(_outside, given), *rest, **options)


def mount() -> None:
    """Where there is no /data1, so that such calls could only fail, send them to its stand-in."""
    Path(paths.stand_in()).mkdir(parents=True, exist_ok=True)
    if os.path.exists(paths.DATA1):
        return
    vars(builtins)["open"] = vars(io)["open"] = _Redirected(open, 1)
    for name, path_count in _OS_FUNCTIONS.items():
        if (original := getattr(os, name, None)) is None:  # not on this system
            continue
        setattr(os, name, redirected := _Redirected(original, path_count))
        for functions in _CAPABILITIES:  # shutil looks a function up there before it uses it
            if original in functions:
                functions.add(redirected)


def _outside(path: Any) -> Any:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    is_inside = isinstance(text, str) and Path(text).is_relative_to(paths.DATA1)
    return str(paths.output_path(text)) if is_inside else path
