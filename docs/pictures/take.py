"""Takes the manual's screenshots again from the demo model. Needs Chromium on the PATH."""

import html
import os
import subprocess
import tempfile
from pathlib import Path

from PIL import Image

HERE = Path(__file__).resolve().parent
TERMINAL = """<meta charset="utf-8"><body style="margin: 0; background: #14181f; color: #d8dee9">
<div style="display: flex; gap: 36px; padding: 4px 20px">{}</div>"""
PANE = """<pre style="font: 13px/1.25 monospace"><b style="color: #8fd3a7">$ kneron-mdl {}</b>
{}</pre>"""


def output(command: str, folder: Path) -> str:
    arguments = ["kneron-mdl", *command.split()]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=True).stdout


def pane(command: str, folder: Path, lines: int) -> str:
    shown = output(command, folder).splitlines()[:lines]
    return PANE.format(command, html.escape("\n".join(shown)))


def screenshot(page: Path, name: str, width: int, top: int, bottom: int) -> None:
    whole = page.with_suffix(".png")
    flags = ["--headless", "--hide-scrollbars", "--disable-background-networking"]
    flags += [f"--window-size={width},{bottom + 200}", f"--user-data-dir={page.parent / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, f"--screenshot={whole}", page.as_uri()]
    subprocess.run(command, capture_output=True, check=True)
    with Image.open(whole) as picture:
        picture.crop((0, top, width, bottom)).save(HERE / name, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        demo = Path(temporary)
        output("demo --save .", demo)
        output("inspect fashion.nef --html model.html", demo)
        output("eval fashion.nef pictures --labels labels.txt --html report.html", demo)
        panes = pane("demo", demo, 15) + pane("estimate fashion.nef", demo, 13)
        (demo / "terminal.html").write_text(TERMINAL.format(panes), encoding="utf-8")
        screenshot(demo / "terminal.html", "terminal.png", 1280, 0, 300)
        screenshot(demo / "model.html", "model-page.png", 1100, 808, 1640)
        screenshot(demo / "report.html", "eval-report.png", 1100, 0, 1262)
