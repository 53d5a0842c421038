import pytest

from kneron_mdl.vendor_api import kp
from kneron_mdl.vendor_api.kp.dongles import Settings, configure
from tests.vendor_api.kp import models


@pytest.fixture(autouse=True)
def _fresh_dongles():
    configure(Settings())


@pytest.fixture
def group():
    connected = models.connect()
    yield connected
    kp.core.disconnect_devices(connected)
