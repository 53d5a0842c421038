"""A table of texts, for the terminal and the pages alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kneron_mdl._support.text import table

_MAX_CELL = 200  # characters in a terminal; --json has the whole text


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # a leading ">" aligns one to the right
    rows: Sequence[Sequence[str]]

    @property
    def heads(self) -> list[str]:
        return [column.removeprefix(">") for column in self.columns]

    @cached_property
    def right(self) -> set[int]:
        return {index for index, column in enumerate(self.columns) if column.startswith(">")}

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.columns)) if any(row[i] for row in self.rows)]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table(self.title, [self.columns[index] for index in kept], rows)

    def text(self, indent: int = 0) -> str:
        rows = (list(map(_shortened, row)) for row in self.rows)
        return table([self.heads, *rows], self.right, indent)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_CELL else text[:_MAX_CELL] + "..."
