"""How `check` words the way in which a layer runs on an NPU."""

from kneron_mdl.compiler.targets.kernels import pass_count
from kneron_mdl.graph import Add, Concat, Conv, Dense, Layer, MaxPool, Pass, Slice
from kneron_mdl.graph.dispatch import LayerTable

describe: LayerTable[str] = LayerTable("the compiler's report")
_PLAIN = {
    Dense: "dense layer",
    Add: "add",
    MaxPool: "max pooling",
    Concat: "moves whole channels",
    Slice: "moves whole channels",
}


@describe.register(*_PLAIN)
def _plain(layer: Layer) -> str:
    return _PLAIN[type(layer)]


@describe.register(Conv)
def _conv(layer: Conv) -> str:
    rows, columns = layer.kernel
    text = f"{rows}x{columns} {'depthwise ' * layer.is_depthwise}convolution"
    if max(rows, columns) > 3:
        text += f", in {pass_count(rows) * pass_count(columns)} passes"
    if layer.groups > 1 and not layer.is_depthwise:
        text += f"; its {layer.groups} groups are filled up with zero weights"
    return text


@describe.register(Pass)
def _pass(layer: Pass) -> str:
    if layer.finish.pools:
        return "global average"
    return "a step for each channel, joined to a neighbouring layer where possible"
