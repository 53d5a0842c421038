import pytest

from tests.conftest import ROOT
from tests.docs.pages import run_page, shows

# The fixture `tutorial` runs that page, and tests/core runs MicroPython's under MicroPython.
GUIDES = sorted({path.stem for path in (ROOT / "docs").glob("*.md")} - {"tutorial", "micropython"})


@pytest.mark.parametrize("page", GUIDES)
def test_a_page_runs_as_printed(page, folder):
    run_page(page, folder)


@pytest.mark.parametrize(
    ("expected", "is_shown"),
    [("b  12", True), ("a...12", True), ("b 13", False), ("b...a", False), ("1.", False)],
)
def test_stated_results_are_compared(expected, is_shown):
    assert shows("a\nb 12\n", expected) == is_shown
