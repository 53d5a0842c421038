import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from kneron_mdl.cli import cli
from kneron_mdl.cpu_ops import registry

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"

_RELAXED = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, database=None, **_RELAXED)
settings.register_profile("thorough", max_examples=2000, **_RELAXED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("KNERON_MDL_PORT") and not os.environ.get("KNERON_MDL_USB"):
        hardware = [item for item in items if item.get_closest_marker("hardware")]
        config.hook.pytest_deselected(items=hardware)
        items[:] = [item for item in items if item not in hardware]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield))


def _forbid_skip(report):
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _own_operator_registry(monkeypatch):
    """An operator that one test leaves registered would change the cache keys of later ones."""
    monkeypatch.setattr(registry, "_custom", {})


@pytest.fixture(scope="session")
def shared():
    """The folder of vendor files and reference results beside the checkout."""
    if not (SHARED / "corpus").is_dir():
        pytest.skip("the vendor files in ../shared are absent")
    return SHARED


@pytest.fixture(scope="session")
def corpus(shared):
    return shared / "corpus"


@pytest.fixture(scope="session")
def program():
    """Find an outside program under any of its names, or skip."""

    def find(*names):
        for name in names:
            if path := shutil.which(name):
                return path
        pytest.skip(f"{names[0]} is not installed")

    return find


@pytest.fixture
def kneron():
    """Run `kneron-mdl` in this process and check its exit status."""

    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(cli, map(str, arguments), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
