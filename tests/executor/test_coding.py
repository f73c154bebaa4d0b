"""Plans of every kind, on real data, with no cluster."""

import os
import random
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

import design
from design import Batch, Message, Plan, Server, Term, catalogue
from executor import BlockJob
from executor.errors import ReplicasDisagree, RunFailed
from executor.exchange import compression
from executor.exchange.store import ShuffleStore, WorkerStore
from executor.files.client.recovery import BasePlan, without
from executor.files.worker.server import HeldValues
from executor.jobs.sort import Sort
from executor.jobs.wordcount import WordCount
from executor.planning.programs import true_load
from tests.executor.data import K5, joined, lines, sorted_records, word_counts, write_records
from tests.executor.simulation import nodes_of, reduce, shuffle, simulate
from verify import prove

SCHEMES = [
    *({"K": 5, "lam": "3/5", "r_star": r} for r in (0, 1, "3/2", 2, 3)),
    {"K": 6, "lam": "2/3", "r_star": 2, "N": 7, "M": 17},
    {"K": 6, "lam": "1/2", "r_star": 1, "scheme": "uncoded"},
    {"K": 8, "lam": "3/4", "r_star": 3, "scheme": "resolvable"},
    {"K": 6, "r": 3, "scheme": "resolvable"},
    *({"K": 5, "r": r, "scheme": "conventional"} for r in (1, 2, "5/2", 5)),
]


@pytest.mark.parametrize("parameters", SCHEMES, ids=str)
def test_every_scheme_runs_both_jobs(parameters, text, records):
    plan = design.build(**parameters)
    assert dict(simulate(plan, WordCount(), text, rounds=2)) == word_counts(text)
    assert b"".join(simulate(plan, Sort(), records, rounds=3)) == sorted_records(joined(records))


PUBLISHED = [
    *("cascaded-4-2-2", "hypercube-4-2", "hypercube-6-3", "d3c-6-3-2", "array-uneven"),
    *("racks-6-3-2", "star-3-2", "star-5-3", "camr-6-2", "compressed-3-2"),
]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_kind_of_plan_counts_words(name, compress, text):
    results = simulate(catalogue.plan(name), WordCount(), text, rounds=2, compress=compress)
    assert dict(results) == word_counts(text)


@pytest.mark.parametrize("name", ["cascaded-4-2-2", "racks-6-3-2", "star-5-3", "camr-6-2"])
def test_every_kind_of_plan_recovers(name, text):
    plan = catalogue.plan(name)
    nodes = nodes_of(plan, WordCount(), text, rounds=2)
    shuffle(plan, nodes, [0])
    recovery = design.recover(plan, [plan.servers[1].name])
    shuffle(recovery, nodes, range(1 if plan.sums else 2))
    assert dict(reduce(recovery, nodes)) == word_counts(text)


class Floats(BlockJob):
    """Numbers of such different sizes that their sum depends on its order."""

    def map(self, block):
        total = sum(10.0 ** (len(line) % 17) / 3 for line in block.lines())
        return {f: np.array([total * (f + 1), block.job + 0.1]) for f in block.wanted}

    def combine(self, values):
        return sum(map(np.frombuffer, values))

    def reduce(self, values):
        return [np.frombuffer(value[:])[0] for value in values]


def test_replicas_add_floats_in_one_order(text):
    plan = design.build(8, r=3, scheme="camr")
    totals = np.reshape(simulate(plan, Floats(), text, rounds=2), (plan.functions, plan.jobs))
    expected = sum(10.0 ** (len(line) % 17) / 3 for line in lines(text))
    assert totals.sum(axis=1) == pytest.approx(expected * np.arange(1, plan.functions + 1))


def test_uneven_pieces(records):
    small, large = Term(0, 0, 0, 10**20, 1), Term(0, 0, 1, 10**20, 10**20 - 1)
    servers = Server("a", "fast", (0,)), Server("b", "slow"), Server("c", "slow")
    messages = Message("b", ("a",), (large,)), Message("c", ("a",), (small,))
    plan = Plan(servers, (Batch(Fraction(1), ("b", "c")),), messages)
    assert b"".join(simulate(plan, Sort(), records)) == sorted_records(joined(records))


@pytest.mark.parametrize("most", [1, 4])
def test_merged_sets_of_receivers_change_no_result(most, text):
    plan = design.build(6, r=2, scheme="conventional")
    assert dict(simulate(plan, WordCount(), text, most_sets=most)) == word_counts(text)


class Lopsided(BlockJob):
    """Each reducer's two functions have 900 and 100 bytes, but f1 has them the other way round."""

    def map(self, block):
        return {f: bytes(size) for f, size in enumerate([100, 900, 900, 100, 900, 100])}

    def reduce(self, values):
        return map(len, values)


def test_a_receivers_terms_are_strung_together_before_padding(text):
    plan = design.build(5, 0.6, r_star=2, N=6)
    assert shuffle(plan, nodes_of(plan, Lopsided(), text), [0]) == 2 * 1000


class Wavering(BlockJob):
    """Gives just the values that it is asked for, and a random one for the last function."""

    def map(self, block):
        return {f: os.urandom(8) if f == block.functions - 1 else b"x" for f in block.wanted}

    def reduce(self, values):
        return ()


@pytest.mark.parametrize(
    "parameters", [p for p in SCHEMES if p.get("r_star", p.get("r")) in (2, 3)], ids=str
)
def test_replicas_that_disagree_are_caught_under_every_scheme(parameters, text):
    with pytest.raises(ReplicasDisagree, match="not deterministic"):
        simulate(design.build(**parameters), Wavering(), text)


@pytest.mark.parametrize("waves", [1, 2])
def test_a_lost_function_is_shared_out_in_key_ranges(waves, tmp_path):
    records, plan = write_records(tmp_path / "in", [40_000]), design.build(8, 0.5, r_star=2)
    sent, first = {}, BasePlan(plan, list(range(4)))
    for can_cut in (False, True):
        nodes = nodes_of(plan, Sort(), records, rounds=2, waves=waves)
        shuffle(plan, nodes, [0])
        base, recovery = without(first, ["f1"], (), can_cut)
        sent[can_cut] = shuffle(recovery, nodes, range(2 * waves), base.functions)
        assert b"".join(reduce(recovery, nodes, base.functions)) == sorted_records(joined(records))
    assert true_load(recovery, base.functions) == Fraction(2, 9)
    assert sent[True] < 0.75 * sent[False]


def test_a_value_that_looks_compressed_comes_back_as_it_was():
    for value in (b"", *compression.MARKS, bytes(compression.pack(memoryview(bytes(999))))):
        assert compression.unpack(compression.pack(memoryview(value))) == value


@pytest.mark.parametrize("odd", [b"", b"odd"])
def test_columns_of_numbers_are_compressed_in_planes_and_text_is_not(odd):
    numbers = np.random.default_rng(0).integers(10**5, size=20_000)
    text = " ".join(f"word{number % 300}" for number in numbers)
    for value, mark in (numbers.tobytes(), compression.IN_PLANES), (text.encode(), b"\x28\xb5"):
        packed = compression.pack(memoryview(odd + value))
        assert packed[: len(mark)] == mark
        assert len(packed) < 0.3 * len(value)
        assert compression.unpack(packed) == odd + value


def test_the_store_counts_inherited_values_as_its_own():
    worker_store = WorkerStore(1000)
    held = HeldValues(ShuffleStore(worker_store))
    held.put(0, {(0, 7): memoryview(bytes(600))})
    held.reopen([7])
    held.finish(0)
    held.put(1, {(0, 7): memoryview(bytes(600))})
    assert worker_store.used == {"until reduced": 600, "temporary": 0}
    assert held.store.spilled_bytes == 600
    worker_store.spill_all()
    assert (sum(worker_store.used.values()), held.of_round(0)[0, 7][:]) == (0, bytes(600))
    held.close()


def random_plan(chance):
    """Random sums from one server that holds everything, so receivers must combine them."""
    batches = [Batch(Fraction(n, 6), ("s", *chance.sample("ab", n % 2))) for n in (1, 2, 3)]
    cuts = {(b, f): chance.choice([1, 1, 2, 3]) for b in range(3) for f in range(2)}
    terms = [Term(*value, part, parts) for value, parts in cuts.items() for part in range(parts)]
    sums = (tuple(chance.sample(terms, chance.randint(1, 3))) for _ in range(2 * len(terms)))
    servers = Server("a", "fast", (0,)), Server("b", "fast", (1,)), Server("s", "slow")
    return Plan(servers, tuple(batches), tuple(Message("s", ("a", "b"), one) for one in sums))


def test_every_random_plan_that_is_proved_runs(text):
    proofs = [proof for seed in range(40) if (proof := prove(random_plan(random.Random(seed))))]
    assert sum(any(len(step.messages) > 1 for step in p.steps("a")) for p in proofs) > 10
    expected = word_counts(text)
    for proof in proofs:
        assert dict(simulate(proof.plan, WordCount(), text)) == expected


@pytest.mark.parametrize("lost", [*combinations(["f1", "f2", "s1", "s2"], 2), ("s1",), ("f3",)])
def test_a_recovery_sends_only_what_survivors_lack(lost, records):
    recovery = design.recover(K5, lost)
    from_scratch = shuffle(recovery, nodes_of(K5, Sort(), records, rounds=4), range(4))
    nodes = nodes_of(K5, Sort(), records, rounds=4)
    shuffle(K5, nodes, [0, 2])
    assert shuffle(recovery, nodes, range(4)) <= from_scratch
    assert shuffle(recovery, nodes, range(4)) == 0
    assert b"".join(reduce(recovery, nodes)) == sorted_records(joined(records))


def test_the_bytes_sent_are_close_to_the_load(tmp_path):
    records = write_records(tmp_path / "in", [60_000])
    sent = shuffle(K5, nodes_of(K5, Sort(), records), [0])
    assert K5.load * 0.99 < sent / 6e6 < K5.load * 1.05


def test_a_flipped_bit_fails_the_digest(records):
    def flip(bundles):
        for bundle in bundles.values():
            bundle[0] ^= 1

    with pytest.raises(RunFailed, match=r"f1 decoded batch \d, function 0"):
        shuffle(K5, nodes_of(K5, Sort(), records), [0], tamper=flip)


def test_values_past_the_budget_go_to_disk(records):
    nodes = nodes_of(K5, Sort(), records, rounds=2, budget=50_000)
    shuffle(K5, nodes, range(2))
    assert all(node.held.store.spilled_bytes for node in nodes.values())
    assert b"".join(reduce(K5, nodes)) == sorted_records(joined(records))


SKEWS = {
    "sorted": lambda chance: sorted_records(chance.randbytes(400_000)),
    "equal": lambda chance: b"\x80" * 400_000,
    "zeros": lambda chance: b"".join(bytes(99) + chance.randbytes(1) for _ in range(4000)),
    "bits": lambda chance: bytes(chance.choices(b"\0\xff", [30, 1], k=400_000)),
    "one": lambda chance: chance.randbytes(100),
    "none": lambda chance: b"",
}


@pytest.mark.parametrize("skew", SKEWS)
def test_skewed_keys_are_sorted(skew, tmp_path, monkeypatch):
    monkeypatch.setattr("executor.jobs.sort.MERGE_RECORDS", 200)  # so that merges take steps
    data = SKEWS[skew](random.Random(1))
    (tmp_path / "in").write_bytes(data)
    assert b"".join(simulate(K5, Sort(), tmp_path, rounds=2, waves=2)) == sorted_records(data)


def test_a_function_that_has_moved_whole_is_not_cut_at_a_later_loss():
    first = BasePlan(design.build(7, "5/7", r_star=2), list(range(5)))
    second, _ = without(first, ["f1"], (), can_cut=False)
    third, _ = without(second, ["f1", "f3"], (), can_cut=True)
    assert {f.function for f in third.functions if not isinstance(f, int)} == {2}
