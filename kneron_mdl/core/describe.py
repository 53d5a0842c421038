"""Choosing the reader for a model's description. Only that reader is imported, to save heap."""

from kneron_mdl.core.records import FW_RECORD, LEGACY_MAGIC, read_number, record_size
from kneron_mdl.core.storage import part, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kneron_mdl.core.description import Description


def describe(setup: "Any", record: "Any" = None, model: int = 0, target: int = 0) -> "Description":
    """The reader for a setup.bin and its fw_info.bin record, or for one model of a KNE."""
    setup = view(setup)
    if record is not None:
        record = bytes(part(view(record), 0, record_size(FW_RECORD))[:])
    if read_number(setup, 0) == LEGACY_MAGIC:
        from kneron_mdl.core.describe_legacy import Legacy

        return Legacy(setup, record, target)
    from kneron_mdl.core import flatbuffer, nef_schema

    # Only a KNE lacks the fourth slot. Of the schemas that name it, the NEF's takes least heap.
    if flatbuffer.root(setup, nef_schema.TABLES).position("model_bin"):
        from kneron_mdl.core.describe_setup import Setup

        return Setup(setup, record, target)
    from kneron_mdl.core.describe_kne import Kne

    return Kne(setup, model)
