"""What only the real MicroPython shows: its library, its compiler and its heap."""

import functools
import importlib
import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import kneron_mdl as km
from tests.conftest import ROOT

PORTABLE = Path(__file__).parent / "portable"
EXAMPLES = ROOT / "examples" / "micropython"
FILES = ["kneron_mdl/__init__.py"] + sorted(
    path.relative_to(ROOT).as_posix() for path in (ROOT / "kneron_mdl" / "core").rglob("*.py")
)


@pytest.mark.parametrize("name", sorted(path.stem for path in PORTABLE.glob("test_*.py")))
def test_the_portable_tests_pass(micropython, name):
    module = f"tests.core.portable.{name}"
    tests = [test for test in dir(importlib.import_module(module)) if test.startswith("test_")]
    assert micropython(PORTABLE / "runner.py", module, heap="256k").split() == tests


def test_package_json_lists_every_file_of_the_core():
    package = json.loads((ROOT / "package.json").read_text())
    assert package == {"version": km.__version__, "urls": [[name, name] for name in FILES]}


def test_mip_installs_a_package_whose_modules_all_import(micropython, tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=ROOT)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/package.json"
        try:
            micropython("-m", "mip", "install", "--target", tmp_path, url, path=tmp_path)
        finally:
            server.shutdown()
    modules = [name[:-3].replace("/", ".").removesuffix(".__init__") for name in FILES]
    code = f"import sys, {', '.join(modules)}; print(' '.join(sys.modules))"
    assert set(micropython("-c", code, path=tmp_path).split()) >= set(modules)


@pytest.fixture(scope="module")
def compiled(program, tmp_path_factory):
    """A folder with every file of the core, and the listing example, as .mpy."""
    folder = tmp_path_factory.mktemp("mpy")
    (folder / "kneron_mdl" / "core").mkdir(parents=True)
    for source, name in [(ROOT, name) for name in FILES] + [(EXAMPLES, "list_models.py")]:
        target = (folder / name).with_suffix(".mpy")
        subprocess.run([program("mpy-cross"), "-o", target, name], cwd=source, check=True)
    return folder


@pytest.mark.parametrize(
    "name", ["kl520.nef", "kl720_legacy.nef", "kl720_flatbuffers.nef", "kl730.nef", None]
)
def test_a_file_is_listed_in_64_kb_of_heap(request, micropython, compiled, own_files, name):
    path = own_files.get(name) or request.getfixturevalue("corpus") / "kl720_regnetx/models_720.nef"
    listing = micropython("-m", "list_models", path, heap="64k", path=compiled).splitlines()
    expected = []
    for model in km.load(path).models:
        expected.append(f"model {model.id} {model.target} CPU knots: {len(model.cpu_knots)}")
        for role, tensors in (("input", model.inputs), ("output", model.outputs)):
            expected += [
                f"  {role} {t.shape} {t.layout} {t.address:#x} "
                f"scale {t.scale[0]:.5f} radix {t.radix[0]}"
                for t in tensors
            ]
    assert listing == expected


def test_the_heap_does_not_grow_over_10000_requests(micropython, own_files):
    output = micropython(PORTABLE / "long_run.py", own_files["kl520.nef"], heap="160k")
    before, after, failed, completed = map(int, output.split())
    assert failed + completed == 10500
    assert min(failed, completed) > 3000
    assert after - before < 1024  # the collector is conservative, so a few blocks may linger


def test_the_example_prints_the_hosts_top_classes(micropython, tmp_path):
    command = [sys.executable, EXAMPLES / "make_model.py", tmp_path]
    on_host = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    model = tmp_path / "model.nef"
    command = [sys.executable, EXAMPLES / "npu_server.py", model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            output = micropython(EXAMPLES / "classify.py", model, tmp_path / "input.bin", port)
        finally:
            server.terminate()
    assert len({line.split()[2] for line in on_host.splitlines()}) == 5
    tensors = "input (1, 3, 3, 3) 4W4C8B\noutput (1, 10, 1, 1) 16W1C8B\nCPU knots: 1\n"
    assert output == tensors + on_host


INTERRUPTS = """
import micropython
from tests.core.portable.helpers import Bench
bench = Bench(knot_count=2)
requests = [bench.scheduler.submit(1, name) for name in "abc"]
bench.stalled = True
bench.scheduler.step()
bench.stalled = False
for stop in range(9):
    micropython.schedule(bench.scheduler.step, 0)
    for _ in range(3):  # scheduled calls run on a backward jump
        pass
print(*[request.result() for request in requests])
"""


def test_scheduled_interrupts_drive_the_scheduler(micropython):
    assert micropython("-c", INTERRUPTS) == "A B C\n"


def test_the_examples_in_the_docs_work(micropython, compiled, own_files):
    shutil.copy(own_files["kl520.nef"], compiled / "model.nef")
    page = (ROOT / "docs" / "micropython.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    outputs = [micropython("-c", code, path=compiled) for code in examples]
    assert outputs == ["7 (1, 2, 4, 6)\n", "[(0, 0.0), (1, 0.0), (2, 0.0)]\n"]
