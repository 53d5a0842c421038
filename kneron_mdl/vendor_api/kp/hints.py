"""What a script's code and arguments say about the devices and the keys that it expects."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.container import Container
from kneron_mdl.core.errors import Error
from kneron_mdl.npu_sim import SIMULATED_CHIPS
from kneron_mdl.vendor_api.kp.dongles import NEWEST_VERSION, usb_speed

ESCAPE = 27
VERSION_PATTERN = r"[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,3}"

_MAX_SOURCE_BYTES = 1 << 22


class Hints(NamedTuple):
    """What a script seems to expect."""

    likely_chip: str  # listed first by a scan
    checks_chip: bool
    quit_key: int
    version: str  # of PLUS, where the script insists on one


def read_hints(script: Path, arguments: Sequence[str]) -> Hints:
    """What the script, and the files and words on its command line, suggest."""
    values = [argument.rpartition("=")[2] for argument in arguments]
    sources = [script, *(Path(value) for value in values if value.endswith(".py"))]
    text = "\n".join(map(_code, sources))
    literals = re.findall(r"""["']([^"'\n]{1,300}\.nef)["']""", text)
    files = [*values, *literals, *(os.path.join(script.parent, name) for name in literals)]
    quits_on_q = re.search(r"""ord\(\s*["']q["']""", text)
    version = re.search(rf"""core\.get_version\(\) *[=!]= *["']({VERSION_PATTERN})["']""", text)
    return Hints(
        next(_chips(script, text, " ".join([script.name, *arguments]), files)),
        "product_id" in text,
        ord("q") if quits_on_q else ESCAPE,
        version[1] if version else NEWEST_VERSION,
    )


def _chips(script: Path, text: str, command: str, files: Sequence[str]) -> Iterator[str]:
    """Guesses, the best first."""
    # Many scripts leave unless the first device has their chip's USB speed.
    insisted = _chips_of_speed(text)
    for path in files:
        if (chip := _chip_of_file(path)) in (insisted or SIMULATED_CHIPS):
            yield chip
    imported = "\n".join(map(_code, _imported_files(script, text)))
    possible = insisted or _chips_of_speed(imported) or SIMULATED_CHIPS
    for words in (command, text):
        counts = {chip: len(re.findall(f"(?i)(?:kl ?|_){chip[2:]}", words)) for chip in possible}
        most_named = [chip for chip, count in counts.items() if count == max(counts.values())]
        if len(most_named) == 1:
            yield most_named[0]
    yield possible[0]


def _chips_of_speed(text: str) -> Sequence[str]:
    """The chips of the one USB speed that a text names; none if it names both or neither."""
    chips = [chip for chip in SIMULATED_CHIPS if usb_speed(chip).name in text]
    return chips if len(set(map(usb_speed, chips))) == 1 else ()


def _imported_files(script: Path, text: str) -> Iterator[Path]:
    for name in set(re.findall(r"^[ \t]*(?:from|import) +(\w[\w.]*)", text, re.M | re.A)):
        yield script.parent / f"{name.replace('.', '/')}.py"


def _chip_of_file(path: str) -> str:
    if path.lower().endswith(".nef") and os.path.isfile(path):
        with suppress(Error, OSError), open(path, "rb") as stream:
            return find_chip(Container(stream).target_id).name
    return ""


def _code(path: Path) -> str:
    """A Python file without its comments and docstrings; nothing if it cannot be had."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_SOURCE_BYTES:
            return ""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # running it gives them
            return ast.unparse(_WithoutBareStrings().visit(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ""


class _WithoutBareStrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else node
