"""Whole jobs on separately started scheduler and worker processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import msgspec
import pytest

import design
import executor
from design import InputError
from executor import MapReduce, RunFailed
from tests.executor import data
from tests.executor.data import FAST, K5, joined, read_counts, read_output, sorted_records

# On a busy machine a worker may truly straggle, and these tests count on the first plan.
PATIENT = {"patience": float("inf")}


@pytest.fixture
def run(client):
    def run(*args, **options):
        return executor.run(
            *args, **{"plan": K5, "client": client, "fast": FAST, **PATIENT, **options}
        )

    return run


def test_the_workers_have_different_hash_seeds(client):
    assert len(set(client.run(lambda: hash("key")).values())) == 5


@pytest.mark.parametrize("transport", ["unicast", "relay"])
def test_both_jobs_equal_a_plain_process(transport, run, text, records, tmp_path):
    run("wordcount", text, tmp_path / "counts", transport=transport, rounds=2)
    assert read_counts(tmp_path / "counts") == data.word_counts(text)
    report = run("sort", records, tmp_path / "sorted", transport=transport, link_rate="1gbit")
    assert read_output(tmp_path / "sorted") == sorted_records(joined(records))
    assert (report.L_planned, report.lost) == (Fraction(1, 9), [])
    assert 1 / 9 < report.L_measured < 1 / 8
    assert report.wire_bytes == pytest.approx(3 * report.L_measured * 800_100, rel=0.01)


@pytest.mark.parametrize(
    "parameters",
    [
        {"K": 5, "r": 2, "scheme": "conventional"},
        {"K": 4, "r": 2, "scheme": "resolvable"},
        {"K": 5, "lam": 0.6, "beta": 1, "N": 7},
        {"K": 5, "lam": 0.6, "r_star": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("transport", ["unicast", "relay"])
def test_other_plans(parameters, transport, run, text):
    report = run("wordcount", text, plan=design.build(**parameters), fast=None, transport=transport)
    assert dict(report.results) == data.word_counts(text)


def test_dask_moves_no_values(client, run, records, out):
    client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    client.run(lambda dask_worker: dask_worker.state.log.clear())
    report = run("sort", records, out, rounds=2).to_json()
    assert [server for server, sent in report["sent_by"].items() if sent] == ["s1", "s2"]
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    moved = [entry for log in logs.values() for entry in log]
    assert moved == []

    def phases(dask_worker):
        ran = (entry[0] for entry in dask_worker.state.log if entry[1:3] == ("ready", "executing"))
        return dask_worker.name, {key[0].split("-")[1] for key in ran}

    assert dict(client.run(phases).values()) == {
        **{name: {"run", "map", "decode", "reduce"} for name in ("w1", "w2", "w3")},
        **{name: {"run", "map"} for name in ("w4", "w5")},
    }


def test_tasks_follow_the_servers_alone(run, records, out):
    plan = design.build(5, r=1, scheme="conventional", N=300)
    report = run("sort", records, out, plan=plan, fast=None).to_json()
    assert (report["rounds"], report["tasks"]) == (1, 4 * 5)
    assert read_output(out, 300) == sorted_records(joined(records))


def test_the_last_keys_travel_while_the_first_are_reduced(client, run, tmp_path, out):
    records = data.write_records(tmp_path / "large", counts=[50_000])
    client.run(lambda dask_worker: dask_worker.state.log.clear())
    run("sort", records, out, rounds=2)
    assert read_output(out) == sorted_records(joined(records))
    logs = client.run(lambda dask_worker: [entry[0] for entry in dask_worker.state.log])
    assert {key[-2] for log in logs.values() for key in log if "reduce" in key[0]} == {0, 1}


def test_a_slow_link_is_sent_compressed_values(run, text):
    job = MapReduce(lambda line: [(line[:1], line * 9)], lambda key, values: values)
    plain, slow = run(job, text), run(job, text, link_rate="100mbit")
    assert (slow.results, slow.L_measured) == (plain.results, plain.L_measured)
    assert slow.wire_bytes < plain.wire_bytes / 2
    assert "compressed to" in repr(slow)


def test_a_refuted_plan_is_not_run(run, text, out):
    with pytest.raises(RunFailed, match=r"refuted.*server f1, batch \d, function 0"):
        run("wordcount", text, out, plan=msgspec.structs.replace(K5, messages=K5.messages[:1]))
    assert not out.exists()


def test_output_is_replaced_only_when_asked(run, text, out):
    run("wordcount", text, out, plan=design.build(5, 0.6, r_star=2, N=6))
    before = joined(out)
    with pytest.raises(InputError, match="overwrite=True"):
        run("wordcount", text, out)
    with pytest.raises(RunFailed):
        run(MapReduce(lambda line: 1 / 0, max), text, out, overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        run("wordcount", out, out, overwrite=True)
    assert joined(out) == before
    (out / "notes").write_text("mine")
    run("wordcount", text, out, overwrite=True)
    assert (out / "notes").read_text() == "mine"
    (out / "notes").unlink()
    assert read_counts(out) == data.word_counts(text)


def test_a_mapper_that_iterates_over_a_set(run, text):
    def mapper(line):
        for word in set(line.split()):
            yield len(word), word

    def reducer(key, values):
        return sorted(values)

    expected = data.plain_loop(mapper, reducer, data.lines(text))
    assert dict(run(MapReduce(mapper, reducer), text).results) == expected


def test_a_mapper_that_raises_is_reported_with_its_line(run, text, out):
    (text / "z.txt").write_text("fine\n" * 5000 + "poison\n")
    with pytest.raises(RunFailed) as failure:
        run(MapReduce(lambda line: [(0, 1 / (line != "poison"))], max), text, out)
    for expected in (f"{text}/z.txt, line 5001", "ZeroDivisionError", __file__):
        assert expected in str(failure.value)
    assert not out.exists()


def test_a_random_mapper_is_caught(run, text, out):
    job = MapReduce(lambda line: [(line, os.urandom(1))], max)
    with pytest.raises(
        RunFailed, match=r"batch \d disagree on worker w\d .* and worker w\d .*not det"
    ):
        run(job, text, out)
    assert not out.exists()


def test_a_long_honest_map_is_not_a_failure(run, tmp_path):
    def mapper(line):
        import time

        time.sleep(3 if line == "hard" else 0)
        yield line, 1

    (tmp_path / "in").write_text("hard\n" + "easy\n" * 100)
    report = run(MapReduce(mapper, lambda key, values: sum(values)), tmp_path / "in", patience=3)
    assert (dict(report.results), report.lost) == ({"hard": 1, "easy": 100}, [])


def test_jobs_and_other_work_share_the_cluster(client, run, text, records):
    with ThreadPoolExecutor() as pool:
        counting = pool.submit(run, "wordcount", text, transport="relay", rounds=3)
        sorting = pool.submit(run, "sort", records, transport="relay", rounds=3)
        assert sum(client.gather(client.map(abs, range(-50, 0)))) == 1275
    assert dict(counting.result().results) == data.word_counts(text)
    assert b"".join(sorting.result().results) == sorted_records(joined(records))


def test_a_plan_is_fitted_to_the_cluster(run, text):
    report = run("wordcount", text, plan=None, fast=["w5", "w2"]).to_json()
    assert report["workers"] == {"f1": "w5", "f2": "w2", "s1": "w1", "s2": "w3", "s3": "w4"}
    measured = run("wordcount", text, plan=None, fast=None)
    assert dict(measured.results) == data.word_counts(text)
    assert len(measured.to_json()["workers"]) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": design.build(6, 0.5, r_star=1)}, "needs 6 workers, and the cluster has 5"),
        ({"fast": "w1,w2,w9"}, "names 'w9', but the workers are w1, w2"),
        ({"fast": "w1,w2"}, "3 fast servers; `fast` names 2"),
        ({"plan": "plan.json"}, "design.load"),
    ],
)
def test_a_cluster_that_does_not_fit_is_refused(options, message, run, text, monkeypatch):
    monkeypatch.setattr("executor.planning.workers.JOINING", 0)
    with pytest.raises(InputError, match=message):
        run("wordcount", text, **options)


def test_another_version_is_refused(run, text, monkeypatch):
    monkeypatch.setattr("executor.planning.survey.__version__", "9.9")
    first = r"w([123]) \(f\1\)|w4 \(s1\)|w5 \(s2\)"  # whichever answers first
    with pytest.raises(InputError, match=rf"worker (?:{first}) has coded-shuffle .*client has 9.9"):
        run("wordcount", text)


def test_a_worker_that_cannot_write_is_named(run, text):
    with pytest.raises(InputError, match=r"worker w\d: cannot write to /proc/nowhere"):
        run("wordcount", text, "/proc/nowhere")


def test_a_job_that_cannot_travel_is_refused(run, text):
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent"):
        run(MapReduce(lambda line: lock, max), text)


def test_the_report_reads_well(run, text, tmp_path):
    report = run("wordcount", text, tmp_path / "<b>")
    assert "saves no bytes over the same placement uncoded" in repr(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
