"""Where an operation needs a form that no real stream has, so that its meaning is inferred."""

from collections.abc import Iterator

from kneron_mdl.compiler.targets.finishes import has_activation
from kneron_mdl.compiler.targets.kl520 import geometry
from kneron_mdl.compiler.targets.kl520.dense import DENSE_BLOCK
from kneron_mdl.compiler.targets.kl520.geometry import Format, View
from kneron_mdl.compiler.targets.kl520.ops import KL520Op
from kneron_mdl.graph import Conv, Dense, FixedFinish, MaxPool
from kneron_mdl.npu_sim.kl520.records import ADD, CONV1, CONV_RGBA, DENSE, PASS8
from kneron_mdl.npu_sim.steps import ceil_div

_SEEN_SUM_GAIN = 5
_SEEN_SEQ16_COLUMNS = 7


def forms_of(op: KL520Op) -> Iterator[str]:
    if op.is_knot:
        yield "a stop for a firmware knot"
        return
    yield from _size_forms(op)
    if isinstance(op.layer, Conv):
        yield from _conv_forms(op, op.layer)
    elif isinstance(op.layer, Dense):
        yield from _dense_forms(op, op.layer)
    elif isinstance(op.layer, MaxPool):
        yield from _pool_forms(op, op.layer)
    if op.finish:
        yield from _finish_forms(op, op.finish)


def transfer_forms(view: View, pitch: int) -> Iterator[str]:
    if pitch != view.line_bytes:
        yield "a transfer that skips bytes between rows, to join or slice channels"
    if view.line_bytes > geometry.SEEN_DMA_LENGTH:
        yield f"a transfer with rows of over {geometry.SEEN_DMA_LENGTH} bytes"


def _size_forms(op: KL520Op) -> Iterator[str]:
    source, result = op.inputs[0], op.output
    if source.shape[2] > geometry.SEEN_COLUMNS:
        yield f"over {geometry.SEEN_COLUMNS} columns"
    if max(source.shape[0], result.shape[0]) > geometry.SEEN_CHANNELS:
        yield f"over {geometry.SEEN_CHANNELS} channels"
    if op.is_global and op.mode != DENSE and source.rows > geometry.SEEN_ROWS:
        yield f"over {geometry.SEEN_ROWS} rows at once"
    layout = result.layout
    if layout.format in (Format.COL8, Format.CHNL8):
        entries = ceil_div(result.shape[2], 2 if layout.format == Format.COL8 else 1)
        if layout.width * layout.strips != entries or layout.width > geometry.SEEN_STRIP:
            yield f"a line that has no equal strips of at most {geometry.SEEN_STRIP} entries"


def _conv_forms(op: KL520Op, layer: Conv) -> Iterator[str]:
    if op.in_passes and op.mode != CONV_RGBA:
        yield "a kernel in several passes outside the first layer"
    elif op.passes[0] != op.passes[1]:
        yield "different numbers of passes along rows and columns"
    if max(layer.pads) > (3 if op.in_passes else 1):
        yield "wider padding than such a kernel has in real streams"
    if layer.strides[0] != layer.strides[1]:
        yield "a stride along one axis only"


def _dense_forms(op: KL520Op, layer: Dense) -> Iterator[str]:
    if op.reads_column:
        yield "a dense layer on a tensor that is read back as one column"
    if op.dense_input.format == Format.SEQ8:
        yield "a dense layer whose entries are runs of columns, not of channels"
    if layer.part_count % DENSE_BLOCK:
        yield f"a dense layer on a part of a block of {DENSE_BLOCK} entries"
    if op.input_view(op.inputs[0].rows).lines > geometry.SEEN_DENSE_LINES:
        yield f"a dense layer on over {geometry.SEEN_DENSE_LINES} lines"


def _pool_forms(op: KL520Op, layer: MaxPool) -> Iterator[str]:
    if layer.strides[0] == 1:
        yield "max pooling with step 1"
    if any(layer.pads) and layer.kernel[0] == 2:
        yield "padded 2x2 max pooling"
    if any(layer.pads) and not op.inputs[0].never_negative:
        yield "max pooling that relies on its padding being 0"


def _finish_forms(op: KL520Op, finish: FixedFinish) -> Iterator[str]:
    if finish.sum_shift.max() > 8:
        yield "a shift of the sums by 16"
    if finish.sum_gain.max() > _SEEN_SUM_GAIN:
        yield f"a gain of the sums above {_SEEN_SUM_GAIN}"
    if finish.scale and has_activation(finish) and op.mode != ADD:
        yield f"batch norm and an activation together in mode {op.mode}"
    elif finish.scale and op.mode not in (CONV1, ADD, PASS8):
        yield f"batch norm in mode {op.mode}"
    narrow = op.mode == CONV1 and op.inputs[0].shape[2] <= _SEEN_SEQ16_COLUMNS
    if finish.bits == 16 and op.mode != DENSE and not narrow:
        yield "a 16-bit result from other than a dense layer or a narrow 1x1 convolution"
