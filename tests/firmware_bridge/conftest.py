import pytest
from serial.tools import list_ports

from firmware_bridge import providers
from kneron_mdl.runtime.devices import register_provider


@pytest.fixture(autouse=True)
def registered_providers():
    """Saves searching the entry points for each session. Separate processes still use those."""
    for kind in providers.__all__:
        register_provider(kind, getattr(providers, kind))
    yield
    for kind in providers.__all__:
        register_provider(kind, None)


@pytest.fixture(autouse=True)
def serial_ports(monkeypatch):
    """The ports that the computer seems to have; never its real ones."""
    ports = []
    monkeypatch.setattr(list_ports, "comports", lambda: ports)
    return ports
