"""Layers that random graphs seldom have, and what the generator refuses."""

import dataclasses

import numpy as np
import pytest

from kneron_mdl import parser
from kneron_mdl._support.notices import KneronWarning
from kneron_mdl.compiler.targets.kl720 import TARGET
from kneron_mdl.compiler.targets.kl720.inferred import SHARED_WEIGHTS
from kneron_mdl.compiler.targets.kl720.nmem import NmemDraft
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.cpu_ops.upsampling import NEAREST, upsampling
from kneron_mdl.graph import Resample
from tests.compiler.targets.kl720.checks import checked, compile_graph, forms
from tests.compiler.targets.kl720.networks import Network
from tests.compiler.targets.kl720.test_random_graphs import bands_of_at_most


@pytest.mark.parametrize("tallest_band", [6, 99])
def test_a_1x1_convolution_skips_rows_as_real_streams_do(tallest_band):
    net = Network((3, 24, 20))
    x = net.conv("x", 40)
    graph = net.graph(net.add(net.conv(x, 24, 1, 2), net.conv(net.pool(x), 24)))
    with bands_of_at_most(tallest_band):
        assert forms(checked(graph)) <= {"a layer that reads only some rows of what is on the chip"}


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (np.arange(1, 13, 3), np.arange(2, 20, 3)),
        (np.arange(0, 13, 6), np.arange(20)),
        (np.arange(26) // 2, np.arange(1, 20, 4)),
        (np.arange(65) // 5, np.arange(120) // 6),
    ],
)
def test_rows_and_columns_are_skipped_or_repeated(rows, columns):
    net = Network((3, 13, 20))
    checked(net.graph(net.put(Resample, [net.conv("x", 20)], rows, columns)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((43, 43), (57, 57)),
        ((5, 60), (6, 67)),  # many stretches, and halves that take several pads
        ((23, 3), (4, 51)),  # fewer rows, and more copies of a column than a view interleaves
        ((3, 7), (40, 7)),
    ],
)
def test_nearest_resizing_takes_any_ratio_and_is_reported(before, after):
    net, picks = Network((3, *before)), upsampling(NEAREST, before, after)
    x = net.conv("x", 20, activation=None)
    assert forms(checked(net.graph(net.put(Resample, [x], picks.rows, picks.columns))))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_pool_pads_further_than_one_layer_can(activation):
    net = Network((3, 40, 36))
    checked(net.graph(net.pool(net.conv("x", 4, activation=activation), 64, 32, (32, 30, 24, 30))))


def test_one_value_for_each_channel_spreads_over_a_plane_that_is_cut_into_bands():
    net = Network((3, 44, 34))
    x = net.conv("x", 20)
    plane = net.put(Resample, [net.average(x)], np.zeros(44, int), np.zeros(34, int))
    with bands_of_at_most(10):
        checked(net.graph(net.add(x, plane)))


def test_a_stride_on_an_upsampled_tensor_lifts():
    net = Network((2, 6, 4))
    larger = net.put(Resample, ["x"], np.arange(12) // 2, np.arange(8) // 2)
    checked(net.graph(net.conv(larger, 9, 1, 2)))


def test_a_dense_layer_on_a_tall_map_lifts():
    net = Network((1, 70, 5))
    checked(net.graph(net.dense("x", 8)))


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1), (9, 1)])
def test_the_chips_own_pools_are_used_only_when_allowed_and_move_less(size, stride):
    net = Network((3, 20, 20))
    graph = net.graph(net.pool(net.conv("x", 32, activation=None), size, stride, (size // 2,) * 4))
    composed, own = checked(graph), checked(graph, inferred_modes=True)
    assert f"the chip's 3x3 pool with stride {stride}" in forms(own) - forms(composed)
    assert own.traffic_bytes < composed.traffic_bytes / 2


@pytest.mark.parametrize(("kernel", "is_reported"), [(3, False), (5, False), (7, True)])
def test_a_first_kernel_that_no_real_stream_has_is_reported(kernel, is_reported):
    net = Network((3, 12, 12))
    assert bool(compile_graph(net.graph(net.conv("x", 8, kernel)))[1].inferred) == is_reported


def test_a_convolution_on_one_pixel_is_reported():
    net = Network((3, 7, 7))
    (form,) = forms(compile_graph(net.graph(net.conv(net.average(net.conv("x", 16)), 8, 1)))[1])
    assert "single pixel" in form


def test_tensors_that_fit_stay_on_the_chip():
    net = Network((3, 32, 32))
    x = net.conv("x", 32)
    for _ in range(3):
        x = net.add(x, net.conv(net.conv(x, 64), 32, 1, activation=None), "relu")
    report = checked(net.graph(net.average(x)))
    assert (report.work_bytes, report.read_bytes, report.written_bytes) == (0, 4 * 32 * 32, 32 * 16)


def test_the_weights_of_every_model_start_at_a_multiple_of_32():
    nets = {key: Network((1, key, 4)) for key in range(1, 9)}
    graphs = {key: net.graph(net.conv("x", key, key)) for key, net in nets.items()}
    nef = parser.load(TARGET.generate(graphs).nef)
    assert {model.segments["weights"].address % 32 for model in nef.models} == {0}
    assert nef.models[0].generation == "legacy"
    for first in nef.models:
        alone = parser.build_nef([first])
        assert parser.build_nef(parser.load(alone).models) == alone


def test_more_outputs_than_the_firmware_takes_get_a_warning():
    net = Network((1, 2, 2))
    with pytest.warns(KneronWarning, match="has 45 outputs"):
        compile_graph(net.graph(*(net.conv("x", 1) for _ in range(45))))


def test_a_file_beyond_the_model_space_gets_a_warning(monkeypatch):
    first, _ = TARGET.chip.dram
    monkeypatch.setattr(TARGET.chip, "dram", (first, first + (1 << 20)))
    net = Network((3, 128, 128))
    with pytest.warns(KneronWarning, match=r"needs 1\.1 MiB .* has 1 MiB"):
        compile_graph(net.graph(net.conv("x", 64)))


def test_what_the_chip_cannot_hold_is_refused_with_the_layer():
    def refused(match, make, shape=(3, 12, 12)):
        net = Network(shape)
        with pytest.raises(UnsupportedError, match=match):
            compile_graph(net.graph(make(net)))

    def with_other_blocks(net):
        net.conv(net.conv("x", 32), 8)
        net.layers[-1] = dataclasses.replace(net.layers[-1], block_channels=8)
        return net.layers[-1].name

    refused("conv0: .* products of 2 and 3", lambda net: net.conv("x", 8, stride=5))
    refused("conv1: .* every 16 input channels", with_other_blocks)
    refused("conv0: its sum_shift is 2", lambda net: net.conv("x", 1, sum_shift=np.array([2])))
    refused("MiB for its output buffer", lambda net: net.conv("x", 64), (3, 512, 512))


def wide_layers_in_bands():
    net = Network((3, 40, 8))
    x = net.conv(net.conv(net.conv("x", 128), 128), 16, 1)
    return net.graph(net.conv(net.average(x), 4, 1))


@pytest.mark.parametrize("reason", ["preference", "model space"])
def test_bands_share_their_weights_where_memory_is_short(monkeypatch, reason):
    graph = wide_layers_in_bands()
    with bands_of_at_most(12):
        copied = checked(graph)
        if reason == "model space":
            first, _ = TARGET.chip.dram
            monkeypatch.setattr(TARGET.chip, "dram", (first, first + copied.weight_bytes))
        shared = checked(graph, "memory" if reason == "preference" else "performance")
    assert SHARED_WEIGHTS in forms(shared) - forms(copied)
    assert shared.weight_bytes < copied.weight_bytes / 3
    assert copied.weight_bytes == copied.weight_traffic_bytes <= shared.weight_traffic_bytes


def test_a_work_buffer_beyond_the_chips_addresses_is_planned_smaller(monkeypatch):
    net = Network((3, 96, 96))
    graph = net.graph(net.conv(net.pool(net.conv("x", 64), 3, 2, (1, 1, 1, 1)), 4, 1))
    roomy = compile_graph(graph)[1].work_bytes
    monkeypatch.setattr(NmemDraft, "max_work_bytes", roomy)
    assert compile_graph(graph)[1].work_bytes < roomy / 2
