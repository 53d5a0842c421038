"""A file's description as a web page."""

from collections.abc import Iterator, Sequence

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.analysis.inspection import Description
from kneron_mdl.analysis.layer_table import blank_row, histogram
from kneron_mdl.core.errors import Error
from kneron_mdl.npu_sim.estimate import Estimate
from kneron_mdl.parser import Model, Nef, Tensor
from kneron_mdl.parser.kne import all_cores
from kneron_mdl.reports import estimates, html
from kneron_mdl.reports.inspection import tables
from kneron_mdl.reports.inspection.drawings import draw_graph, histogram_path
from kneron_mdl.reports.tables import Table

_SEGMENT_CLASSES = ("input", "output", "work", "commands", "weights", "setup")
_SCALE_COLUMNS = ("Tensor", ">Channel", ">Radix", ">Scale", ">One step")
_NODE_CLASSES = {
    "Input": "input",
    "Conv": "weights",
    "DepthwiseConv": "weights",
    "Dense": "weights",
}


def render_page(name: str, nef: Nef, file: Description) -> str:
    """The page for `describe(nef, layers=True)`."""
    return html.render(
        "inspection.html",
        title=name,
        file_facts=tables.file_facts(file),
        models=[_model(model, nef.model(model["id"])) for model in file["models"]],
        histogram_path=histogram_path,
    )


def _model(description: Description, model: Model) -> Description:
    segments = tables.segment_table(description)
    scales = [_scales(*pair) for pair in tables.labelled_tensors(description)]
    whole = [row for table in scales if len(table.rows) == 1 for row in table.rows]
    facts = tables.model_facts(description)
    if estimate := estimates.if_possible(model, layers=description["layers"] is not None):
        facts.append(("Time on the NPU", f"{estimates.summary(estimate)}. {estimates.CAVEAT}"))
    return {
        "id": model.id,
        "title": tables.model_title(description),
        "facts": facts,
        "tensors": tables.tensor_table(description),
        "whole_scales": Table("", _SCALE_COLUMNS, whole),
        "channel_scales": [table for table in scales if len(table.rows) > 1],
        "knots": tables.knot_table(description),
        "cores": tables.core_table(description),
        "segments": segments,
        "bars": list(_bars(description, [row[0] for row in segments.rows])),
        "weights": _weights(description, model),
        "graph": _graph(description, estimate) if description["inputs"] else None,
    }


def _scales(label: str, tensor: Description) -> Table:
    rows = []
    for channel, (radix, scale) in enumerate(zip(tensor["radix"], tensor["scale"], strict=False)):
        shown = str(channel) if len(tensor["radix"]) > 1 else "all"
        rows.append((label, shown, str(radix), tables.number_text(scale), _step(radix, scale)))
    return Table(label, _SCALE_COLUMNS, rows)


def _step(radix: int, scale: float | str) -> str:
    try:
        factor = dram_formats.factor(Tensor("", (1,), "", radix=(radix,), scale=(float(scale),)))
    except Error:
        return "none"
    return f"{1 / factor.item():.5g}"


def _bars(model: Description, names: Sequence[str]) -> Iterator[tuple[str, float, float]]:
    """Each segment's CSS class, start and length, in percent of the memory that they span."""
    segments = [model["segments"][name] for name in names]
    start = min((segment["address"] for segment in segments), default=0)
    span = max((segment["address"] + segment["size"] - start for segment in segments), default=0)
    for name, segment in zip(names, segments, strict=True):
        left, width = (100 * n / (span or 1) for n in (segment["address"] - start, segment["size"]))
        yield name if name in _SEGMENT_CLASSES else "work", left, width


def _weights(description: Description, model: Model) -> Description | None:
    counts = [
        layer["weight_histogram"] for layer in description["layers"] or () if layer["weights"]
    ]
    remark = "The int8 weights of all layers"
    if not counts:
        stored = [core.weights for core in all_cores(model.cores)] or [model.weights]
        counts = [histogram(np.frombuffer(data, np.int8)) for data in stored if data]
        remark = "The stored weight bytes as int8, headers and padding included"
    return {"counts": np.sum(counts, axis=0).tolist(), "remark": remark} if counts else None


def _node(name: str, kind: str, inputs: Sequence[str], shape: Sequence[int] = ()) -> Description:
    return blank_row(name, kind) | {"inputs": inputs, "outputs": [name], "shape": shape}


def _knots_around_the_npu(model: Description, sources: list[Description]) -> list[Description]:
    """What is known of a model that cannot be lifted: its knots, and the NPU as one step."""
    nodes = [_node("npu", "NPU commands", [source["name"] for source in sources])]
    makers: dict[tuple[str, int], str] = {}

    def maker(tensor: Description) -> str:
        return makers.get((tensor["segment"], tensor["address"]), "npu")

    for index, knot in enumerate(model["cpu_knots"]):
        name, kind = f"knot_{index}", f"{knot['operator']} (CPU)"
        shape = knot["outputs"][0]["shape"] if knot["outputs"] else ()
        nodes.append(_node(name, kind, list(map(maker, knot["inputs"])), shape))
        makers.update({(tensor["segment"], tensor["address"]): name for tensor in knot["outputs"]})
    for tensor in model["outputs"]:
        nodes.append(_node(f"output_{tensor['index']}", "Output", [maker(tensor)], tensor["shape"]))
    return nodes


def _node_class(node: Description) -> str:
    if node["model_outputs"] or node["type"] == "Output":
        return "output"
    return "commands" if node["type"].endswith("(CPU)") else _NODE_CLASSES.get(node["type"], "work")


def _graph(model: Description, estimate: Estimate | None) -> Description:
    sources = [
        _node(f"{role}_{tensor['index']}", role.title(), [], tensor["shape"])
        for role in ("input", "constant")
        for tensor in model[role + "s"]
    ]
    if model["layers"] is None:
        nodes = sources + _knots_around_the_npu(model, sources)
        remark = f"Only an outline, as its layers cannot be read: {model['no_layers_because']}"
    elif "only_outlined_because" in model:
        nodes = model["layers"]
        remark = f"{tables.layer_table(nodes).title}, since {model['only_outlined_because']}"
    else:
        nodes = sources + model["layers"]
        remark = tables.layer_table(model["layers"]).title + "."
    row_of = {name: row for row, node in enumerate(nodes) for name in node["outputs"]}
    edges = [[row_of[name] for name in node["inputs"] if name in row_of] for node in nodes]
    table = tables.layer_table(nodes)
    if estimate and estimate.layers:
        times = {x.name: (f"{x.milliseconds:.3f}", x.bound or "") for x in estimate.layers}
        rows = [(*row, *times.get(row[0], ("", ""))) for row in table.rows]
        table = Table(table.title, (*table.columns, ">ms", "Bound by"), rows)
    return {
        "remark": remark,
        "table": table,
        "drawing": draw_graph(edges),
        "kinds": list(map(_node_class, nodes)),
        "histograms": [node["weight_histogram"] if node["weights"] else None for node in nodes],
    }
