import pytest

from tests.cli import models


@pytest.fixture
def classifier(tmp_path):
    path = tmp_path / "colours.nef"
    path.write_bytes(models.colour_classifier())
    return path


@pytest.fixture
def detector(tmp_path):
    path = tmp_path / "cells.nef"
    path.write_bytes(models.cell_detector())
    return path
