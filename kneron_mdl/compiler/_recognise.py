"""Telling a trained network from a compiled one, without importing what would read it."""

import os
import re
from typing import Any

from kneron_mdl.graph import Graph

_SOURCE_START = re.compile(rb"....TFL3|\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", re.DOTALL)


def is_source_model(source: Any) -> bool:
    if isinstance(source, bytes | bytearray | memoryview):
        return bool(_SOURCE_START.match(bytes(source[:8])))
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(source) or not os.access(source, os.R_OK):
            return False
        with open(source, "rb") as stream:
            return bool(_SOURCE_START.match(stream.read(8)))
    # Told by their attributes, since importing the builder or onnx would be slow.
    is_builder = hasattr(source, "identify_inputs_and_outputs")
    return isinstance(source, Graph) or is_builder or hasattr(source, "opset_import")
