"""A file's description as one web page, with no scripts and nothing to fetch."""

import html
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

import numpy as np

from kneron_mdl import __version__
from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.inspection import Description
from kneron_mdl.analysis.layer_table import histogram
from kneron_mdl.parser import Model, Nef
from kneron_mdl.parser.kne import all_cores
from kneron_mdl.reports.inspection import tables
from kneron_mdl.reports.inspection.drawings import graph_svg, histogram_svg
from kneron_mdl.reports.inspection.tables import Fact, Table

_SEGMENT_CLASSES = ("input", "output", "work", "commands", "weights", "setup")
_NODE_CLASSES = {
    "Input": "input",
    "Conv": "weights",
    "DepthwiseConv": "weights",
    "Dense": "weights",
}


def render_page(name: str, nef: Nef, file: Description) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    links = "".join(
        f'<a href="#model-{model["id"]}">{_text(tables.model_title(model))}</a>'
        for model in file["models"]
    )
    models = "".join(_model(model, nef.model(model["id"])) for model in file["models"])
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(name)}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{_text(name)}</h1>{_facts(tables.file_facts(file))}<nav>{links}</nav></header>
<main>{models}</main>
<footer>Written by kneron-mdl {__version__}</footer>
</body>
</html>
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _facts(facts: Iterable[Fact]) -> str:
    items = (f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in facts)
    return f"<dl>{''.join(items)}</dl>"


def _table(table: Table, drawings: Sequence[str] = (), drawn: str = "") -> str:
    """`drawings` are markup, one for each row, for a last column with the head `drawn`."""
    kinds = [' class="number"' * column.startswith(">") for column in table.columns]

    def cells(tag: str, texts: Iterable[str]) -> str:
        return "".join(f"<{tag}{k}>{_text(t)}</{tag}>" for k, t in zip(kinds, texts, strict=True))

    head = cells("th", (column.lstrip(">") for column in table.columns))
    head += f"<th>{drawn}</th>" if drawings else ""
    rows = (
        f"<tr>{cells('td', row)}{f'<td>{drawings[index]}</td>' if drawings else ''}</tr>\n"
        for index, row in enumerate(table.rows)
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _part(title: str, content: str, remark: str = "") -> str:
    note = f"<p>{_text(remark)}</p>" if remark else ""
    return f'<h3>{_text(title)}</h3>{note}<div class="wide">{content}</div>\n'


def _titled(table: Table) -> str:
    return _part(table.title, _table(table)) if table.rows else ""


def _model(description: Description, model: Model) -> str:
    parts = (
        _facts(tables.model_facts(description)),
        _titled(tables.tensor_table(description)),
        _quantisation(description),
        _titled(tables.knot_table(description)),
        _titled(tables.core_table(description)),
        _memory_map(description),
        _weights(description, model),
        _graph(description),
    )
    title = _text(tables.model_title(description))
    return f'<section id="model-{model.id}"><h2>{title}</h2>{"".join(parts)}</section>\n'


def _quantisation(model: Description) -> str:
    columns = ("Tensor", ">Channel", ">Radix", ">Scale", ">One step")
    whole, per_channel = [], []
    for label, tensor in tables.labelled_tensors(model):
        rows = list(_quantisation_rows(label, tensor))
        if len(rows) > 1:
            summary = f"<summary>{label}: {len(rows)} channels</summary>"
            per_channel.append(f"<details>{summary}{_table(Table('', columns, rows))}</details>")
        else:
            whole += rows
    content = (_table(Table("", columns, whole)) if whole else "") + "".join(per_channel)
    remark = "A stored integer q stands for q / (scale \u00b7 2^radix)."
    return _part("Quantisation", content, remark) if content else ""


def _quantisation_rows(label: str, tensor: Description) -> Iterator[tuple[str, ...]]:
    for channel, (radix, scale) in enumerate(zip(tensor["radix"], tensor["scale"], strict=False)):
        with np.errstate(all="ignore"):
            step = float(1 / np.ldexp(float(scale), radix))
        shown = str(channel) if len(tensor["radix"]) > 1 else "all"
        yield label, shown, str(radix), tables.number_text(scale), f"{step:.5g}"


def _memory_map(model: Description) -> str:
    """Each segment as a bar at its place. Where the file gives no places, all start at 0."""
    table = tables.segment_table(model)
    segments = [model["segments"][row[0]] for row in table.rows]
    start = min((segment["address"] for segment in segments), default=0)
    span = max((segment["address"] + segment["size"] - start for segment in segments), default=0)
    bars = []
    for (name, *_), segment in zip(table.rows, segments, strict=True):
        left, width = (100 * n / (span or 1) for n in (segment["address"] - start, segment["size"]))
        kind = name if name in _SEGMENT_CLASSES else "work"
        bar = f'<span class="{kind}" style="left:{left:.2f}%;width:{width:.2f}%"></span>'
        bars.append(f'<div class="track">{bar if segment["size"] else ""}</div>')
    return _part("Memory map", _table(table, bars, "Place")) if bars else ""


def _weights(description: Description, model: Model) -> str:
    counts = [
        layer["weight_histogram"] for layer in description["layers"] or () if layer["weights"]
    ]
    remark = "The int8 weights of all layers"
    if not counts:
        stored = [core.weights for core in all_cores(model.cores)] or [model.weights]
        counts = [histogram(np.frombuffer(data, np.int8)) for data in stored if data]
        remark = "The stored weight bytes as int8, headers and padding included"
    if not counts:
        return ""
    drawing = histogram_svg(np.sum(counts, axis=0).tolist(), 512, 110)
    axis = '<div class="axis"><span>-128</span><span>0</span><span>127</span></div>'
    return _part("Weight histogram", drawing + axis, f"{remark}. Heights are square roots.")


def _node(name: str, kind: str, inputs: Sequence[str], shape: Sequence[int] = ()) -> Description:
    return {
        "name": name,
        "type": kind,
        "details": "",
        "inputs": inputs,
        "outputs": [name],
        "shape": shape,
        "weights": 0,
        "macs": 0,
        "weight_histogram": None,
        "model_outputs": [],
    }


def _outline(model: Description, sources: list[Description]) -> list[Description]:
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


def _graph(model: Description) -> str:
    if not model["inputs"]:
        return ""
    sources = [
        _node(f"{role}_{tensor['index']}", role.title(), [], tensor["shape"])
        for role in ("input", "constant")
        for tensor in model[role + "s"]
    ]
    if model["layers"] is None:
        nodes = sources + _outline(model, sources)
        remark = f"Only an outline, as its layers cannot be read: {model['no_layers_because']}"
    else:
        nodes = sources + model["layers"]
        remark = tables.layer_table(model["layers"]).title + "."
    row_of = {name: row for row, node in enumerate(nodes) for name in node["outputs"]}
    edges = [[row_of[name] for name in node["inputs"] if name in row_of] for node in nodes]
    histograms = [
        histogram_svg(node["weight_histogram"], 128, 22) if node["weights"] else ""
        for node in nodes
    ]
    table = _table(tables.layer_table(nodes), histograms if any(histograms) else (), "Histogram")
    drawing = graph_svg(edges, list(map(_node_class, nodes)))
    return _part("Layer graph", f'<div class="layers">{drawing}{table}</div>', remark)
