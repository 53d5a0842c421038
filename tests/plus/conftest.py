import pytest

from kneron_mdl.runtime import kp
from kneron_mdl.runtime.kp.dongles import Settings, configure
from tests.plus import models


@pytest.fixture(autouse=True)
def _fresh_dongles():
    configure(Settings())


@pytest.fixture
def group():
    connected = models.connect()
    yield connected
    kp.core.disconnect_devices(connected)
