"""A job means what it means in plain Python, in one thread."""

import decimal
import pickle
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import get_worker

import design
import executor
from executor import BlockJob, MapReduce
from executor.errors import ReplicasDisagree, ServerLost
from executor.jobs.base import Block
from executor.jobs.runner import JobRunner
from executor.jobs.shipping import find_job, pack
from tests.executor.data import K5, plain_loop
from tests.executor.simulation import nodes_of, simulate

WORDS = ["ant", "bee", "cow", "doe", "eel", "fox", "gnu"]
SUMS = design.build(3, scheme="compressed", r=2)


def write_lines(path, seed=0, count=300):
    draw = random.Random(seed)
    lines = [" ".join(draw.choices(WORDS, k=draw.randrange(6))) for _ in range(count)]
    path.write_text("".join(line + "\n" for line in lines))
    return lines


def seeded_job(seed):
    """A mapper that reuses its objects and draws on Python's global generator."""
    scratch = {}

    def mapper(line):
        random.seed(f"{seed} {line}")
        for word in line.split():
            scratch.clear()
            scratch.update((name, [random.random()]) for name in random.sample(WORDS, 3))
            values = [scratch, Counter(line.split()), (word, [*scratch]), random.randrange(9)]
            yield random.choice([word, len(line), (word, None)]), random.choice(values)

    return mapper, lambda key, values: repr(values)


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, {"rounds": 3}), (2, {"plan": K5}), (3, {"plan": K5, "rounds": 2})],
)
def test_a_seeded_job_gives_what_a_plain_loop_does(seed, options, client, tmp_path):
    lines = write_lines(tmp_path / "in", seed)
    mapper, reducer = seeded_job(seed)
    report = executor.run(MapReduce(mapper, reducer), tmp_path / "in", client=client, **options)
    assert dict(report.results) == plain_loop(mapper, reducer, lines)


def test_a_combiner_may_fold_into_a_value_that_other_keys_were_given(tmp_path):
    def mapper(line):
        counts = Counter(line.split())
        return [(word, counts) for word in counts]

    def fold(word, values):
        for more in values[1:]:
            values[0].update(more)
        return values[0]

    lines = write_lines(tmp_path / "in")
    results = simulate(K5, MapReduce(mapper, fold, fold), tmp_path)
    assert dict(results) == plain_loop(mapper, fold, lines)


class Reusing(BlockJob):
    """It has one array for all that it returns, and adds in place."""

    def __init__(self):
        self.array = np.zeros(1, np.int64)

    def map(self, block):
        self.array[0] = len(block.data.split())
        return dict.fromkeys(range(block.functions), self.array)

    def combine(self, values):
        first = np.frombuffer(values[0], np.int64)
        for value in values[1:]:
            first += np.frombuffer(value, np.int64)
        self.array[:] = first
        return self.array

    def reduce(self, values):
        for value in values:
            self.array[:] = np.frombuffer(value[:], np.int64)
            yield self.array


@pytest.mark.parametrize("plan", [K5, SUMS], ids=["values", "sums"])
def test_a_block_job_may_use_one_array_again(plan, tmp_path):
    words = " ".join(write_lines(tmp_path / "in")).split()
    assert sum(simulate(plan, Reusing(), tmp_path, rounds=3)) == plan.functions * len(words)


def runner_of(job):
    return JobRunner("f1", pack(find_job(job), ()))


def results_of(runner, line):
    values = runner.map(Block(line + "\n", 1, frozenset([0])))
    return runner.results([values[0]], 0)


@pytest.mark.parametrize("deterministic", [False, True])
def test_threads_take_turns_at_the_global_generator(deterministic):
    def mapper(line):
        random.seed(line)
        time.sleep(0.002)
        yield line, random.random()

    job = MapReduce(mapper, lambda key, values: values[0])
    job.deterministic = deterministic
    runner = runner_of(job)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda word: results_of(runner, word), WORDS))
    runner.close()
    assert found == [[(word, random.Random(word).random())] for word in WORDS]


def test_a_deterministic_job_has_a_copy_for_each_thread(monkeypatch):
    monkeypatch.setattr(threading, "both_at_work", threading.Barrier(2), raising=False)
    kept = []

    def mapper(line):
        kept[:] = [line]
        threading.both_at_work.wait(20)
        yield line, kept[0]

    job = MapReduce(mapper, lambda key, values: values[0])
    job.deterministic = True
    runner = runner_of(job)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda word: results_of(runner, word), "ab"))
    runner.close()
    assert found == [[("a", "a")], [("b", "b")]]


def test_a_job_has_the_decimal_context_of_its_caller(client, tmp_path):
    (tmp_path / "in").write_text("1\n")
    job = MapReduce(lambda line: [(0, decimal.Decimal(line) / 3)], lambda _, values: values[0] / 7)
    with decimal.localcontext(prec=3):
        assert executor.run(job, tmp_path / "in", client=client).results[0][1].as_tuple()[1:] == (
            (4, 7, 6),
            -4,
        )
    assert set(client.gather(client.map(lambda _: decimal.getcontext().prec, range(9)))) == {28}


def test_a_mapper_can_ask_for_its_worker(client, tmp_path):
    (tmp_path / "in").write_text("a\n")
    job = MapReduce(lambda line: [(0, get_worker().name)], lambda _, names: names[0])
    assert executor.run(job, tmp_path / "in", client=client).results[0][1].startswith("w")


def test_an_exception_that_cannot_be_pickled_still_fails_the_run(client, tmp_path):
    def mapper(line):
        raise ValueError(threading.Lock())

    (tmp_path / "in").write_text("a\n")
    with pytest.raises(executor.RunFailed, match=r"in, line 1\n"):
        executor.run(MapReduce(mapper, max), tmp_path / "in", client=client)


def test_a_module_goes_as_the_client_has_set_it_up(tmp_path, monkeypatch):
    (tmp_path / "stop_words.py").write_text(
        "import threading\nLOCK = threading.Lock()\nSTOP = None\n"
        "with open(__file__) as file: pass\n"
        "def load(some):\n    global STOP\n    STOP = some\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("stop_words")
    module.load(["the"])

    def mapper(line):
        yield "before", module.STOP
        module.load([line])
        yield "after", module.STOP

    runner = runner_of(MapReduce(mapper, lambda key, values: values[0]))
    del sys.modules["stop_words"]
    assert dict(results_of(runner, "a")) == {"before": ["the"], "after": ["a"]}
    assert module.STOP == ["the"]
    runner.close()


def test_a_closed_job_ends_a_mapper_that_would_never_return():
    before = set(threading.enumerate())
    runner = runner_of(MapReduce(lambda line: [time.sleep(0.01) for _ in iter(int, 1)], max))
    (thread,) = set(threading.enumerate()) - before
    threading.Timer(0.1, runner.close).start()
    with pytest.raises(ServerLost, match="f1 left the run"):
        results_of(runner, "a")
    thread.join(10)
    assert not thread.is_alive()


def disagreement(folder, one, other, combiner=None):
    write_lines(folder / "in")
    batch = K5.batches[0]
    nodes = []
    for server, mapper in zip(batch.mappers, (one, other), strict=False):
        all_nodes = nodes_of(K5, MapReduce(mapper, max, combiner), folder)
        nodes.append(all_nodes[server])
        nodes[-1].map(0, {0: [0]})
        for node in all_nodes.values():
            node.close()
    with pytest.raises(ReplicasDisagree) as raised:
        nodes[0].compare(nodes[1].replica_digests)
    return pickle.loads(pickle.dumps(raised.value))


@pytest.mark.parametrize(
    ("give", "combiner"),
    [
        (lambda words: [("key", word) for word in words], None),
        (lambda words: [("key", words)], None),
        (lambda words: [("key", dict.fromkeys(words, 1))], None),
        (lambda words: [("key", word) for word in words], lambda _, values: hash(tuple(values))),
    ],
)
def test_replicas_that_differ_only_in_order_are_told_from_others(give, combiner, tmp_path):
    def mapper(change):
        return lambda line: give(change(line.split()))

    assert disagreement(tmp_path, mapper(list), mapper(sorted), combiner).only_order
    assert not disagreement(tmp_path, mapper(list), mapper(lambda w: w[1:]), combiner).only_order


@pytest.mark.parametrize("plan", [K5, SUMS], ids=["values", "sums"])
def test_a_combiner_may_see_values_in_the_order_of_a_set(plan, client, tmp_path):
    def join(key, values):
        return " ".join(values)

    lines = write_lines(tmp_path / "in")
    job = MapReduce(lambda line: [(0, word) for word in set(line.split())], join, join)
    results = executor.run(job, tmp_path / "in", plan=plan, client=client).results
    words = Counter(word for _, text in results for word in text.split())
    assert words == Counter(word for line in lines for word in set(line.split()))


def test_a_server_that_takes_a_batch_over_must_have_the_same_copy(tmp_path):
    first, second = K5.batches[0].mappers[:2]
    (tmp_path / "in").write_text("ant\n" * 600)
    lost = nodes_of(K5, "wordcount", tmp_path, rounds=2)[first]
    lost.map(0, {0: [0]})
    (tmp_path / "in").write_text("bee\n" + "ant\n" * 599)
    standby = nodes_of(K5, "wordcount", tmp_path, rounds=2)[second]
    standby.compare(lost.replica_digests)
    with pytest.raises(ReplicasDisagree, match="copies of its input differ"):
        standby.map(1, {0: [0]})
