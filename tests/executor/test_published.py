"""Plans with several reducers, forwarding and sums, on real workers."""

import pytest

import design
import executor
from design import InputError, catalogue
from design.planner import best_shuffle
from executor.jobs.sort import Sort
from tests.executor import data


@pytest.mark.parametrize("transport", ["unicast", "relay"])
@pytest.mark.parametrize("name", ["cascaded-4-2-2", "star-3-2", "compressed-3-2"])
def test_words_are_counted(name, transport, client, text, out):
    plan = catalogue.plan(name)
    executor.run("wordcount", text, out, plan=plan, client=client, transport=transport, rounds=2)
    assert data.read_counts(out, plan.functions) == data.word_counts(text)


def test_a_function_with_several_reducers_comes_back_once(client, records):
    plan = catalogue.plan("cascaded-4-2-2")
    report = executor.run("sort", records, plan=plan, client=client, patience=float("inf"))
    assert b"".join(report.results) == data.sorted_records(data.joined(records))
    assert report.L_measured == pytest.approx(4 / 9, rel=0.15)


def test_a_plan_by_pools_with_several_reducers(client, text, out):
    found = best_shuffle(catalogue.plan("cascaded-4-2-3"))
    assert found.plan.load < found.standing.one_shot.load
    executor.run("wordcount", text, out, plan=found.plan, client=client, rounds=2)
    assert data.read_counts(out, found.plan.functions) == data.word_counts(text)


def test_sums_need_a_combiner(client, records):
    with pytest.raises(InputError, match="needs a combiner"):
        executor.run(Sort(), records, plan=design.build(3, r=2, scheme="compressed"), client=client)
