"""The core under real MicroPython: .mpy sizes, the smallest heaps that work, and heap growth.

Needs micropython and mpy-cross. The ROM figure also needs mpremote, and Linux.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from _timing import CORPUS, best_times, report

from kneron_mdl.core.scheduler import Npu, Program, Request, Scheduler

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples" / "micropython"
REGNETX = CORPUS / "kl720_regnetx" / "models_720.nef"

THROUGH_THE_C_API = """
import gc, sys
gc.threshold(1024)
from kneron_mdl.core import mdl_parser as mp
from kneron_mdl.core.container import Container
container = Container(open(sys.argv[1], "rb"))
for position in range(len(container)):
    session = container.open(position)
    for kind in (mp.MDL_IN_NODE, mp.MDL_OUT_NODE):
        node = mp.mdl_parse_get_node(session, kind)
        hdl = mp.mdl_parse_get_outputs_tensor_hdl(node)
        for i in range(mp.mdl_parse_get_outputs_tensor_cnt(node)):
            print(mp.mdl_parse_get_shape(hdl, i), mp.mdl_parse_get_fmt(hdl, i))
            print(mp.mdl_parse_get_out_len(hdl, i), mp.mdl_parse_get_quant_vector_cell(hdl, i, 0))
"""
# A board maps its ROMFS partition from flash. Here the image is put outside the heap instead.
FROM_ROM = """
import ffi, os, sys, uctypes, vfs
size = os.stat("rom.img")[6]
image = uctypes.bytearray_at(ffi.open(None).func("p", "malloc", "l")(size), size)
with open("rom.img", "rb") as file:
    file.readinto(image)
vfs.mount(vfs.VfsRom(image), "/image")
sys.path[:] = ["/image"]
import list_models
list_models.main(sys.argv[1])
"""


def compile_all(folder: Path) -> None:
    shutil.copytree(ROOT / "kneron_mdl" / "core", folder / "kneron_mdl" / "core")
    shutil.rmtree(folder / "kneron_mdl" / "core" / "__pycache__", ignore_errors=True)
    shutil.copy(ROOT / "kneron_mdl" / "__init__.py", folder / "kneron_mdl")
    shutil.copy(EXAMPLES / "list_models.py", folder)
    (folder / "c_api.py").write_text(THROUGH_THE_C_API)
    (folder / "from_rom.py").write_text(FROM_ROM)
    for source in folder.rglob("*.py"):
        subprocess.run(["mpy-cross", "-O3", source.name], cwd=source.parent, check=True)
        source.unlink()


def micropython(folder: Path, heap_kb: int, *arguments: object) -> str | None:
    """What it prints, or None if it fails."""
    command = ["micropython", "-X", f"heapsize={heap_kb}k", *map(str, arguments)]
    environment = os.environ | {"MICROPYPATH": str(folder)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return None if result.returncode else result.stdout


def smallest_heap_kb(folder: Path, module: str, model: Path = REGNETX) -> int:
    """The heap from which every larger one works too; fragmentation makes the edge ragged."""
    expected = micropython(folder, 1024, "-m", module, model)
    if not expected:
        sys.exit(f"{module} does not run")
    size = 96
    while micropython(folder, size - 1, "-m", module, model) == expected:
        size -= 1
    return size


def report_sizes(folder: Path) -> None:
    code = f"import sys, list_models; list_models.main({str(REGNETX)!r}); print()\n"
    code += "for module in sys.modules.values(): print(getattr(module, '__file__', ''))"
    loaded = (micropython(folder, 1024, "-c", code) or "").split("\n\n")[1].split()
    print(
        f".mpy of the whole core: {sum(p.stat().st_size for p in folder.glob('*/**/*.mpy'))} bytes"
    )
    print(f".mpy that a listing loads: {sum((folder / p).stat().st_size for p in loaded)} bytes")


def report_growth(folder: Path) -> None:
    command = [sys.executable, EXAMPLES / "make_model.py", folder]
    subprocess.run(command, check=True, capture_output=True)
    script = ROOT / "tests" / "core" / "portable" / "long_run.py"
    before, after, *_ = map(int, (micropython(folder, 160, script, "model.nef") or "").split())
    print(f"heap in use after 500 requests: {before} bytes; after 10,000 more: {after} bytes")


class InstantNpu(Npu):
    def start(self, request: Request) -> None:
        pass

    def wait(self, timeout_ms: int) -> bool:
        return True


def report_overhead() -> None:
    scheduler = Scheduler(InstantNpu())
    scheduler.add_model(1, Program())
    seconds = best_times({"request": lambda: scheduler.run(scheduler.submit(1, None))}, 2000)
    print(f"the scheduler's own time for a request on CPython: {seconds['request'] * 1e6:.1f} us")


def main(folder: Path) -> None:
    modules = folder / "modules"
    compile_all(modules)
    report_sizes(modules)
    heap_kb = smallest_heap_kb(modules, "list_models")
    report("KB of heap to list RegNetX, .mpy files", heap_kb, 64)
    report("  the same against the aim", heap_kb, 32)
    report("  through the mdl_parse_ functions", smallest_heap_kb(modules, "c_api"), 64)
    kne = CORPUS.parent / "oracle" / "synthetic" / "kl730.nef"
    report("KB of heap to list a KL730 file", smallest_heap_kb(modules, "list_models", kne), 64)
    if shutil.which("mpremote"):
        command = ["mpremote", "romfs", "-o", folder / "rom.img", "build", modules]
        subprocess.run(command, check=True, capture_output=True)
        shutil.move(folder / "rom.img", modules)
        report(
            "  with the .mpy files run in place from ROM", smallest_heap_kb(modules, "from_rom"), 32
        )
    report_growth(modules)
    report_overhead()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
