import itertools
import os
import threading

import pytest

import kneron_mdl as km
from kneron_mdl.runtime import Pipeline
from tests.runtime.networks import assert_same, compiled, samples


def test_models_feed_each_other_in_order(session):
    batch = samples(12)[:, None]
    pair = [km.Session(compiled(1)) for _ in range(2)]
    with Pipeline([session, lambda outputs: outputs[0], pair]) as pipeline:
        outcomes = list(pipeline.map(batch))
    assert [outcome.index for outcome in outcomes] == list(range(12))
    for x, outcome in zip(batch, outcomes, strict=True):
        assert_same(outcome.result(), pair[0].run(session.run(x)[0]))


def test_stages_overlap_and_workers_share_the_load():
    together = threading.Barrier(3, timeout=30)

    def meet(wanted):
        def stage(item):
            if item in wanted:
                together.wait()
            return item

        return stage

    with Pipeline([meet({2}), [meet({0, 1}), meet({0, 1})]]) as pipeline:
        assert [outcome.result() for outcome in pipeline.map(range(3))] == [0, 1, 2]


def test_a_slow_item_is_not_overtaken():
    second_done = threading.Event()

    def work(item):
        return second_done.set() if item else second_done.wait(30)

    with Pipeline([[work, work]]) as pipeline:
        assert [outcome.value for outcome in pipeline.map([0, 1])] == [True, None]


def test_an_error_stays_with_its_item():
    with Pipeline([lambda n: 6 // n, str]) as pipeline:
        outcomes = list(pipeline.map([1, 0, 2]))
    assert [outcome.value for outcome in outcomes] == ["6", None, "3"]
    with pytest.raises(ZeroDivisionError):
        outcomes[1].result()


def test_push_waits_while_the_pipeline_is_full():
    with Pipeline([abs], capacity=2) as pipeline:
        with pytest.raises(km.DeadlineError):
            pipeline.pop(timeout=0.01)
        assert [pipeline.push(-1), pipeline.push(-2)] == [0, 1]
        with pytest.raises(km.DeadlineError, match="full"):
            pipeline.push(-3, timeout=0.01)
        assert pipeline.pop().value == 1
        pipeline.push(-3)
        pipeline.finish()
        with pytest.raises(km.StateError):
            pipeline.push(-4)
        assert [outcome.value for outcome in pipeline] == [2, 3]
        assert pipeline.pop() is None
    with pytest.raises(km.StateError):
        pipeline.pop()


def test_an_endless_source_is_read_only_as_there_is_room():
    source = itertools.count()
    with Pipeline([abs], capacity=3) as pipeline:
        assert len(list(itertools.islice(pipeline.map(source), 50))) == 50
    assert next(source) <= 53


def test_dropping_keeps_the_newest_item():
    began, gate = threading.Event(), threading.Event()

    def slow(item):
        began.set()
        gate.wait(30)
        return item

    with Pipeline([slow], drop=True) as pipeline:
        pipeline.push(0)
        assert began.wait(30)
        for frame in range(1, 10):
            pipeline.push(frame)
        gate.set()
        pipeline.finish()
        assert [(each.index, each.value) for each in pipeline] == [(0, 0), (9, 9)]
        assert pipeline.dropped == 8


@pytest.mark.parametrize("arguments", [([],), (abs,), ([5],), ([[]],), ([abs], 0)])
def test_a_wrong_pipeline_is_refused(arguments):
    with pytest.raises(km.InputError):
        Pipeline(*arguments)


def test_a_forked_process_is_told_that_the_workers_stayed_behind(monkeypatch):
    with Pipeline([abs]) as pipeline, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(km.StateError, match="before a fork"):
            pipeline.push(1)
        pipeline.close()
