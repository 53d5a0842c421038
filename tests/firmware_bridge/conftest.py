import pytest
from serial.tools import list_ports


@pytest.fixture(autouse=True)
def serial_ports(monkeypatch):
    """The ports that the computer seems to have; never its real ones."""
    ports = []
    monkeypatch.setattr(list_ports, "comports", lambda: ports)
    return ports
