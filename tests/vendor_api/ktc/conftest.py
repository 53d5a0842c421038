import pytest

from kneron_mdl.vendor_api.ktc import paths


@pytest.fixture(autouse=True)
def data1(tmp_path, monkeypatch):
    """The stand-in for /data1."""
    monkeypatch.setenv(paths.VARIABLE, str(tmp_path / "data1"))
    return tmp_path / "data1"
