"""The pipeline as a whole, on every target."""

import math

import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.targets import TARGETS
from kneron_mdl.graph import multiply_accumulates
from tests.compiler.networks import Net, classifier, compiled_snrs, run_onnx, snr

# A KL720 record for 16 weights of a 1x1 convolution has a header of 16 bytes.
BYTES_A_WEIGHT = {"KL520": 1.05, "KL720": 2.1}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [784, 3072])
def test_a_vector_input_takes_little_room(count, target):
    net = Net((1, count))
    net.dense(count, 128)
    model, inputs = net.model(), net.samples(4)
    result = compiler.compile_model(model, net.samples(16), target=target)
    assert len(result.nef) < BYTES_A_WEIGHT[target] * count * 128 + 32768
    graph = km.lift(km.load(result.nef).model())
    assert sum(multiply_accumulates(graph, x) for x in graph.layers) <= count * (128 + 9)
    with km.Session(result.nef, threads=1) as session:
        (got,) = session.run(inputs.reshape(-1, *session.inputs[0].shape[1:]))
    assert snr(got, run_onnx(model, inputs)[0]) > 30


@pytest.mark.parametrize(("count", "picture"), [(49, (7, 7)), (640, (32, 20)), (784, (28, 28))])
def test_a_vector_keeps_its_released_shape_on_the_kl520(count, picture):
    net = Net((1, count))
    net.dense(count, 64)
    result = compiler.compile_model(net.model(), net.samples(4))
    assert km.load(result.nef).model().inputs[0].shape == (1, 1, *picture)
    assert len(result.nef) < 2 * count * 64 + 16384


@pytest.mark.parametrize("target", TARGETS)
def test_check_finds_what_only_code_generation_refuses(target):
    net = Net((1, 4, 2400, 16))
    net.conv(4, 512, 9)
    result = compiler.check_model(net.model(), target=target)
    assert [verdict.place for verdict in result.verdicts] == ["npu"]
    assert result.problem


def test_the_id_0_is_refused():
    net = classifier()
    with pytest.raises(km.Error, match="no results for the id 0"):
        compiler.compile_model(net.model(), net.samples(2), model_id=0)


def test_no_global_average_is_longer_than_the_vendor_documents():
    net = Net((1, 3, 33, 40))
    net.op("GlobalAveragePool", x=net.op("Relu", x=net.conv(3, 4)))
    graph = compiler.import_model(net.model())
    (average,) = (layer for layer in graph.layers if layer.finish.global_average)
    assert math.prod(graph.values[average.inputs[0]].shape[2:]) <= 256
    assert compiled_snrs(net)[0] > 30
