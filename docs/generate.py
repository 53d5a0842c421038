"""The MkDocs hook that makes the site's home page and its reference pages."""

import importlib
from collections.abc import Iterator
from pathlib import Path

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from kneron_mdl.cli import cli
from kneron_mdl.compiler.operator_tables import operator_tables
from kneron_mdl.cpu_ops.table import support_table

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = (
    "kneron_mdl",
    *(f"kneron_mdl.{name}" for name in ("runtime", "compiler", "parser", "data", "dram_formats")),
    *(f"kneron_mdl.{name}" for name in ("postprocess", "evaluation", "analysis", "npu_sim")),
    *(f"kneron_mdl.{name}" for name in ("engines", "graph", "cpu_ops")),
    "firmware_bridge",
    "firmware_bridge.virtual",
)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "The exit status is 0 for success, 1 for a failure and 2 for wrong usage."
    group = click.Context(cli, info_name="kneron-mdl", terminal_width=96)
    for name in cli.list_commands(group):
        command = cli.get_command(group, name)
        yield f"## {name}\n\n```text\n{command.get_help(click.Context(command, group, name))}\n```"


def python() -> Iterator[str]:
    yield "# Python API"
    shown = set()
    for path in PACKAGES:
        package = importlib.import_module(path)
        yield f"## {path}\n\n{package.__doc__}"
        for name in getattr(package, "__all__", None) or dir(package):
            value = getattr(package, name)
            if not name.startswith("_") and id(value) not in shown:
                shown.add(id(value))
                yield f"::: {path}.{name}\n    options: {{heading_level: 3}}"


def operators() -> Iterator[str]:
    yield "# Operators"
    yield operator_tables()
    yield "## CPU knots"
    yield support_table()


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = {
        "index.md": readme.replace("](docs/", "](").replace("(LICENSE)", "(LICENSE.txt)"),
        "LICENSE.txt": (ROOT / "LICENSE").read_text(encoding="utf-8"),
    }
    for make in (commands, python, operators):
        pages[f"reference/{make.__name__}.md"] = "\n\n".join(make())
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
