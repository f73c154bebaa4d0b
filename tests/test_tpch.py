"""Queries that were not written for us give Dask's own answers inside the block."""

import pytest

import design
import executor
from examples.tpch import data
from examples.tpch.queries import QUERIES


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tpch")
    data.generate(folder, 0.005, files=8)
    return data.Tables(folder)


@pytest.mark.parametrize("number", [3, 13, 22])
def test_a_query_gives_the_same_answer_when_coded(number, tables, client):
    expected, reports = QUERIES[number](tables).compute(scheduler="sync"), []
    plan = design.build(5, 0.6, r_star=2)
    with executor.coded(plan, client=client, on_report=reports.append, fast="w1,w2,w3"):
        answer = QUERIES[number](tables).compute()
    assert len(expected)
    data.check_same(answer, expected, f"query {number}")
    assert "coded" in {report.method for report in reports}
