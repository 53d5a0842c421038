from hypothesis import given

from tests.compiler.targets.kl520.networks import chip_graphs
from tests.compiler.targets.kl720.networks import Network, checked


@given(chip_graphs(max_layers=4, max_rows=25, max_columns=39, network=Network))
def test_the_stream_equals_the_graph_and_lifts_back_to_it(graph):
    checked(graph)
