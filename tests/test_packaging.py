"""The tests run from the checkout, so they would not notice a file that the wheel leaves out."""

import configparser

import pytest

from tests.conftest import ROOT

READ_AT_RUN_TIME = (".py", ".pyi", ".html", ".css", ".js", ".nef", ".png", ".txt", ".bin")


@pytest.mark.parametrize("package", ["kneron_mdl", "firmware_bridge"])
def test_the_wheel_takes_every_module_and_data_file(package):
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg", encoding="utf-8")
    patterns = ["*.py", *config["options.package_data"]["*"].replace(",", " ").split()]
    files = [path for path in (ROOT / package).rglob("*") if path.suffix in READ_AT_RUN_TIME]
    assert files
    for path in files:
        assert any(map(path.match, patterns)), f"package_data does not name {path}"
        for folder in path.relative_to(ROOT).parents[:-1]:
            assert (ROOT / folder / "__init__.py").exists(), f"{folder} is not a package"
