from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.compiler.targets.kl520 import geometry
from tests.compiler.targets.kl520 import checks
from tests.compiler.targets.kl520.networks import chip_graphs


@given(chip_graphs(max_layers=4, max_rows=25, max_columns=39))
def test_the_stream_equals_the_graph_and_lifts_back_to_it(graph):
    model, report = checks.compile_graph(graph)
    checks.assert_runs_like(model, graph)
    checks.assert_lifts_back(model, graph)
    checks.assert_sound(model, report)


@given(
    chip_graphs(max_layers=4, max_rows=45, max_columns=19),
    st.sampled_from(codegen.PREFERENCES),
    st.sampled_from([10, 13, 20]),
)
def test_no_choice_of_bands_changes_a_value(graph, preference, tallest_band):
    with mock.patch.object(geometry, "SEEN_ROWS", tallest_band):
        model, report = checks.compile_graph(graph, preference)
    checks.assert_runs_like(model, graph)
    checks.assert_lifts_back(model, graph)
    checks.assert_sound(model, report)


@settings(max_examples=25)
@given(chip_graphs(max_layers=4, max_rows=13, max_columns=13))
def test_legalising_keeps_the_values_and_is_done_after_one_round(graph):
    legal = codegen.legalise(graph)
    inputs = checks.random_inputs(graph, style="extreme")
    checks.assert_same_arrays(
        checks.plain_outputs(legal, inputs), checks.plain_outputs(graph, inputs)
    )
    assert checks.structure(codegen.legalise(legal)) == checks.structure(legal)
