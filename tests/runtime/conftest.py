import pytest

import kneron_mdl as km
from kneron_mdl.runtime import register_provider
from tests.runtime import networks


@pytest.fixture
def session():
    with km.Session(networks.compiled()) as opened:
        yield opened


@pytest.fixture
def x():
    return networks.samples(1, seed=2)


@pytest.fixture
def board():
    provider = networks.Board()
    register_provider("bench", provider)
    yield provider
    provider.gate.set()
    register_provider("bench", None)


@pytest.fixture
def on_board(board):
    with km.Session(networks.compiled(), device="bench") as opened:
        yield opened
        board.gate.set()
