"""Giving this package to a script under the names `ktc` and `kneronnxopt`."""

import os
import sys
from pathlib import Path

from kneron_mdl.vendor_api import ktc
from kneron_mdl.vendor_api.ktc import display, kneronnxopt, mounting, paths
from kneron_mdl.vendor_api.scripts import add_to_search_path


def install(data1: Path | None = None, progress: display.Display = display.nowhere) -> None:
    """Serve both imports, here and in the Python processes started from here.

    `data1` stands in for /data1. The default is the present folder, unless /data1 is writable.
    """
    # Settled now, since scripts change their folder.
    os.environ[paths.VARIABLE] = os.path.abspath(data1 or paths.stand_in())
    mounting.mount()
    display.progress = progress
    sys.modules.update(
        {"ktc": ktc, "ktc.onnx_optimizer": ktc.onnx_optimizer, "kneronnxopt": kneronnxopt}
    )
    add_to_search_path(Path(__file__).with_name("_path"))
