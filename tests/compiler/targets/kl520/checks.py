"""What must hold for everything that the code generator emits."""

import dataclasses
import hashlib

import numpy as np

from kneron_mdl import npu_sim, parser
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.compiler.targets.finishes import channels_of
from kneron_mdl.compiler.targets.kl520.finishes import legal_finish
from kneron_mdl.graph import Concat, Conv, Dense, MaxPool, Operator, Slice, evaluate
from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.lint import lint
from kneron_mdl.npu_sim.simulator import Simulator
from tests.compiler.targets.kl520.vendor_listing import traffic
from tests.graphs import random_inputs


def compile_graph(graph, preference="performance"):
    compiled = codegen.generate({1: graph}, preference)
    return parser.load(compiled.nef).model(1), compiled.reports[0]


def plain_outputs(graph, inputs):
    def upsample(layer, operands):
        ratio = graph.values[layer.outputs[0]].shape[2] // operands[0].shape[2]
        return [operands[0].repeat(ratio, 2).repeat(ratio, 3)]

    arrays = evaluate(graph, inputs, upsample)
    return [arrays[name] for name in graph.outputs]


def assert_same_arrays(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_runs_like(model, graph):
    inputs = random_inputs(graph)
    assert_same_arrays(Simulator(model, "reference").run(inputs), plain_outputs(graph, inputs))


def _numbers(item, channel):
    if dataclasses.is_dataclass(item):
        return [_numbers(each, channel) for each in vars(item).values()]
    return int(item[channel]) if isinstance(item, np.ndarray) else item


def _describe(layer, channel):
    """All that a layer says about one output channel, whichever way it writes zeros and limits."""
    if isinstance(layer, Operator):
        return layer.op_type
    if isinstance(layer, MaxPool):
        return layer.kernel, layer.strides, layer.pads[:2], layer.zero_padding
    finish = legal_finish(channels_of(layer.finish, slice(channel, channel + 1)))
    facts = [type(layer).__name__, _numbers(finish, 0)]
    if isinstance(layer, Dense):
        facts += [layer.weights[channel].tobytes(), layer.parts.tolist(), layer.part_count]
    elif isinstance(layer, Conv):
        inputs, rows, columns = np.nonzero(layer.weights[channel])
        passes = np.zeros_like(rows) if layer.passes is None else layer.passes[rows, columns]
        taps = (
            inputs,
            rows - layer.pads[0],
            columns - layer.pads[1],
            np.unique(passes, return_inverse=True)[1],
        )
        facts += [np.stack([*taps, layer.weights[channel, inputs, rows, columns]]).tobytes()]
        facts += [layer.strides, layer.block_channels]
    return facts


def _digest(item):
    return hashlib.sha256(repr(item).encode()).hexdigest()[:12]


def structure(graph):
    """Each output channel as a digest of the layers behind it: their order and numbers."""
    channels = {graph.inputs[0]: list(range(graph.values[graph.inputs[0]].shape[1]))}
    for layer in graph.layers:
        operands = [channels[name] for name in layer.inputs]
        _, count, *size = graph.values[layer.outputs[0]].shape
        if isinstance(layer, Concat):
            result = [channel for operand in operands for channel in operand]
        elif isinstance(layer, Slice):
            result = operands[0][layer.start : layer.stop]
        else:
            mixes = (
                isinstance(layer, Dense)
                or getattr(layer, "block_channels", None)
                or layer.inputs == graph.inputs
            )
            reads = (
                [_digest(operands)] * count if mixes else map(sorted, zip(*operands, strict=True))
            )
            result = [_digest((size, read, _describe(layer, c))) for c, read in enumerate(reads)]
        channels[layer.outputs[0]] = result
    return [channels[name] for name in graph.outputs]


def assert_lifts_back(model, graph):
    lifted = npu_sim.lift(model)
    assert structure(lifted) == structure(codegen.legalise(graph))
    inputs = random_inputs(graph, seed=1)
    assert_same_arrays(plain_outputs(lifted, inputs), plain_outputs(graph, inputs))


def forms(commands):
    """Each CONV's kind as the registers say it: mode, stored format and stages."""
    return {
        (command["CONV"], command["NEXT1.format"] if command["STORE"] else None, command["PCONV"])
        for command in execution_order("KL520", commands)
        if command.name == "CONV"
    }


def assert_sound(model, report):
    """The linter finds nothing, nothing is unknown, and the report counts what the stream does."""
    assert lint(model) == []
    assert traffic(model.commands) == (
        report.read_bytes,
        report.written_bytes,
        report.weight_traffic_bytes,
    )
    assert report.work_bytes == model.segments["work"].size
