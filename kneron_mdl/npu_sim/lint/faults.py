"""The linter's notes. A fault in a banded layer repeats, so each kind is reported once."""

from collections import Counter

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.parser import Finding


class Faults:
    def __init__(self, model_id: int) -> None:
        self._model_id = model_id
        self._first: dict[tuple[str, str], str] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def error(self, command: Command | None, problem: str, detail: str = "") -> None:
        """Something that gives wrong results on a board, or may."""
        self._add("error", command, problem, detail)

    def warning(self, command: Command | None, problem: str, detail: str = "") -> None:
        """Something that no real stream does, and whose effect is not known."""
        self._add("warning", command, problem, detail)

    def _add(self, severity: str, command: Command | None, problem: str, detail: str) -> None:
        place = f"{command.name} at {command.offset:#x}: " if command else ""
        text = place + problem + (f" ({detail})" if detail else "")
        self._first.setdefault((severity, problem), text)
        self._counts[severity, problem] += 1

    def findings(self) -> list[Finding]:
        """The first fault of each kind, with a count of the others."""
        found = []
        for kind, text in self._first.items():
            more = self._counts[kind] - 1
            suffix = f"; {more} more like it" if more else ""
            found.append(Finding(kind[0], text + suffix, self._model_id))
        return found
