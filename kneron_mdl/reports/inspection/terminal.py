"""A file's description as text."""

from collections.abc import Iterator

from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import table
from kneron_mdl.analysis.inspection import Description
from kneron_mdl.reports.inspection import tables

_PARTS = (tables.tensor_table, tables.knot_table, tables.core_table, tables.segment_table)


def text(name: str, file: Description) -> str:
    """What `kneron-mdl inspect` prints for a result of `describe`."""
    head = printable(f"{name} ({file['kind']})") + "\n" + table(tables.file_facts(file), indent=2)
    return "\n\n".join([head, *(block for model in file["models"] for block in _blocks(model))])


def _blocks(model: Description) -> Iterator[str]:
    yield printable(tables.model_title(model)) + "\n" + table(tables.model_facts(model), indent=2)
    parts = (make(model) for make in _PARTS)
    yield from (part.text(indent=2) for part in parts if part.rows)
    if model.get("layers"):
        layers = tables.layer_table(model["layers"])
        yield f"{layers.text(indent=2)}\n  {layers.title}"
    for key, label in (("no_layers_because", "No layers"), ("only_outlined_because", "No shapes")):
        if key in model:
            yield "\n  ".join(map(printable, f"  {label}: {model[key]}".splitlines()))
