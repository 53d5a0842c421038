"""TensorFlow writes a dilated convolution as three operations; this joins them again."""

from collections import Counter
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.importing.operands import OperandModel, Operation

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def with_dilated_convolutions(model: OperandModel) -> OperandModel:
    """The model with each space-to-batch, convolution and batch-to-space as one operation."""
    makers = {op.outputs[0]: op for op in model.operations if op.outputs and op.inputs}
    readers = Counter([*model.outputs, *(x for op in model.operations for x in op.inputs)])
    replaced: dict[Operation, Operation | None] = {}
    for last in makers.values():
        conv = makers.get(last.inputs[0])
        first = conv and makers.get(conv.inputs[0])
        if conv and first and readers[conv.outputs[0]] == readers[first.outputs[0]] == 1:
            joined = _joined(model, first, conv, last)
            replaced.update({first: None, conv: None, last: joined} if joined else {})
    operations = (replaced.get(operation, operation) for operation in model.operations)
    return replace(model, operations=tuple(filter(None, operations)))


def _joined(
    model: OperandModel, first: Operation, conv: Operation, last: Operation
) -> Operation | None:
    batched = (first.kind, last.kind) == ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
    if not batched or conv.kind not in _CONVOLUTIONS:
        return None
    constants = [np.asarray(model.operands[x].data) for x in (*first.inputs[1:], *last.inputs[1:])]
    if [array.shape for array in constants] != [(2,), (2, 2)] * 2:
        return None
    block, pads, same_block, crops = constants
    steps = {conv.options.get("strides"), conv.options.get("dilations")}
    plain = steps == {(1, 1)} and conv.options.get("padding") == "valid"
    if not plain or (block != same_block).any() or (pads < crops).any():
        return None
    window = {"dilations": tuple(block.tolist()), "padding": (pads - crops).T.ravel().tolist()}
    inputs = (first.inputs[0], *conv.inputs[1:])
    return replace(conv, inputs=inputs, outputs=last.outputs, options={**conv.options, **window})
