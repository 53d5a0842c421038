import os
import subprocess

import pytest

from tests.conftest import ROOT
from tests.core import files


@pytest.fixture(scope="session")
def micropython(program):
    """Run the real MicroPython on the checkout, or on another `path`, and return its output."""
    executable = program("micropython")

    def run(*arguments, heap="2m", path=ROOT):
        result = subprocess.run(
            [executable, "-X", f"heapsize={heap}", *map(str, arguments)],
            env=os.environ | {"MICROPYPATH": f"{path}:.frozen"},
            cwd=path,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="session")
def own_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, data in files.all_files().items():
        (folder / name).write_bytes(data)
    return {path.name: path for path in sorted(folder.iterdir())}
