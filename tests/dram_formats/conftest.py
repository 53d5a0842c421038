import pytest

from kneron_mdl import native


@pytest.fixture(params=["numpy", "installed"])
def each_implementation(request, monkeypatch):
    """Once on numpy alone, and once with the C kernels if they are built."""
    if request.param == "numpy":
        monkeypatch.setattr(native, "available", lambda: False)
