"""The manual's pages, and running their examples by the rules of docs/contributing.md."""

import contextlib
import io
import re
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.conftest import ROOT

_BLOCK = re.compile(r"(?:<!-- (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
_FIXED_PORTS = FileLock(Path(tempfile.gettempdir(), "kneron-mdl-manual.lock"))


def section(page, heading=None):
    """A page, or what stands under one of its headings."""
    path = ROOT / "README.md" if page == "README" else ROOT / "docs" / f"{page}.md"
    text = path.read_text(encoding="utf-8")
    if heading is None:
        return text
    start = re.search(rf"(?m)^(#+) {re.escape(heading)}\n", text)
    return re.split(rf"(?m)^#{{2,{len(start[1])}}} ", text[start.end() :])[0]


def examples(page, heading=None):
    return [code for _, kind, code in _BLOCK.findall(section(page, heading)) if kind == "python"]


def shows(printed, expected):
    """Whether the expected text occurs, with anything for `...` and any width of white space."""
    pieces = (r"\s+".join(map(re.escape, piece.split())) for piece in expected.split("..."))
    return re.search(".*?".join(pieces), printed, re.DOTALL) is not None


class Reader:
    """Types in what a page says. Its Python blocks share their names."""

    def __init__(self, patch, servers):
        self._patch, self._servers = patch, servers
        self._names = {"__name__": "__main__"}
        self._printed = ""

    def sh(self, code):
        for line in code.replace("\\\n", " ").splitlines():
            self._command(line)

    def console(self, code):
        for entry in re.split(r"(?m)^\$ ", code.replace("\\\n", " "))[1:]:
            line, _, expected = entry.partition("\n")
            self._command(line)
            self.text(expected)

    def python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self._names)
        self._printed = printed.getvalue()

    def text(self, expected):
        assert shows(self._printed, expected), f"expected:\n{expected}\nprinted:\n{self._printed}"

    def shell(self, code):
        assert "kneron-mdl" not in code or re.search(r"/dev/tty|COM\d|pip install", code), code

    def _command(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            self._patch.chdir(*arguments)
            return
        command = [Path(sysconfig.get_path("scripts"), program), *arguments]
        if command[-1] == "&":
            self._servers.enter_context(_FIXED_PORTS)
            server = subprocess.Popen(command[:-1], stdout=subprocess.PIPE, text=True)
            self._servers.enter_context(server)
            self._servers.callback(server.terminate)
            self._printed = server.stdout.readline()
            assert self._printed, f"{line} did not start"
            return
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        self._printed = result.stdout


def run_page(page, folder):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as servers:
        patch.chdir(folder)
        reader = Reader(patch, servers)
        for name, kind, code in _BLOCK.findall(section(page)):
            if name:
                Path(name).write_text(code, encoding="utf-8")
            else:
                getattr(reader, kind)(code)
