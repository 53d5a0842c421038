from contextlib import contextmanager
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kneron_mdl.compiler.planning import PREFERENCES
from kneron_mdl.compiler.planning.tiling import tallest
from kneron_mdl.compiler.targets.kl720.nmem import NmemDraft
from tests.compiler.targets.kl520.networks import chip_graphs
from tests.compiler.targets.kl720.checks import checked
from tests.compiler.targets.kl720.networks import Network


@contextmanager
def bands_of_at_most(rows):
    fits = NmemDraft.fits

    def is_low(self, stage):
        is_least = stage.op.is_global or tallest(stage.output_rows) <= stage.op.row_factor
        limit = rows + 2 * stage.op.kernel[0] * (stage.op.kernel[0] > 3)  # room for every pass
        limit = max(limit, 2 * stage.op.least_rows + 2 * stage.op.window[0])
        return fits(self, stage) and (is_least or tallest(stage.input_rows) <= limit)

    with mock.patch.object(NmemDraft, "fits", is_low):
        yield


@given(chip_graphs(max_layers=4, max_rows=25, max_columns=70, network=Network), st.booleans())
def test_the_stream_equals_the_graph_and_lifts_back_to_it(graph, inferred_modes):
    checked(graph, inferred_modes=inferred_modes)


@given(
    chip_graphs(max_layers=4, max_rows=36, max_columns=19, network=Network),
    st.sampled_from(PREFERENCES),
    st.sampled_from([10, 13, 20]),
    st.booleans(),
)
def test_no_choice_of_bands_changes_a_value(graph, preference, tallest_band, inferred_modes):
    with bands_of_at_most(tallest_band):
        checked(graph, preference, inferred_modes)


@pytest.mark.parametrize(("rows", "pads"), [(11, (0, 0, 1, 0)), (23, (1, 0, 0, 0))])
def test_a_pool_lifts_when_only_one_of_its_bands_is_padded(rows, pads):
    net = Network((1, rows, 8))
    with bands_of_at_most(10):
        checked(net.graph(net.conv(net.pool("x", 2, 2, pads), 1, 1)), "memory", True)
