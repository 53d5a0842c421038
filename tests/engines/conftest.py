import pytest

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.native import library

try:
    INSTRUCTION_SETS = list(library.instruction_sets())
except UnsupportedError:
    INSTRUCTION_SETS = ["portable"]


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Each instruction set that this processor runs, in turn."""
    monkeypatch.setenv(library.CHOICE_VARIABLE, request.param)
    return library.instruction_set()
