"""A file's description in a terminal."""

from collections.abc import Iterable

import click
from rich.cells import cell_len

from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.inspection import Description
from kneron_mdl.reports.inspection import tables
from kneron_mdl.reports.inspection.tables import Fact, Table

_MAX_CELL = 200  # characters; --json has the whole text


def show(name: str, file: Description) -> None:
    _heading(f"{name} ({file['kind']})")
    _facts(tables.file_facts(file))
    for model in file["models"]:
        click.echo()
        _heading(tables.model_title(model))
        _facts(tables.model_facts(model))
        for make in (tables.tensor_table, tables.knot_table, tables.core_table):
            _table(make(model))
        _table(tables.segment_table(model))
        if model.get("layers"):
            table = tables.layer_table(model["layers"])
            _table(table)
            click.echo(f"  {table.title}")
        elif "no_layers_because" in model:
            click.echo(f"\n  No layers: {printable(model['no_layers_because'])}")


def _heading(text: str) -> None:
    click.secho(printable(text), bold=True)


def _facts(facts: list[Fact]) -> None:
    width = max(len(name) for name, _ in facts)
    for name, value in facts:
        click.echo(f"  {name:<{width}}  {printable(value)}")


def _cell(text: str) -> str:
    return printable(text[:_MAX_CELL]) + "..." * (len(text) > _MAX_CELL)


def _table(table: Table) -> None:
    """One line a row, never wrapped, so that grep and a pager work on it."""
    if not table.rows:
        return
    heads = [column.lstrip(">") for column in table.columns]
    rows = [list(map(_cell, row)) for row in table.rows]
    widths = [max(map(cell_len, column)) for column in zip(heads, *rows, strict=True)]

    def line(cells: Iterable[str]) -> str:
        padded = []
        for cell, width, column in zip(cells, widths, table.columns, strict=True):
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if column.startswith(">") else cell + gap)
        return "  " + "  ".join(padded).rstrip()

    click.echo()
    click.secho(line(heads), bold=True)
    click.echo("\n".join(map(line, rows)))
