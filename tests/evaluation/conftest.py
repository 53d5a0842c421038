import pytest

from tests.cli.conftest import classifier, detector
from tests.cli.models import COLOURS, save_colour

__all__ = ["classifier", "detector"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def labels(tmp_path):
    path = tmp_path / "names.txt"
    path.write_text("\n".join(COLOURS))
    return path


@pytest.fixture
def folders(tmp_path):
    """Three pictures of each colour, and two more that are filed wrongly."""
    root = tmp_path / "data"
    for colour in COLOURS:
        for number in range(3):
            save_colour(root / colour / f"{number}.png", colour, (40 + number, 30))
    save_colour(root / "red" / "close.png", "yellow")
    save_colour(root / "red" / "opposite.png", "cyan")
    return root
